"""Batches of a fixed padded size: many short samples, or a few long ones."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from omniloader._checks import Array, whole_number_or_none
from omniloader.collate.regimes import NativeLength, Regime, TieredLength
from omniloader.sampling._limited import LimitedBatchSampler
from omniloader.sampling._planning.budgets import cut_budgets
from omniloader.sampling._planning.plan import checksum, field_regimes, field_sum, padded_lengths
from omniloader.sampling.streams import SizedSampler

__all__ = ["TokenBudgetBatchSampler"]


class TokenBudgetBatchSampler(LimitedBatchSampler):
    """Make the fewest batches whose `count * padded length` is at most `max_tokens`.

    Args:
        sampler: The stream of indices that an epoch holds.
        lengths: Each sample's length by dataset index, of shape `(n,)` or `(n, fields)`.
        max_tokens: The hard limit, in the unit of `lengths`; one for each field.
        max_batch_size: The most samples in a batch.
        regime: How the collator will pad, so that its padding is counted; one, or one a field.
        pool_size: How many samples are sorted together. `None` pools the whole epoch, or about
            100 batches where the stream repeats indices.
        num_batches: Split batches until every epoch has this many, for trainers that read `len`
            once. An epoch that needs more is an error.
        oversize: A sample over the limit is an `"error"`, is left out with one warning
            (`"skip"`), or is a batch of its own (`"alone"`).
        shuffle: Whether to shuffle the batches across the epoch.
        seed: Seeds the shuffle, and a torch random sampler, together with the epoch.

    Examples:
        >>> list(TokenBudgetBatchSampler(range(6), [2, 6, 2, 3, 5, 2], 12, shuffle=False))
        [[0, 2, 5, 3], [4, 1]]
    """

    def __init__(
        self,
        sampler: SizedSampler,
        lengths: ArrayLike,
        max_tokens: float | Sequence[float],
        *,
        max_batch_size: int | None = None,
        regime: Regime | Sequence[Regime] = NativeLength(),
        pool_size: int | None = None,
        num_batches: int | None = None,
        oversize: Literal["error", "skip", "alone"] = "error",
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        self._max_batch_size = whole_number_or_none("max_batch_size", max_batch_size)
        self._regime = regime
        super().__init__(
            sampler, lengths, max_tokens, pool_size, num_batches, oversize, shuffle, seed
        )

    @override
    def _room_taken(self) -> Array:
        regimes = field_regimes(self._regime, self.lengths)
        last_tiers = [
            each.tiers[-1] if isinstance(each, TieredLength) else np.inf for each in regimes
        ]
        beyond = self.lengths > last_tiers
        if not beyond.any():
            return padded_lengths(self.lengths, regimes)
        # A sample needs no tier if it is never served, or is over the limit and dealt with there.
        untiered = field_sum(beyond) > 0
        if self._oversize != "alone":
            untiered &= field_sum(self.lengths > self._limits) == 0
        members = self._members()
        for index in members[untiered[members]]:
            raise ValueError(
                f"the sample at index {index} has length {self.lengths[index]}, beyond the last "
                "tier; add a tier or shorten the sample"
            )
        padded = padded_lengths(np.where(beyond, 0, self.lengths), regimes)
        return np.where(beyond, self.lengths, padded)

    @override
    def _cut_pools(self, padded: Array, pool_size: int | None) -> tuple[Array, Array]:
        return cut_budgets(padded, self._limits, self._max_batch_size, pool_size)

    @override
    def _typical_batch_size(self, padded: Array) -> float:
        return min(super()._typical_batch_size(padded), self._max_batch_size or np.inf)

    @override
    def _settings(self) -> dict[str, Any]:
        return super()._settings() | self._own_settings

    @cached_property
    def _own_settings(self) -> dict[str, Any]:
        # A regime is known by what it does: a user's own need not have a stable repr.
        return {
            "max_batch_size": self._max_batch_size,
            "regime": f"padding with checksum {checksum('<f8', self._padded)}",
        }
