"""Turning samples into pieces that fit the policy's limits."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from omniloader._checks import Array
from omniloader._core.limits import Limits
from omniloader._pieces import cut_piece
from omniloader.streaming._dealing import Length, Span
from omniloader.streaming._reading import Catalog, Chunk, Key, failure, look_up

Name: TypeAlias = tuple[Any, ...]  # a piece's source, its shard and its `Span`


class Piece(NamedTuple):
    """A sample, or a piece of one, in memory."""

    source: int
    shard: int
    position: int
    whole: Length
    start: int
    length: Length
    key: Hashable
    sample: Any


Batch: TypeAlias = list[Piece]
Entry: TypeAlias = tuple[Span, Sequence[Piece]]  # a span that was read, and what is kept of it


def names_of(pieces: Iterable[Piece]) -> tuple[Name, ...]:
    return tuple([piece[:6] for piece in pieces])


def tokens_of(length: Length) -> float:
    return sum(length) if type(length) is tuple else length


def as_array(lengths: Sequence[Length]) -> Array:
    try:
        return np.array(lengths)
    except ValueError:
        raise ValueError(
            "length must give as many numbers for every sample, one for each field; "
            "to measure a sequence, return its len()"
        ) from None


@dataclass(frozen=True)
class Fitting:
    """What becomes of a sample: its key under `group_by`, and its pieces under `oversize`."""

    catalog: Catalog
    limits: Limits
    length: Key
    group_by: Key | None

    def entries(self, source: int, shard: int, chunk: Chunk) -> list[Entry]:
        lengths = as_array([span[3] for span, _ in chunk])
        entries: list[Entry] = []
        for (span, sample), too_long in zip(chunk, self._too_long(lengths).tolist(), strict=True):
            key = None if self.group_by is None else self._key(source, shard, span[0], sample)
            piece = Piece(source, shard, *span, key, sample)
            is_whole = not too_long and span[1] == span[3]
            entries.append((span, (piece,) if is_whole else self._pieces(piece, too_long)))
        return entries

    @property
    def cuts(self) -> bool:
        return self.limits.oversize in ("split", "truncate")

    @cached_property
    def longest(self) -> int:
        return self.limits.longest_piece()

    def _too_long(self, lengths: Array) -> Array:
        # A regime may crop, or have no tier for, a length that is within the limits.
        return (
            lengths > self.longest if self.cuts else self.limits.too_long(self.limits.room(lengths))
        )

    def _key(self, source: int, shard: int, position: int, sample: Any) -> Hashable:
        assert self.group_by is not None
        try:
            key = look_up(self.group_by, sample)
            key = key.item() if hasattr(key, "item") else key  # a tensor hashes by its address
            hash(key)
        except Exception as error:
            raise failure("group_by", self.catalog.where(source, shard, position), error) from error
        return key

    def _pieces(self, piece: Piece, too_long: bool) -> list[Piece]:
        """Return what is kept of `piece`, which still holds its whole sample."""
        oversize = self.limits.oversize
        if too_long and oversize == "skip":
            return []
        if too_long and oversize == "error":
            raise ValueError(
                f"{self._where(piece)} has length {piece.length}, which does not fit in a batch; "
                "raise the limit, or set the policy's oversize to 'split', 'truncate' or 'skip'"
            )
        if not too_long or not self.cuts:
            return [self._cut(piece, piece.start, piece.length)]
        if not isinstance(piece.length, int):
            raise ValueError(f"{self._where(piece)} has length {piece.length}, which cannot be cut")
        stop = piece.start + piece.length
        starts = range(piece.start, stop, self.longest) if oversize == "split" else [piece.start]
        return [self._cut(piece, start, min(self.longest, stop - start)) for start in starts]

    def _cut(self, piece: Piece, start: int, length: Length) -> Piece:
        if length == piece.whole:
            return piece
        key = None if callable(self.length) else self.length
        try:
            sample = cut_piece(piece.sample, piece.whole, start, start + length, key)
        except ValueError as error:
            raise ValueError(f"at {self._where(piece)}, {error}") from None
        return piece._replace(start=start, length=length, sample=sample)

    def _where(self, piece: Piece) -> str:
        return self.catalog.where(piece.source, piece.shard, piece.position)
