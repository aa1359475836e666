"""`cut_step` and `balance`: one step's samples, in micro-batches for every rank."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import omniloader as ol
from omniloader._core.balancing import cut_step
from omniloader._core.planner import Planner
from omniloader._core.rules import Keys, Rules
from tests.helpers import flat, length_lists
from tests.sampling.test_costs import area, attention, cost_of


class Fours(ol.Policy):
    def cut(self, lengths):
        return np.argsort(lengths), np.append(np.arange(0, len(lengths), 4), len(lengths))


def second_field(lengths):
    return np.column_stack([lengths, lengths[::-1]])


def padded(lengths):
    return len(lengths) * lengths.max(axis=0)


# A policy, the lengths that it takes, and whether a batch of those is within its limits.
CASES = [
    (ol.Packs(80), np.copy, lambda n: n.sum() <= 80 + 1e-9),
    (
        ol.Packs(80, cost=attention, max_batch_size=5),
        np.copy,
        lambda n: n.sum() < 80.001 and len(n) <= 5,
    ),
    (ol.Packs((80, 90)), second_field, lambda n: (n.sum(axis=0) < (80.001, 90.001)).all()),
    (ol.Budget(80), np.copy, lambda n: padded(n) <= 80),
    (ol.Budget(80, regime=ol.NativeLength(10)), np.copy, lambda n: padded(np.ceil(n / 10)) <= 8),
    (ol.Budget(cost=attention, max_cost=280), np.copy, lambda n: padded(attention(n)) <= 280),
    (
        ol.Budget(cost=area, max_cost=1600),
        second_field,
        lambda n: padded(n).prod() <= 1600.1 * len(n),
    ),
    (ol.Buckets(4), np.copy, lambda n: len(n) <= 4),
    (ol.Buckets(4), second_field, lambda n: len(n) <= 4),
    (Fours(), np.copy, lambda n: len(n) <= 4),
]


def checked_cut(planner, indices, ranks, fits):
    shares = cut_step(planner, indices, ranks)
    assert (len(shares), len({len(share) for share in shares})) == (ranks, 1)
    assert sorted(flat(flat(shares))) == sorted(indices)
    batches = [batch for batch in flat(shares) if len(batch)]
    assert all(fits(planner.lengths[batch]) for batch in batches)
    return batches, len(batches) < len(flat(shares))


@settings(max_examples=400)
@given(length_lists(70), st.integers(1, 7), st.sampled_from(CASES), st.integers(0, 9))
def test_ranks_get_equally_many_batches_within_the_limits(lengths, ranks, case, seed):
    policy, fields, fits = case
    indices = np.random.RandomState(seed).randint(len(lengths), size=len(lengths))  # with copies
    planner = Planner(fields(np.array(lengths)), policy)
    batches, has_empty = checked_cut(planner, indices, ranks, fits)
    assert not has_empty or len(batches) == len(indices)


@settings(max_examples=200)
@given(length_lists(50), st.integers(1, 4), st.sampled_from(CASES), st.sets(st.integers(0, 2)))
def test_rules_hold_in_every_batch(lengths, ranks, case, chosen):
    policy, fields, fits = case
    indices = np.arange(len(lengths))
    keys = [indices // 2 % 3, indices // 2, indices % 5]
    rules = Rules(*(Keys(each) if at in chosen else None for at, each in enumerate(keys)))
    planner = Planner(fields(np.array(lengths)), policy, rules=rules)
    for batch in checked_cut(planner, indices, ranks, fits)[0]:
        assert not rules.group_by or len(set(keys[0][batch])) == 1
        assert not rules.apart or len(set(keys[2][batch])) == len(batch)
        if rules.together:
            pairs = dict.fromkeys(keys[1][batch])
            assert list(batch) == flat(indices[keys[1] == pair] for pair in pairs)


@pytest.mark.parametrize("kind", [ol.Budget, ol.Packs])
def test_a_slot_without_a_sample_is_empty_and_an_oversize_sample_is_alone(kind):
    shares = cut_step(Planner(np.full(5, 10), kind(10)), np.arange(5), 4)
    assert sorted([len(batch) for batch in share] for share in shares) == [[1, 0]] * 3 + [[1, 1]]
    planner = Planner(np.array([30, 0, 0, 1]), kind(10, oversize="alone"))
    assert [0] in [batch.tolist() for batch in cut_step(planner, np.arange(4), 1)[0]]


def totals(shares, policy, lengths):
    return [sum(cost_of(policy, lengths[batch]) for batch in share) for share in shares]


@pytest.mark.parametrize(
    ("kind", "size", "ranks", "means", "most_waste"),
    [
        (ol.Budget, 256, 8, 16, 0.06),
        (ol.Budget, 1024, 7, 16, 0.025),
        (ol.Budget, 32, 1, 8, 0.12),
        (ol.Budget, 256, 8, 200, 0.22),  # one batch a rank, whose size alone can even them out
        (ol.Packs, 256, 8, 16, 0.001),
    ],
)
def test_steps_waste_little(kind, size, ranks, means, most_waste):
    steps = np.random.RandomState(0).lognormal(5, 0.7, (20, size)).clip(1, 1000).astype(int)
    policy = kind(means * steps.mean())
    spent = sum(max(totals(ol.balance(step, ranks, policy), policy, step)) for step in steps)
    assert 1 - steps.sum() / (ranks * spent) <= most_waste


@pytest.mark.parametrize("rules", [Rules(), Rules(apart=Keys())])
def test_another_batch_must_save_more_than_its_overhead(rules):
    def count(max_tokens):  # a second batch saves 15 * 40 tokens
        planner = Planner(np.array([10] * 8 + [50] + [10] * 7), ol.Budget(max_tokens), rules=rules)
        return len(cut_step(planner, np.arange(16), 1)[0])

    assert (count(4000), count(6000)) == (2, 1)


@pytest.mark.parametrize("kind", [ol.Budget, ol.Packs])
def test_memory_grows_with_the_step_alone(kind):
    def peak(size):
        tracemalloc.start()
        cut_step(planner, np.arange(size), 8)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    planner = Planner(np.random.RandomState(0).randint(1, 500, 2_000_000), kind(4096))
    assert peak(10_000) < min(12 * peak(1000), 8e6)


@settings(max_examples=50)
@given(st.lists(st.integers(1, 20), min_size=4, max_size=9))
def test_balance_comes_close_to_the_brute_force_best(lengths):
    lengths, policy = np.array(lengths), ol.Packs(999)
    splits = np.array(list(product([0, 1], repeat=len(lengths)))) @ lengths
    best = np.maximum(splits, lengths.sum() - splits).min()
    assert max(totals(ol.balance(lengths, 2, policy), policy, lengths)) <= 1.1 * best


@pytest.mark.parametrize("policy", [ol.Packs(8192, cost=attention), ol.Budget(8192), ol.Buckets(8)])
def test_balance_evens_out_rollouts(policy):
    lengths = np.random.RandomState(0).lognormal(6, 0.8, 512).astype(int).clip(1, 4096)
    costs = totals(ol.balance(lengths, 8, policy), policy, lengths)
    assert max(costs) <= 1.01 * np.mean(costs)


def test_balance_under_a_budget_is_even_and_pads_little():
    policy = ol.Budget(16_384, cost=lambda n: n + n**2 / 24576)
    for lengths in (
        np.random.RandomState(0).lognormal(6.5, 0.8, (20, 512)).clip(1, 8192).astype(int)
    ):
        shares = ol.balance(lengths, 8, policy)
        costs = totals(shares, policy, lengths)
        assert max(costs) <= 1.015 * np.mean(costs)
        assert max(costs) <= 1.07 * policy.cost(lengths).sum() / 8
        assert all(len(batch) * lengths[batch].max() <= 16_384 for batch in flat(shares))


def test_balance_refuses_what_it_cannot_share():
    assert ol.balance([], 2, ol.Packs(8)) == [[], []]
    with pytest.raises(ValueError, match="3 samples are too few"):
        ol.balance([8, 8, 8], 2, ol.Packs(8))
    with pytest.raises(ValueError, match="index 1 has length 9"):
        ol.balance([8, 9], 2, ol.Packs(8))
    with pytest.raises(ValueError, match="drop_last"):
        ol.balance([8, 8], 2, ol.Buckets(1, drop_last=True))
    with pytest.warns(UserWarning, match="skipping 1 samples"):
        assert ol.balance([8, 9, 8], 2, ol.Packs(8, oversize="skip")) == [[[0]], [[2]]]


def test_balance_can_give_each_rank_a_single_sample():
    assert sorted(ol.balance([3, 4], 2, ol.Budget(8))) == [[[0]], [[1]]]
