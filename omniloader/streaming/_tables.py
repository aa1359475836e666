"""Pieces and batches, held in NumPy columns, because an object for each would be slow."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from omniloader._checks import Array
from omniloader._core.plan import field_sum, offsets_of, ranges

# A piece is `length` tokens, from token `start` on, of a sample whose length is `whole`.
NAME = ("source", "shard", "position", "whole", "start", "length")
UNEQUAL_FIELDS = (
    "length must give as many numbers for every sample, one for each field; "
    "to measure a sequence, return its len()"
)


@dataclass(frozen=True, eq=False)
class Pieces:
    """Samples or pieces of samples: their `NAME` records, `group_by` keys and contents."""

    names: Array
    keys: Array
    samples: Array

    @staticmethod
    def named(*columns: ArrayLike) -> "Pieces":
        """Return pieces with the columns of `NAME`, and None for each key and sample."""
        size, *fields = np.shape(columns[-1])
        names = np.empty(size, _name_type(*fields))
        for field, column in zip(NAME, columns, strict=True):
            names[field] = column
        return Pieces(names, np.empty(size, object), np.empty(size, object))

    @staticmethod
    def joined(parts: Iterable["Pieces"]) -> "Pieces":
        parts = list(filter(None, parts))
        if len(parts) < 2:
            return parts[0] if parts else NO_PIECES
        if len({part.names.dtype for part in parts}) > 1:
            raise ValueError(UNEQUAL_FIELDS)
        return Pieces(
            np.concatenate([part.names for part in parts], dtype=parts[0].names.dtype),
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.samples for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: Array | slice) -> "Pieces":
        """Return the pieces at some indices. A slice gives a view, which keeps the others alive."""
        if isinstance(rows, slice):
            return Pieces(self.names[rows], self.keys[rows], self.samples[rows])
        return Pieces(self.names.take(rows), self.keys.take(rows), self.samples.take(rows))

    @property
    def lengths(self) -> Array:
        return _whole_if_possible(self.names["length"])

    @property
    def tokens(self) -> Array:
        return field_sum(self.names["length"])

    def emptied(self) -> "Pieces":
        """Return the same names, with None for each key and sample."""
        nothing = np.broadcast_to(np.array(None), len(self))
        return Pieces(self.names, nothing, nothing)

    def columns(self) -> list[list[Any]]:
        """Return the names as plain lists, from which `named` makes them again."""
        return [_whole_if_possible(self.names[field]).tolist() for field in NAME]

    def rows(self) -> list[tuple[Any, ...]]:
        """Return each name as a plain tuple."""
        columns = zip(NAME, self.columns(), strict=True)
        plain = [
            map(tuple, each) if self.names[field].ndim > 1 else each for field, each in columns
        ]
        return list(zip(*plain, strict=True))


@dataclass(frozen=True, eq=False)
class Batches:
    """Batch `b` is `pieces[offsets[b]:offsets[b + 1]]`."""

    pieces: Pieces
    offsets: Array

    @staticmethod
    def joined(parts: Iterable["Batches"]) -> "Batches":
        parts = [NO_BATCHES, *parts]
        sizes = np.concatenate([part.sizes for part in parts])
        return Batches(Pieces.joined(part.pieces for part in parts), offsets_of(sizes))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, which: Array | slice) -> "Batches":
        """Return the batches at some indices, a mask or a slice. It keeps no other sample alive."""
        starts, sizes = self.offsets[:-1][which], self.sizes[which]
        if np.array_equal(starts, self.offsets[:-1]):
            return self
        return Batches(self.pieces[ranges(starts, sizes)], offsets_of(sizes))

    @property
    def sizes(self) -> Array:
        return np.diff(self.offsets)

    def emptied(self) -> "Batches":
        return Batches(self.pieces.emptied(), self.offsets)


@cache
def _name_type(*fields: int) -> np.dtype[Any]:
    is_length = {"whole", "length"}.__contains__
    return np.dtype(
        [(field, "f8", fields) if is_length(field) else (field, "i8") for field in NAME]
    )


def _whole_if_possible(numbers: Array) -> Array:
    whole = numbers.astype(np.int64)
    return whole if (whole == numbers).all() else numbers.copy()


NO_PIECES = Pieces.named(*[[]] * len(NAME))
NO_BATCHES = Batches(NO_PIECES, np.arange(1))
