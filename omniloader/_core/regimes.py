"""To what length a batch is padded: one answer for collators, budgets and reports."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self, override

from omniloader._checks import Array, check_range, positive_number, whole_number
from omniloader._core.tiers import cheapest_ends


class Regime(ABC):
    """A padding rule. Subclass it and write `padded_length`.

    A collator applies its regime to every key that has an axis. Give the rule `Stack()` to keys
    that must keep their shape, such as images and class vectors.
    """

    @abstractmethod
    def padded_length(self, longest: float) -> float:
        """Return the length of a batch whose longest sample has length `longest`.

        The result must not fall as `longest` grows. A result below `longest` crops.
        """


@dataclass(frozen=True)
class NativeLength(Regime):
    """Pad to the batch's longest sample, rounded up to `multiple_of`.

    `multiple_of` may be a fraction, for lengths in seconds. The default, 1, rounds nothing, so
    that seconds stay exact.

    A collator rounds up every key that has an axis, even an image's 3 colour channels. Give such
    keys the rule `Stack()`.

    Examples:
        >>> NativeLength(multiple_of=8).padded_length(13)
        16
        >>> from omniloader import DynamicCollator, Stack
        >>> collate = DynamicCollator(regime=NativeLength(8), rules={"classes": Stack()})
        >>> batch = collate([{"ids": [5, 6], "classes": [0.2, 0.3, 0.5]}])
        >>> batch["ids"].shape, batch["classes"].shape
        (torch.Size([1, 8]), torch.Size([1, 3]))
    """

    multiple_of: float = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "multiple_of", positive_number("multiple_of", self.multiple_of))

    @override
    def padded_length(self, longest: float) -> float:
        if self.multiple_of == 1:
            return longest
        count = float(longest) / self.multiple_of
        if self.multiple_of % 1 == 0:
            return ceil(count) * self.multiple_of
        # 0.56 is seven times 0.08, although the quotient of the two floats is a little more.
        return max(ceil(round(count, 9)) * self.multiple_of, float(longest))


@dataclass(frozen=True)
class FixedLength(Regime):
    """Pad to `time_dim` and crop what is longer. Bucketing changes no shape here.

    Without `time_dim`, a collator takes each key's own from its schema. Give the rule `Stack()`
    to keys that it must not pad or crop, such as images and class vectors.

    Examples:
        >>> FixedLength(128).padded_length(500)
        128
    """

    time_dim: float | None = None

    def __post_init__(self) -> None:
        if self.time_dim is not None:
            object.__setattr__(self, "time_dim", positive_number("time_dim", self.time_dim))

    @override
    def padded_length(self, longest: float) -> float:
        if self.time_dim is None:
            raise ValueError("FixedLength() has no schema to take time_dim from; pass time_dim")
        return self.time_dim


@dataclass(frozen=True)
class TieredLength(Regime):
    """Pad to the next of a few lengths, so that a compiler sees few shapes.

    A sample beyond the last tier is an error. In a collator, give the rule `Stack()` to keys that
    it must not pad to a tier, such as images and class vectors.

    Examples:
        >>> TieredLength([64, 128, 512]).padded_length(65)
        128
    """

    tiers: Sequence[float]

    def __post_init__(self) -> None:
        tiers = tuple(np.ravel(self.tiers).tolist())
        for tier in tiers:
            positive_number("each of tiers", tier)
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
        count = whole_number("count", count)
        array = np.asarray(lengths)
        if array.ndim != 1 or array.dtype.kind not in "iuf" or not np.any(array):
            raise ValueError("lengths must be a flat list of numbers, at least one above zero")
        check_range("lengths", array)
        values, counts = np.unique(np.maximum(array, array[array > 0].min()), return_counts=True)
        ends = cheapest_ends(values.astype(float), counts, min(count, len(values)))
        return cls(values[ends].tolist())


def field_regimes(regime: Regime | Sequence[Regime], lengths: Array) -> list[Regime]:
    """Return one regime for each field of `lengths`."""
    fields = 1 if lengths.ndim == 1 else lengths.shape[1]
    regimes = as_regimes(regime)
    if isinstance(regimes, Regime):
        return [regimes] * fields
    if len(regimes) != fields:
        raise ValueError(f"regime has {len(regimes)} entries, but lengths has {fields} fields")
    return list(regimes)


def as_regimes(regime: Regime | Sequence[Regime]) -> Regime | tuple[Regime, ...]:
    regimes = tuple(regime) if isinstance(regime, Sequence) else (regime,)
    if not all(isinstance(each, Regime) for each in regimes):
        raise TypeError(f"regime must be a Regime such as NativeLength(), got {regime!r}")
    return regime if isinstance(regime, Regime) else regimes


def padded_lengths(lengths: Array, regimes: Sequence[Regime]) -> Array:
    """Return the length to which each field's regime pads each entry."""
    if all(regime == NativeLength() for regime in regimes) or not len(lengths):
        return lengths
    if lengths.ndim == 2:
        columns = zip(lengths.T, regimes, strict=True)
        return np.column_stack([padded_lengths(column, [regime]) for column, regime in columns])
    if lengths.dtype.kind != "f" and lengths.max() < len(lengths):  # counting beats sorting
        occurs = np.bincount(lengths.astype(np.int64, copy=False)) > 0
        values, places = np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[lengths]
    else:
        values, places = np.unique(lengths, return_inverse=True)
    padded = np.array([regimes[0].padded_length(value) for value in values.tolist()])
    if (np.diff(padded) < 0).any():
        raise ValueError(f"{regimes[0]!r} pads a longer sample to a shorter length")
    return padded[places]
