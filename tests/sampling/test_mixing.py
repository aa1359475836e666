from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omniloader import (
    AnnealedTemperatureStrategy,
    ExhaustionPolicy,
    FixedWeightStrategy,
    MixingStrategy,
    OmniSampler,
    ProportionalStrategy,
    RoundRobinStrategy,
    SubsampleConfig,
    TemperatureStrategy,
)
from tests.helpers import at_epoch, flat

STRATEGIES = [
    ProportionalStrategy,
    TemperatureStrategy,
    AnnealedTemperatureStrategy,
    FixedWeightStrategy,
    RoundRobinStrategy,
]
sizes = st.lists(st.integers(1, 40), min_size=1, max_size=4)


def subsampled(size, **config):
    return ProportionalStrategy([size], subsample=[SubsampleConfig(**config)])


@given(st.sampled_from(STRATEGIES), sizes, st.integers(0, 12))
def test_each_dataset_gives_its_count_through_whole_permutations(kind, sizes, epoch):
    strategy = kind(sizes)
    indices = strategy.epoch_indices(epoch)
    assert indices == kind(sizes).epoch_indices(epoch) == at_epoch(OmniSampler(strategy), epoch)
    assert len(indices) == len(strategy)
    uses = np.split(np.bincount(indices, minlength=sum(sizes)), np.cumsum(sizes)[:-1])
    assert [each.sum() for each in uses] == strategy.target_counts(epoch)
    assert all(np.ptp(each) <= 1 for each in uses)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any), st.integers(1, 500))
def test_counts_are_the_largest_remainder_shares(weights, total):
    counts = FixedWeightStrategy([5] * len(weights), weights, total).target_counts(0)
    errors = np.array(counts) - np.array(weights) * total / sum(weights)
    assert sum(counts) == total
    assert np.ptp(errors) <= 1 + 1e-9  # moving a sample between datasets cannot get closer
    assert all(count == 0 for count, weight in zip(counts, weights, strict=True) if not weight)


def test_annealing_moves_linearly_and_holds():
    strategy = AnnealedTemperatureStrategy([900, 100], 3.0, 1.0, num_epochs=3)
    assert [strategy.temperature_at(epoch) for epoch in range(5)] == [3, 2, 1, 1, 1]
    assert [strategy.target_counts(epoch) for epoch in (1, 9)] == [[750, 250], [900, 100]]
    assert AnnealedTemperatureStrategy([1], 3.0, 2.0, num_epochs=1).temperature_at(0) == 2


def test_round_robin_takes_turns_while_datasets_last():
    strategy = RoundRobinStrategy(
        [10, 10, 10], 3, subsample=[None, SubsampleConfig(effective_size=1), None]
    )
    assert [index // 10 for index in strategy.epoch_indices(0)] == [0, 1, 2, 0, 2, 0, 2]


@given(st.integers(1, 20), st.integers(1, 30))
def test_exhaust_uses_every_sample_before_any_again(size, count):
    strategy = subsampled(size, policy=ExhaustionPolicy.EXHAUST, effective_size=count)
    seventh = strategy.epoch_indices(7)
    epochs = [strategy.epoch_indices(epoch) for epoch in range(8)]
    assert epochs[7] == seventh
    for epoch in range(8):
        assert np.ptp(np.bincount(flat(epochs[: epoch + 1]), minlength=size)) <= 1
        assert np.ptp(np.bincount(epochs[epoch], minlength=size)) <= 1


def test_exhaust_follows_counts_that_change():
    config = SubsampleConfig(policy="exhaust")
    strategy = AnnealedTemperatureStrategy([90, 10], num_epochs=4, subsample=[config, config])
    uses = np.bincount(flat(map(strategy.epoch_indices, range(5))))
    assert np.ptp(uses[:90]) <= 1
    assert np.ptp(uses[90:]) <= 1


def test_fresh_draws_differ_and_replacement_repeats():
    strategy = subsampled(100, effective_size=10)
    assert set(strategy.epoch_indices(0)) != set(strategy.epoch_indices(1))
    assert len(set(subsampled(100, replacement=True).epoch_indices(0))) < 80


@pytest.mark.parametrize("replacement", [False, True])
def test_weights_set_the_odds(replacement):
    strategy = subsampled(3, replacement=replacement, effective_size=1, sample_weights=[1, 0, 3])
    counts = Counter(flat(map(strategy.epoch_indices, range(800))))
    assert counts.keys() == {0, 2}
    assert 550 < counts[2] < 650


def test_weighted_draws_repeat_only_when_they_must():
    weights = [0, 1, 1000, 1, 0, 1]
    assert sorted(subsampled(6, effective_size=4, sample_weights=weights).epoch_indices(0)) == [
        1,
        2,
        3,
        5,
    ]
    assert sorted(subsampled(6, sample_weights=weights).epoch_indices(0)) == [1, 2, 2, 2, 3, 5]


@pytest.mark.parametrize("replacement", [False, True])
def test_weighted_draws_work_beyond_2_to_the_24(replacement):
    weights = np.zeros(2**24 + 1)
    weights[-1] = 1
    strategy = subsampled(
        len(weights), replacement=replacement, effective_size=5, sample_weights=weights
    )
    assert strategy.epoch_indices(0) == [2**24] * 5


class Miscounting(MixingStrategy):
    def target_counts(self, epoch):
        return [1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ProportionalStrategy([]), "sizes is empty"),
        (lambda: ProportionalStrategy([3, 0]), "dataset 1 is empty"),
        (lambda: ProportionalStrategy([3], subsample=[None, None]), "2 entries for 1 datasets"),
        (lambda: TemperatureStrategy([3], 0.5), "temperature must be"),
        (lambda: FixedWeightStrategy([3, 3], [1]), "weights has 1 entries"),
        (lambda: FixedWeightStrategy([3, 3], [0, 0]), "above zero"),
        (lambda: FixedWeightStrategy([3, 3], [1, -1]), r"weights\[1\] is -1"),
        (lambda: subsampled(3, sample_weights=[1, 1]), "2 sample_weights"),
        (lambda: subsampled(3, replacement=True, policy="exhaust"), "choose one"),
        (lambda: len(Miscounting([3, 3])), "target_counts"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
