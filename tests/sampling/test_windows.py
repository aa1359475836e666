"""The lazy order, and planning an epoch window by window."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import omniloader as ol
from tests.helpers import at_epoch, chunks, flat, some_lengths
from tests.sampling.test_resuming import restored, state_after

LENGTHS = some_lengths(500)
POLICIES = [ol.Buckets(4), ol.Buckets(3, remainder="spread"), ol.Budget(60), ol.Packs(60)]


def lazy_order(size, epoch=0, span=slice(None)):
    return ol.ShuffledSampler(size, lazy=True).order_at(epoch)[span]


@pytest.mark.parametrize("size", [0, 1, 2, 97, 4096, 4097, 8191, 65_536, 65_537, 100_003])
def test_the_lazy_order_is_a_permutation_in_any_pieces(size):
    order = list(ol.ShuffledSampler(size, lazy=True))
    assert sorted(order) == list(range(size))
    assert flat(lazy_order(size, 0, slice(at, at + 999)) for at in range(0, size, 999)) == order


@pytest.mark.parametrize("size", [2**32 + 1, 10**11, 2**40 + 7])
def test_the_lazy_order_works_past_32_bits(size):
    part = np.append(lazy_order(size, 0, slice(50_000)), lazy_order(size, 0, slice(-50_000, None)))
    assert (len(np.unique(part)), part.min() >= 0, part.max() < size) == (100_000, True, True)
    assert np.bincount(part * 10 // size).min() > 9500


@pytest.mark.parametrize("size", [5000, 2**16 + 1, 200_003])
def test_the_lazy_order_is_as_well_mixed_as_a_shuffle(size):
    def deviations(first, second):
        """How far a table of the pairs is from even, in standard deviations of its chi-square."""
        for cell in (lambda n: n * 16 // size, lambda n: n % 16):
            table = np.bincount(cell(first) * 16 + cell(second), minlength=256)
            yield abs(((table - table.mean()) ** 2 / table.mean()).sum() - 225) / 450**0.5

    for epoch in range(3):
        order, following = lazy_order(size, epoch), lazy_order(size, epoch + 1)
        pairs = [(np.arange(size), order), (order, following)]
        pairs += [(order, np.roll(order, lag)) for lag in (1, 2, 64, 256)]
        assert max(flat(deviations(*pair) for pair in pairs)) < 4.5


def test_the_lazy_order_is_pinned():
    """Saved runs depend on these."""
    assert [lazy_order(size, 1, slice(3)).tolist() for size in (10, 5000, 10**9, 2**40)] == [
        [7, 0, 8],
        [989, 2279, 4341],
        [505499865, 334683180, 261360135],
        [290683352088, 505952988434, 176167387413],
    ]


def windowed(policy, window, size=500, **options):
    stream = ol.ShuffledSampler(size, lazy=True)
    return ol.PlannedBatchSampler(stream, LENGTHS, policy, window=window, **options)


@given(st.sampled_from(POLICIES), st.integers(1, 600), st.integers(0, 500))
def test_each_window_of_the_stream_is_batched_in_turn(policy, window, size):
    sampler = windowed(policy, window, size)
    count, batches = len(sampler), list(sampler)
    whole = window + -window % getattr(policy, "batch_size", 1)
    expected = chunks(list(sampler.sampler), whole)
    assert list(map(sorted, chunks(flat(batches), whole))) == list(map(sorted, expected))
    assert count == len(batches)
    assert not sampler.batch_size or {len(batch) for batch in batches[:-1]} <= {4}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_window_over_the_whole_epoch_changes_nothing(policy):
    assert list(windowed(policy, 500)) == list(windowed(policy, None))


@pytest.mark.filterwarnings("ignore:tail='split' makes short batches")
@settings(max_examples=30)
@given(
    st.sampled_from([*POLICIES, ol.Buckets(4, drop_last=True)]),
    st.integers(8, 120),
    st.integers(100, 300),
    st.sampled_from(["split", "drop", "uneven"]),
    st.integers(0, 10),
)
@example(ol.Budget(60), 8, 226, "drop", 0)  # the last windows make no whole step
def test_steps_straddle_windows_so_the_tail_comes_once(policy, window, size, tail, taken):
    def ranks():
        inner = windowed(policy, window, size)
        return [ol.DistributedBatchSampler(inner, 3, r, grid_size=6, tail=tail) for r in range(3)]

    alone, shares = list(windowed(policy, window, size)), list(map(list, ranks()))
    assert list(map(len, ranks())) == list(map(len, shares))
    if tail == "drop":
        assert len(flat(shares)) == len(alone) - len(alone) % 6
    else:
        with_spares = len(alone) + -len(alone) % 6
        assert len(flat(shares)) == (len(alone) if tail == "uneven" else with_spares)
        assert sorted(flat(flat(shares))) == sorted(flat(alone))
    state = state_after(ranks()[0], taken)
    assert [at_epoch(restored(rank, state), 0) for rank in ranks()] == [s[taken:] for s in shares]


@pytest.mark.parametrize(
    ("window", "grid"),
    [
        (5, {"same_group": True, "tail": "drop"}),
        (5, {}),
        (24, {"grid_size": 4}),
        (24, {"grid_size": 6, "same_group": True}),
    ],
)
@pytest.mark.processes
def test_every_position_resumes_behind_prefetching_workers(window, grid):
    def build():
        inner = windowed(ol.Budget(60), window, 120, group_by=np.arange(500) % 3)
        return ol.DistributedBatchSampler(inner, 2, 1, **grid)

    sampler, expected = build(), list(build())
    loader = DataLoader(LENGTHS, batch_sampler=sampler, num_workers=1, prefetch_factor=3)
    states = [sampler.state_dict(taken) for taken, _ in enumerate(loader, 1)]
    for taken, state in enumerate(states[:-1], 1):
        assert list(restored(build(), state)) == expected[taken:]
    assert states[-1]["finished"]


def test_each_window_is_shuffled_in_its_own_way():
    sampler = ol.LengthBucketBatchSampler(range(15), range(15), 1, window=5)
    assert chunks(flat(sampler), 5) == [[3, 1, 2, 0, 4], [7, 5, 6, 9, 8], [12, 10, 14, 11, 13]]


def test_num_batches_and_costliest_cover_all_windows():
    sampler = windowed(ol.Packs(60), 64, num_batches=120)
    worst, batches = sampler.costliest(3), at_epoch(sampler, 0)
    assert (len(sampler), len(batches), sorted(flat(batches))) == (120, 120, list(range(500)))
    costs = sorted((LENGTHS[batch].sum() for batch in batches), reverse=True)
    assert [LENGTHS[batch].sum() for batch in worst] == costs[:3]


@pytest.mark.parametrize("stream", [lambda n: ol.ShuffledSampler(n, lazy=True), range])
def test_ten_billion_samples_start_and_resume_in_little_memory(stream):
    def build():
        size = 10**10
        lengths = np.broadcast_to(np.uint16(7), size)  # reading them all would take minutes
        inner = ol.LengthBucketBatchSampler(stream(size), lengths, 32, window=10_000)
        return ol.DistributedBatchSampler(inner, 8, 5)

    tracemalloc.start()
    expected, state = list(islice(build(), 130)), state_after(build(), 100)
    assert list(islice(restored(build(), state), 30)) == expected[100:]
    assert len(build()) == 10**10 // 32 // 8
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize("policy", POLICIES)
def test_a_resume_plans_only_the_windows_around_its_place(policy):
    def build(lengths):
        inner = ol.PlannedBatchSampler(range(500), lengths, policy, window=48)
        return ol.DistributedBatchSampler(inner, 2, 0)

    taken = len(build(LENGTHS)) * 9 // 10
    spoiled = np.where(np.arange(500) < 300, -1, LENGTHS)
    state = state_after(build(LENGTHS), taken)
    assert list(restored(build(spoiled), state)) == list(build(LENGTHS))[taken:]


def test_other_lengths_in_the_open_window_are_refused():
    def build(lengths):
        return ol.LengthBucketBatchSampler(range(100), lengths, 4, window=40)

    state = state_after(build(LENGTHS), 12)
    with pytest.raises(ValueError, match="lengths has changed"):
        restored(build(LENGTHS * 2), state)
    with pytest.raises(ValueError, match="lengths was 500 and is now 100"):
        restored(build(LENGTHS[:100]), state)


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, r"lengths\[77\] is nan"), (61, "index 77")]
)
def test_a_bad_length_is_named_when_its_window_is_planned(value, message):
    lengths = np.where(np.arange(500) == 77, value, LENGTHS)
    batches = iter(ol.TokenBudgetBatchSampler(range(500), lengths, 60, window=50))
    next(batches)
    with pytest.raises(ValueError, match=message):
        list(batches)


def test_skipping_in_a_window_is_warned_of():
    lengths = np.where(np.arange(500) == 77, 61, LENGTHS)
    sampler = ol.TokenBudgetBatchSampler(range(500), lengths, 60, window=50, oversize="skip")
    with pytest.warns(UserWarning, match="skipping samples"):
        assert sorted(flat(sampler)) == [index for index in range(500) if index != 77]


def test_drop_last_drops_only_in_the_last_window():
    policy, keys = ol.Buckets(32, drop_last=True), np.arange(500) % 5
    sampler = ol.PlannedBatchSampler(range(500), LENGTHS, policy, group_by=keys, window=128)
    assert sorted(flat(sampler)) == list(range(384))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("before", "now", "taken"), [(300, 500, 3), (500, 250, 36), (500, 0, 36)])
def test_a_state_is_refused_if_the_stream_has_another_size(before, now, taken, ranks):
    def build(size):
        inner = ol.LengthBucketBatchSampler(range(size), LENGTHS, 12 // ranks, window=40)
        return ol.DistributedBatchSampler(inner, ranks, 0)

    with pytest.raises(ValueError, match="the index sampler yields other indices"):
        build(now).load_state_dict(state_after(build(before), taken))


def test_num_batches_splits_only_the_windows_that_can_be_split():
    lengths = [60] * 20 + [1] * 20  # the first window's batches hold one sample each
    sampler = ol.TokenBudgetBatchSampler(range(40), lengths, 60, window=20, num_batches=40)
    assert sorted(sampler) == [[index] for index in range(40)]
