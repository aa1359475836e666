"""Saving and loading, in one process. `test_ranks.py` has the ranks that talk."""

import io
import json
import time
from collections import Counter
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from omniloader import Buckets, Budget, Mix, NativeLength, Packs, Shards, StreamLoader
from tests.helpers import flat
from tests.streaming.common import (
    POLICIES,
    all_tokens,
    ids,
    mix,
    read,
    resumed,
    shards,
    stream,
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
    "fields": lambda: StreamLoader(
        shards(30), Budget([40, 4]), lambda s: [len(s["ids"]), s["kind"] / 2], window=9
    ),
    "shared shard": lambda: stream(shards(70), num_replicas=3, rank=1, tail="uneven"),
}
ENDLESS = {
    "tokens": lambda: stream(mix(), "split"),
    "samples": lambda: stream(mix(by="samples"), "buckets", window=40),
    "schedule": lambda: stream(mix(lambda tokens: [1, tokens / 500])),
    "one of three ranks": lambda: stream(mix(), num_replicas=3, rank=2),
}


def until_epoch(loader, end):
    return [each for _ in range(loader.epoch, end) for each in with_states(loader)]


@pytest.mark.parametrize("make", FINITE.values(), ids=FINITE)
def test_a_restore_at_every_position_continues_batch_for_batch(make):
    start = make().state_dict()
    unbroken = until_epoch(make(), 2)
    assert until_epoch(resumed(make(), start), 2) == unbroken
    for i, (_, state) in enumerate(unbroken):
        assert state.keys() == start.keys()
        assert resumed(make(), state).state_dict() == state
        assert until_epoch(resumed(make(), state), 2) == unbroken[i + 1 :]


@pytest.mark.parametrize("make", ENDLESS.values(), ids=ENDLESS)
def test_a_mix_is_restored_at_every_position(make):
    unbroken = list(islice(with_states(make()), 60))
    for i, (_, state) in enumerate(unbroken[:40]):
        assert list(islice(with_states(resumed(make(), state)), 20)) == unbroken[i + 1 : i + 21]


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


def test_set_epoch_keeps_a_restored_place_only_in_its_epoch():
    loader = FINITE["budget"]()
    first, second = list(with_states(loader)), list(loader)
    for epoch, expected in enumerate([[batch for batch, _ in first[3:]], second]):
        loader.load_state_dict(first[2][1])
        loader.set_epoch(epoch)
        assert list(resumed(FINITE["budget"](), loader.state_dict())) == list(loader) == expected


def test_consumed_goes_back_over_what_a_framework_read_ahead():
    loader = stream(shards(300), "buckets")
    states = [loader.state_dict()]
    for _, state in with_states(loader):
        states.append(state)
        for back in {0, 1, 5, 64} & {*range(len(states))}:
            assert loader.state_dict(consumed=len(states) - 1 - back) == states[-1 - back]
    for consumed in (1, 101):
        with pytest.raises(ValueError, match=f"consumed={consumed}.*received 100"):
            loader.state_dict(consumed=consumed)
    next(iter(resumed(loader, states[40])))
    assert [loader.state_dict(consumed=n) for n in (0, 1)] == states[40:42]


def test_an_iterator_older_than_the_state_gives_the_next_batch_or_an_error():
    unbroken = list(with_states(FINITE["budget"]()))
    loader = FINITE["budget"]()
    batches = iter(loader)
    loader.load_state_dict(unbroken[2][1])
    assert next(batches) == unbroken[3][0]
    loader.load_state_dict(unbroken[0][1])
    with pytest.raises(RuntimeError, match="out of date"):
        next(batches)
    assert next(iter(loader)) == unbroken[1][0]


@pytest.mark.parametrize("as_list", [False, True])
def test_served_samples_are_not_loaded_and_their_shards_not_opened(as_list):
    sizes, served = (4, 6, 1, 5, 3, 4, 7, 2), set()
    for batch, state in list(with_states(stream(shards(*sizes, interleave=2), window=6)))[:-1]:
        served |= set(ids([batch])[0])
        opened, loaded = set(), []

        def spy(shard, opened=opened):
            opened.add(shard[0])
            return read(shard)

        source = shards(*sizes, interleave=2, read=spy)
        loader = stream(source, window=6 + as_list, load=loaded.append)
        list(resumed(loader, [state] if as_list else state))
        rest = set(flat(ids(map(read, source.shards)))) - served
        assert sorted(sample["id"] for sample in loaded) == sorted(rest)
        assert opened == {name // 10_000 for name in rest}


@pytest.mark.parametrize("seek", [False, True])
def test_an_open_shard_is_read_once_more_and_with_seek_from_near_its_place(seek):
    calls = []

    def spy(shard, *start):
        calls.append(start)
        return read(shard, *start)

    state = list(with_states(stream(shards(100, seek=seek), "buckets")))[20][1]
    list(resumed(stream(shards(100, seek=seek, read=spy), "buckets"), state))
    (start,) = calls
    assert 60 <= start[0] < 72 if seek else start == ()


ranks_and_settings = st.tuples(
    st.integers(1, 5), st.sampled_from(list(POLICIES)), st.integers(3, 20), st.integers(0, 6)
)


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=12).filter(any),
    st.lists(ranks_and_settings, min_size=2, max_size=4),
    st.booleans(),
)
def test_any_ranks_and_policy_serve_the_rest_once_again_and_again(sizes, runs, seek):
    source, served, states = shards(*sizes, seek=seek, interleave=2), [], None
    for run, (ranks, policy, window, steps) in enumerate(runs, 1):
        options = {"window": window, "num_replicas": ranks, "tail": "uneven"}
        loaders = [stream(source, policy, rank=rank, **options) for rank in range(ranks)]
        for rank, loader in enumerate(loaders):
            if states:
                loader.load_state_dict(states[::-1])
            if loader.epoch == 0:
                served += islice(loader, None if run == len(runs) else steps + rank % 2)
        states = [loader.state_dict() for loader in loaders]
    assert tokens(served) == all_tokens(source)
    assert sum(loader.counts[0]["tokens"] for loader in loaders) == len(all_tokens(source))


@pytest.mark.parametrize("sizes", [(60,), (25, 35), (5, 20, 8, 3, 10, 14)])
def test_a_mix_on_other_ranks_loses_and_repeats_nothing(sizes):
    def ranks(count):
        source = Mix([shards(*sizes)], [1])
        return [stream(source, "buckets", num_replicas=count, rank=r) for r in range(count)]

    served, states = Counter(), None
    for count in (4, 3, 5, 1):
        loaders = [resumed(each, states) if states else each for each in ranks(count)]
        served.update(flat(flat(ids(islice(loader, 9)) for loader in loaders)))
        states = [loader.state_dict() for loader in loaders]
    # Once a lone rank has caught up, what is served or held makes whole laps and a begun one.
    (loader,) = loaders
    served.update(flat(ids(islice(loader, 400 + -9 % 4))))
    assert len(served) == 60
    assert max(served.values()) - min(served.values()) <= 1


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
    with pytest.raises(ValueError, match="regime or cost has changed"):
        make(after).load_state_dict(state)
    rest = list(resumed(make(after), [state]))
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

    states = [state_of(loader, 4) for loader in ranks(12)]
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
    with pytest.raises(ValueError, match="presharded stream saved on 2 ranks"):
        make(0, "budget", ranks=3).load_state_dict(states)


def state_of(loader, steps=2):
    list(islice(loader, steps))
    return loader.state_dict()


def mix_state(rank, steps):
    return state_of(stream(mix(), num_replicas=2, rank=rank), steps)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: mix_state(1, 2), "rank 1 of 2, but this is rank 0 of 1"),
        (lambda: [mix_state(0, 2)], "every rank's state once"),
        (lambda: [mix_state(0, 2), mix_state(0, 2)], "every rank's state once"),
        (lambda: [], "has nothing"),
        (lambda: [mix_state(0, 2), mix_state(1, 3)], r"different steps, \[2, 3\]"),
        (lambda: state_of(stream(Mix({"a": shards(9), "b": shards(9)}, [2, 1]))), "other data"),
        (lambda: [state_of(stream(shards(9, 4)))], "other data"),
        (lambda: [state_of(stream(mix(), seed=1))], "seed was 1 and is now 0"),
        (lambda: state_of(stream(mix(), window=9)), "window was 9 and is now 12.*a list"),
        (lambda: state_of(stream(mix(), Packs(40))), "policy was.*Packs"),
        (lambda: {"epoch": 0}, "no 'omniloader_stream_format'"),
        (lambda: state_of(stream(mix())) | {"omniloader_stream_format": 2}, "upgrade"),
        (lambda: state_of(stream(mix())) | {"step": None}, "damaged: step"),
        (lambda: state_of(stream(mix())) | {"place": '{"due":'}, "damaged: its place"),
        (lambda: state_of(stream(mix())) | {"settings": "{}"}, "damaged: its settings"),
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
    state = state_of(stream(shards(20, 9)), None)
    other = stream(shards(20, 9), "packs", seed=4)
    other.set_epoch(1)
    assert list(resumed(stream(shards(20, 9), "packs", seed=4), state)) == list(other)


@pytest.mark.parametrize("steps", [3, 4], ids=["within a window", "at its edge"])
@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda shard: ({"ids": [0] * 21} for _ in read(shard)), "had length .* now has 21"),
        (lambda shard: [], "no longer a sample"),
    ],
)
def test_a_changed_shard_raises_when_it_is_read_again(steps, changed, message):
    state = state_of(stream(shards(40), "buckets"), steps)
    with pytest.raises(ValueError, match=message) as error:
        list(resumed(stream(shards(40, read=changed), "buckets"), state))
    assert "shard (0, 40)" in str(error.value)


def test_shards_are_known_by_name_and_not_by_address(tmp_path):
    def make(*names):
        return StreamLoader(
            Shards([(name, object()) for name in names], lambda _: "ab"), Buckets(1), len
        )

    state = state_of(make(tmp_path / "a", tmp_path / "b"), 1)
    assert len(list(resumed(make(str(tmp_path / "a"), tmp_path / "b"), state))) == 3
    with pytest.raises(ValueError, match="other data"):
        make(tmp_path / "b", tmp_path / "a").load_state_dict(state)


def test_the_state_does_not_grow_with_the_stream():
    def size(count):
        loader = stream(shards(*[30] * count), window=60)
        return max(len(json.dumps(state)) for _, state in with_states(loader))

    assert size(90) < 1.25 * size(9)


def test_the_state_does_not_depend_on_how_far_the_reading_is_ahead():
    hasty, patient = (stream(mix(), "buckets") for _ in range(2))
    for (_, state), _ in zip(list(islice(with_states(hasty), 9)), patient, strict=False):
        time.sleep(0.02)
        assert patient.state_dict() == state


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_state_survives_torchs_checkpoints(tmp_path):
    unbroken = list(with_states(FINITE["split"]()))
    file = io.BytesIO()
    torch.save(state_of(FINITE["split"](), 5), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == unbroken[4][1]
    dcp.save({"loader": resumed(FINITE["split"](), unbroken[4][1])}, checkpoint_id=tmp_path)
    loader = FINITE["split"]()
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert list(with_states(loader)) == unbroken[5:]
