"""What budgets and packing share: a hard limit, oversize samples, pools and a pinned count."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from omniloader._checks import Array, one_of, whole_number_or_none
from omniloader.sampling._planning.plan import batch_costs, field_sum, widened
from omniloader.sampling._planning.splitting import split_costliest
from omniloader.sampling._source import fixed_members
from omniloader.sampling.planned import PlannedBatchSampler
from omniloader.sampling.streams import SizedSampler

_POOL_BATCHES = 100


class LimitedBatchSampler(PlannedBatchSampler):
    """A batch sampler whose batches stay within `max_tokens`."""

    def __init__(
        self,
        sampler: SizedSampler,
        lengths: ArrayLike,
        max_tokens: float | Sequence[float],
        pool_size: int | None,
        num_batches: int | None,
        oversize: str,
        shuffle: bool,
        seed: int,
    ) -> None:
        super().__init__(sampler, lengths, shuffle=shuffle, seed=seed)
        self._limits = _as_limits(max_tokens, self.lengths)
        self._pool_size = whole_number_or_none("pool_size", pool_size)
        self._num_batches = whole_number_or_none("num_batches", num_batches)
        self._oversize = one_of("oversize", oversize, ("error", "skip", "alone"))
        self._padded = self._room_taken()
        over = widened(self._padded) > self._limits
        self._too_long: Array = field_sum(over) > 0
        found = self._find_oversize(self._members())
        if found and oversize == "skip":
            warnings.warn(
                f"skipping {found} samples that do not fit max_tokens={max_tokens}", stacklevel=3
            )

    @abstractmethod
    def _cut_pools(self, padded: Array, pool_size: int | None) -> tuple[Array, Array]: ...

    def _members(self) -> Array:
        """Return the indices that the stream may yield."""
        members = fixed_members(self.sampler)
        return np.arange(len(self.lengths)) if members is None else np.asarray(members, np.int64)

    def _room_taken(self) -> Array:
        return self.lengths

    def _typical_batch_size(self, padded: Array) -> float:
        fullness = float(np.max(padded.mean(axis=0) / self._limits))
        return 1 / max(fullness, 1 / len(padded))

    @override
    def cut(self, lengths: Array) -> tuple[Array, Array]:
        return self._cut_pools(lengths, self._pool_size)

    @override
    def _select(self, indices: Array) -> Array:
        if self._oversize != "alone" and self._find_oversize(indices):
            indices = indices[~self._too_long[indices]]
        if self._num_batches and self._num_batches > len(indices):
            raise ValueError(
                f"num_batches={self._num_batches}, but the epoch has only {len(indices)} samples"
            )
        return indices

    @override
    def _cut(self, indices: Array, lengths: Array) -> tuple[Array, Array]:
        if self._pool_size is None and _has_repeats(indices, len(self.lengths)):
            # In one pool, the copies of an index would sort into the same batch.
            pool_size = int(_POOL_BATCHES * max(1, self._typical_batch_size(lengths)))
            order, offsets = self._cut_pools(lengths, pool_size)
        else:
            order, offsets = self.cut(lengths)
        if self._num_batches is None:
            return order, offsets
        extra = self._num_batches - (len(offsets) - 1)
        if extra < 0:
            raise ValueError(
                f"num_batches={self._num_batches}, but this epoch needs {len(offsets) - 1} "
                "batches; raise num_batches or max_tokens"
            )
        lengths = lengths[order]
        costs = batch_costs(lengths, offsets, self._packed)
        return order, split_costliest(lengths, offsets, costs, extra, self._packed)[0]

    def _find_oversize(self, indices: Array) -> int:
        """Return how many of `indices` do not fit, or refuse the first of them."""
        found = indices[self._too_long[indices]]
        if len(found) and self._oversize == "error":
            length, padded = self.lengths[found[0]].tolist(), self._padded[found[0]].tolist()
            rounding = f" ({padded} when padded)" if padded != length else ""
            raise ValueError(
                f"the sample at index {found[0]} has length {length}{rounding}, over max_tokens="
                f"{self._limits.tolist()}; raise the limit, or pass oversize='skip' or 'alone'"
            )
        return len(found)

    @override
    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {
            "max_tokens": self._limits.tolist(),
            "pool_size": self._pool_size,
            "num_batches": self._num_batches,
            "oversize": self._oversize,
        }


def _as_limits(max_tokens: float | Sequence[float], lengths: Array) -> Array:
    limits = np.asarray(max_tokens)
    if limits.dtype.kind not in "iuf":
        raise TypeError(f"max_tokens must be a number, or one for each field, got {max_tokens!r}")
    fields = lengths.shape[1] if lengths.ndim == 2 else 1
    if limits.size != fields:
        raise ValueError(
            f"max_tokens must hold one limit for each of the {fields} fields of lengths, "
            f"got {max_tokens!r}"
        )
    if not (np.isfinite(limits) & (limits > 0)).all():
        raise ValueError(f"max_tokens must be above zero and finite, got {max_tokens!r}")
    return widened(limits.reshape(lengths.shape[1:]))


def _has_repeats(indices: Array, size: int) -> bool:
    seen = np.zeros(size, bool)
    seen[indices] = True
    return int(seen.sum()) < len(indices)
