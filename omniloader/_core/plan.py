"""Batches as flat arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from zlib import crc32

import numpy as np

from omniloader._checks import Array

_CHUNK = 1 << 16
_BATCHES_AT_ONCE = 256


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

    @property
    def sizes(self) -> Array:
        """The number of samples in each served batch."""
        return self.offsets[self.order + 1] - self.offsets[self.order]

    def batches(self, start: int = 0) -> Iterator[list[int]]:
        """Yield the served batches from number `start` on, each as a new list."""
        for at in range(start, len(self), _BATCHES_AT_ONCE):
            yield from self.serving(self.order[at : at + _BATCHES_AT_ONCE])._as_lists()

    def _as_lists(self) -> list[list[int]]:
        sizes = self.sizes
        if (sizes == sizes[0]).all():  # NumPy makes the lists twice as fast as slicing does
            return self.indices.take(self.offsets[self.order, None] + np.arange(sizes[0])).tolist()
        joined = self.joined()
        indices = joined.indices.tolist()
        return [indices[first:stop] for first, stop in pairwise(joined.offsets.tolist())]

    def serving(self, order: Array) -> "Plan":
        return Plan(self.indices, self.offsets, order)

    def joined(self, count: int = 1) -> "Plan":
        """Return the served batches alone, stored in order, with every `count` made one."""
        starts, sizes = self.offsets[self.order], self.sizes
        offsets = offsets_of(sizes)
        offsets = np.append(offsets[:-1:count], offsets[-1])
        return Plan(self.indices.take(ranges(starts, sizes)), offsets, np.arange(len(offsets) - 1))

    @cached_property
    def digest(self) -> str:
        return checksum("<i8", self.indices, self.offsets, self.order)


NO_BATCHES = Plan(np.arange(0), np.arange(1), np.arange(0))


def chained(plans: Sequence[Plan]) -> Plan:
    """Return one plan that serves `plans` one after another."""
    plans = [plan for plan in plans if len(plan.indices)]
    if len(plans) < 2:
        return plans[0] if plans else NO_BATCHES
    sizes = [np.diff(plan.offsets) for plan in plans]
    firsts = offsets_of([len(each) for each in sizes])
    return Plan(
        np.concatenate([plan.indices for plan in plans]),
        offsets_of(np.concatenate(sizes)),
        np.concatenate([plan.order + first for plan, first in zip(plans, firsts, strict=False)]),
    )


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


def run_numbers(offsets: Array) -> Array:
    """Return, for each item, the number of the run between two `offsets` that holds it."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def widened(lengths: Array) -> Array:
    """Return `lengths` in 64 bits, where sums and products do not overflow."""
    return lengths.astype(np.float64 if lengths.dtype.kind == "f" else np.int64, copy=False)


def field_sum(values: Array) -> Array:
    return values if values.ndim == 1 else values.sum(axis=1)


def checksum(dtype: str, *arrays: Array) -> str:
    """Return a digest of the arrays' values, the same for any width and byte order."""
    crc = 0
    for array in arrays:
        for at in range(0, len(array), _CHUNK):
            crc = crc32(np.ascontiguousarray(array[at : at + _CHUNK], dtype).data, crc)
    return f"{crc:08x}"


def each_part(parts: Array, cut: Callable[[slice], tuple[Array, Array]]) -> tuple[Array, Array]:
    """Cut the items between each two of the offsets `parts`, and put the cuts end to end."""
    orders, ends = [np.arange(0)], [np.arange(1)]
    for start, stop in pairwise(parts.tolist()):
        order, offsets = cut(slice(start, stop))
        orders.append(start + order)
        ends.append(start + offsets[1:])
    return np.concatenate(orders), np.concatenate(ends)
