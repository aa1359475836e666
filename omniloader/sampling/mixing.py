"""How many samples each of several datasets gives to an epoch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from typing_extensions import override

from omniloader._checks import Array, non_negative_numbers, whole_number, whole_number_or_none
from omniloader._core.plan import offsets_of, ranges
from omniloader._core.seeding import epoch_seed, permutation
from omniloader.sampling.subsampling import ExhaustionPolicy, SubsampleConfig, draw_from


class MixingStrategy(ABC):
    """Decides how datasets are mixed in each epoch. Subclass it and write `target_counts`.

    Args:
        sizes: The size of each dataset, in the order of their concatenation.
        seed: The seed of all random choices. The epoch is mixed into it.
        subsample: For each dataset, a `SubsampleConfig`, or `None` for a new draw in each epoch.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        seed: int = 0,
        subsample: Sequence[SubsampleConfig | None] | None = None,
    ) -> None:
        self.sizes = [whole_number(f"sizes[{i}]", size, 0) for i, size in enumerate(sizes)]
        if not self.sizes:
            raise ValueError("sizes is empty; give the size of at least one dataset")
        if 0 in self.sizes:
            raise ValueError(f"dataset {self.sizes.index(0)} is empty; leave it out of the mix")
        self.seed = whole_number("seed", seed, 0)
        self.subsample = subsample
        configs = [None] * len(self.sizes) if subsample is None else subsample
        self._check_one_each("subsample", len(configs))
        self._configs = [SubsampleConfig() if config is None else config for config in configs]
        for i, (config, size) in enumerate(zip(self._configs, self.sizes, strict=True)):
            if not isinstance(config, SubsampleConfig):
                raise TypeError(f"subsample[{i}] must be a SubsampleConfig or None, got {config!r}")
            if config.sample_weights is not None and len(config.sample_weights) != size:
                raise ValueError(
                    f"subsample[{i}] has {len(config.sample_weights)} sample_weights, "
                    f"but dataset {i} has {size} samples"
                )

    @abstractmethod
    def target_counts(self, epoch: int) -> list[int]:
        """Return how many samples to draw from each dataset. An `effective_size` overrides it."""

    def epoch_indices(self, epoch: int) -> list[int]:
        """Return the epoch's indices into the concatenated datasets."""
        return self.order_at(epoch).tolist()

    def __len__(self) -> int:
        return sum(self.counts_at(0))

    def counts_at(self, epoch: int) -> list[int]:
        targets = self.target_counts(epoch)
        self._check_one_each("target_counts()", len(targets))
        return [
            whole_number("each of target_counts()", target, 0)
            if config.effective_size is None
            else config.effective_size
            for config, target in zip(self._configs, targets, strict=True)
        ]

    def order_at(self, epoch: int) -> Array:
        counts = self.counts_at(epoch)
        earlier = np.zeros(len(counts), np.int64)
        if any(config.policy is ExhaustionPolicy.EXHAUST for config in self._configs):
            earlier = sum((np.array(self.counts_at(past)) for past in range(epoch)), earlier)
        starts = offsets_of(self.sizes)
        draws = [
            starts[i] + draw_from(config, self.sizes[i], counts[i], earlier[i], self.seed, epoch, i)
            for i, config in enumerate(self._configs)
        ]
        return np.concatenate(draws)[self._order(counts, epoch)]

    def inputs_at(self, epoch: int) -> list[Any]:
        weights = [config.sample_weights for config in self._configs]
        return [self, self.sizes, self.seed, self.counts_at(epoch), *weights]

    def _order(self, counts: list[int], epoch: int) -> Array:
        return permutation(sum(counts), epoch_seed(self.seed, epoch, "mix"))

    def _check_one_each(self, name: str, count: int) -> None:
        if count != len(self.sizes):
            raise ValueError(f"{name} has {count} entries for {len(self.sizes)} datasets")


class ProportionalStrategy(MixingStrategy):
    """Use every sample of every dataset once in each epoch."""

    @override
    def target_counts(self, epoch: int) -> list[int]:
        return list(self.sizes)


class TemperatureStrategy(MixingStrategy):
    """Give each dataset a share in proportion to `size ** (1 / temperature)`.

    A higher temperature makes the shares more equal. An epoch has `sum(sizes)` samples.

    Examples:
        >>> TemperatureStrategy([900, 100], temperature=2.0).target_counts(0)
        [750, 250]
    """

    def __init__(
        self,
        sizes: Sequence[int],
        temperature: float = 2.0,
        seed: int = 0,
        subsample: Sequence[SubsampleConfig | None] | None = None,
    ) -> None:
        super().__init__(sizes, seed, subsample)
        self.temperature = _temperature("temperature", temperature)

    @override
    def target_counts(self, epoch: int) -> list[int]:
        return _tempered(self.sizes, self.temperature)


class AnnealedTemperatureStrategy(MixingStrategy):
    """A `TemperatureStrategy` whose temperature changes linearly over the first `num_epochs`."""

    def __init__(
        self,
        sizes: Sequence[int],
        start_temperature: float = 5.0,
        end_temperature: float = 1.0,
        num_epochs: int = 10,
        seed: int = 0,
        subsample: Sequence[SubsampleConfig | None] | None = None,
    ) -> None:
        super().__init__(sizes, seed, subsample)
        self.start_temperature = _temperature("start_temperature", start_temperature)
        self.end_temperature = _temperature("end_temperature", end_temperature)
        self.num_epochs = whole_number("num_epochs", num_epochs)

    def temperature_at(self, epoch: int) -> float:
        """Return the temperature of `epoch`. The last of `num_epochs` has the end value."""
        epoch = whole_number("epoch", epoch, 0)
        if epoch >= self.num_epochs - 1:
            return self.end_temperature
        change = self.end_temperature - self.start_temperature
        return self.start_temperature + change * epoch / (self.num_epochs - 1)

    @override
    def target_counts(self, epoch: int) -> list[int]:
        return _tempered(self.sizes, self.temperature_at(epoch))


class FixedWeightStrategy(MixingStrategy):
    """Give each dataset a share of the samples in proportion to its weight.

    By default the weights are equal, and `epoch_size` is `sum(sizes)`.

    Examples:
        >>> FixedWeightStrategy([900, 100], weights=[1, 3], epoch_size=200).target_counts(0)
        [50, 150]
    """

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float] | None = None,
        epoch_size: int | None = None,
        seed: int = 0,
        subsample: Sequence[SubsampleConfig | None] | None = None,
    ) -> None:
        super().__init__(sizes, seed, subsample)
        shares = non_negative_numbers("weights", [1] * len(sizes) if weights is None else weights)
        self._check_one_each("weights", shares.size)
        if not shares.any():
            raise ValueError(f"at least one of weights must be above zero, got {weights}")
        self.weights: list[float] = shares.ravel().tolist()
        self.epoch_size = whole_number_or_none("epoch_size", epoch_size) or sum(self.sizes)

    @override
    def target_counts(self, epoch: int) -> list[int]:
        return _apportion(self.epoch_size, self.weights)


class RoundRobinStrategy(MixingStrategy):
    """Take a sample from each dataset in turn, until each has given `samples_per_dataset`.

    By default that is the size of the smallest dataset.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        samples_per_dataset: int | None = None,
        seed: int = 0,
        subsample: Sequence[SubsampleConfig | None] | None = None,
    ) -> None:
        super().__init__(sizes, seed, subsample)
        count = whole_number_or_none("samples_per_dataset", samples_per_dataset)
        self.samples_per_dataset = count or min(self.sizes)

    @override
    def target_counts(self, epoch: int) -> list[int]:
        return [self.samples_per_dataset] * len(self.sizes)

    @override
    def _order(self, counts: list[int], epoch: int) -> Array:
        turns = ranges(np.zeros(len(counts), np.int64), np.array(counts))
        return np.argsort(turns, kind="stable")


def _temperature(name: str, value: float) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 1 <= value < np.inf:
        raise ValueError(f"{name} must be finite and at least 1, got {value}")
    return float(value)


def _tempered(sizes: list[int], temperature: float) -> list[int]:
    return _apportion(sum(sizes), [size ** (1 / temperature) for size in sizes])


def _apportion(total: int, weights: list[float]) -> list[int]:
    """Share `total` by largest remainder, so that the counts sum to it exactly."""
    quotas = np.array(weights, float) * total / np.sum(weights)
    counts = quotas.astype(np.int64)
    counts[np.argsort(counts - quotas, kind="stable")[: total - counts.sum()]] += 1
    return [int(count) for count in counts]
