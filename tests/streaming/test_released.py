"""States of formats 1 and 2, as the releases that wrote them saved them."""

import json
from itertools import islice

import pytest
import torch.distributed as dist

from omniloader import Mix
from tests.helpers import ROOT, flat
from tests.ranks import on_ranks
from tests.streaming.common import (
    all_tokens,
    assert_whole_cycles,
    counted,
    mix,
    resumed,
    shards,
    stream,
    taken,
    tokens,
)

SAVED, FORMAT_2 = (
    json.loads((ROOT / f"tests/fixtures/stream_format_{n}.json").read_text()) for n in (1, 2)
)
FINITE = {
    "one rank": (shards(14, 0, 3, 21, 5, 2), "split"),
    "handed over": (shards(60, 2, 6), "split"),
    "shared shards": (shards(40, 31), "budget"),
    "unopened shards": (shards(*[6] * 20, interleave=2), "buckets"),
    "uneven": (shards(3, 40, 20), "buckets"),
}
MIXES = {"mix": Mix([shards(5, 30, 8, 3)], [1]), "mix of few shards": Mix([shards(7, 19)], [1])}


def served_before(name, saved=SAVED):
    return flat(range(first, first + size) for first, size in saved[name]["served"])


@pytest.mark.parametrize("lanes", [1, 3, 4])
@pytest.mark.parametrize("name", FINITE)
def test_the_list_of_states_serves_the_rest_once(name, lanes):
    source = FINITE[name][0]
    loader = resumed(stream(source, "packs", grid_size=lanes), SAVED[name]["states"])
    assert loader.counts[0]["tokens"] == len(served_before(name))
    assert sorted(served_before(name) + tokens(loader)) == all_tokens(source)
    assert loader.counts[0]["samples"] == sum(size for _, size in source.shards)


@pytest.mark.parametrize("name", MIXES)
def test_a_mix_whose_ranks_were_in_different_cycles_goes_on_evenly(name):
    assert_whole_cycles(MIXES[name], SAVED[name]["states"], served_before(name))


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
        before = [list(each.values()) for each in SAVED[name]["counts"][rank]]
        assert [counted(loader, source=source) for source in loader.counts] == before
        return resumed(stream(*arguments, **options), loader.state_dict())

    rank = dist.get_rank()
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


@pytest.mark.processes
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
        assert_whole_cycles(source, ranks[0][name][1], served)


AS_SAVED = {
    "split": lambda: stream(shards(14, 0, 3, 21, 5, 2), "split"),
    "edge of a round": lambda: stream(shards(40, 9), "buckets"),
    "within a step": lambda: stream(shards(60, 2, 6), "split", grid_size=3),
    "groups": lambda: stream(shards(25, 20), group_by="kind", same_group=True, grid_size=2),
    "presharded": lambda: stream(shards(30, 5), presharded=True),
    "default window": lambda: stream(shards(*[1500] * 32), "buckets", window=None, grid_size=8),
    "mix": lambda: stream(mix(), "split", grid_size=2),
    "mix with an end": lambda: stream(mix(total_tokens=900), "packs", grid_size=2),
    "after format 1": lambda: stream(shards(40, 31), grid_size=2),
    "finished": lambda: stream(shards(9, 8, 7)),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_format_2_goes_on_batch_for_batch_also_when_it_is_saved_again(name):
    saved = FORMAT_2[name]
    loader = resumed(AS_SAVED[name](), saved["states"][0])
    if "counts" in saved:
        assert [counted(loader, source=source)[:2] for source in loader.counts] == saved["counts"]
    for each in (resumed(AS_SAVED[name](), loader.state_dict()), loader):
        assert [[s["ids"][0] for s in batch] for batch in islice(each, 12)] == saved["next"]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("split", shards(14, 0, 3, 21, 5, 2)),
        ("within a step", shards(60, 2, 6)),
        ("after format 1", shards(40, 31)),
        ("uneven", shards(3, 40, 20)),
    ],
)
def test_format_2_serves_the_rest_once_under_other_settings(name, source):
    loader = resumed(stream(source, "packs", grid_size=4), FORMAT_2[name]["states"])
    assert sorted(served_before(name, FORMAT_2) + tokens(loader)) == all_tokens(source)


def test_format_2_knew_a_url_with_its_query():
    source = shards(20, 20, 20)  # under the names that `Shards` now gives to the fixture's URLs
    source.names = ("http://127.0.0.1/a", "http://127.0.0.1/a (copy 2)", "http://127.0.0.1/b")
    loader = stream(source)
    rest = tokens(resumed(loader, FORMAT_2["signed"]["states"][0]))
    assert sorted(served_before("signed", FORMAT_2) + rest) == all_tokens(shards(20, 20, 20))


def test_format_2_still_notices_other_lengths():
    source = shards(14, 0, 3, 21, 5, 2, read=lambda shard: [{"ids": [0] * 19}] * shard[1])
    with pytest.raises(ValueError, match="does not give the samples"):
        list(resumed(stream(source, "split"), FORMAT_2["split"]["states"][0]))
