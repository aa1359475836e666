"""Batches of a fixed size whose samples have similar lengths."""

from typing import Literal

from numpy.typing import ArrayLike

from omniloader._checks import whole_number_or_none
from omniloader._core.costs import Cost
from omniloader._core.policies import Buckets
from omniloader._run.stream import SizedSampler
from omniloader.sampling.planned import ApartKeys, PlannedBatchSampler

__all__ = ["LengthBucketBatchSampler", "SizedSampler"]


class LengthBucketBatchSampler(PlannedBatchSampler):
    """Sort each pool of the stream by length, and cut it into batches of `batch_size`.

    It is short for a `PlannedBatchSampler` with `Buckets`, and takes the arguments of both. In
    place of `pool_size` it has `bucket_multiplier`, the number of batches in a pool. `None` pools
    the whole epoch. That pads the least, but then only samples of equal length change batches
    between epochs.

    Examples:
        >>> list(LengthBucketBatchSampler(range(5), [9, 1, 8, 2, 50], 2, shuffle=False))
        [[1, 3], [2, 0], [4]]
    """

    # It has no `drop_last` attribute on purpose. Given one, Accelerate would drop whole batches
    # besides, and Lightning would try to rebuild this sampler for prediction.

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
        cost: Cost | None = None,
        num_batches: int | None = None,
        window: int | None = None,
        group_by: ArrayLike | None = None,
        together: ArrayLike | None = None,
        apart: ApartKeys | None = None,
    ) -> None:
        policy = Buckets(batch_size, remainder=remainder, drop_last=drop_last, cost=cost)
        multiplier = whole_number_or_none("bucket_multiplier", bucket_multiplier)
        super().__init__(
            sampler,
            lengths,
            policy,
            pool_size=multiplier and multiplier * policy.batch_size,
            num_batches=num_batches,
            window=window,
            group_by=group_by,
            together=together,
            apart=apart,
            shuffle=shuffle,
            seed=seed,
        )
