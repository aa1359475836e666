"""`group_by`, `together` and `apart`, alone and combined, under every policy and ranks."""

import warnings
from collections import Counter
from itertools import groupby, islice, pairwise

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import omniloader as ol
from tests.helpers import flat, padded_size, partitions, some_lengths, spread_copies_in


class Fours(ol.Policy):
    def cut(self, lengths):
        order = np.argsort(lengths.reshape(len(lengths), -1).sum(axis=1), kind="stable")
        return order, [*range(0, len(lengths), 4), len(lengths)]


def area(lengths):
    return lengths[:, 0] * lengths[:, 1]


# Each policy, and whether it allows a batch of these lengths. Three samples always fit.
ONE_FIELD = [
    (ol.Buckets(4), lambda n: len(n) <= 4),
    (ol.Buckets(5), lambda n: len(n) <= 5),
    (ol.Budget(60), lambda n: len(n) * n.max() <= 60),
    (ol.Budget(cost=np.square, max_cost=1200), lambda n: len(n) * n.max() ** 2 <= 1200),
    (ol.Packs(60), lambda n: n.sum() <= 60),
    (
        ol.Packs(72, max_batch_size=5, regime=ol.NativeLength(8)),
        lambda n: len(n) <= 5 and (n + -n % 8).sum() <= 72,
    ),
    (Fours(), lambda n: len(n) <= 4),
]
TWO_FIELDS = [
    (ol.Buckets(4), lambda n: len(n) <= 4),
    (ol.Budget((60, 70)), lambda n: (len(n) * n.max(axis=0) <= (60, 70)).all()),
    (ol.Budget(cost=area, max_cost=1200), lambda n: len(n) * n.max(axis=0).prod() <= 1200),
    (ol.Packs((60, 70)), lambda n: (n.sum(axis=0) <= (60, 70)).all()),
]


@st.composite
def cases(draw, most=40):
    """Lengths, a policy, its test, and rules that do not contradict each other."""
    random = np.random.RandomState(draw(st.integers(0, 10**6)))
    size, is_plain = draw(st.integers(1, most)), draw(st.booleans())
    policy, fits = draw(st.sampled_from(ONE_FIELD if is_plain else TWO_FIELDS))
    units = np.repeat(np.arange(size), random.randint(1, 4, size))[:size]
    keys = {"together": units, "group_by": random.randint(3, size=size)[units]}
    keys["apart"] = (random.randint(9, size=size)[units] + np.arange(size)) % draw(
        st.integers(3, 12)
    )
    names = draw(st.sets(st.sampled_from(sorted(keys)), min_size=1))
    order = random.permutation(size)
    lengths = random.randint(1, 21, size if is_plain else (size, 2))
    return lengths, policy, fits, {name: keys[name][order] for name in names}


def keeps(rules, batch):
    keys = {name: each[batch].tolist() for name, each in rules.items()}
    runs = [key for key, _ in groupby(keys.get("together", []))]
    return (
        len(set(keys.get("group_by", []))) <= 1
        and len(set(keys.get("apart", batch))) == len(batch)
        and len(set(runs)) == len(runs)
        and all(a < b for a, b in pairwise(batch) if runs and len({*rules["together"][[a, b]]}) < 2)
        and all(keys["together"].count(key) == (rules["together"] == key).sum() for key in runs)
    )


def check(batches, lengths, fits, rules):
    assert sorted(flat(batches)) == list(range(len(lengths)))
    assert all(fits(lengths[batch]) and keeps(rules, batch) for batch in batches)


@settings(max_examples=400)
@given(cases(), st.sampled_from([None, 20]), st.sampled_from([None, 13]))
def test_rules_hold_under_every_policy(case, pool_size, window):
    lengths, policy, fits, rules = case
    window = None if "together" in rules else window
    stream = ol.ShuffledSampler(len(lengths))
    sampler = ol.PlannedBatchSampler(
        stream, lengths, policy, pool_size=pool_size, window=window, **rules
    )
    count, batches = len(sampler), list(sampler)
    check(batches, lengths, fits, rules)
    assert count == len(batches)


@settings(max_examples=120)
@given(cases(most=60), st.integers(2, 3), st.booleans(), st.booleans())
def test_rules_survive_ranks_and_resuming(case, world_size, same_group, replan):
    lengths, policy, fits, rules = case
    same_group = same_group and "group_by" in rules

    def world(size, **options):
        inner = ol.PlannedBatchSampler(
            ol.ShuffledSampler(len(lengths)), lengths, policy, **rules, **options
        )
        return [
            ol.DistributedBatchSampler(inner, size, r, same_group=same_group) for r in range(size)
        ]

    ranks = world(world_size)
    with warnings.catch_warnings(record=True) as told:
        warnings.filterwarnings("always", ".*served twice")
        steps = list(zip(*ranks, strict=True))
    repeats = next((int(str(w.message).split()[0]) for w in told if "twice" in str(w.message)), 0)
    once = [list(map(list, dict.fromkeys(map(tuple, step)))) for step in steps]
    assert len(flat(steps)) - len(flat(once)) == repeats
    check(flat(once), lengths, fits, rules)
    assert not same_group or all(len({*rules["group_by"][flat(step)]}) == 1 for step in steps)

    assume(len(steps) > 1)
    ranks[0].set_epoch(0)
    next(iter(ranks[0]))
    (alone,) = world(1, pool_size=20 if replan else None)
    alone.load_state_dict(ranks[0].state_dict(), replan=replan)
    check([*once[0], *alone], lengths, fits, rules)


@settings(max_examples=150)
@given(cases(most=7))
def test_the_count_is_close_to_the_brute_force_fewest(case):
    lengths, policy, fits, rules = case
    assume(not isinstance(policy, Fours) and not {"together", "apart"} <= set(rules))
    together = rules.get("together", np.arange(len(lengths)))
    fewest = min(
        len(batches)
        for batches in partitions(sorted(range(len(lengths)), key=together.__getitem__))
        if all(fits(lengths[batch]) and keeps(rules, batch) for batch in batches)
    )
    count = len(ol.PlannedBatchSampler(range(len(lengths)), lengths, policy, **rules))
    is_exact = set(rules) == {"group_by"} and lengths.ndim == 1 and not policy.packed
    assert fewest <= count <= fewest + (not is_exact)


def test_copies_stay_apart():
    indices = [0, 0, 0, 1, 2, 3, 4, 5, 6]
    batches = list(ol.LengthBucketBatchSampler(indices, range(7), 3, apart="copies"))
    assert [(len(batch), batch.count(0)) for batch in batches] == [(3, 1)] * 3


def test_chosen_comes_before_rejected_as_in_the_dataset():
    pairs = np.arange(40) // 2
    sampler = ol.LengthBucketBatchSampler(
        ol.ShuffledSampler(40), some_lengths(40), 4, together=pairs
    )
    assert {index % 2 for batch in sampler for index in batch[::2]} == {0}


def spreading(sampler):
    spread_copies_in(sampler)
    return sampler


@settings(max_examples=100)
@given(cases(), st.sampled_from([None, 20]), st.integers(1, 4), st.booleans())
def test_spreading_copies_keeps_the_limits_and_the_count(case, pool_size, repeats, grouped):
    lengths, policy, fits, _ = case
    stream = np.random.RandomState(0).zipf(1.5, repeats * len(lengths)) % len(lengths)
    groups = np.arange(len(lengths)) % 2 if grouped else None

    def build(stream):
        return ol.PlannedBatchSampler(stream, lengths, policy, pool_size=pool_size, group_by=groups)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "copies of an oversampled")
        plain = list(build(stream))
    batches = list(spreading(build(stream)))
    assert sorted(flat(batches)) == sorted(stream)
    assert all(fits(lengths[b]) and (not grouped or len({*groups[b]}) == 1) for b in batches)
    assert len(batches) <= 1.25 * len(plain)
    assert list(map(len, batches)).count(1) <= list(map(len, plain)).count(1) + len(plain) // 100
    if isinstance(policy, ol.Buckets):
        assert sorted(map(len, batches)) == sorted(map(len, plain))
    once = range(len(lengths))
    assert list(spreading(build(once))) == list(build(once))


@pytest.mark.parametrize("policy", [ol.Buckets(16), ol.Budget(1000), ol.Packs(1000), Fours()])
def test_spreading_parts_the_copies_of_a_mix(policy):
    def build():
        mix = ol.OmniSampler(ol.TemperatureStrategy([3000, 60], 3))
        return spreading(ol.PlannedBatchSampler(mix, some_lengths(3060, longest=100), policy))

    batches, saving, loading = list(build()), build(), build()
    assert sum(len(batch) - len(set(batch)) for batch in batches) <= 5
    list(islice(saving, 3))
    loading.load_state_dict(saving.state_dict())
    assert list(loading) == batches[3:]


@pytest.mark.parametrize("length", [1, 10, 20])
def test_a_very_common_index_is_spread_evenly_over_full_batches(length):
    stream, lengths = [0] * 200 + list(range(1, 601)), [length, *some_lengths(600)]
    batches = list(spreading(ol.LengthBucketBatchSampler(stream, lengths, 8)))
    assert {len(batch) for batch in batches} == {8}
    assert sum(batch.count(0) == 2 for batch in batches) >= 90


def test_copies_that_crowd_are_warned_of_once_and_random_meetings_are_not():
    def sampler(multiplier, **options):
        mix = ol.OmniSampler(ol.TemperatureStrategy([3000, 60], 3))
        lengths = np.random.RandomState(0).rand(3060)
        return ol.LengthBucketBatchSampler(mix, lengths, 16, multiplier, **options)

    crowded = sampler(100)
    with pytest.warns(UserWarning, match="apart='copies'"):
        list(crowded)
    crowded.set_epoch(1)
    list(crowded), list(sampler(1))
    apart = list(sampler(100, apart="copies"))
    assert all(len(set(batch)) == len(batch) for batch in apart)
    assert len(apart) <= 1.02 * len(crowded)


@pytest.mark.parametrize("shuffle", [True, False])
def test_copies_that_crowd_are_found_in_a_large_epoch(shuffle):
    # Only the longest samples repeat, so they fill the last batches of the sorted epoch.
    stream = np.append(np.arange(200_000), np.tile(np.arange(199_000, 200_000), 3))
    sampler = ol.LengthBucketBatchSampler(stream, range(200_000), 16, None, shuffle=shuffle)
    with pytest.warns(UserWarning, match="apart='copies'"):
        next(iter(sampler))


@pytest.mark.parametrize("policy", [ol.Buckets(16), ol.Budget(80), ol.Packs(80)], ids=repr)
def test_a_key_that_leaves_many_samples_alone_is_named(policy):
    labels = ["common"] * 400 + [str(i % 100) for i in range(200)]
    sampler = ol.PlannedBatchSampler(ol.ShuffledSampler(600), [5] * 600, policy, apart=labels)
    with pytest.warns(UserWarning, match="apart key 'common' is too common"):
        assert sorted(flat(sampler)) == list(range(600))


@pytest.mark.filterwarnings("ignore:many batches hold only one sample")
@pytest.mark.parametrize("share", [0.1, 0.2, 0.6])
def test_a_common_key_costs_few_packs_beyond_the_bound(share):
    lengths, random = some_lengths(3000, longest=100), np.random.RandomState(1)
    labels = np.where(random.rand(3000) < share, 0, random.randint(1, 200, 3000))
    packs = list(ol.PackingBatchSampler(ol.ShuffledSampler(3000), lengths, 400, apart=labels))
    check(packs, lengths, lambda n: n.sum() <= 400, {"apart": labels})
    assert len(packs) <= 1.02 * max(np.sum(labels == 0), lengths.sum() / 400)


def test_samples_that_fill_a_batch_alone_are_not_blamed_on_their_key():
    lengths, labels = [80] * 50 + [5] * 32, [0] * 50 + list(range(1, 33))
    sampler = ol.TokenBudgetBatchSampler(ol.ShuffledSampler(82), lengths, 80, apart=labels)
    assert Counter(map(len, sampler)) == {1: 50, 16: 2}


def test_apart_still_saves_most_of_the_padding():
    lengths, labels = some_lengths(3000, longest=200), some_lengths(3000, 1, longest=77)

    def padded(multiplier, **options):
        stream = ol.ShuffledSampler(3000)
        return padded_size(
            ol.LengthBucketBatchSampler(stream, lengths, 16, multiplier, **options), lengths
        )

    assert padded(1) - padded(100, apart=labels) > 0.9 * (padded(1) - padded(100))


@pytest.mark.parametrize(
    "kind",
    [
        list,
        np.array,
        lambda keys: torch.tensor(list(map(ord, keys))),
        lambda keys: [-ord(k) * 10**12 for k in keys],
    ],
)
def test_sources_do_not_share_a_batch(kind):
    sources = list("ababababa")
    batches = list(ol.LengthBucketBatchSampler(range(9), [1] * 9, 2, group_by=kind(sources)))
    assert Counter("".join(sources[i] for i in batch) for batch in batches) == {
        "aa": 2,
        "bb": 2,
        "a": 1,
    }


def test_drop_last_leaves_whole_batches_of_each_group():
    sampler = ol.LengthBucketBatchSampler(
        range(9), [1] * 9, 2, drop_last=True, group_by=list("aaaaabbbc"), shuffle=False
    )
    assert list(sampler) == [[0, 1], [2, 3], [5, 6]]


def test_num_batches_never_splits_a_group():
    def build(count):
        return ol.PackingBatchSampler(
            range(12), [1] * 12, 12, together=np.arange(12) // 3, num_batches=count
        )

    assert sorted(build(4)) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]
    with pytest.raises(ValueError, match="num_batches=5"):
        len(build(5))


@pytest.mark.parametrize("policy", [policy for policy, _ in ONE_FIELD])
def test_a_group_over_the_limit_is_named(policy):
    with pytest.raises(ValueError, match="6 samples with together key 'long'"):
        len(ol.PlannedBatchSampler(range(7), [20] * 7, policy, together=["short", *["long"] * 6]))


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"group_by": [0, 1]}, ValueError, "group_by has 2 keys, but lengths has 3"),
        ({"apart": [0.5, 1, 2]}, TypeError, r"apart\[0\] is 0.5"),
        ({"together": ["a", None, "b"]}, TypeError, r"together\[1\] is None"),
        ({"group_by": "copies"}, TypeError, "got the string"),
        ({"group_by": len}, TypeError, "list or an array"),
        ({"together": list("aab"), "group_by": list("xyy")}, ValueError, "key 'a'.*'x' and 'y'"),
        ({"together": list("aab"), "apart": [7, 7, 7]}, ValueError, "key 'a'.*apart key 7"),
    ],
)
def test_bad_keys_are_named(rules, error, message):
    with pytest.raises(error, match=message):
        len(ol.LengthBucketBatchSampler(range(3), [1, 2, 3], 2, **rules))


@pytest.mark.parametrize(
    ("rules", "options", "message"),
    [
        ({}, {"same_group": True}, "without group_by"),
        ({"group_by": list("aab")}, {"same_group": True, "tail": "uneven"}, "whole steps"),
        ({"group_by": list("aab")}, {"concatenate": True}, "against group_by"),
        ({"apart": list("aab")}, {"concatenate": True}, "against apart"),
    ],
)
def test_steps_that_would_break_a_rule_are_refused(rules, options, message):
    inner = ol.LengthBucketBatchSampler(range(3), [1, 2, 3], 2, **rules)
    with pytest.raises(ValueError, match=message):
        len(ol.DistributedBatchSampler(inner, 2, 0, **options))


def test_a_key_too_rare_for_a_step_is_repeated_in_its_own():
    inner = ol.LengthBucketBatchSampler(range(3), [1, 2, 3], 2, group_by=list("aab"))
    with pytest.warns(UserWarning, match="served twice"):
        shares = [list(ol.DistributedBatchSampler(inner, 2, r, same_group=True)) for r in (0, 1)]
    assert [sorted(step) for step in zip(*shares, strict=True)] == [[[0], [1]], [[2], [2]]]


def test_other_keys_are_refused_on_resuming():
    def build(keys):
        return ol.LengthBucketBatchSampler(range(40), [1] * 40, 4, group_by=keys)

    saving = build(np.arange(40) % 2)
    list(islice(saving, 2))
    with pytest.raises(ValueError, match="group_by has changed"):
        build(np.arange(40) % 3).load_state_dict(saving.state_dict(), replan=True)


@pytest.mark.parametrize("rule", ["together", "apart"])
def test_a_remainder_that_a_rule_overrides_is_warned_of(rule):
    with pytest.warns(UserWarning, match="'spread' has no effect"):
        ol.LengthBucketBatchSampler(range(3), [1, 2, 3], 2, remainder="spread", **{rule: [0, 1, 2]})


def test_copies_stay_apart_in_few_batches_under_a_users_policy():
    stream, lengths = [*range(300), *list(range(300, 308)) * 25], some_lengths(308, longest=500)
    batches = list(ol.PlannedBatchSampler(stream, lengths, Fours(), apart="copies"))
    assert all(len(set(batch)) == len(batch) for batch in batches)
    assert len(batches) <= 1.2 * len(stream) / 4


def test_a_list_of_keys_gives_the_same_batches_as_an_array():
    keys, lengths = [7, 3, 5] * 10, some_lengths(30)
    first, second = (
        list(ol.LengthBucketBatchSampler(range(30), lengths, 4, group_by=each))
        for each in (keys, np.array(keys))
    )
    assert first == second


@pytest.mark.parametrize("policy", [ol.Buckets(2), ol.Budget(12), ol.Packs(12)])
def test_a_group_over_the_limit_is_refused_when_the_sampler_is_built(policy):
    with pytest.raises(ValueError, match="3 samples with together key 'b'"):
        ol.PlannedBatchSampler(ol.ShuffledSampler(5), [5] * 5, policy, together=list("aabbb"))


def test_a_key_that_never_fills_a_step_is_not_dropped_in_silence():
    inner = ol.LengthBucketBatchSampler(range(12), [1] * 12, 2, group_by=list("a" * 8 + "b" * 4))
    with pytest.warns(UserWarning, match="every sample of the group_by key 'b'"):
        list(ol.DistributedBatchSampler(inner, 3, 0, same_group=True, tail="drop"))


@pytest.mark.parametrize(("policy", "fits"), ONE_FIELD)
def test_rules_hold_where_many_pools_leave_batches_open(policy, fits):
    lengths, random = some_lengths(600), np.random.RandomState(0)
    for rules in ({"apart": random.randint(7, size=600)}, {"together": np.arange(600) // 3}):
        sampler = ol.PlannedBatchSampler(range(600), lengths, policy, pool_size=20, **rules)
        check(list(sampler), lengths, fits, rules)


def test_labels_that_go_with_length_cost_few_extra_batches():
    random = np.random.RandomState(0)
    labels = random.randint(77, size=6400)
    lengths = (random.lognormal(2, 0.4, 6400) * (1 + labels / 40)).astype(int) + 1
    assert len(ol.LengthBucketBatchSampler(range(6400), lengths, 32, 50, apart=labels)) <= 204

    lengths = random.lognormal(5, 0.8, 4000).astype(int) + 1
    sampler = ol.TokenBudgetBatchSampler(range(4000), lengths, 8192, apart=lengths // 10)
    assert len(sampler) <= 1.5 * np.bincount(lengths // 10).max()
