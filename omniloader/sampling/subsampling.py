"""Which samples one dataset gives to an epoch, once the mix has said how many."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from omniloader._checks import Array, non_negative_numbers, whole_number_or_none
from omniloader._core.seeding import epoch_seed, permutation


class ExhaustionPolicy(Enum):
    """Whether an epoch's samples depend on those that earlier epochs used."""

    FRESH = "fresh"
    """Draw a new random subset in each epoch."""
    EXHAUST = "exhaust"
    """Continue where the last epoch stopped, so that every sample is used before any repeats."""


@dataclass(frozen=True)
class SubsampleConfig:
    """How a mixing strategy draws from one dataset.

    Attributes:
        replacement: Draw each sample independently, so that samples may repeat.
        policy: Whether an epoch starts afresh, or where the last one stopped.
        effective_size: How many samples to draw. It overrides the strategy's count.
        sample_weights: One weight for each sample. A sample of weight zero is never drawn. Without
            `replacement`, none repeats until all of weight above zero have been drawn. With
            `EXHAUST`, the weights only set the order of the samples.
    """

    replacement: bool = False
    policy: ExhaustionPolicy = ExhaustionPolicy.FRESH
    effective_size: int | None = None
    sample_weights: Sequence[float] | Array | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", ExhaustionPolicy(self.policy))
        size = whole_number_or_none("effective_size", self.effective_size, 0)
        object.__setattr__(self, "effective_size", size)
        if self.replacement and self.policy is ExhaustionPolicy.EXHAUST:
            raise ValueError("replacement=True reuses samples, which EXHAUST forbids; choose one")
        if self.sample_weights is not None:
            weights = non_negative_numbers("sample_weights", self.sample_weights)
            if weights.ndim != 1 or not weights.any():
                raise ValueError("sample_weights must be a flat list, at least one above zero")
            object.__setattr__(self, "sample_weights", weights.astype(float, copy=False))


def draw_from(
    config: SubsampleConfig, size: int, count: int, used: int, seed: int, epoch: int, dataset: int
) -> Array:
    """Return `count` indices into one dataset, of which earlier epochs have drawn `used`."""
    weights = None if config.sample_weights is None else np.asarray(config.sample_weights)
    draw_seed = epoch_seed(seed, epoch, f"dataset {dataset}")
    if config.policy is ExhaustionPolicy.EXHAUST:
        # One circle for the whole run: with a new order for each lap, an epoch that spans two
        # laps would hold some samples twice.
        circle = _shuffled(size, weights, epoch_seed(seed, 0, f"circle {dataset}"))
        return circle[(used + permutation(count, draw_seed)) % len(circle)]
    if config.replacement:
        return _independent(size, weights, count, draw_seed)
    first = _shuffled(size, weights, draw_seed)[:count]
    if weights is None:
        laps = range(1, -(-count // size))
        more = [permutation(size, epoch_seed(draw_seed, lap, "lap")) for lap in laps]
    else:
        more = [_independent(size, weights, count - len(first), epoch_seed(draw_seed, 0, "more"))]
    return np.concatenate([first, *more])[:count]


def _shuffled(size: int, weights: Array | None, seed: int) -> Array:
    if weights is None:
        return permutation(size, seed)
    # Racing exponential clocks draws by weight without replacement, at any size.
    candidates = np.flatnonzero(weights)
    times = np.random.RandomState(seed).standard_exponential(len(candidates))
    return candidates[np.argsort(np.log(times) - np.log(weights[candidates]), kind="stable")]


def _independent(size: int, weights: Array | None, count: int, seed: int) -> Array:
    random = np.random.RandomState(seed)
    if weights is None:
        return random.randint(size, size=count, dtype=np.int64)
    return random.choice(size, count, p=weights / weights.sum())
