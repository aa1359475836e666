from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omniloader import Buckets, Budget, Mix, Packs, Policy, Shards
from omniloader.streaming._dealing import RING, Part, deal
from tests.helpers import flat
from tests.streaming.common import (
    all_tokens,
    ids,
    in_lists,
    mix,
    resumed,
    shards,
    stream,
    tokens,
    with_states,
)


class InOrder(Policy):
    def cut(self, lengths):
        return np.arange(len(lengths)), [0, len(lengths)]


def reading_order(source, count, **options):
    loader = in_lists(source, InOrder(), int, shuffle=False, window=count, **options)
    return np.array(next(iter(loader)))


def test_shares_are_of_tokens_at_every_point():
    lengths = reading_order(Mix([[10], [1000], [70]], [2, 2, 1]), 2000)
    for length, share in [(10, 0.4), (1000, 0.4), (70, 0.2)]:
        assert (
            abs(np.cumsum(lengths * (lengths == length)) - share * lengths.cumsum()).max() <= 1000
        )


def test_shares_may_be_of_samples():
    lengths = reading_order(Mix({"a": [10], "b": [1000]}, {"b": 1, "a": 3}, by="samples"), 400)
    assert abs(np.cumsum(lengths == 10) - 0.75 * np.arange(1, 401)).max() <= 1


def test_skipped_tokens_do_not_count_towards_a_share():
    source = Mix({"a": [5, 900], "b": [4]}, [1, 1])
    loader = in_lists(source, Packs(20, oversize="skip"), int, window=90)
    with pytest.warns(UserWarning, match="left out"):
        served = Counter(flat(islice(loader, 400)))
    a, b = loader.counts["a"], loader.counts["b"]
    assert (a["tokens"], b["tokens"]) == (5 * served[5], 4 * served[4])
    assert a["tokens"] == pytest.approx(b["tokens"], rel=0.03)
    assert a["skipped"] >= 900 * (served[5] - 1)


def switch(tokens):
    return [1, 0] if tokens < 1200 else [0, 1]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_schedule_follows_the_tokens_of_all_ranks(ranks):
    lengths = reading_order(Mix([[2] * 9, [3] * 9], switch), 700, num_replicas=ranks, rank=0)
    assert Counter(lengths.tolist())[2] == 600 // ranks


def test_a_schedule_carries_over_to_other_ranks():
    def make(ranks):
        source = Mix([[2] * 1000, [3] * 1000], switch)
        options = {"window": 10, "num_replicas": ranks}
        return [in_lists(source, Buckets(1), int, rank=r, **options) for r in range(ranks)]

    before = make(4)
    served = flat(flat(islice(loader, 55)) for loader in before)
    states = [loader.state_dict() for loader in before]
    served += flat(flat(islice(resumed(loader, states), 400)) for loader in make(2))
    assert served.count(2) == 600


def test_a_source_starts_again_in_a_new_order():
    source = Mix([Shards(range(12), lambda n: [n], interleave=1)], [1])
    served = flat(islice(in_lists(source, Buckets(1), int, window=1), 36))
    cycles = {tuple(served[at : at + 12]) for at in (0, 12, 24)}
    assert [sorted(cycle) for cycle in cycles] == [list(range(12))] * 3


def test_iterating_again_continues_in_the_same_epoch():
    loader, served = stream(mix()), []
    for epoch in range(4):
        loader.set_epoch(epoch)
        served += islice(loader, 7)
    assert loader.epoch == 0
    assert ids(served) == ids(islice(stream(mix()), 28))


def test_a_source_smaller_than_the_ranks_is_shared_by_cycles():
    source = Mix([[7], [2] * 20], [1, 1])
    assert all(7 in reading_order(source, 20, num_replicas=4, rank=rank) for rank in range(4))


@pytest.mark.parametrize("empty", [shards(0, 0), [{"ids": []}]])
def test_a_source_without_tokens_is_an_error_and_not_a_hang(empty):
    with pytest.raises(ValueError, match="source 'b' of the Mix yields no tokens"):
        next(iter(stream(Mix({"a": shards(5), "b": empty}, [1, 1]))))


@pytest.mark.parametrize(("count", "lanes"), [(12, 8), (3, 8), (7, 3)])
def test_equal_shards_that_do_not_divide_are_covered_evenly(count, lanes):
    size, window = 600, 20
    source = Mix([Shards(range(count), lambda n: range(n * size, (n + 1) * size))], [1])
    loader = in_lists(source, Buckets(10), lambda _: 1, window=window, grid_size=lanes)
    served = set(flat(islice(loader, count * size // 10)))
    assert count * size - len(served) <= lanes * window // 2


def test_files_are_dealt_by_their_sizes(tmp_path):
    def lines(path):
        return [f"{path.name} {i}" for i in range(path.stat().st_size)]

    files = [tmp_path / name for name in "abcdef"]
    for file, size in zip(files, [2000, 900, 500, 300, 200, 100], strict=True):
        file.write_text("x" * size)
    source = Mix([Shards(files, lines)], [1])
    loader = in_lists(source, Buckets(10), lambda _: 1, window=20, grid_size=4)
    assert len(set(flat(islice(loader, 400)))) > 0.92 * 4000


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=20), st.integers(1, 9))
def test_a_deal_covers_each_shard_once_in_equal_shares(sizes, lanes):
    parts = deal([Part(0, 0, shard) for shard in range(len(sizes))], sizes, range(lanes))
    positions, loads = np.arange(200), np.zeros(lanes)
    for shard in range(len(sizes)):
        assert (sum(part.has(positions) * 1 for part in parts if part.shard == shard) == 1).all()
    for part in parts:
        loads[part.lane] += sizes[part.shard] * (part.high - part.low) / RING
    assert abs(loads - np.mean(loads)).max() <= max(sizes) / 2
    assert max(Counter(part.lane for part in parts if part.is_shared).values(), default=0) <= 2


@pytest.mark.parametrize("policy", [Packs(4096), Budget(4096), Buckets(8)])
def test_copies_share_a_batch_no_more_often_than_by_chance(policy):
    lengths = np.random.RandomState(0).lognormal(6, 0.7, 30_500).clip(1, 4000).astype(int).tolist()
    source = Mix([range(500), range(500, 30_500)], [0.3, 0.7])
    batches = list(islice(in_lists(source, policy, lengths.__getitem__), 1000))
    assert max(Counter(flat(batches)).values()) > 3
    assert np.mean([len(set(batch)) < len(batch) for batch in batches]) < 0.007


def test_a_tiny_source_does_not_thin_out_the_batches():
    loader = in_lists(Mix([[8], range(1, 60)], [1, 1]), Packs(256), int, window=2000)
    assert np.mean([sum(pack) for pack in islice(loader, 200)]) > 250


@pytest.mark.parametrize("lanes", [1, 3])
def test_total_tokens_ends_a_mix_and_can_be_raised(lanes):
    def make(total):
        source = Mix([shards(90, 90, 90), shards(300, first=5)], [1, 2], total_tokens=total)
        return stream(source, "split", grid_size=lanes)

    loader = make(900)
    first, state = tokens(loader), loader.state_dict()
    assert 900 <= len(first) < 900 + 20 * lanes
    assert (loader.endless, loader.epoch, resumed(make(900), state).epoch) == (False, 1, 1)
    assert len(tokens(loader)) >= 900
    both = first + tokens(resumed(make(2000), state))
    assert 2000 <= len(set(both)) == len(both) < 2000 + 20 * lanes


def test_many_sources_keep_one_shard_open_each():
    open_now, most = set(), [0]

    def read(shard):
        open_now.add(shard)
        most[0] = max(most[0], len(open_now))
        yield from [shard[0]] * 50
        open_now.remove(shard)

    source = Mix([Shards([(i, n) for n in range(4)], read) for i in range(500)], [1] * 500)
    served = Counter(flat(islice(in_lists(source, Buckets(100), lambda _: 1), 100)))
    assert (most[0], set(served.values())) == (500, {20})


LENGTHS = np.random.RandomState(0).lognormal(5.5, 0.9, 4000).astype(int).clip(1).tolist()
TOTAL, TOKENS = 2_000_000, np.zeros(max(LENGTHS), np.int8)


def corpus(name, count=8):
    def read(shard):
        return ({"ids": TOKENS[:n], "from": (name, shard)} for n in LENGTHS[shard::8])

    return Shards(range(count), read)


def run(weights, policy=None, total=TOTAL, **sources):
    """Return a loader at the default window, which holds more than the whole run."""
    source = Mix({name: corpus(name) for name in "ab"} | sources, weights, total_tokens=total)
    return stream(source, policy or Packs(1024, oversize="split"), window=None, grid_size=8)


def tokens_from(batches, *origin):
    """Return each batch's tokens that are of a source, or of one of its shards."""
    return np.array(
        [sum(len(s["ids"]) for s in b if s["from"][: len(origin)] == origin) for b in batches]
    )


@pytest.mark.parametrize("lanes", [8, 3])
@pytest.mark.parametrize(
    ("change", "origin", "share"),
    [
        ({"weights": [3, 3, 4], "c": corpus("c")}, ["c"], 0.4),
        ({"weights": [0, 1]}, ["b"], 1),
        ({"weights": lambda _: [1, 9]}, ["b"], 0.9),
    ],
    ids=["a source", "weights", "a schedule"],
)
def test_a_change_takes_effect_where_training_is(change, origin, share, lanes):
    first = run([1, 1])
    head = list(islice(first, 80))
    second = run(**change).replace(grid_size=lanes)
    second.load_state_dict(first.state_dict(), data_changed=True)
    rest = list(resumed(second.replace(), second.state_dict()))
    assert tokens_from(rest, *origin).sum() / tokens_from(rest).sum() == pytest.approx(
        share, abs=0.02
    )
    assert tokens_from(head + rest).sum() == pytest.approx(TOTAL, rel=0.01)


def test_an_added_shard_is_read_though_the_window_held_the_whole_run():
    first, second = run([1, 1], a=corpus("a", 2)), run([1, 1], a=corpus("a", 3))
    list(islice(first, 80))
    second.load_state_dict(first.state_dict(), data_changed=True)
    assert tokens_from(second, "a", 2).sum() >= 0.95 * sum(LENGTHS[2::8])


def test_a_lower_total_and_another_schedule_take_effect_too():
    first = run(lambda _: [1, 0])
    head = list(islice(first, 80))
    assert not tokens_from(resumed(run(lambda _: [0, 1]), first.state_dict()), "a").any()
    rest = list(resumed(run(lambda _: [1, 0], total=TOTAL / 2), first.state_dict()))
    assert tokens_from(head + rest).sum() == pytest.approx(TOTAL / 2, rel=0.02)


def test_what_was_put_back_is_restored_at_every_position_and_served_in_the_end():
    def make(weights, **options):
        source = Mix([shards(60), shards(30, 30, first=5)], weights, **options)
        return stream(source, "split", window=30)

    first = make([1, 1])
    head = list(islice(first, 5))
    batches, states = zip(
        *islice(with_states(resumed(make([1, 0]), first.state_dict())), 50), strict=True
    )
    for i, state in enumerate(states[:-4]):
        assert tuple(islice(resumed(make([1, 0]), state), 4)) == batches[i + 1 : i + 5]
    wanted = all_tokens(shards(30, 30, first=5))
    total = len(wanted) + sum(token < wanted[0] for token in tokens([*head, *batches]))
    rest = list(resumed(make([0, 1], total_tokens=total), states[-1]))
    assert [token for token in tokens(head + rest) if token >= wanted[0]] == wanted


@pytest.mark.parametrize(
    ("policy", "total"),
    [(Packs(1024, oversize="split"), None), (Buckets(3), TOTAL)],
)
def test_a_schedule_is_not_shuffled_away(policy, total):
    loader = run(lambda n: [n < 0.8 * TOTAL, n >= 0.8 * TOTAL], policy, total)
    batches = list(islice(loader, 2000))
    done = tokens_from(batches).cumsum() / TOTAL
    assert 0.78 < done[tokens_from(batches, "b") > 0].min() < done[-1]
    assert done[tokens_from(batches, "a") > 0].max() < 0.82
    if policy.packed:
        assert tokens_from(batches).mean() > 0.99 * 1024


def test_a_gradual_schedule_is_followed():
    batches = list(run(lambda n: [TOTAL - n, n]))
    done = tokens_from(batches).cumsum() / TOTAL
    assert abs(tokens_from(batches, "b").cumsum() / TOTAL - done**2 / 2).max() < 0.01
