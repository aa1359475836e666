"""Lay samples out in a packed row, and build the tensors that mark their boundaries."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import Array
from omniloader._tensors import check_fill
from omniloader.collate._memory import cat, empty
from omniloader.collate._rows import Rows
from omniloader.collate.rules import Key


class Pack:
    """The layout of one row. A segment is a sample with its padding, or the padding at the end."""

    def __init__(self, tokens: Rows, multiple_of: int, pad_to: int | None) -> None:
        self.key, self.lengths = tokens.key, tokens.lengths
        self.gaps = -self.lengths % multiple_of
        total = int((self.lengths + self.gaps).sum())
        self.width = pad_to or total
        if total > self.width:
            remedy = "make pad_to at least the sampler's max_tokens"
            if self.gaps.any():
                remedy += f", and give the sampler regime=NativeLength({multiple_of})"
            raise ValueError(f"the batch has {total} tokens, more than pad_to={pad_to}; {remedy}")
        self.tail = self.width - total
        segments = np.append(self.lengths + self.gaps, self.tail)
        self._filled = np.append(self.lengths, 0)[segments > 0]
        self.segments = segments[segments > 0]
        self.boundaries = np.append(0, np.cumsum(self.segments))
        self.offsets = np.arange(self.width) - np.repeat(self.boundaries[:-1], self.segments)

    @cached_property
    def is_token(self) -> Array:
        """Where the row holds a sample's own token, and not padding."""
        return self.offsets < np.repeat(self._filled, self.segments)

    def per_token(self, key: Key, values: list[Any]) -> Rows:
        """Read a column that must have one entry for each token."""
        rows = Rows.of(key, values)
        for i in np.flatnonzero(rows.lengths != self.lengths):
            raise ValueError(
                f"{key!r} has {rows.lengths[i]} entries in sample {i}, but {self.key!r} has "
                f"{self.lengths[i]}; if it does not hold one entry per token, give it "
                "Concat(), Stack(), Pad() or Keep() in rules"
            )
        return rows

    def row(self, rows: Rows, fill: float) -> Tensor:
        """Return the samples end to end as `[1, T]`, with `fill` as padding."""
        check_fill(rows.key, fill, rows.dtype)
        first, parts = rows.pieces[0], rows.pieces
        blank = first.new_full((max(self.tail, int(self.gaps.max())), *first.shape[1:]), fill)
        if self.gaps.any():
            pairs = zip(rows.split(), self.gaps.tolist(), strict=True)
            parts = [part for piece, gap in pairs for part in (piece, blank[:gap])]
        return cat([*parts, blank[: self.tail]])[None]

    def positions(self, start: int, supplied: list[Any] | None) -> Tensor:
        """Return the row's positions. A sample without its own counts up from `start`."""
        counted = torch.from_numpy(self.offsets + start)[None]
        if supplied is None or all(own is None for own in supplied):
            return counted
        supplied = [
            np.arange(start, start + length) if own is None else own
            for own, length in zip(supplied, self.lengths.tolist(), strict=True)
        ]
        own = self.row(self.per_token("position_ids", supplied), 0)
        if own.ndim > 2:
            return own
        # Positions keep rising through a sample's padding. A restart would look like a new sample.
        cells = np.arange(self.width)
        last = np.maximum.accumulate(np.where(self.is_token | (self.offsets == 0), cells, 0))
        own = own[:, last] + torch.from_numpy(cells - last).to(own.device)
        own[:, self.width - self.tail :] += start
        return own

    def seq_idx(self) -> Tensor:
        indices = np.arange(len(self.segments), dtype=np.int32)
        return torch.from_numpy(np.repeat(indices, self.segments))[None]

    def block_mask(self) -> Tensor:
        """Return an additive `[1, 1, T, T]` mask, causal within each segment."""
        mask = empty((1, 1, self.width, self.width), torch.empty(0, dtype=torch.float32))
        mask.fill_(torch.finfo(torch.float32).min)
        for start, end in zip(self.boundaries, self.boundaries[1:], strict=False):
            mask[0, 0, start:end, start:end].triu_(1)
        return mask
