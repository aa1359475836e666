"""Padding along the first axis, the common case, without a Python step for each short sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import Array
from omniloader._tensors import check_fill, has_axis, is_array, to_tensor
from omniloader.collate._blocks import length_mask
from omniloader.collate._columns import (
    check_shapes,
    exemplar,
    positive_axes,
    promoted,
    tensors_of,
)
from omniloader.collate._memory import cat, empty
from omniloader.collate.rules import Key

_SMALL_ROW = 4096  # elements; above it, a copy for each sample beats one masked scatter
_NUMPY_DTYPES = (torch.int64, torch.int32, torch.bool, torch.float32, torch.float64, torch.uint16)


class Rows:
    """Sequences that agree in all but length: as one tensor if they are small, else apart."""

    def __init__(self, key: Key, pieces: list[Tensor], lengths: list[int]) -> None:
        self.key, self.pieces, self.dtype = key, pieces, pieces[0].dtype
        self.lengths, self.longest = np.fromiter(lengths, np.int64, len(lengths)), [max(lengths)]

    @classmethod
    def of(cls, key: Key, values: list[Any], dtype: torch.dtype | None = None) -> "Rows":
        return _from_lists(key, values, dtype) or _from_tensors(key, values, dtype)

    def to(self, dtype: torch.dtype) -> "Rows":
        return Rows(self.key, [piece.to(dtype) for piece in self.pieces], self.lengths.tolist())

    def split(self) -> list[Tensor]:
        """Return each sample's own tensor."""
        if len(self.pieces) > 1:
            return self.pieces
        return list(self.pieces[0].split(self.lengths.tolist()))

    def mask(self, widths: Sequence[int], left: bool = False) -> Array:
        """Return where the samples' own steps are, in rows of the one width."""
        (width,) = widths
        lengths = self.lengths if self.longest[0] <= width else np.minimum(self.lengths, width)
        return length_mask(lengths, width, left)

    def padded(self, mask: Array, fill: float, left: bool = False) -> Tensor:
        """Return a new tensor of the samples, padded with `fill` or cropped to fit `mask`."""
        check_fill(self.key, fill, self.dtype)
        first, width = self.pieces[0], mask.shape[1]
        shape = mask.shape + first.shape[1:]
        is_plain = self.dtype in _NUMPY_DTYPES and first.is_cpu and not first.requires_grad
        if len(self.pieces) == 1 and is_plain and self.longest[0] <= width:
            batch = empty(shape, first)
            cells = batch.numpy()
            cells.fill(fill)
            cells[mask] = first.numpy()
            return batch
        gaps = (width - self.lengths).tolist()
        blank = first.new_full((max(0, *gaps), *shape[2:]), fill)
        parts = []
        for piece, gap in zip(self.split(), gaps, strict=True):
            row = [piece, blank[:gap]] if gap > 0 else [piece[:width] if gap else piece]
            parts += row[::-1] if left else row
        return cat(parts).view(shape)


def _from_lists(key: Key, values: list[Any], dtype: torch.dtype | None) -> Rows | None:
    """Convert flat lists of numbers all at once. Return `None` for any other column."""
    if type(values[0]) is not list or set(map(type, values)) != {list}:
        return None
    first = exemplar(values)
    if not first or has_axis(first[0]):
        return None
    flat: list[Any] = []
    for value in values:
        flat += value
    try:
        return Rows(key, [to_tensor(flat, repr(key), dtype)], list(map(len, values)))
    except ValueError:
        return None  # converting them one by one names the sample


def _from_tensors(key: Key, values: list[Any], dtype: torch.dtype | None) -> Rows:
    tensors = tensors_of(key, values, dtype)
    sizes = lengths = list(map(Tensor.numel, tensors))
    if set(map(Tensor.dim, tensors)) != {1}:
        shapes = [tensor.shape for tensor in tensors]
        known = {i: shape for i, shape in enumerate(shapes) if shape != (0,)}  # [] fits any step
        check_shapes(key, known, free=positive_axes(key, (0,), known))
        lengths = [shape[0] for shape in shapes]
    if 0 in lengths:  # an empty list has no dtype of its own to contribute
        like = max(tensors, key=lambda tensor: (len(tensor), tensor.ndim))
        if not any(lengths) and dtype is None and not is_array(values[0]):
            like = like.long()
        tensors = [tensor if len(tensor) else like[:0] for tensor in tensors]
    is_small = sum(sizes) <= _SMALL_ROW * len(sizes)
    return Rows(key, [torch.cat(tensors)] if is_small else promoted(tensors), lengths)
