"""Batches that are joined end to end, and so need no padding."""

from typing import Literal

from numpy.typing import ArrayLike
from typing_extensions import override

from omniloader._checks import Array, as_lengths
from omniloader.sampling._limited import LimitedBatchSampler
from omniloader.sampling._planning.packs import cut_packs
from omniloader.sampling.streams import SizedSampler

__all__ = ["PackingBatchSampler"]


class PackingBatchSampler(LimitedBatchSampler):
    """Make few packs whose lengths sum to at most `max_tokens`, for `PackedCollator`.

    There are never more packs than best-fit decreasing makes of the same pool. Whole lengths are
    also packed by an exact search, which often reaches `ceil(total / max_tokens)`. No sample is
    cut.

    Args:
        sampler: The stream of indices that an epoch holds.
        lengths: Each sample's length, by dataset index.
        max_tokens: The capacity of a pack, a hard limit.
        pool_size: How many samples are packed together. `None` pools the whole epoch, or about
            100 packs where the stream repeats indices.
        num_batches: Split packs until every epoch has this many, for trainers that read `len`
            once. An epoch that needs more is an error.
        oversize: A sample over the limit is an `"error"`, is left out with one warning
            (`"skip"`), or is a pack of its own (`"alone"`).
        shuffle: Whether to shuffle the packs across the epoch.
        seed: Seeds the shuffle, and a torch random sampler, together with the epoch.

    Examples:
        >>> sorted(PackingBatchSampler(range(5), [7, 5, 3, 3, 2], 10))
        [[0, 2], [1, 3, 4]]
    """

    _packed = True

    def __init__(
        self,
        sampler: SizedSampler,
        lengths: ArrayLike,
        max_tokens: float,
        *,
        pool_size: int | None = None,
        num_batches: int | None = None,
        oversize: Literal["error", "skip", "alone"] = "error",
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        lengths = as_lengths(lengths)
        if lengths.ndim != 1:
            raise ValueError(f"packing takes one length a sample, got shape {lengths.shape}")
        super().__init__(
            sampler, lengths, max_tokens, pool_size, num_batches, oversize, shuffle, seed
        )

    @override
    def _cut_pools(self, padded: Array, pool_size: int | None) -> tuple[Array, Array]:
        return cut_packs(padded, self._limits.item(), pool_size)
