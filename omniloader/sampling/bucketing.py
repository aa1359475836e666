"""Batches of a fixed size whose samples have similar lengths."""

from typing import Literal

from numpy.typing import ArrayLike
from typing_extensions import Unpack

from omniloader._checks import whole_number_or_none
from omniloader._core.costs import Cost
from omniloader._core.policies import Buckets
from omniloader._indexed.order import SizedSampler
from omniloader.sampling.planned import PlannedBatchSampler, PlanOptions


class LengthBucketBatchSampler(PlannedBatchSampler):
    """Make batches of `batch_size` samples that have similar lengths.

    It sorts a pool of samples by length, and cuts it into batches. `bucket_multiplier` is the
    number of batches in a pool, and replaces `pool_size`. With `None`, the whole epoch is one pool.
    That pads the least, but then only samples of equal length change batches between epochs.

    The other arguments are those of `PlannedBatchSampler` and `Buckets`.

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
        cost: Cost | None = None,
        **options: Unpack[PlanOptions],
    ) -> None:
        policy = Buckets(batch_size, remainder=remainder, drop_last=drop_last, cost=cost)
        multiplier = whole_number_or_none("bucket_multiplier", bucket_multiplier)
        pool = multiplier and multiplier * policy.batch_size
        super().__init__(
            sampler, lengths, policy, pool_size=pool, shuffle=shuffle, seed=seed, **options
        )
