"""Lay samples out in a packed row, and build the tensors that mark their boundaries."""

from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import Array
from omniloader._tensors import check_fill, model_dtype
from omniloader.collate._memory import cat, empty
from omniloader.collate._rows import Rows, spaced
from omniloader.collate.rules import Key


class Pack:
    """The layout of one row. A segment is a sample with its padding, or the padding at the end."""

    def __init__(self, tokens: Rows, multiple_of: int, pad_to: int | None) -> None:
        self.key, self.lengths = tokens.key, tokens.lengths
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
        segments = [size for size in (*sizes, self.tail) if size]
        self.longest = max(segments, default=0)
        self.segments = np.array(segments, np.int64)
        self.boundaries = np.array([0, *accumulate(segments)], np.int64)
        self.offsets = np.arange(self.width)
        self.offsets -= self.boundaries[:-1].repeat(self.segments)

    @cached_property
    def is_token(self) -> Array:
        """Where the row holds a sample's own token, and not padding."""
        filled = np.append(self.lengths, 0).repeat(np.append(self.lengths + self.gaps, self.tail))
        return self.offsets < filled

    @cached_property
    def real_and_first(self) -> tuple[Tensor, Tensor]:
        """Rows that are true on the samples' tokens, and on each one's first."""
        return torch.from_numpy(self.is_token[None]), torch.from_numpy(self.offsets[None] == 0)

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
        counted = torch.from_numpy(self.offsets[None] + start)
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
