"""Batches of a fixed size whose samples have similar lengths."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from omniloader._checks import Array, one_of, whole_number, whole_number_or_none
from omniloader.sampling._planning.buckets import cut_buckets
from omniloader.sampling.planned import PlannedBatchSampler
from omniloader.sampling.streams import SizedSampler

__all__ = ["LengthBucketBatchSampler", "SizedSampler"]


class LengthBucketBatchSampler(PlannedBatchSampler):
    """Sort each pool of the stream by length, and cut it into batches of `batch_size`.

    An epoch of `n` samples has `ceil(n / batch_size)` batches, unless `drop_last` is set.

    Args:
        sampler: The stream of indices that an epoch holds.
        lengths: Each sample's length by dataset index, of shape `(n,)` or `(n, fields)`.
        batch_size: The number of samples in a full batch.
        bucket_multiplier: The number of batches in a pool. `None` pools the whole epoch, which
            pads the least possible, but then only equal lengths change places between epochs,
            and copies of an oversampled index meet.
        drop_last: Drop the stream's last `n % batch_size` indices. They go before sorting, or
            the longest samples would be the ones to go in every epoch.
        shuffle: Whether to shuffle the batches across the epoch.
        seed: Seeds the shuffle, and a torch random sampler, together with the epoch.
        remainder: `"single"` makes one short batch, where it saves most padding, and serves it
            last. `"spread"` lets any batch of the last pool be short, to pad less still.

    Examples:
        >>> list(LengthBucketBatchSampler(range(5), [9, 1, 8, 2, 50], 2, shuffle=False))
        [[1, 3], [2, 0], [4]]
    """

    def __init__(
        self,
        sampler: SizedSampler,
        lengths: ArrayLike,
        batch_size: int,
        bucket_multiplier: int | None = 100,
        drop_last: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        *,
        remainder: Literal["single", "spread"] = "single",
    ) -> None:
        super().__init__(sampler, lengths, shuffle=shuffle, seed=seed)
        self._full_size = whole_number("batch_size", batch_size)
        self._multiplier = whole_number_or_none("bucket_multiplier", bucket_multiplier)
        self._remainder = one_of("remainder", remainder, ("single", "spread"))
        # Given a public `drop_last`, Accelerate would drop whole batches besides, and Lightning
        # would try to rebuild this sampler for prediction.
        self._drop_last = bool(drop_last)
        self.batch_size = self._full_size if remainder == "single" or drop_last else None

    @override
    def cut(self, lengths: Array) -> tuple[Array, Array]:
        return cut_buckets(lengths, self._full_size, self._multiplier, self._remainder == "spread")

    @override
    def _select(self, indices: Array) -> Array:
        dropped = len(indices) % self._full_size if self._drop_last else 0
        return indices[: len(indices) - dropped]

    @override
    def _batch_order(self, offsets: Array, epoch: int) -> Array:
        order = super()._batch_order(offsets, epoch)
        if self.batch_size is None:
            return order
        short = (np.diff(offsets) < self.batch_size)[order]
        return np.concatenate([order[~short], order[short]])

    @override
    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {
            "batch_size": self._full_size,
            "bucket_multiplier": self._multiplier,
            "drop_last": self._drop_last,
            "remainder": self._remainder,
        }
