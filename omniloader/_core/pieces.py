"""Where long samples are cut."""

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import ranges, widened


def split_lengths(
    lengths: Array, longest: int, *, overlap: int = 0, truncate: bool = False
) -> tuple[Array, Array, Array]:
    """Return each piece's sample, the token at which it starts, and its length.

    Every sample has a piece, even an empty one. With `truncate`, it has no more than that.

    Examples:
        >>> [each.tolist() for each in split_lengths(np.array([7, 0]), 4)]
        [[0, 0, 1], [0, 4, 0], [4, 3, 0]]
    """
    lengths, stride = widened(lengths), longest - overlap
    counts = np.ceil((lengths - overlap) / stride).astype(np.int64).clip(1, 1 if truncate else None)
    owners = np.repeat(np.arange(len(lengths)), counts)
    starts = ranges(np.zeros_like(counts), counts) * stride
    return owners, starts, np.minimum(lengths[owners] - starts, longest)
