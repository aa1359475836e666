"""The samples that a lane holds, and the pieces that long ones are cut into."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader._core.pieces import split_lengths
from omniloader._core.plan import field_sum
from omniloader._pieces import cut_piece
from omniloader._state.stream_tables import HELD, stacked
from omniloader.streaming._reading import UNEQUAL_FIELDS, Chunk, as_floats
from omniloader.streaming._setup import Setup

NAME = ["source", "shard", "position"]


@dataclass(frozen=True, eq=False)
class Window:
    """The samples that a lane holds: their `HELD` rows, whole lengths, keys and contents."""

    rows: Array
    wholes: Array
    keys: Array
    samples: Array

    @staticmethod
    def of(chunk: Chunk) -> "Window":
        """Return a window of the chunk's samples, without the unreadable ones."""
        if None in chunk.lengths:
            chunk = chunk.take([at for at, each in enumerate(chunk.lengths) if each is not None])
        rows = np.zeros(len(chunk.samples), HELD)
        rows["source"], rows["shard"], rows["position"] = chunk[:3]
        objects = (np.fromiter(each, object, len(rows)) for each in (chunk.keys, chunk.samples))
        return Window(rows, as_floats(chunk.lengths), *objects)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Array) -> "Window":
        columns = self.rows, self.wholes, self.keys, self.samples
        return Window(*(column.take(which, axis=0) for column in columns))

    def __add__(self, other: "Window") -> "Window":
        if not (self and other):
            return self or other
        if self.wholes.shape[1:] != other.wholes.shape[1:]:
            raise ValueError(UNEQUAL_FIELDS)
        pairs = (self.wholes, other.wholes), (self.keys, other.keys), (self.samples, other.samples)
        return Window(stacked([self.rows, other.rows]), *map(np.concatenate, pairs))

    @cached_property
    def lengths(self) -> Array:
        """The length of what is unserved of each sample, as integers if all are whole."""
        lengths = self.wholes
        if lengths.ndim == 1:
            lengths = np.where(self.rows["stop"], self.rows["stop"], lengths) - self.rows["start"]
        return lengths if (lengths % 1).any() else lengths.astype(np.int64)

    def name(self, at: int) -> tuple[int, int, int]:
        return self.rows[NAME][at].item()

    def indices(self, which: Array, setup: Setup) -> list[tuple[Any, str, int]]:
        """Return what users know some samples by: their sources, shards and positions."""
        columns = (self.rows[name][which].tolist() for name in NAME)
        names, shards = setup.names, [source.names for source in setup.sources]
        return [(names[i], shards[i][j], at) for i, j, at in zip(*columns, strict=True)]

    def tokens(self, setup: Setup) -> Array:
        """Return how many tokens will still be served of each sample."""
        tokens, truncates = field_sum(self.lengths), setup.limits.oversize == "truncate"
        return np.minimum(tokens, setup.longest or 0) if truncates else tokens

    def too_long(self, setup: Setup) -> Array:
        """Return which samples to skip. Refuse one that can be neither served nor skipped."""
        limits, lengths = setup.limits, self.lengths
        if setup.longest is not None:
            over = field_sum((lengths > setup.longest) & (lengths % 1 > 0) | (lengths.ndim > 1)) > 0
            fault = "cannot be cut, because it is not one whole number"
        else:
            over = limits.too_long(limits.room(lengths)) & (limits.oversize != "alone")
            fault = (
                f"does not fit in a batch of {limits}; raise the limit, or set the policy's "
                "oversize to 'split', 'truncate' or 'skip'"
            )
        if over.any() and limits.oversize != "skip":
            at = int(over.argmax())
            place, length = setup.where(*self.name(at)), lengths[at].tolist()
            raise ValueError(f"{place} has length {length}, which {fault}")
        return over


class Pieces(NamedTuple):
    """What batches hold: each is `lengths` tokens from `starts` on of the window's sample `of`."""

    of: Array
    starts: Array
    lengths: Array
    cropped: Array  # the tokens after it that truncating leaves out

    def in_order(self, steps: Array, longest: int | None) -> "Pieces":
        """Renumber each sample's full pieces, which are interchangeable, to be served in order.

        Then what is unserved of a sample is one run of tokens, which can be cut anew.
        """
        full = np.flatnonzero(self.lengths == longest) if longest else np.arange(0)
        starts = self.starts.copy()
        starts[full[np.lexsort((steps[full], self.of[full]))]] = self.starts[full]
        return self._replace(starts=starts)

    def halved(self, at: int) -> "Pieces":
        """Return the pieces with the second half of one as a new last piece."""
        of, starts, lengths, cropped = (np.append(column, column[at]) for column in self)
        lengths[at] //= 2
        starts[-1] += lengths[at]
        lengths[-1] -= lengths[at]
        return Pieces(of, starts, lengths, cropped)

    def contents(self, window: Window, which: Array, setup: Setup) -> list[Any]:
        """Return the samples of some pieces, cut where they are not whole."""
        of, starts, lengths = self.of[which], self.starts[which], self.lengths[which]
        samples, wholes = window.samples[of].tolist(), window.wholes[of]
        key = None if callable(setup.length) else setup.length
        for at in np.flatnonzero(field_sum(lengths != wholes)).tolist():
            start = int(starts[at])
            try:
                samples[at] = cut_piece(
                    samples[at], int(wholes[at]), start, start + int(lengths[at]), key
                )
            except ValueError as error:
                raise ValueError(f"at {setup.where(*window.name(of[at]))}, {error}") from None
        return samples


def pieces_of(window: Window, setup: Setup) -> Pieces:
    """Return the window's pieces, sample by sample."""
    lengths, starts, longest = window.lengths, window.rows["start"], setup.longest
    if longest is None:
        return Pieces(np.arange(len(window)), starts, lengths, np.zeros(len(window)))
    truncates = setup.limits.oversize == "truncate"
    of, before, kept = split_lengths(lengths, longest, truncate=truncates)
    return Pieces(of, starts[of] + before, kept, (lengths[of] - kept) * truncates)
