"""One key's values across a batch: gathering, stacking and padding them."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import Array
from omniloader._tensors import check_fill, has_axis, is_array, is_numeric, to_tensor

IGNORE_INDEX = -100  # what torch's losses skip
_SMALL_ROW = 1024  # elements; above it, a copy for each sample beats one masked scatter
_NUMPY_DTYPES = (torch.int64, torch.int32, torch.bool, torch.float32)


def columns_of(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return each key's values, with `None` where a sample lacks the key."""
    if not len(samples):
        raise ValueError("cannot collate an empty batch")
    keys: dict[str, Any] = {}
    for sample in samples:
        if type(sample) is not dict and not isinstance(sample, Mapping):
            raise TypeError(f"samples must be dicts, got a {type(sample).__name__}")
        keys |= sample
    return {key: [sample.get(key) for sample in samples] for key in keys}


def exemplar(values: list[Any]) -> Any:
    """Return the first value that tells what kind they all are."""
    return next(filter(_tells, values), values[0])


def _tells(value: Any) -> bool:
    return value is not None and not (isinstance(value, list | tuple) and not value)


def is_sequence(values: list[Any]) -> bool:
    if isinstance(values[0], Tensor):
        return values[0].ndim > 0
    first = exemplar(values)
    return is_numeric(first) and has_axis(first)


def require_all(key: str, values: list[Any]) -> None:
    for i, value in enumerate(values):
        if value is None:
            raise ValueError(f"sample {i} lacks the key {key!r}, which the batch needs")


def stack(key: str, values: list[Any], dtype: torch.dtype | None = None) -> Tensor:
    tensors = _tensors(key, values, dtype)
    for i, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            raise ValueError(
                f"{key!r} has shape {tuple(tensor.shape)} in sample {i} but "
                f"{tuple(tensors[0].shape)} in sample 0; to pad it, make it one of "
                "DynamicCollator's sequence keys"
            )
    return torch.stack(tensors)


def stack_or_list(key: str, values: list[Any], may_lack: bool) -> Any:
    """Stack arrays and numbers, and list the rest. `may_lack` lets some samples lack a number."""
    first = exemplar(values)
    if is_array(first):
        return stack(key, values)
    if not is_numeric(first) or has_axis(first):
        return values
    if may_lack and not all(is_numeric(value) for value in values):
        return values
    is_plain = set(map(type, values)) <= {bool, int, float}
    return to_tensor(values, repr(key)) if is_plain else stack(key, values)


class Ragged:
    """Sequences that agree in all but length: as one tensor if they are small, else apart."""

    def __init__(self, key: str, pieces: list[Tensor], lengths: list[int]) -> None:
        self.key, self.pieces, self.dtype = key, pieces, pieces[0].dtype
        self.lengths, self.longest = np.fromiter(lengths, np.int64, len(lengths)), max(lengths)

    @classmethod
    def of(cls, key: str, values: list[Any], dtype: torch.dtype | None = None) -> "Ragged":
        if (
            type(values[0]) is list
            and set(map(type, values)) == {list}
            and _starts_with_number(exemplar(values))
        ):
            flat: list[Any] = []
            for value in values:
                flat += value
            try:
                joined = to_tensor(flat, repr(key), dtype)
                return cls(key, [joined], list(map(len, values)))
            except ValueError:
                pass  # converting them one by one names the sample
        tensors = _tensors(key, values, dtype)
        sizes = lengths = list(map(Tensor.numel, tensors))
        if set(map(Tensor.dim, tensors)) != {1}:
            lengths = _lengths_of_one_step_shape(key, [tuple(tensor.shape) for tensor in tensors])
        if 0 in lengths:  # an empty list has no dtype of its own to contribute
            like = max(tensors, key=lambda tensor: (len(tensor), tensor.ndim))
            if not any(lengths) and dtype is None and not is_array(values[0]):
                like = like.long()
            tensors = [tensor if len(tensor) else like[:0] for tensor in tensors]
        if sum(sizes) <= _SMALL_ROW * len(sizes):
            tensors = [torch.cat(tensors)]
        elif len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
            tensors = [tensor.to(reduce(torch.promote_types, dtypes)) for tensor in tensors]
        return cls(key, tensors, lengths)

    def to(self, dtype: torch.dtype) -> "Ragged":
        return Ragged(self.key, [piece.to(dtype) for piece in self.pieces], self.lengths.tolist())

    def joined(self) -> Tensor:
        return torch.cat(self.pieces)

    def mask(self, width: int, left: bool = False) -> Array:
        """Return where, in rows of `width`, the samples' own steps are."""
        # Each row is a window on one run of true and false, which beats comparing every cell.
        run = np.arange(2 * width) >= width if left else np.arange(2 * width) < width
        windows = np.ndarray((width + 1, width), bool, run, strides=(1, 1))
        lengths = self.lengths if self.longest <= width else np.minimum(self.lengths, width)
        return windows[lengths if left else width - lengths]

    def padded(self, mask: Array, fill: float, left: bool = False) -> Tensor:
        """Return a new tensor: the samples where `mask` is, cropped to it, and `fill` around."""
        first, width = self.pieces[0], mask.shape[1]
        check_fill(self.key, fill, first.dtype)
        shape = (*mask.shape, *first.shape[1:])
        plain = first.dtype in _NUMPY_DTYPES and first.is_cpu and not first.requires_grad
        if len(self.pieces) == 1 and plain and self.longest <= width:
            steps = first.numpy()
            cells = np.empty(shape, steps.dtype)
            cells.fill(fill)
            cells[mask] = steps
            return torch.from_numpy(cells)
        lengths = self.lengths.tolist()
        pieces = first.split(lengths) if len(self.pieces) == 1 else self.pieces
        blank = first.new_full((max(width - min(lengths), 0), *shape[2:]), fill)
        parts = []
        for piece, length in zip(pieces, lengths, strict=True):
            row = [piece[:width]] if length >= width else [piece, blank[: width - length]]
            parts += row[::-1] if left else row
        return torch.cat(parts).view(shape)


def _starts_with_number(value: list[Any]) -> bool:
    return bool(value) and not has_axis(value[0])


def _tensors(key: str, values: list[Any], dtype: torch.dtype | None) -> list[Tensor]:
    if dtype is None and set(map(type, values)) == {Tensor}:
        return values
    require_all(key, values)
    return [to_tensor(value, f"{key!r} in sample {i}", dtype) for i, value in enumerate(values)]


def _lengths_of_one_step_shape(key: str, shapes: list[tuple[int, ...]]) -> list[int]:
    known = next(i for i, shape in enumerate(shapes) if shape != (0,))  # [] fits any step
    for i, shape in enumerate(shapes):
        if not shape:
            raise ValueError(f"{key!r} is a scalar in sample {i}, and has no axis to pad")
        if shape[1:] != shapes[known][1:] and shape != (0,):
            raise ValueError(
                f"{key!r} has shape {shape} in sample {i} but "
                f"{shapes[known]} in sample {known}; only the first axis may differ"
            )
    return [shape[0] for shape in shapes]
