"""Saving and loading, in one process. `test_ranks.py` has the ranks that talk."""

import io
import json
import time
from collections import Counter
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from omniloader import Buckets, Budget, Mix, NativeLength, Packs, Policy, Shards
from tests.helpers import flat
from tests.streaming.common import (
    POLICIES,
    all_tokens,
    assert_whole_cycles,
    counted,
    ids,
    in_lists,
    mix,
    read,
    resumed,
    shards,
    state_after,
    stream,
    taken,
    tokens,
    with_states,
)

FINITE = {
    **{name: lambda name=name: stream(shards(14, 0, 3, 21, 5, 2), name) for name in POLICIES},
    "seek": lambda: stream(shards(14, 9, 8, seek=True, interleave=2), "split"),
    "iterable": lambda: stream(list(read((0, 30)))),
    "groups": lambda: stream(shards(20, 20), "buckets", group_by="kind"),
    "unshuffled": lambda: stream(shards(20, 9), shuffle=False),
    "truncate": lambda: stream(shards(20, 9), Budget(14, oversize="truncate")),
    "skip": lambda: stream(shards(20, 19), Packs(9, oversize="skip"), window=5),
    "dropped window": lambda: stream(shards(25), Buckets(3, drop_last=True)),
    "fields": lambda: in_lists(
        shards(30), Budget([40, 4]), lambda s: (len(s["ids"]), s["kind"] / 2), window=9
    ),
    "lanes": lambda: stream(shards(26, 2, 6), "split", window=7, grid_size=3),
    "same group": lambda: stream(shards(25, 20), group_by="kind", same_group=True, grid_size=2),
    "drop": lambda: stream(shards(26, 9), "buckets", grid_size=2, tail="drop"),
    "uneven lanes": lambda: stream(shards(9, 8, 2), "buckets", grid_size=3, tail="uneven"),
    "none": lambda: stream([*read((0, 20)), *[None] * 30]),
    "mix": lambda: stream(mix(total_tokens=300), "split", grid_size=2),
    "too few for a step": lambda: stream(shards(11), Buckets(1), grid_size=4),
    "schedule": lambda: stream(mix(lambda n: [n < 150, n >= 150], total_tokens=300), grid_size=2),
    "shared shard": lambda: stream(shards(70), num_replicas=3, rank=1, tail="uneven"),
}
ENDLESS = {
    "tokens": lambda: stream(mix(), "split"),
    "samples": lambda: stream(mix(by="samples"), "buckets", window=40),
    "schedule": lambda: stream(mix(lambda tokens: [1, tokens / 500])),
    "lanes": lambda: stream(mix(), "split", grid_size=3),
    "one of three ranks": lambda: stream(mix(), num_replicas=3, rank=2),
}


pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|is None)")


def until_epoch(loader, end):
    return [batch for _ in range(loader.epoch, end) for batch in loader]


@pytest.mark.parametrize("make", FINITE.values(), ids=FINITE)
def test_a_restore_at_every_position_continues_batch_for_batch(make):
    loader = make()
    states = [loader.state_dict()]
    batches, after = zip(*with_states(loader), strict=True)
    states += after
    end, following = loader.state_dict(), list(loader)
    for i, state in enumerate(states[:-1]):
        again = resumed(make(), state)
        assert again.state_dict() == state
        assert state.keys() == end.keys()
        for at, batch in enumerate(islice(again, 5), i):
            assert batch == batches[at]
            reached = again.state_dict()
        assert (at + 1, reached) == (min(i + 5, len(batches)), states[at + 1])
    half = len(states) // 2
    again = resumed(make(), states[half])
    assert tuple(again) == batches[half:]
    assert again.state_dict() == end
    assert until_epoch(resumed(make(), states[-1]), 2) == following


@pytest.mark.parametrize("make", ENDLESS.values(), ids=ENDLESS)
def test_a_mix_is_restored_at_every_position(make):
    batches, states = zip(*islice(with_states(make()), 35), strict=True)
    for i, state in enumerate(states[:30]):
        loader = resumed(make(), state)
        assert tuple(islice(loader, 5)) == batches[i + 1 : i + 6]
        assert loader.state_dict() == states[i + 5]


def test_counts_are_restored_with_the_state():
    loader = stream(mix(), "split", grid_size=2)
    for _, state in islice(with_states(loader), 30):
        assert resumed(stream(mix(), "budget", grid_size=3), state).counts == loader.counts


@pytest.mark.parametrize("name", ["budget", "dropped window"])
def test_after_an_epochs_last_batch_the_next_is_whole(name):
    loader = FINITE[name]()
    inside = list(with_states(loader))[-1][1]
    assert inside == loader.state_dict()
    again = resumed(FINITE[name](), inside)
    assert again.epoch == 1
    again.set_epoch(0)
    assert list(again) == []
    assert list(again) == list(resumed(FINITE[name](), inside)) == list(loader)
    assert again.counts == loader.counts


@pytest.mark.parametrize("window", [6, 7], ids=["same settings", "other settings"])
def test_served_samples_are_not_loaded_and_earlier_shards_not_opened(window):
    sizes, served = [3] * 12, set()
    for batch, state in list(with_states(stream(shards(*sizes, interleave=1), window=6)))[:-1]:
        served |= set(ids([batch])[0])
        opened, loaded = set(), []

        def spy(shard, opened=opened):
            opened.add(shard[0])
            return read(shard)

        source = shards(*sizes, interleave=1, read=spy)
        loader = stream(source, window=window, load=lambda s, seen=loaded: seen.append(s) or s)
        list(resumed(loader, state))
        rest = set(flat(ids(map(read, source.shards)))) - served
        assert sorted(sample["id"] for sample in loaded) == sorted(rest)
        assert len(opened - {name // 10_000 for name in rest}) <= (3 if window == 6 else 1)


@pytest.mark.parametrize("seek", [False, True])
def test_an_open_shard_is_read_once_more_and_with_seek_from_near_its_place(seek):
    calls = []

    def spy(shard, *start):
        calls.append(start)
        return read(shard, *start)

    state = list(with_states(stream(shards(100, seek=seek), "buckets")))[20][1]
    list(resumed(stream(shards(100, seek=seek, read=spy), "buckets"), state))
    assert calls == ([(59,)] if seek else [()])


@pytest.mark.parametrize("readers", [0, 1])
def test_a_reader_that_ignores_start_is_refused(readers):
    def make(read):
        source = Shards([0], read, seek=True)
        return in_lists(source, Buckets(4), lambda _: 1, window=20, num_readers=readers)

    def zeros(_, start):
        return [0] * (100 - start)

    assert len(flat(resumed(make(zeros), state_after(make(zeros), 11)))) == 56
    loader = make(lambda *_: range(100))
    with pytest.raises(ValueError, match="seek=True"):
        list(resumed(loader, state_after(loader, 11)))


runs = st.tuples(
    st.integers(1, 4), st.sampled_from(list(POLICIES)), st.integers(3, 20), st.integers(0, 6)
)
some_sizes = st.lists(st.integers(0, 30), min_size=1, max_size=9).filter(any)


@settings(max_examples=40)
@given(some_sizes, st.lists(runs, min_size=2, max_size=4), st.booleans())
def test_any_uneven_ranks_and_policy_serve_the_rest_once_again_and_again(sizes, runs, seek):
    source, served, states = shards(*sizes, seek=seek, interleave=2), [], None
    for run, (ranks, policy, window, steps) in enumerate(runs, 1):
        options = {"window": window, "num_replicas": ranks, "tail": "uneven"}
        loaders = [stream(source, policy, rank=rank, **options) for rank in range(ranks)]
        for rank, loader in enumerate(loaders):
            if states:
                loader.load_state_dict(states[::-1])
            if loader.epoch == 0:
                served += taken(loader, None if run == len(runs) else steps + rank % 2)
        states = [loader.state_dict() for loader in loaders]
    assert tokens(served) == all_tokens(source)
    assert sum(loader.counts[0]["tokens"] for loader in loaders) == len(all_tokens(source))


@pytest.mark.filterwarnings("ignore:.*gone, so whatever")
@settings(max_examples=40)
@given(some_sizes, st.lists(st.tuples(runs, st.integers(0, 8)), min_size=1, max_size=4))
def test_any_lanes_policy_and_shards_serve_the_rest_once_again_and_again(sizes, runs):
    listed, served, state = list(enumerate([60, *sizes])), [], None
    for run, ((lanes, policy, window, steps), gone) in enumerate([*runs, ((1, "packs", 9, 0), 0)]):
        listed = [*(shard for shard in listed[::-1] if not shard[0] == gone > 0), (20 + run, 7)]
        loader = stream(Shards(listed, read), policy, window=window, grid_size=lanes)
        if state:
            loader.load_state_dict(state, data_changed=True)
        served += taken(loader, None if run == len(runs) else steps)
        state = loader.state_dict()
    counts = Counter(tokens(served))
    assert set(counts.values()) == {1}
    assert counts.keys() >= set(all_tokens(Shards(listed, read)))
    assert loader.counts[0]["tokens"] == len(counts)


@pytest.mark.parametrize("sizes", [(60,), (25, 35), (5, 20, 8, 3, 10, 14)])
def test_a_mix_in_other_lanes_loses_and_repeats_nothing(sizes):
    source, served, state = Mix([shards(*sizes)], [1]), [], None
    for lanes in (4, 3, 5):
        loader = stream(source, "buckets", grid_size=lanes)
        served += taken(resumed(loader, state) if state else loader, 9 * lanes + 1)
        state = loader.state_dict()
    assert_whole_cycles(source, state, tokens(served))


def test_a_source_or_a_shard_may_come_and_go():
    def make(**sources):
        return stream(Mix(sources, dict.fromkeys(sources, 1)), grid_size=2)

    first = make(a=shards(90, 90, 90), bad=shards(90, first=5), c=shards(90, 90, first=10))
    served, state = taken(first, 11), first.state_dict()

    def careful(shard):
        assert shard != (11, 90), "it is gone"
        return read(shard)

    second = make(
        new=shards(90, first=20), c=Shards([(12, 90), (10, 90)], careful), a=shards(90, 90, 90)
    )
    with pytest.raises(ValueError, match=r"'bad'.*\[11, 90\] are gone.*are new.*data_changed=True"):
        second.load_state_dict(state)
    with pytest.warns(UserWarning, match=r"are gone.* including [1-9]\d* samples"):
        second.load_state_dict(state, data_changed=True)
    assert second.counts["a"] == first.counts["a"]
    later = taken(second, 40)
    assert {name // 10_000 for name in flat(ids(later))} == {0, 1, 2, 10, 12, 20}
    assert len(set(tokens(served + later))) == len(tokens(served + later))


def test_a_changed_policy_cuts_what_is_unserved_anew():
    documents = [{"ids": list(range(64 * i, 64 * i + 64))} for i in range(30)]
    first = stream(documents, Packs(8, oversize="split"), window=30)
    head = taken(first, 100)
    rest = list(resumed(first.replace(policy=Packs(64, oversize="split")), first.state_dict()))
    assert tokens(head + rest) == list(range(64 * 30))
    assert max(Counter(piece["ids"][0] // 64 for piece in flat(rest)).values()) == 1

    first = stream(documents, Packs(8, oversize="truncate"), window=30)
    state = state_after(first, 10)
    second = resumed(first.replace(policy=Packs(64, oversize="truncate")), state)
    assert [len(piece["ids"]) for piece in flat(second)] == [64] * 20
    assert counted(second) == [30, 80 + 20 * 64, 10 * 56]


class Fixed(Policy):
    def __init__(self, size):
        self.size = size

    def cut(self, lengths):
        return range(len(lengths)), [*range(0, len(lengths), self.size), len(lengths)]


@pytest.mark.parametrize(
    ("before", "after", "holds"),
    [
        ({"policy": Fixed(8)}, {"policy": Fixed(2)}, lambda batch: len(batch) <= 2),
        ({}, {"policy": Buckets(8, drop_last=True)}, lambda batch: len(batch) == 8),
        ({}, {"policy": Buckets(8, remainder="spread")}, lambda batch: len(batch) <= 8),
        (
            {"group_by": lambda sample: sample["id"] % 2},
            {"group_by": lambda sample: sample["kind"]},
            lambda batch: len({sample["kind"] for sample in batch}) == 1,
        ),
    ],
)
def test_a_setting_that_no_state_can_hold_takes_effect_at_once(before, after, holds):
    first = stream(shards(91), Buckets(8), window=100).replace(**before)
    head = taken(first, 2)
    second = resumed(first.replace(**after), first.state_dict())
    rest = list(second)
    assert all(map(holds, rest))
    assert len({*tokens(head + rest)}) + second.counts[0]["skipped"] == len(all_tokens(shards(91)))


def test_a_list_of_unchanged_ranks_continues_batch_for_batch():
    unbroken = list(with_states(FINITE["split"]()))
    assert list(with_states(resumed(FINITE["split"](), [unbroken[4][1]]))) == unbroken[5:]


@pytest.mark.parametrize("kind", [Budget, Packs])
@pytest.mark.parametrize(
    ("before", "after", "price"),
    [
        ({"regime": NativeLength(2)}, {"regime": NativeLength(16)}, lambda n: -(-n // 16) * 16),
        ({"cost": lambda n: n + 1}, {"cost": lambda n: 3 * n}, lambda n: 3 * n),
    ],
)
def test_a_new_regime_or_cost_holds_from_the_first_batch(kind, before, after, price):
    def make(options):
        return stream(shards(90), kind(max_cost=40, oversize="split", **options), window=60)

    first = make(before)
    head, state = list(islice(first, 2)), first.state_dict()
    rest = list(resumed(make(after), state))
    assert tokens(head + rest) == all_tokens(shards(90))
    assert max(sum(price(len(sample["ids"])) for sample in batch) for batch in rest) <= 40
    assert list(resumed(make(before), state)) == list(make(before))[2:]


@pytest.mark.parametrize("window", [12, 13], ids=["same settings", "other settings"])
def test_what_a_finished_rank_dropped_is_counted_once(window):
    def ranks(window):
        options = {"window": window, "num_replicas": 2, "tail": "uneven", "shuffle": False}
        return [
            stream(shards(7, 40), Buckets(3, drop_last=True), rank=r, **options) for r in (0, 1)
        ]

    states = [state_after(loader, 4) for loader in ranks(12)]
    assert [state["finished"] for state in states] == [True, False]
    loaders = [resumed(loader, states) for loader in ranks(window)]
    flat(loaders)
    counts = [loader.counts[0] for loader in loaders]
    assert sum(each["tokens"] + each["skipped"] for each in counts) == len(
        all_tokens(shards(7, 40))
    )


def test_presharded_ranks_keep_their_own_samples_under_another_policy():
    def make(rank, policy, ranks=2):
        options = {"num_replicas": ranks, "rank": rank, "tail": "uneven", "presharded": True}
        return stream(shards(30, 5, first=10 * rank), policy, **options)

    heads = [list(islice(with_states(make(rank, "budget")), 3)) for rank in (0, 1)]
    states = [head[-1][1] for head in heads]
    for rank, head in enumerate(heads):
        served = [batch for batch, _ in head] + list(resumed(make(rank, "split"), states))
        assert tokens(served) == all_tokens(shards(30, 5, first=10 * rank))
    with pytest.raises(ValueError, match="presharded stream saved in 2 lanes"):
        make(0, "budget", ranks=3).load_state_dict(states)
    with pytest.raises(ValueError, match="this rank's shards have changed"):
        make(0, "budget").replace(data=shards(30)).load_state_dict(states[0])


def test_a_presharded_stream_may_change_its_ranks_and_shards_between_epochs():
    state = state_after(stream(shards(9, 9), presharded=True), None)
    options = {"num_replicas": 2, "rank": 1, "tail": "uneven", "presharded": True}
    loader = resumed(stream(shards(7), **options), state)
    assert (loader.epoch, tokens(loader)) == (1, all_tokens(shards(7)))


def test_another_ranks_own_state_loads_only_between_epochs():
    ranks = [stream(shards(20, 30), num_replicas=2, rank=r, tail="uneven") for r in (0, 1)]
    epochs = [list(ranks[1]), list(ranks[1])]
    assert list(resumed(ranks[1], ranks[0].state_dict())) == epochs[0]
    assert list(resumed(ranks[1], state_after(ranks[0], None))) == epochs[1]
    with pytest.raises(ValueError, match="rank 0 of 2 alone"):
        ranks[1].load_state_dict(state_after(ranks[0]))


def mix_state(rank, steps):
    return state_after(stream(mix(), num_replicas=2, rank=rank), steps)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: mix_state(1, 2), "rank 1 of 2 alone, and this is rank 0 of 1"),
        (lambda: [mix_state(0, 2)], "every rank's state once"),
        (lambda: [mix_state(0, 2), mix_state(0, 2)], "every rank's state once"),
        (lambda: [], "has nothing"),
        (lambda: [mix_state(0, 2), mix_state(1, 3)], r"different steps, \[2, 3\]"),
        (lambda: state_after(stream(Mix({"a": shards(9), "b": shards(9)}, [2, 1]))), "other data"),
        (lambda: [state_after(stream(shards(9, 4)))], "other data"),
        (lambda: [state_after(stream(mix(), seed=1))], "seed was 1 and is now 0"),
        (lambda: [state_after(stream(mix()), n) for n in (2, 3)], "different steps"),
        (lambda: state_after(stream(mix())) | {"step": 3}, "fails its checksum"),
        (lambda: {"epoch": 0}, "no 'omniloader_stream_format'"),
        (lambda: state_after(stream(mix())) | {"omniloader_stream_format": 4}, "upgrade"),
        (lambda: state_after(stream(mix())) | {"step": None}, "damaged: step"),
        (lambda: state_after(stream(mix())) | {"place": '{"due":'}, "damaged: place"),
        (lambda: state_after(stream(mix())) | {"settings": "{}"}, "damaged"),
    ],
)
def test_a_refused_state_leaves_the_loader_as_it_was(state, message):
    loader = stream(mix())
    batches = iter(loader)
    first = next(batches)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state())
    assert [first, next(batches)] == list(islice(stream(mix()), 2))


def test_an_epochs_end_loads_under_other_settings():
    state = state_after(stream(shards(20, 9)), None)
    other = stream(shards(20, 9), "packs", seed=4)
    other.set_epoch(1)
    assert list(resumed(stream(shards(20, 9), "packs", seed=4), state)) == list(other)


def test_shards_are_known_by_name_and_not_by_address(tmp_path):
    def make(*names):
        return in_lists(
            Shards([(name, object()) for name in names], lambda _: "ab"), Buckets(1), len
        )

    state = state_after(make(tmp_path / "a", tmp_path / "b"), 1)
    assert len(list(resumed(make(str(tmp_path / "a"), tmp_path / "b"), state))) == 3
    assert len(list(resumed(make(tmp_path / "b", tmp_path / "a"), state))) == 3
    with pytest.raises(ValueError, match="other data"):
        make(tmp_path / "a", tmp_path / "c").load_state_dict(state)


def test_the_state_takes_about_a_bit_for_each_unserved_sample():
    loader = in_lists(Shards(range(4), lambda _: range(20_000)), Buckets(50), int, grid_size=4)
    assert len(json.dumps(state_after(loader, 400))) * 8 < 3 * 40_000


def test_the_state_does_not_depend_on_how_far_the_reading_is_ahead():
    hasty, patient = (stream(mix(), "buckets") for _ in range(2))
    for (_, state), _ in zip(list(islice(with_states(hasty), 9)), patient, strict=False):
        time.sleep(0.02)
        assert patient.state_dict() == state


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_state_survives_torchs_checkpoints(tmp_path):
    unbroken = list(with_states(FINITE["split"]()))
    file = io.BytesIO()
    torch.save(state_after(FINITE["split"](), 5), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == unbroken[4][1]
    dcp.save({"loader": resumed(FINITE["split"](), unbroken[4][1])}, checkpoint_id=tmp_path)
    loader = FINITE["split"]()
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert list(with_states(loader)) == unbroken[5:]
