"""What a policy allows in one batch."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omniloader._checks import Array
from omniloader._core.costs import Pricing
from omniloader._core.plan import field_sum, widened
from omniloader._core.regimes import (
    NativeLength,
    Regime,
    TieredLength,
    field_regimes,
    padded_lengths,
)

_LONGEST_PIECE = 2**31


@dataclass(frozen=True)
class Limits:
    """The limits of any policy, in one form. `None` is no limit."""

    pricing: Pricing = field(default_factory=Pricing)
    max_batch_size: int | None = None
    max_tokens: float | tuple[float, ...] | None = None
    max_cost: float | None = None
    regime: Regime | tuple[Regime, ...] = NativeLength()
    oversize: str = "error"

    @property
    def bound_lengths(self) -> bool:
        """Whether a sample can be too long, which also makes the number of batches vary."""
        return self.max_tokens is not None or self.max_cost is not None

    def check_fields(self, lengths: Array) -> None:
        fields = len(field_regimes(self.regime, lengths))
        if self.max_tokens is not None and np.size(self.max_tokens) != fields:
            raise ValueError(
                f"max_tokens must hold one limit for each of the {fields} fields of lengths, "
                f"got {self.max_tokens!r}"
            )

    def room(self, lengths: Array) -> Array:
        """Return `lengths` after the regime's rounding. One beyond the last tier stays as it is."""
        self.check_fields(lengths)
        regimes = field_regimes(self.regime, lengths)
        beyond = self._beyond_tiers(lengths)
        if beyond.any():
            room = np.where(beyond, lengths, padded_lengths(np.where(beyond, 0, lengths), regimes))
        else:
            room = padded_lengths(lengths, regimes)
        # A regime may crop a padded batch, but nothing crops the samples of a pack.
        return widened(np.maximum(room, lengths) if self.pricing.packed else room)

    def too_long(self, room: Array) -> Array:
        """Return which samples exceed a limit even alone."""
        over = np.zeros(len(room), bool)
        if self.max_tokens is not None:
            over |= field_sum(room > self.max_tokens) > 0
        if self.max_cost is not None:
            over |= self.pricing.of_samples(room) > self.max_cost
        return over

    def skipped(self, lengths: Array, indices: Array) -> Array:
        """Return which of the samples at `indices` to skip, or refuse one that does not fit."""
        room = self.room(lengths)
        self.pricing.check(room)
        over = self.too_long(room)
        untiered = self._beyond_tiers(lengths)
        if untiered.any():
            served = True if self.oversize == "alone" else ~over
            for at in np.flatnonzero((field_sum(untiered) > 0) & served):
                raise ValueError(
                    f"the sample at index {indices[at]} has length {lengths[at]}, beyond the last "
                    "tier; add a tier or shorten the sample"
                )
        if self.oversize == "error" and over.any():
            at = over.argmax()
            length, padded = lengths[at].tolist(), room[at].tolist()
            rounding = f" ({padded} when padded)" if padded != length else ""
            raise ValueError(
                f"the sample at index {indices[at]} has length {length}{rounding}, over {self}; "
                "raise the limit, cut long samples with ChunkedDataset, or pass oversize='skip' "
                "or 'alone'"
            )
        return over & (self.oversize == "skip")

    def capacities(self, room: Array, most: int) -> Array:
        """Return the size, 1 to `most`, of the largest padded batch that each sample can lead."""
        capacity = np.broadcast_to(min(self.max_batch_size or most, most), len(room))
        if self.max_tokens is not None:
            capacity = np.minimum(capacity, _times_within(room, self.max_tokens, most))
        if self.max_cost is not None:
            costs = self.pricing.of_samples(room)
            capacity = np.minimum(capacity, _times_within(costs, self.max_cost, most))
        return capacity

    def loads(self, room: Array) -> tuple[Array, Array]:
        """Return what each sample adds to a pack, one column for each limit, and those limits."""
        columns, limits = [], list[float]()
        if self.max_tokens is not None:
            columns.append(room)
            limits.extend(np.ravel(self.max_tokens))
        if self.max_cost is not None:
            columns.append(self.pricing.of_samples(room))
            limits.append(self.max_cost)
        if self.max_batch_size is not None:
            columns.append(np.ones(len(room), np.int64))
            limits.append(self.max_batch_size)
        return np.column_stack(columns), np.array(limits)

    def fullness(self, room: Array, offsets: Array) -> Array:
        """Return each batch's share of its tightest limit. Without limits, of the costliest."""
        if not (self.bound_lengths or self.max_batch_size):
            costs = self.pricing.of_batches(room, offsets)
            return costs / (costs.max(initial=0) or 1)
        if self.pricing.packed:
            loads, limits = self.loads(room)
            return (np.add.reduceat(loads, offsets[:-1]) / limits).max(axis=1)
        loads, limits = self.loads(np.maximum.reduceat(room, offsets[:-1]))
        return (loads * np.diff(offsets)[:, None] / limits).max(axis=1)

    def longest_piece(self) -> int:
        """Return the largest whole length that fits alone and is not cropped, or else 0."""

        def is_too_long(length: int) -> bool:
            lengths = np.array([length])
            room = self.room(lengths)
            cropped = room[0] < length or self._beyond_tiers(lengths).any()
            return bool(cropped or self.too_long(room)[0])

        high = 1  # doubling first spares a cost from lengths at which it would overflow
        while high < _LONGEST_PIECE and not is_too_long(high):
            high *= 2
        return bisect_left(range(1, high + 1), True, key=is_too_long)

    def settings(self) -> dict[str, Any]:
        """Return the limits as JSON would give them back. Of functions, only that they are set."""
        regimes = self.regime if isinstance(self.regime, tuple) else (self.regime,)
        return {
            "max_tokens": np.asarray(self.max_tokens).tolist(),
            "max_batch_size": self.max_batch_size,
            "max_cost": self.max_cost,
            "oversize": self.oversize,
            "cost": self.pricing.cost is not None,
            "regime": any(regime != NativeLength() for regime in regimes),
        }

    def __str__(self) -> str:
        names = ("max_tokens", "max_cost") if self.bound_lengths else ("max_batch_size",)
        return " or ".join(f"{name}={getattr(self, name)}" for name in names if getattr(self, name))

    def _beyond_tiers(self, lengths: Array) -> Array:
        regimes = field_regimes(self.regime, lengths)
        last = [each.tiers[-1] if isinstance(each, TieredLength) else np.inf for each in regimes]
        return lengths > last if min(last) < np.inf else np.zeros(0, bool)


def _times_within(sizes: Array, limit: float | tuple[float, ...], most: int) -> Array:
    """Return how many times, 1 to `most`, each row of `sizes` fits within `limit`."""
    with np.errstate(divide="ignore", over="ignore"):
        count = np.floor(np.minimum(np.divide(limit, sizes), most))
    # A quotient can round either way; the product is what the limit is about.
    count += (count + 1) * sizes <= limit
    count -= count * sizes > limit
    count = count if count.ndim == 1 else count.min(axis=1)
    return count.clip(1, most, out=count).astype(np.int64)
