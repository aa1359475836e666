"""An epoch's batches as flat arrays, and what they cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from zlib import crc32

import numpy as np

from omniloader._checks import Array
from omniloader.collate.regimes import NativeLength, Regime

_CHUNK = 1 << 16


@dataclass(frozen=True, eq=False)
class Plan:
    """Batch `b` is `indices[offsets[b]:offsets[b + 1]]`; `order` lists the batches to serve.

    Shuffling, dropping and sharding change `order` alone, and so move no sample.
    """

    indices: Array
    offsets: Array
    order: Array

    def __len__(self) -> int:
        return len(self.order)

    def batches(self, start: int = 0) -> Iterator[list[int]]:
        for at in range(start, len(self), _CHUNK):
            ids = self.order[at : at + _CHUNK]
            starts, stops = self.offsets[ids].tolist(), self.offsets[ids + 1].tolist()
            for first, stop in zip(starts, stops, strict=True):
                yield self.indices[first:stop].tolist()

    def serving(self, order: Array) -> "Plan":
        return Plan(self.indices, self.offsets, order)

    def joined(self, count: int = 1) -> "Plan":
        """Return the served batches alone, stored in order, with every `count` made one."""
        starts = self.offsets[self.order]
        sizes = self.offsets[self.order + 1] - starts
        offsets = offsets_of(sizes)
        offsets = np.append(offsets[:-1:count], offsets[-1])
        return Plan(self.indices[ranges(starts, sizes)], offsets, np.arange(len(offsets) - 1))

    @cached_property
    def digest(self) -> str:
        return checksum("<i8", self.indices, self.offsets, self.order)


def offsets_of(sizes: Array | Sequence[int]) -> Array:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def even_offsets(total: int, size: int | None) -> Array:
    """Return offsets that cut `total` items into runs of `size` (None: into one run)."""
    return np.append(np.arange(0, total, min(size or total, total) or 1), total)


def ranges(starts: Array, sizes: Array) -> Array:
    """Return `arange(start, start + size)` for each pair, end to end."""
    offsets = offsets_of(sizes)
    flat = np.repeat(starts - offsets[:-1], sizes)
    flat += np.arange(offsets[-1])
    return flat


def widened(lengths: Array) -> Array:
    """Return `lengths` in 64 bits, where sums and products do not overflow."""
    return lengths.astype(np.float64 if lengths.dtype.kind == "f" else np.int64, copy=False)


def field_sum(values: Array) -> Array:
    return values if values.ndim == 1 else values.sum(axis=1)


def batch_costs(lengths: Array, offsets: Array, packed: bool = False) -> Array:
    """Return each batch's size in memory, given its samples' lengths in plan order."""
    if packed:
        return np.add.reduceat(lengths, offsets[:-1])
    return field_sum(np.maximum.reduceat(lengths, offsets[:-1])) * np.diff(offsets)


def field_regimes(regime: Regime | Sequence[Regime], lengths: Array) -> list[Regime]:
    """Return one regime for each field of `lengths`."""
    fields = 1 if lengths.ndim == 1 else lengths.shape[1]
    regimes = list(regime) if isinstance(regime, Sequence) else [regime] * fields
    if not all(isinstance(each, Regime) for each in regimes):
        raise TypeError(f"regime must be a Regime such as NativeLength(), got {regime!r}")
    if len(regimes) != fields:
        raise ValueError(f"regime has {len(regimes)} entries, but lengths has {fields} fields")
    return regimes


def padded_lengths(lengths: Array, regimes: Sequence[Regime]) -> Array:
    """Return the length to which each field's regime pads each entry."""
    if all(regime == NativeLength() for regime in regimes) or not len(lengths):
        return lengths
    if lengths.ndim == 2:
        columns = zip(lengths.T, regimes, strict=True)
        return np.column_stack([padded_lengths(column, [regime]) for column, regime in columns])
    values, inverse = np.unique(lengths, return_inverse=True)
    padded = np.array([regimes[0].padded_length(value) for value in values.tolist()])
    if (np.diff(padded) < 0).any():
        raise ValueError(f"{regimes[0]!r} pads a longer sample to a shorter length")
    return padded[inverse]


def checksum(dtype: str, *arrays: Array) -> str:
    """Return a digest of the arrays' values, the same for any width and byte order."""
    crc = 0
    for array in arrays:
        for at in range(0, len(array), _CHUNK):
            crc = crc32(np.ascontiguousarray(array[at : at + _CHUNK], dtype).data, crc)
    return f"{crc:08x}"
