from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omniloader import LengthBucketBatchSampler, ShuffledSampler
from omniloader._core.spread import _best_before
from tests.helpers import (
    at_epoch,
    chunks,
    copies_may_meet,
    drawn,
    flat,
    length_lists,
    padded_size,
    partitions,
    some_lengths,
    streams,
    whole_lengths,
)

remainders = st.sampled_from(["single", "spread"])
multipliers = st.none() | st.integers(1, 4)


@given(streams, length_lists(7), st.integers(1, 5), remainders)
def test_a_whole_pool_pads_the_brute_force_minimum(stream, lengths, size, remainder):
    indices = drawn(stream(len(lengths)), lengths)

    def allowed(split):
        short = sum(len(batch) < size for batch in split)
        fits = len(split) == -(-len(indices) // size) and max(map(len, split)) <= size
        return fits and (remainder == "spread" or short <= 1)

    batches = list(
        LengthBucketBatchSampler(stream(len(lengths)), lengths, size, None, remainder=remainder)
    )
    least = min(padded_size(split, lengths) for split in partitions(indices) if allowed(split))
    assert allowed(batches)
    assert padded_size(batches, lengths) == pytest.approx(least)


@pytest.mark.parametrize(("count", "size"), [(701, 7), (1203, 300), (901, 450)])
@pytest.mark.parametrize("kind", ["floats", "integers", "few values"])
def test_spread_equals_a_plain_dynamic_programme_at_larger_sizes(count, size, kind):
    lengths = np.random.RandomState(count).lognormal(3, 1, count)
    lengths = {"floats": lengths, "integers": lengths // 1, "few values": lengths // 40}[kind]
    ordered = sorted(lengths.tolist())

    @cache
    def least(end, batches):
        if end == 0 or batches == 0:
            return 0 if end == batches else np.inf
        sizes = range(max(1, end - (batches - 1) * size), min(size, end) + 1)
        return min(n * ordered[end - 1] + least(end - n, batches - 1) for n in sizes)

    sampler = LengthBucketBatchSampler(range(count), lengths, size, None, remainder="spread")
    assert padded_size(sampler, lengths) == pytest.approx(least(count, -(-count // size)))


@pytest.mark.parametrize("seed", range(5))
def test_spreads_halving_search_equals_trying_every_pair(seed):
    random, ends = np.random.RandomState(seed), np.arange(600)
    cost, width = np.sort(random.rand(600)).cumsum()[::-1], np.sort(random.rand(600))[::-1]
    expected = [(cost[: end + 1] + ends[: end + 1] * width[end]).argmin() for end in ends]
    assert len(set(expected)) > 50
    assert _best_before(cost, ends, width, 0, 599).tolist() == expected


@copies_may_meet
@given(streams, length_lists(30), st.integers(1, 6), remainders)
def test_a_dividing_batch_size_gives_plain_sorted_chunks(stream, lengths, size, remainder):
    indices = drawn(stream(len(lengths)), lengths) * size
    sampler = LengthBucketBatchSampler(
        indices, lengths, size, None, shuffle=False, remainder=remainder
    )
    assert list(sampler) == chunks(sorted(indices, key=lengths.__getitem__), size)


@copies_may_meet
@pytest.mark.filterwarnings("ignore:remainder='spread' has no", "ignore:the epoch is empty")
@given(streams, length_lists(80), st.integers(1, 6), multipliers, remainders, st.booleans())
def test_pools_and_padding_bounds(stream, lengths, size, multiplier, remainder, drop_last):
    indices = drawn(stream(len(lengths)), lengths)
    indices = indices[: len(indices) - len(indices) % size] if drop_last else indices
    batches = list(
        LengthBucketBatchSampler(
            stream(len(lengths)), lengths, size, multiplier, drop_last, False, remainder=remainder
        )
    )
    assert len(batches) == -(-len(indices) // size)
    assert all(len(batch) <= size for batch in batches)
    assert padded_size(batches, lengths) <= padded_size(chunks(indices, size), lengths) + 1e-9
    per_pool = multiplier or len(lengths)
    for pool, own in zip(chunks(indices, size * per_pool), chunks(batches, per_pool), strict=True):
        values = [lengths[index] for index in pool]
        assert sorted(flat(own)) == sorted(pool)
        assert padded_size(own, lengths) - sum(values) <= (size - 1) * np.ptp(values) + 1e-9


def test_pools_are_sorted_stably_across_blocks_and_key_widths():
    for lengths in (some_lengths(70_001), some_lengths(70_001) * 10**5):
        pools = chunks(range(len(lengths)), 300)
        expected = flat(sorted(pool, key=lengths.__getitem__) for pool in pools)
        assert (
            flat(LengthBucketBatchSampler(range(70_001), lengths, 1, 300, shuffle=False))
            == expected
        )


def test_the_short_batch_is_cut_where_it_saves_most_and_served_last():
    assert list(LengthBucketBatchSampler(range(3), [1, 100, 100], 2)) == [[1, 2], [0]]
    for tied in ([5] * 7, [0.1] * 7):
        assert list(LengthBucketBatchSampler(range(7), tied, 3))[-1] == [6]


@pytest.mark.parametrize("remainder", ["single", "spread"])
def test_a_huge_batch_size_makes_one_batch(remainder):
    assert list(LengthBucketBatchSampler(range(2), [2, 1], 10**12, remainder=remainder)) == [[1, 0]]


def test_batch_size_is_stated_only_where_it_holds():
    def stated(**options):
        return LengthBucketBatchSampler(range(7), range(7), 3, **options).batch_size

    with pytest.warns(UserWarning, match="no effect with drop_last"):
        assert stated() == stated(remainder="spread", drop_last=True) == 3
    for options in ({"remainder": "spread"}, {"group_by": [0] * 7}, {"num_batches": 4}):
        assert stated(**options) is None


def test_batch_order_does_not_follow_length():
    means = [np.mean(batch) for batch in LengthBucketBatchSampler(range(4000), range(1, 4001), 4)]
    assert abs(np.corrcoef(means[:-1], means[1:])[0, 1]) < 0.15


def test_membership_is_not_frozen():
    sampler = LengthBucketBatchSampler(ShuffledSampler(64), [1, 2, 3, 4] * 16, 4)
    first, second = (set(map(frozenset, at_epoch(sampler, epoch))) for epoch in (0, 1))
    assert first != second


def test_drop_last_does_not_starve_the_longest():
    sampler = LengthBucketBatchSampler(ShuffledSampler(103), range(1, 104), 10, drop_last=True)
    assert {i for epoch in range(50) for i in flat(at_epoch(sampler, epoch))} == set(range(103))


@given(
    st.lists(st.tuples(whole_lengths, whole_lengths, whole_lengths), min_size=1, max_size=50),
    st.integers(1, 6),
    multipliers,
    remainders,
)
def test_several_fields_pad_no_more_than_sorting_by_one(rows, size, multiplier, remainder):
    def batches(lengths):
        stream = ShuffledSampler(len(rows))
        return list(
            LengthBucketBatchSampler(stream, lengths, size, multiplier, remainder=remainder)
        )

    fields = np.array(rows)
    ours = batches(fields)
    assert sorted(flat(ours)) == list(range(len(rows)))
    assert len(ours) == -(-len(rows) // size)
    assert max(map(len, ours)) <= size
    assert padded_size(ours, fields) <= padded_size(
        chunks(list(ShuffledSampler(len(rows))), size), fields
    )
    for keys in (*fields.T, fields.max(axis=1)):
        assert padded_size(ours, fields) <= padded_size(batches(keys), fields)


def test_unrelated_continuous_fields_pad_clearly_less():
    fields = np.random.RandomState(0).rand(5000, 2)

    def padding(lengths):
        return (
            padded_size(LengthBucketBatchSampler(range(5000), lengths, 16), fields) - fields.sum()
        )

    assert padding(fields) < 0.4 * min(map(padding, (*fields.T, fields.max(axis=1))))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 0}, ValueError),
        ({"batch_size": 2.0}, TypeError),
        ({"batch_size": True}, TypeError),
        ({"bucket_multiplier": 0}, ValueError),
        ({"remainder": "last"}, ValueError),
        ({"seed": -1}, ValueError),
    ],
)
def test_bad_settings_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        LengthBucketBatchSampler(range(3), [1, 2, 3], **{"batch_size": 2} | options)
