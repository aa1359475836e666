"""Turning samples into pieces that fit the policy's limits."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from omniloader._checks import Array
from omniloader._core.limits import Limits
from omniloader._core.plan import field_sum, ranges
from omniloader._pieces import cut_piece
from omniloader.streaming._catalog import Labels
from omniloader.streaming._reading import Key
from omniloader.streaming._tables import Pieces


@dataclass(frozen=True)
class Fitting:
    """Applies the policy's `oversize` setting to samples that are too long."""

    limits: Limits
    length: Key
    where: Labels

    @property
    def cuts(self) -> bool:
        return self.limits.oversize in ("split", "truncate")

    @cached_property
    def longest(self) -> int:
        return self.limits.longest_piece()

    def kept(self, read: Pieces) -> tuple[Array, Array]:
        """Return whether each sample is served, and how many of its tokens are."""
        is_skipped = self._too_long(read) & (self.limits.oversize == "skip")
        most = self.longest if self.limits.oversize == "truncate" else np.inf
        return ~is_skipped, np.where(is_skipped, 0, np.minimum(read.tokens, most))

    def fit(self, read: Pieces) -> Pieces:
        """Return the pieces to serve, with long samples cut or left out."""
        too_long, oversize = self._too_long(read), self.limits.oversize
        if oversize == "error":
            self._refuse(
                read,
                too_long,
                f"does not fit in a batch of {self.limits}; raise the limit, or set the policy's "
                "oversize to 'split', 'truncate' or 'skip'",
            )
        pieces = read
        if too_long.any() and oversize != "alone":
            pieces = self._split(read) if self.cuts else read[np.flatnonzero(~too_long)]
        partial = np.flatnonzero(field_sum(pieces.names["length"] != pieces.names["whole"]))
        key = None if callable(self.length) else self.length
        for at, (*place, whole, start, length) in zip(partial, pieces[partial].rows(), strict=True):
            try:
                pieces.samples[at] = cut_piece(
                    pieces.samples[at], whole, start, start + length, key
                )
            except ValueError as error:
                raise ValueError(f"at {self.where(*place)}, {error}") from None
        return pieces

    def _too_long(self, read: Pieces) -> Array:
        if not read:
            return np.zeros(0, bool)
        if self.cuts:  # a regime may crop, or have no tier for, a length within the limits
            return read.lengths > self.longest
        return self.limits.too_long(self.limits.room(read.lengths))

    def _split(self, read: Pieces) -> Pieces:
        """Return a row for each piece of each sample. Truncating keeps only the first."""
        lengths = read.lengths
        self._refuse(
            read,
            (lengths > self.longest) & (lengths % 1 > 0),
            "cannot be cut, because it is not a whole number",
        )
        most = None if self.limits.oversize == "split" else 1
        counts = np.ceil(lengths / self.longest).astype(np.int64).clip(1, most)
        pieces = read[np.repeat(np.arange(len(read)), counts)]
        before = ranges(np.zeros_like(counts), counts) * self.longest
        pieces.names["start"] += before
        pieces.names["length"] = np.minimum(pieces.names["length"] - before, self.longest)
        return pieces

    def _refuse(self, read: Pieces, faulty: Array, fault: str) -> None:
        for *place, _, _, length in read[np.flatnonzero(faulty)[:1]].rows():
            raise ValueError(f"{self.where(*place)} has length {length}, which {fault}")
