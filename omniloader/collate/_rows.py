"""Pad along the first axis. This is the common case, so short samples avoid a Python loop."""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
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
from omniloader.collate._memory import cat, empty_array
from omniloader.collate.rules import Key

_READY_BLANKS = 4096  # steps; keeping them takes about 1 MB for each fill and dtype
# For samples with more steps or more elements, copying each is faster than one masked write.
_SHORT_ROW, _SMALL_ROW = 768, 2048
_LAYOUT = attrgetter("ndim", "dtype")
_NUMPY_DTYPES = (torch.int64, torch.int32, torch.bool, torch.float32, torch.float64, torch.uint16)


class Rows:
    """A column of sequences that differ only in length.

    `pieces` holds one tensor for each sample. Short samples are joined into a single piece.
    """

    def __init__(self, key: Key, pieces: list[Tensor], lengths: list[int]) -> None:
        self.key, self.pieces, self.dtype = key, pieces, pieces[0].dtype
        self.lengths, self.longest = np.fromiter(lengths, np.int64, len(lengths)), [max(lengths)]

    @classmethod
    def of(cls, key: Key, values: list[Any], dtype: torch.dtype | None = None) -> "Rows":
        at_once = _from_lists if type(values[0]) is list else _from_vectors
        at_once = _from_arrays if isinstance(values[0], np.ndarray) else at_once
        return at_once(key, values, dtype) or _one_by_one(key, values, dtype)

    def to(self, dtype: torch.dtype) -> "Rows":
        if dtype == self.dtype:
            return self
        return Rows(self.key, [piece.to(dtype) for piece in self.pieces], self.lengths.tolist())

    def split(self) -> list[Tensor]:
        """Return each sample's own tensor."""
        if len(self.pieces) > 1:
            return self.pieces
        return list(self.pieces[0].split(self.lengths.tolist()))

    def mask(self, widths: Sequence[int], left: bool = False) -> Array:
        """Return the mask of the real steps. `widths` has one entry, the padded length."""
        (width,) = widths
        lengths = self.lengths if self.longest[0] <= width else np.minimum(self.lengths, width)
        return length_mask(lengths, width, left)

    def padded(self, mask: Array, fill: float, left: bool = False) -> Tensor:
        """Return a new tensor of the samples, padded with `fill` or cropped to fit `mask`."""
        check_fill(self.key, fill, self.dtype)
        first, width = self.pieces[0], mask.shape[1]
        is_plain = self.dtype in _NUMPY_DTYPES and first.is_cpu and not first.requires_grad
        if len(self.pieces) == 1 and is_plain and self.longest[0] <= width:
            steps = first.numpy()
            batch, cells = empty_array(mask.shape + steps.shape[1:], steps.dtype)
            cells.fill(fill)
            cells[mask] = steps
            return batch
        pieces, gaps = self.split(), width - self.lengths
        if self.longest[0] > width:
            pieces, gaps = [piece[:width] for piece in pieces], np.maximum(gaps, 0)
        return cat(spaced(pieces, gaps.tolist(), fill, left)).unflatten(0, mask.shape)


def spaced(pieces: list[Tensor], gaps: list[int], fill: float, left: bool = False) -> list[Tensor]:
    """Return the parts to join, so that each piece has its gap of `fill` beside it."""
    first, widest = pieces[0], max(gaps)
    blanks: Sequence[Tensor] | dict[int, Tensor]
    if first.ndim == 1 and first.is_cpu and widest < _READY_BLANKS:
        blanks = _ready_blanks(fill, first.dtype)
    else:
        blank = first.new_full((widest, *first.shape[1:]), fill)
        blanks = {gap: blank[:gap] for gap in gaps}
    parts = []
    for piece, gap in zip(pieces, gaps, strict=True):
        if not gap:  # one empty part would make torch.cat three times slower
            parts.append(piece)
        else:
            parts += (blanks[gap], piece) if left else (piece, blanks[gap])
    return parts


@lru_cache(maxsize=32)
def _ready_blanks(fill: float, dtype: torch.dtype) -> list[Tensor]:
    """Return padding of every small size. Slicing it anew takes longer than copying a sample."""
    blank = torch.full((_READY_BLANKS,), fill, dtype=dtype, device="cpu")
    return [blank[:size] for size in range(_READY_BLANKS)]


def _from_lists(key: Key, values: list[Any], dtype: torch.dtype | None) -> Rows | None:
    """Convert flat lists of numbers all at once. Return `None` for any other column."""
    if set(map(type, values)) != {list}:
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
        return None  # _one_by_one raises an error that names the sample


def _from_arrays(key: Key, values: list[Any], dtype: torch.dtype | None) -> Rows | None:
    """Join 1-D NumPy arrays of one dtype all at once. Return `None` for any other column."""
    first = values[0]
    if not is_array(first) or dtype is not None or set(map(type, values)) != {type(first)}:
        return None
    if list(map(_LAYOUT, values)).count((1, first.dtype)) < len(values):
        return None
    lengths = list(map(len, values))
    if first.dtype.kind == "f" and sum(lengths) > _SHORT_ROW * len(lengths):
        return None  # waveforms are too large to copy twice
    return Rows(key, [torch.from_numpy(np.concatenate(values))], lengths)


def _from_vectors(key: Key, values: list[Any], dtype: torch.dtype | None) -> Rows | None:
    """Take 1-D tensors all at once. Return `None` for any other column."""
    if type(values[0]) is not Tensor or values[0].ndim != 1 or dtype is not None:
        return None
    try:
        lengths = list(map(Tensor.numel, values))
        if 0 in lengths:
            return None
        if sum(lengths) <= _SHORT_ROW * len(lengths):
            return Rows(key, [torch.cat(values)], lengths)
        return Rows(key, promoted(values), lengths) if set(map(Tensor.dim, values)) == {1} else None
    except (TypeError, RuntimeError):
        return None  # _one_by_one converts the odd sample, or names it


def _one_by_one(key: Key, values: list[Any], dtype: torch.dtype | None) -> Rows:
    tensors = tensors_of(key, values, dtype)
    shapes = [tensor.shape for tensor in tensors]
    known = {i: shape for i, shape in enumerate(shapes) if shape != (0,)}  # [] fits any shape
    if known:
        check_shapes(key, known, free=positive_axes(key, (0,), known))
    lengths = [shape[0] for shape in shapes]
    if 0 in lengths:  # an empty list takes the other samples' dtype and shape
        like = max(tensors, key=lambda tensor: (len(tensor), tensor.ndim))
        if not any(lengths) and dtype is None and not is_array(values[0]):
            like = like.long()
        tensors = [tensor if len(tensor) else like[:0] for tensor in tensors]
    is_short = sum(lengths) <= _SHORT_ROW * len(tensors)
    is_small = is_short and sum(map(Tensor.numel, tensors)) <= _SMALL_ROW * len(tensors)
    tensors = promoted(tensors)
    return Rows(key, [torch.cat(tensors)] if is_small else tensors, lengths)
