"""Orders of any size, computed piece by piece."""

from dataclasses import dataclass

import numpy as np

from omniloader._checks import Array
from omniloader._core.seeding import permutation

_ROUNDS = 6
_PIECE = 1 << 15  # stays in the cache
_SMALL = 1 << 12  # a network of so few bits mixes poorly, and such an order costs nothing to hold


@dataclass(frozen=True)
class LazyOrder:
    """A permutation of `range(size)` that is sliced like an array, and holds nothing.

    A Feistel network permutes the numbers below the next power of two. One that lands outside the
    range goes through again until it is inside, which keeps the whole a permutation.
    """

    size: int
    seed: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> Array:
        if self.size <= _SMALL:
            return permutation(self.size, self.seed)[span]
        keys = np.random.PCG64(self.seed).random_raw(_ROUNDS).astype(np.uint32)
        order = np.arange(*span.indices(self.size), dtype=np.uint64)
        for start in range(0, len(order), _PIECE):
            piece = order[start : start + _PIECE]
            piece[:] = self._scrambled(piece, keys)
            outside = np.flatnonzero(piece >= self.size)
            while len(outside):
                piece[outside] = again = self._scrambled(piece[outside], keys)
                outside = outside[again >= self.size]
        return order.view(np.int64)

    def _scrambled(self, numbers: Array, keys: Array) -> Array:
        bits = (self.size - 1).bit_length()
        left_bits, right_bits = bits // 2, bits - bits // 2
        left = (numbers >> np.uint64(right_bits)).astype(np.uint32)
        right = (numbers & np.uint64((1 << right_bits) - 1)).astype(np.uint32)
        for key in keys:
            noise = (right ^ key) * np.uint32(0x9E3779B1)
            noise ^= noise >> np.uint32(15)
            noise *= np.uint32(0x85EBCA77)
            left, right = right, left ^ (noise >> np.uint32(32 - left_bits))
            left_bits, right_bits = right_bits, left_bits
        return left.astype(np.uint64) << np.uint64(right_bits) | right


@dataclass(frozen=True)
class RangeOrder:
    """A `range` whose slices are arrays."""

    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, span: slice) -> Array:
        part = self.numbers[span]
        return np.arange(part.start, part.stop, part.step)
