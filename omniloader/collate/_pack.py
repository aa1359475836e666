"""Lay samples out in a packed row, and build the tensors that mark their boundaries."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import Array
from omniloader._tensors import check_fill, model_dtype
from omniloader.collate._masks import positions_by_token
from omniloader.collate._memory import cat, empty
from omniloader.collate._rows import Rows, spaced
from omniloader.collate.rules import Key


class Pack:
    """The layout of one row. A segment is a sample, or padding that no sample may see."""

    def __init__(self, tokens: Rows, multiple_of: int, pad_to: int | None, causal: bool) -> None:
        self.key, self.lengths, self.causal = tokens.key, tokens.lengths, causal
        self.gaps = -self.lengths % multiple_of
        sizes = (self.lengths + self.gaps).tolist()
        total = sum(sizes)
        self.width = pad_to or total
        if total > self.width:
            remedy = "make pad_to at least the sampler's max_tokens"
            if self.gaps.any():
                remedy += f", and give the sampler regime=NativeLength({multiple_of})"
            raise ValueError(f"the batch has {total} tokens, more than pad_to={pad_to}; {remedy}")
        self.tail = self.width - total
        self._rounds = multiple_of > 1
        if not causal:  # a causal sample cannot see the padding after it, so they share a segment
            sizes = np.column_stack([self.lengths, self.gaps]).ravel().tolist()
        segments = [size for size in (*sizes, self.tail) if size]
        self.longest = max(segments, default=0)
        self.segments = np.array(segments, np.int64)
        self.boundaries = np.array([0, *accumulate(segments)], np.int64)
        self.offsets = np.arange(self.width)
        self.offsets -= self.boundaries[:-1].repeat(self.segments)

    @property
    def is_token(self) -> Array:
        """Where the row holds a sample's own token, and not padding."""
        if not (self.tail or self._rounds):
            return np.ones(self.width, bool)
        runs = np.column_stack([self.lengths, self.gaps]).ravel()
        runs[-1] += self.tail
        return (np.arange(len(runs)) % 2 == 0).repeat(runs)

    def per_token(self, key: Key, values: list[Any]) -> Rows:
        """Read a column that must have one entry for each token."""
        rows = Rows.of(key, values)
        for i in np.flatnonzero(rows.lengths != self.lengths):
            raise ValueError(
                f"{key!r} has {rows.lengths[i]} entries in sample {i}, but {self.key!r} has "
                f"{self.lengths[i]}; if it does not hold one entry per token, give it "
                "Concat(), Stack(), Pad() or Keep() in rules"
            )
        return rows.to(model_dtype(key, rows.dtype))

    def row(self, rows: Rows, fill: float) -> Tensor:
        """Return the samples end to end as `[1, T]`, with `fill` as padding."""
        check_fill(rows.key, fill, rows.dtype)
        parts = spaced(rows.split(), self.gaps.tolist(), fill) if self._rounds else rows.pieces
        if self.tail:
            parts = [*parts, parts[0].new_full((self.tail, *parts[0].shape[1:]), fill)]
        return cat(parts).unsqueeze(0)

    def positions(self, start: int, supplied: list[Any] | None) -> Tensor:
        """Return the row's positions. A sample without its own counts up from `start`."""
        if supplied is None or all(own is None for own in supplied):
            row = torch.from_numpy(self.offsets[None] + start)
        else:
            row = self._own_positions(start, supplied)
        if self.tail and row.ndim == 2:
            # A model may have no later positions, or may rescale its rotations for them.
            reach = int(row[:, : -self.tail].max()) + 1 if self.tail < self.width else 0
            row[:, -self.tail :] = torch.arange(self.tail) % max(reach - start, 1) + start
        return row

    def _own_positions(self, start: int, supplied: list[Any]) -> Tensor:
        rows, has_axes = positions_by_token(supplied, self.lengths.tolist(), start)
        own = self.row(self.per_token("position_ids", rows), 0)
        if own.ndim > 2:
            return own.movedim(2, 0).contiguous() if has_axes else own
        # Positions keep rising through a sample's padding. A restart would look like a new sample.
        cells = np.arange(self.width)
        last = np.maximum.accumulate(np.where(self.is_token | (self.offsets == 0), cells, 0))
        return own[:, last] + torch.from_numpy(cells - last).to(own.device)

    def check_restarts(self, positions: Tensor) -> None:
        """Refuse positions that hide a boundary, since transformers finds the samples by them."""
        steps = positions[0].diff().numpy(force=True)
        if self.causal and (steps[self.boundaries[1:-1] - 1] == 1).any():
            raise ValueError(
                "one sample's position_ids run on from those of the sample before it, so a model "
                "would read the two as one; start them again in each sample, or leave them out"
            )

    def seq_idx(self) -> Tensor:
        indices = np.arange(len(self.segments), dtype=np.int32)
        return torch.from_numpy(np.repeat(indices, self.segments))[None]

    def block_mask(self, dtype: torch.dtype) -> Tensor:
        """Return an additive `[1, 1, T, T]` mask that keeps each segment to itself."""
        mask = empty((1, 1, self.width, self.width), torch.empty(0, dtype=dtype))
        mask.fill_(torch.finfo(dtype).min)
        for start, end in pairwise(self.boundaries):
            mask[0, 0, start:end, start:end].triu_(1 if self.causal else self.width)
        return mask
