"""`cost`, `max_cost` and packs of several fields."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import omniloader as ol
from tests.helpers import flat, length_lists, partitions, some_lengths

pairs = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=60)


def attention(lengths):
    return lengths + lengths**2 / 8


def area(lengths):
    return lengths[:, 0] * lengths[:, 1]


def cost_of(policy, lengths):
    cost = policy.cost or (lambda n: n)
    if policy.packed:
        return cost(lengths).sum()
    return len(lengths) * cost(lengths.max(axis=0, keepdims=True))[0]


def batches_of(policy, lengths):
    batches = list(ol.PlannedBatchSampler(ol.ShuffledSampler(len(lengths)), lengths, policy))
    assert sorted(flat(batches)) == list(range(len(lengths)))
    return batches


@given(length_lists(7), st.integers(70, 200), st.sampled_from([None, 45]))
def test_a_cost_budget_makes_the_brute_force_fewest_batches(lengths, max_cost, max_tokens):
    def fits(batch):
        within = len(batch) * lengths[batch].max() <= (max_tokens or np.inf)
        return within and cost_of(policy, lengths[batch]) <= max_cost

    lengths, policy = np.array(lengths), ol.Budget(max_tokens, cost=attention, max_cost=max_cost)
    batches = batches_of(policy, lengths)
    assert all(map(fits, batches))
    every = partitions(list(range(len(lengths))))
    assert len(batches) == min(len(each) for each in every if all(map(fits, each)))


@given(pairs, st.integers(400, 2000))
def test_a_transducers_budget_beats_a_greedy_cut_after_any_plain_sort(lengths, max_cost):
    def greedy(keys):
        batches = [[]]
        for index in np.argsort(keys, kind="stable"):
            if cost_of(policy, lengths[[*batches[-1], index]]) > max_cost:
                batches.append([])
            batches[-1].append(index)
        return len(batches)

    lengths, policy = np.array(lengths), ol.Budget(cost=area, max_cost=max_cost)
    batches = list(ol.PlannedBatchSampler(range(len(lengths)), lengths, policy))
    assert sorted(flat(batches)) == list(range(len(lengths)))
    assert all(cost_of(policy, lengths[batch]) <= max_cost for batch in batches)
    assert len(batches) <= min(map(greedy, [*lengths.T, area(lengths)]))


@given(pairs, st.sampled_from([None, 3]), st.sampled_from([None, 500]), st.sampled_from([1, 4]))
def test_packs_keep_every_limit(lengths, max_batch_size, max_cost, multiple):
    policy = ol.Packs(
        (50, 30),
        max_batch_size=max_batch_size,
        cost=area,
        max_cost=max_cost,
        regime=ol.NativeLength(multiple),
    )
    room = np.array(lengths) + -np.array(lengths) % multiple
    for batch in batches_of(policy, lengths):
        assert (room[batch].sum(axis=0) <= (50, 30)).all()
        assert len(batch) <= (max_batch_size or 60)
        assert area(room[batch]).sum() <= (max_cost or np.inf)


def test_packs_of_two_fields_come_close_to_the_bound():
    lengths = np.column_stack([some_lengths(3000, 0, 200), some_lengths(3000, 1, 50)])
    bound = (lengths.sum(axis=0) / (2000, 500)).max()
    assert len(batches_of(ol.Packs((2000, 500)), lengths)) <= 1.03 * bound


def test_a_pack_counts_each_samples_rounding():
    def count(capacity):
        return len(ol.PackingBatchSampler(range(2), [3, 6], capacity, regime=ol.NativeLength(4)))

    assert (count(12), count(11)) == (1, 2)


@pytest.mark.parametrize("kind", [ol.Packs, ol.Budget])
def test_balancing_and_costliest_use_the_cost(kind):
    lengths, policy = some_lengths(400, longest=60), kind(64, cost=attention)
    inner = ol.PlannedBatchSampler(range(400), lengths, policy)
    ranks = [ol.DistributedBatchSampler(inner, 4, rank) for rank in range(4)]
    worst = ranks[0].costliest()[0]
    costs = np.array([[cost_of(policy, lengths[batch]) for batch in rank] for rank in ranks])
    assert costs.max(axis=0).sum() == np.sort(costs.ravel())[3::4].sum()
    assert cost_of(policy, lengths[worst]) == costs[0].max()


def test_a_cost_gets_wide_numbers():
    lengths = np.full(4, 200, np.uint8)
    assert len(batches_of(ol.Budget(cost=np.square, max_cost=80_000), lengths)) == 2


@pytest.mark.parametrize("kind", [ol.Budget, ol.Packs, ol.Buckets])
@pytest.mark.parametrize(
    ("lengths", "cost", "message"),
    [
        ([1, 2, 3], lambda n: n - 2, "is -1 for length 1"),
        ([1, 2, 3], lambda n: n * np.inf, "is inf for length 1"),
        ([1, 2, 3], lambda n: n.sum(), "one number for each sample"),
        ([1, 2, 3], lambda n: 6 / n, "falls from 6.0 for length 1 to 3.0 for length 2"),
        ([[1, 5], [2, 6], [3, 4]], lambda n: n, r"returned shape \(3, 2\)"),
        ([[1, 5], [2, 6], [3, 4]], lambda n: n[:, 0] / n[:, 1], "never fall"),
    ],
)
def test_a_bad_cost_fails_at_construction(kind, lengths, cost, message):
    policy = kind(2, cost=cost) if kind is ol.Buckets else kind(cost=cost, max_cost=99)
    with pytest.raises(ValueError, match=message):
        ol.PlannedBatchSampler(range(3), lengths, policy)


def test_a_sample_over_max_cost_is_oversize():
    with pytest.raises(ValueError, match="index 1 has length 11, over max_cost=100"):
        ol.TokenBudgetBatchSampler(range(2), [10, 11], cost=np.square, max_cost=100)


def test_a_cost_chooses_the_splits_that_even_the_last_step():
    lengths = np.array([90, 10] * 4 + [5] * 20)  # splitting the costliest would peel off the tens
    inner = ol.PlannedBatchSampler(range(28), lengths, ol.Packs(100, cost=np.square))
    steps = zip(*(ol.DistributedBatchSampler(inner, 4, rank) for rank in range(4)), strict=True)
    assert sorted([len(pack) for pack in step] for step in steps) == [[2] * 4, [5] * 4]


def test_a_loose_second_limit_costs_no_packs():
    lengths = some_lengths(500, longest=90)
    plain, limited = (
        ol.PackingBatchSampler(range(500), lengths, 100, max_batch_size=most) for most in (None, 99)
    )
    assert len(limited) == len(plain)
