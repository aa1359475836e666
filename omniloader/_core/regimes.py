"""To what length a batch is padded: one answer for collators, budgets and reports."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, inf
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self, override

__all__ = ["FixedLength", "NativeLength", "Regime", "TieredLength"]


class Regime(ABC):
    """A padding rule. Subclass it and write `padded_length`."""

    @abstractmethod
    def padded_length(self, longest: float) -> float:
        """Return the length of a batch whose longest sample has length `longest`.

        The result must not fall as `longest` grows. A result below `longest` crops.
        """


@dataclass(frozen=True)
class NativeLength(Regime):
    """Pad to the batch's longest sample, rounded up to `multiple_of`.

    The default, 1, rounds nothing, so that seconds stay exact.

    Examples:
        >>> NativeLength(multiple_of=8).padded_length(13)
        16
    """

    multiple_of: int = 1

    def __post_init__(self) -> None:
        _check_positive("multiple_of", self.multiple_of, Integral)

    @override
    def padded_length(self, longest: float) -> float:
        if self.multiple_of == 1:
            return longest
        return ceil(longest / self.multiple_of) * self.multiple_of


@dataclass(frozen=True)
class FixedLength(Regime):
    """Pad to `time_dim` and crop what is longer. Bucketing changes no shape here.

    Without `time_dim`, a collator takes each key's own from its schema.

    Examples:
        >>> FixedLength(128).padded_length(500)
        128
    """

    time_dim: float | None = None

    def __post_init__(self) -> None:
        if self.time_dim is not None:
            _check_positive("time_dim", self.time_dim, Real)

    @override
    def padded_length(self, longest: float) -> float:
        if self.time_dim is None:
            raise ValueError("FixedLength() has no schema to take time_dim from; pass time_dim")
        return self.time_dim


@dataclass(frozen=True)
class TieredLength(Regime):
    """Pad to the next of a few lengths, so that a compiler sees few shapes.

    A sample beyond the last tier is an error.

    Examples:
        >>> TieredLength([64, 128, 512]).padded_length(65)
        128
    """

    tiers: Sequence[float]

    def __post_init__(self) -> None:
        tiers = tuple(np.ravel(self.tiers).tolist())
        for tier in tiers:
            _check_positive("each of tiers", tier, Real)
        if not tiers or any(low >= high for low, high in pairwise(tiers)):
            raise ValueError(f"tiers must be one or more rising lengths, got {list(tiers)}")
        object.__setattr__(self, "tiers", tiers)

    @override
    def padded_length(self, longest: float) -> float:
        if longest > self.tiers[-1]:
            raise ValueError(
                f"length {longest} is beyond the last tier, {self.tiers[-1]}; "
                "add a tier or shorten the sample"
            )
        return self.tiers[bisect_left(self.tiers, longest)]

    @classmethod
    def fit(cls, lengths: ArrayLike, count: int) -> Self:
        """Return the at most `count` tiers that pad `lengths` least.

        Examples:
            >>> TieredLength.fit([3, 4, 4, 30, 32, 100], count=3).tiers
            (4, 32, 100)
        """
        _check_positive("count", count, Integral)
        array = np.asarray(lengths)
        if array.ndim != 1 or array.dtype.kind not in "iuf" or not np.any(array):
            raise ValueError("lengths must be a flat list of numbers, at least one above zero")
        bad = np.flatnonzero(~(np.isfinite(array) & (array >= 0)))
        if bad.size:
            raise ValueError(
                f"lengths must be finite and not negative, but lengths[{bad[0]}] is {array[bad[0]]}"
            )
        values, counts = np.unique(np.maximum(array, array[array > 0].min()), return_counts=True)
        ends = _cheapest_ends(values.astype(float), counts, min(count, len(values)))
        return cls(values[ends].tolist())


def _cheapest_ends(values: Any, counts: Any, tiers: int) -> list[int]:
    """Return where in the rising `values` each tier ends, for the least total padded size."""
    below = np.concatenate([[0], np.cumsum(counts)])
    cost = np.concatenate([[0], below[1:] * values])  # cost[j]: of the first j values
    starts = []
    for _ in range(tiers - 1):
        previous, cost, start = cost, cost.copy(), np.zeros(len(cost), int)
        # The best start of the last tier never moves left as its end moves right, so solving
        # the middle end halves the search on both sides.
        pending = [(1, len(values), 0, len(values) - 1)]
        while pending:
            first, last, low, high = pending.pop()
            if first <= last:
                end = (first + last) // 2
                span = slice(low, min(high, end - 1) + 1)
                options = previous[span] + (below[end] - below[span]) * values[end - 1]
                best = int(options.argmin())
                cost[end], start[end] = options[best], low + best
                pending += [(first, end - 1, low, low + best), (end + 1, last, low + best, high)]
        starts.append(start)
    ends = [len(values)]
    for start in reversed(starts):
        ends.append(int(start[ends[-1]]))
    return [end - 1 for end in reversed(ends) if end]


def _check_positive(name: str, value: Any, kind: type) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        wanted = "an integer" if kind is Integral else "a number"
        raise TypeError(f"{name} must be {wanted}, got {value!r}")
    if not 0 < float(value) < inf:  # type: ignore[arg-type]
        raise ValueError(f"{name} must be above zero and finite, got {value}")
