"""States of format 1, which three gloo ranks (or one) saved with the release that wrote it."""

import json

import pytest

from omniloader import Mix
from tests.helpers import ROOT, flat
from tests.ranks import on_ranks
from tests.streaming.common import (
    all_tokens,
    assert_whole_laps,
    resumed,
    shards,
    stream,
    taken,
    tokens,
)

SAVED = json.loads((ROOT / "tests/fixtures/stream_format_1.json").read_text())
FINITE = {
    "one rank": (shards(14, 0, 3, 21, 5, 2), "split"),
    "handed over": (shards(60, 2, 6), "split"),
    "shared shards": (shards(40, 31), "budget"),
    "unopened shards": (shards(*[6] * 20, interleave=2), "buckets"),
    "uneven": (shards(3, 40, 20), "buckets"),
}
MIXES = {"mix": Mix([shards(5, 30, 8, 3)], [1]), "mix of few shards": Mix([shards(7, 19)], [1])}


def served_before(name):
    return flat(range(first, first + size) for first, size in SAVED[name]["served"])


@pytest.mark.parametrize("lanes", [1, 3, 4])
@pytest.mark.parametrize("name", FINITE)
def test_the_list_of_states_serves_the_rest_once(name, lanes):
    source = FINITE[name][0]
    loader = resumed(stream(source, "packs", grid_size=lanes), SAVED[name]["states"])
    assert loader.counts[0]["tokens"] == len(served_before(name))
    assert sorted(served_before(name) + tokens(loader)) == all_tokens(source)
    assert loader.counts[0]["samples"] == sum(size for _, size in source.shards)


@pytest.mark.parametrize("name", MIXES)
def test_a_mix_whose_ranks_were_in_different_laps_goes_on_evenly(name):
    assert_whole_laps(MIXES[name], SAVED[name]["states"], served_before(name))


def test_a_finished_epoch_is_followed_by_the_next():
    loader, fresh = (stream(shards(9, 8, 7), seed=5) for _ in range(2))
    fresh.set_epoch(1)
    assert list(resumed(loader, SAVED["finished"]["states"])) == list(fresh)


def test_other_data_is_refused():
    loader = stream(shards(14, 0, 3, 21, 5))
    with pytest.raises(ValueError, match="too old to name its shards"):
        loader.load_state_dict(SAVED["one rank"]["states"][0], data_changed=True)


def own_states():
    def own(name, *arguments, **options):
        loader = resumed(stream(*arguments, **options), SAVED[name]["states"][rank])
        assert list(loader.counts.values()) == SAVED[name]["counts"][rank]
        return resumed(stream(*arguments, **options), loader.state_dict())

    rank = stream([]).feed.world.rank
    rest = {name: tokens(own(name, *FINITE[name])) for name in list(FINITE)[1:-1]}
    rest["uneven"] = tokens(own("uneven", *FINITE["uneven"], tail="uneven")) * (rank > 0)
    source = shards(9 + 9 * rank, 5, first=10 * rank)
    rest["presharded"] = tokens(own("presharded", source, "split", presharded=True))
    loader = own("finished", shards(9, 8, 7))
    rest["finished"] = tokens(loader), loader.state_dict()
    for name, source in MIXES.items():
        loader = own(name, source, "buckets")
        rest[name] = tokens(taken(loader, 5)), loader.state_dict()
    return rest


def test_each_rank_may_load_its_own_state_alone():
    ranks = on_ranks(3, own_states)
    for name in list(FINITE)[1:]:
        served = served_before(name) + flat(rank[name] for rank in ranks)
        assert sorted(served) == all_tokens(FINITE[name][0])
    everything = flat(all_tokens(shards(9 + 9 * r, 5, first=10 * r)) for r in range(3))
    served = served_before("presharded") + flat(rank["presharded"] for rank in ranks)
    assert sorted(served) == everything
    assert sorted(flat(rank["finished"][0] for rank in ranks)) == all_tokens(shards(9, 8, 7))
    for name in ("finished", *MIXES):
        assert ranks[0][name][1] == ranks[1][name][1] == ranks[2][name][1]
    for name, source in MIXES.items():
        served = served_before(name) + flat(rank[name][0] for rank in ranks)
        assert_whole_laps(source, ranks[0][name][1], served)
