"""The general sampler, its policies, and its three short spellings."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

import omniloader as ol
from omniloader.sampling.front import plans_of
from tests.helpers import (
    SAMPLERS,
    at_epoch,
    copies_may_meet,
    flat,
    length_lists,
    some_lengths,
    streams,
)

LENGTHS = some_lengths(60)


class Pairs(ol.Policy):
    """The longest with the shortest, and so on."""

    def cut(self, lengths):
        order = np.argsort(lengths, kind="stable")
        pairs = np.column_stack([order, order[::-1]]).ravel()[: len(order)]
        return pairs, [*range(0, len(order), 2), len(order)]


@copies_may_meet
@given(streams, length_lists(60), st.sampled_from([None, 12]), st.sampled_from([None, 24]))
def test_the_short_spellings_give_the_general_samplers_batches(stream, lengths, pool, window):
    options = {"window": window, "group_by": np.arange(len(lengths)) % 2, "seed": 3}
    limits = {"max_batch_size": 5, "regime": ol.NativeLength(4), "cost": np.square, "max_cost": 900}
    for policy, short, own in [
        (
            ol.Buckets(4),
            ol.LengthBucketBatchSampler,
            {"batch_size": 4, "bucket_multiplier": pool and 3},
        ),
        (
            ol.Budget(48, **limits),
            ol.TokenBudgetBatchSampler,
            {"max_tokens": 48, "pool_size": pool, **limits},
        ),
        (
            ol.Packs(48, **limits),
            ol.PackingBatchSampler,
            {"max_tokens": 48, "pool_size": pool, **limits},
        ),
    ]:
        general = ol.PlannedBatchSampler(
            stream(len(lengths)), lengths, policy, pool_size=pool, **options
        )
        assert list(short(stream(len(lengths)), lengths, **own, **options)) == list(general)


def test_a_users_policy_gets_one_pool_at_a_time():
    sampler = ol.PlannedBatchSampler(
        range(8), [4, 1, 3, 2, 9, 7, 8, 6], Pairs(), pool_size=4, shuffle=False
    )
    assert list(sampler) == [[1, 0], [3, 2], [7, 4], [5, 6]]


def test_policies_are_values():
    assert len({ol.Budget(8), ol.Budget(np.int64(8)), ol.Packs(8), ol.Budget([8, 4])}) == 3
    with pytest.raises(AttributeError):
        ol.Buckets(4).batch_size = 5


@copies_may_meet
@pytest.mark.parametrize(
    ("base", "argument"),
    [
        (ol.LengthBucketBatchSampler, 4),
        (ol.TokenBudgetBatchSampler, 40),
        (ol.PackingBatchSampler, 40),
        (ol.PlannedBatchSampler, ol.Budget(40)),
    ],
)
def test_a_subclass_that_writes_cut_is_asked_for_the_whole_epoch(base, argument):
    class Watching(base):
        def cut(self, lengths):
            seen.append(len(lengths))
            return super().cut(lengths)

    seen, stream = [], list(range(60)) * 30
    sampler = ol.DistributedBatchSampler(Watching(stream, LENGTHS, argument), 1, 0)
    assert sorted(flat(sampler)) == sorted(stream)
    assert seen == [1800]


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(
    ("attribute", "value"), [("batch_size", 9), ("lengths", LENGTHS[::-1]), ("sampler", range(3))]
)
def test_an_assignment_without_effect_warns_and_leaves_the_attribute_true(name, attribute, value):
    sampler = SAMPLERS[name](range(60), LENGTHS)
    before = getattr(sampler, attribute)
    setattr(sampler, attribute, before)
    with pytest.warns(UserWarning, match=f"assigning {attribute} has no effect"):
        setattr(sampler, attribute, value)
    assert getattr(sampler, attribute) is before


@pytest.mark.parametrize("name", SAMPLERS)
def test_assigning_the_seed_or_shuffle_takes_effect(name):
    sampler = SAMPLERS[name](range(60), LENGTHS)
    len(sampler)
    sampler.seed = 5
    assert list(sampler) == list(SAMPLERS[name](range(60), LENGTHS, seed=5))
    sampler.shuffle = False
    assert list(sampler) == list(SAMPLERS[name](range(60), LENGTHS, shuffle=False))


def test_a_subclass_may_keep_its_own_batch_size():
    class Chunks(ol.PlannedBatchSampler):
        def __init__(self, size):
            super().__init__(range(5), [1] * 5, shuffle=False)
            self.batch_size = size

        def cut(self, lengths):
            return range(5), [*range(0, 5, self.batch_size), 5]

    assert list(Chunks(3)) == [[0, 1, 2], [3, 4]]


def test_a_sharded_sampler_still_counts_as_a_planned_one():
    assert isinstance(SAMPLERS["distributed"](range(60), LENGTHS), ol.PlannedBatchSampler)


@pytest.mark.parametrize("policy", [ol.Budget(48), ol.Packs(48), Pairs()])
def test_counts_that_may_differ_between_ranks_are_warned_of(policy):
    def build(policy, **options):
        return ol.PlannedBatchSampler(DistributedSampler(LENGTHS, 4, 1), LENGTHS, policy, **options)

    with pytest.warns(UserWarning, match="hang training.*DistributedBatchSampler"):
        list(build(policy))
    assert len(list(build(policy, num_batches=9))) == 9
    assert len(list(build(ol.Buckets(4)))) == 4


def test_an_epoch_is_never_empty_in_silence():
    def one_batch(**options):
        return ol.LengthBucketBatchSampler(range(3), LENGTHS, 4, **options)

    with pytest.raises(ValueError, match="tail='drop' leaves the epoch empty"):
        len(ol.DistributedBatchSampler(one_batch(), 2, 0, tail="drop"))
    with pytest.warns(UserWarning, match="empty, because drop_last=True"):
        assert list(one_batch(drop_last=True)) == []


def test_short_batches_despite_drop_last_are_warned_of():
    inner = ol.LengthBucketBatchSampler(range(14), LENGTHS, 4, drop_last=True)
    with pytest.warns(UserWarning, match="pass tail='drop'"):
        list(ol.DistributedBatchSampler(inner, 2, 0))
    assert list(map(len, ol.DistributedBatchSampler(inner, 2, 0, tail="drop"))) == [4]


def test_restore_order_keeps_the_places_of_samples_that_were_left_out():
    def restored(sampler):
        return sampler.restore_order(list(sampler))

    with pytest.warns(UserWarning, match="skipping 2 samples"):
        skipping = ol.TokenBudgetBatchSampler(range(5), [3, 11, 2, 12, 4], 10, oversize="skip")
    assert restored(skipping) == [0, None, 2, None, 4]
    dropping = ol.LengthBucketBatchSampler([4, 0, 4, 3, 1], [1] * 5, 2, drop_last=True)
    assert restored(dropping) == [0, None, 3, 4, 4]


def test_packing_tiny_and_huge_samples_needs_little_memory():
    lengths = [8] * 30_000 + [600_000] * 100
    tracemalloc.start()
    count = len(ol.PackingBatchSampler(range(len(lengths)), lengths, 2**20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 50e6) == (100, True)


@pytest.mark.parametrize("number", [np.uint8, np.int8, np.int64])
@pytest.mark.parametrize(
    "build",
    [
        lambda n: ol.NativeLength(n(8)).padded_length(300),
        lambda n: ol.FixedLength(n(100)).padded_length(300),
        lambda n: ol.TieredLength([n(8), n(100)]).padded_length(99),
        lambda n: list(
            ol.OmniSampler(
                ol.ProportionalStrategy(
                    [n(100), n(100)], n(1), [ol.SubsampleConfig(effective_size=n(120)), None]
                )
            )
        ),
        lambda n: ol.AnnealedTemperatureStrategy([900, 9], n(120), n(1), n(100)).epoch_indices(
            n(90)
        ),
        lambda n: list(
            ol.LengthBucketBatchSampler(range(600), range(600), n(100), n(4), seed=n(1))
        ),
        lambda n: list(
            ol.PackingBatchSampler(range(60), LENGTHS, n(100), max_batch_size=n(9), window=n(30))
        ),
        lambda n: at_epoch(
            ol.DistributedBatchSampler(
                ol.TokenBudgetBatchSampler(range(600), [50] * 600, n(100)),
                n(50),
                n(49),
                grid_size=n(100),
            ),
            n(2),
        ),
        lambda n: ol.covered_canonical_groups(n(1), n(2), 600),
    ],
)
def test_numpy_scalars_work_as_plain_numbers(build, number):
    assert build(number) == build(int)


def test_a_regime_may_round_seconds():
    assert ol.NativeLength(0.08).padded_length(0.25) == pytest.approx(0.32)
    assert ol.NativeLength(0.08).padded_length(0.56) == pytest.approx(0.56)
    sampler = ol.TokenBudgetBatchSampler(range(4), [0.25] * 4, 1, regime=ol.NativeLength(0.08))
    assert sorted(map(len, sampler)) == [1, 3]


def test_a_tensor_or_an_array_is_a_stream_that_may_be_shuffled_during_a_pass():
    expected = list(SAMPLERS["bucket"](range(60), LENGTHS, window=12))
    for stream in (torch.arange(60), np.arange(60)):
        batches = iter(SAMPLERS["bucket"](stream, LENGTHS, window=12))
        first = next(batches)
        stream[:] = 0
        assert [first, *batches] == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "give a policy"),
        ({"policy": ol.Buckets}, TypeError, "policy must be a Policy"),
        ({"policy": ol.Buckets(4), "pool_size": 6}, ValueError, "multiple of the batch size"),
        ({"policy": ol.Packs(9, oversize="split")}, ValueError, "ChunkedDataset"),
        ({"policy": ol.Budget(9, oversize="truncate")}, ValueError, "ChunkedDataset"),
        ({"policy": ol.Buckets(4), "window": 0}, ValueError, "window must be at least 1"),
        ({"policy": ol.Buckets(4), "window": 8, "together": LENGTHS}, ValueError, "with window"),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ol.PlannedBatchSampler(range(60), LENGTHS, **options)


def test_a_budget_needs_a_limit():
    with pytest.raises(TypeError, match="max_tokens or max_cost"):
        ol.Budget()


@pytest.mark.parametrize(("name", "value"), [("seed", 5), ("shuffle", False)])
def test_a_sharded_sampler_follows_the_settings_of_the_one_it_wraps(name, value):
    def build(**options):
        inner = ol.LengthBucketBatchSampler(range(40), range(40), 2, **options)
        return ol.DistributedBatchSampler(inner, 2, 0)

    sampler = build()
    setattr(sampler.batch_sampler, name, value)
    assert list(sampler) == list(build(**{name: value})) != list(build())


def test_a_shallow_copy_has_settings_and_a_place_of_its_own():
    inner = ol.LengthBucketBatchSampler(range(8), range(8), 2, shuffle=False)
    sampler = ol.DistributedBatchSampler(inner, 2, 0)
    twin = copy.copy(sampler)
    twin.seed = 1
    assert (list(twin), sampler.epoch, plans_of(sampler).planner.seed) == ([[0, 1], [4, 5]], 0, 0)


def test_a_regime_that_crops_does_not_overfill_a_pack():
    sampler = ol.PackingBatchSampler(range(4), [9] * 4, 20, regime=ol.FixedLength(4))
    assert list(map(len, sampler)) == [2, 2]
