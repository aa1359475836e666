import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omniloader import (
    FixedLength,
    NativeLength,
    PackingBatchSampler,
    ShuffledSampler,
    TieredLength,
    TokenBudgetBatchSampler,
)
from tests.helpers import (
    at_epoch,
    chunks,
    flat,
    length_lists,
    padded_size,
    partitions,
    some_lengths,
    whole_lengths,
)

regimes = st.sampled_from(
    [NativeLength(), NativeLength(4), TieredLength([3, 9, 20]), FixedLength(7)]
)
both = pytest.mark.parametrize("kind", [TokenBudgetBatchSampler, PackingBatchSampler])


@given(length_lists(7), st.integers(20, 60), regimes, st.none() | st.integers(1, 4))
def test_a_whole_pool_makes_the_brute_force_fewest(lengths, limit, regime, most):
    def fits(batch):
        width = regime.padded_length(max(lengths[index] for index in batch))
        return len(batch) * width <= limit and len(batch) <= (most or len(batch))

    indices = list(range(len(lengths)))
    batches = list(
        TokenBudgetBatchSampler(indices, lengths, limit, regime=regime, max_batch_size=most)
    )
    assert all(map(fits, batches))
    assert len(batches) == min(len(split) for split in partitions(indices) if all(map(fits, split)))


@given(st.lists(st.tuples(whole_lengths, whole_lengths), min_size=1, max_size=7), regimes)
def test_several_fields_keep_each_limit_in_the_fewest_batches(rows, regime):
    def fits(batch):
        first, second = np.array(rows)[batch].max(axis=0)
        return len(batch) * first <= 25 and len(batch) * regime.padded_length(second) <= 60

    indices = list(range(len(rows)))
    batches = list(
        TokenBudgetBatchSampler(indices, rows, (25, 60), regime=[NativeLength(), regime])
    )
    assert all(map(fits, batches))
    assert len(batches) == min(len(split) for split in partitions(indices) if all(map(fits, split)))


@pytest.mark.parametrize("pool_size", [None, 170])
def test_several_fields_at_a_larger_size(pool_size):
    fields = np.random.RandomState(0).rand(2000, 2) * [10, 30]
    batches = list(TokenBudgetBatchSampler(range(2000), fields, (100, 300), pool_size=pool_size))
    assert sorted(flat(batches)) == list(range(2000))
    assert all((len(batch) * fields[batch].max(axis=0) <= [100, 300]).all() for batch in batches)
    assert all(len({index // (pool_size or 2000) for index in batch}) == 1 for batch in batches)


def test_the_limit_is_exact_for_floats():
    for tenths in range(1, 40):
        for length in (0.1, 0.07, 1 / 30, np.float32(0.1)):
            limit, length = tenths / 10 + 0.1, float(length)
            size = max(map(len, TokenBudgetBatchSampler(range(150), [length] * 150, limit)))
            assert size * length <= limit < (size + 1) * length


@both
@given(length_lists(60), st.integers(1, 20))
def test_each_pool_is_batched_alone(kind, lengths, pool_size):
    indices = range(len(lengths))
    pooled = kind(indices, lengths, 30, pool_size=pool_size, shuffle=False)
    apart = [kind(pool, lengths, 30, shuffle=False) for pool in chunks(indices, pool_size)]
    assert list(pooled) == flat(apart)


@given(st.lists(st.integers(1, 200), min_size=1, max_size=300), st.integers(1, 6))
def test_k_tiers_give_at_most_k_plus_one_shapes(lengths, count):
    regime = TieredLength.fit(lengths, count)
    batches = TokenBudgetBatchSampler(ShuffledSampler(len(lengths)), lengths, 700, regime=regime)
    shapes = {(len(b), regime.padded_length(max(lengths[i] for i in b))) for b in batches}
    assert len(shapes) <= count + 1


def test_padding_counts_and_the_budget_is_no_average():
    assert len(TokenBudgetBatchSampler(range(4), [2, 2, 2, 6], 12)) == 2
    assert len(TokenBudgetBatchSampler(range(5), [6] * 5, 10)) == 5


@both
def test_oversize(kind):
    with pytest.raises(ValueError, match="index 1 has length 11"):
        kind(range(3), [3, 11, 10], 10)
    with pytest.raises(ValueError, match="index 1 has length 11"):
        kind(ShuffledSampler(3), [3, 11, 10], 10)
    assert sorted(kind([0, 2], [3, 11, 10], 10)) == [[0], [2]]  # a subset may leave it out
    assert sorted(kind(range(4), [0, 11, 0, 12], 10, oversize="alone")) == [[0, 2], [1], [3]]
    with pytest.warns(UserWarning, match="skipping 2 samples") as caught:
        sampler = kind(range(4), [3, 11, 10, 12], 10, oversize="skip")
    assert sorted(sampler) == sorted(sampler) == [[0], [2]]
    assert [warning.filename for warning in caught] == [__file__]


def test_oversize_counts_the_regime():
    with pytest.raises(ValueError, match=r"length 9 \(16 when padded\)"):
        TokenBudgetBatchSampler(range(1), [9], 10, regime=NativeLength(8))
    tiers = TieredLength([4, 8])
    with pytest.warns(UserWarning, match="skipping 1"):
        assert list(
            TokenBudgetBatchSampler(range(2), [3, 50], 16, regime=tiers, oversize="skip")
        ) == [[0]]
    assert list(TokenBudgetBatchSampler([0], [3, 12], 16, regime=tiers)) == [[0]]
    with pytest.raises(ValueError, match="index 1 has length 50, over max_tokens"):
        TokenBudgetBatchSampler(range(2), [3, 50], 16, regime=tiers)
    with pytest.raises(ValueError, match="index 1 has length 12, beyond the last tier"):
        TokenBudgetBatchSampler(range(2), [3, 12], 16, regime=tiers, oversize="skip")


@both
def test_the_count_is_constant_with_a_whole_pool_or_num_batches(kind):
    lengths = some_lengths(200)

    def epochs(**options):
        sampler = kind(ShuffledSampler(200), lengths, 50, **options)
        return [at_epoch(sampler, epoch) for epoch in range(8)]

    assert len(set(map(len, epochs()))) == 1
    assert len(set(map(len, epochs(pool_size=20)))) > 1
    for count in (70, 200):
        for batches in epochs(pool_size=20, num_batches=count):
            assert len(batches) == count
            assert sorted(flat(batches)) == list(range(200))
            assert all(lengths[batch].sum() <= 50 for batch in batches)
            assert (
                kind is PackingBatchSampler or max(padded_size([b], lengths) for b in batches) <= 50
            )
    with pytest.raises(ValueError, match="num_batches=10, but this epoch needs"):
        epochs(num_batches=10)
    with pytest.raises(ValueError, match="only 200 samples"):
        epochs(num_batches=201)


def test_copies_of_an_index_do_not_sort_into_one_batch():
    lengths = 1 + np.random.RandomState(0).rand(4000)
    stream = list(range(4000)) * 4
    assert all(len(set(b)) == len(b) for b in TokenBudgetBatchSampler(stream, lengths, 16))
    with pytest.warns(UserWarning, match="apart='copies'"):
        batches = list(TokenBudgetBatchSampler(stream, lengths, 16, pool_size=16_000))
    assert any(len(set(b)) < len(b) for b in batches)


def test_one_repeated_index_does_not_shrink_the_pools():
    lengths = np.random.RandomState(0).lognormal(4.9, 0.35, 20_000).astype(int)
    once, repeated = (
        TokenBudgetBatchSampler([*range(20_000), *more], lengths, 2000) for more in ([], [4])
    )
    assert len(repeated) <= len(once) + 1


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1], {"max_tokens": 0}, "above zero"),
        ([1], {"max_tokens": float("nan")}, "above zero"),
        ([[1, 2]], {"max_tokens": 5}, "each of the 2 fields"),
        ([[1, 2]], {"max_tokens": (5, 5), "regime": [NativeLength()]}, "1 entries"),
        ([1], {"max_tokens": 5, "regime": FixedLength()}, "time_dim"),
        ([1], {"max_tokens": 5, "oversize": "crop"}, "oversize"),
        ([1], {"max_tokens": 5, "pool_size": 0}, "pool_size"),
    ],
)
def test_bad_settings_are_named(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        TokenBudgetBatchSampler(range(1), lengths, **options)


def test_a_batch_may_reach_a_float_limit_whose_quotient_rounds_down():
    assert 3 * 0.35 / 0.35 < 3
    assert len(TokenBudgetBatchSampler(range(3), [0.35] * 3, max_tokens=3 * 0.35)) == 1
