import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omniloader import PackingBatchSampler, ShuffledSampler
from tests.helpers import at_epoch, flat, length_lists


def best_fit_decreasing(lengths, capacity):
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [load for load in loads if load + length <= capacity]
        if fitting:
            loads[loads.index(max(fitting))] += length
        else:
            loads.append(length)
    return len(loads)


def checked_count(lengths, capacity):
    packs = list(PackingBatchSampler(ShuffledSampler(len(lengths)), lengths, capacity))
    assert sorted(flat(packs)) == list(range(len(lengths)))
    assert all(np.cumsum([lengths[index] for index in pack])[-1] <= capacity for pack in packs)
    return len(packs)


@given(length_lists(120), st.integers(20, 90) | st.just(20.5))
def test_never_over_capacity_nor_worse_than_best_fit(lengths, capacity):
    assert checked_count(lengths, capacity) <= best_fit_decreasing(lengths, capacity)


@pytest.mark.parametrize("seed", range(3))
def test_exact_filling_reaches_the_lower_bound_where_best_fit_does_not(seed):
    lengths = (
        np.random.RandomState(seed).lognormal(4.9, 0.35, 3000).clip(40, 430).astype(int).tolist()
    )
    bound = -(-sum(lengths) // 600)
    assert checked_count(lengths, 600) == bound < best_fit_decreasing(lengths, 600)


def test_a_search_that_runs_out_of_work_is_finished_by_best_fit():
    lengths = np.random.RandomState(0).randint(20_000, 70_000, 1500).tolist()
    assert checked_count(lengths, 131_072) <= best_fit_decreasing(lengths, 131_072)


def test_capacity_edge():
    assert [checked_count([4] * 12, capacity) for capacity in (15, 16, 17)] == [4, 3, 3]


def test_equal_lengths_change_packs_between_epochs():
    sampler = PackingBatchSampler(ShuffledSampler(64), [1, 2, 3, 4] * 16, 10)
    first, second = (set(map(frozenset, at_epoch(sampler, epoch))) for epoch in (0, 1))
    assert first != second


def test_each_field_needs_a_limit():
    with pytest.raises(ValueError, match="one limit for each of the 2 fields"):
        PackingBatchSampler(range(1), [[1, 2]], 5)
