"""Padding along the first axis, the common case, without a Python step for each short sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import Array
from omniloader._tensors import check_fill, has_axis, is_array, to_tensor
from omniloader.collate._blocks import paste
from omniloader.collate._columns import (
    check_shapes,
    exemplar,
    positive_axes,
    promoted,
    tensors_of,
)
from omniloader.collate._memory import empty
from omniloader.collate.rules import Key

_SMALL_ROW = 1024  # elements; above it, a copy for each sample beats one masked scatter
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
        # Each row is a window on one run of true and false, which beats comparing every cell.
        run = b"\0" * width + b"\1" * width if left else b"\1" * width + b"\0" * width
        windows = np.ndarray((width + 1, width), bool, run, strides=(1, 1))
        lengths = self.lengths if self.longest[0] <= width else np.minimum(self.lengths, width)
        return windows[lengths if left else width - lengths]

    def padded(self, mask: Array, fill: float, left: bool = False) -> Tensor:
        """Return a new tensor: the samples where `mask` is, cropped to it, and `fill` around."""
        first, width = self.pieces[0], mask.shape[1]
        step = first.shape[1:]
        is_plain = self.dtype in _NUMPY_DTYPES and first.is_cpu and not first.requires_grad
        if len(self.pieces) > 1 or len(mask) == 1 or not is_plain or self.longest[0] > width:
            return paste(self.key, self.split(), (width, *step), self.dtype, fill, left)
        check_fill(self.key, fill, self.dtype)
        batch = empty((*mask.shape, *step), first)
        cells = batch.numpy()
        cells.fill(fill)
        cells[mask] = first.numpy()
        return batch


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
