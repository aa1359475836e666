"""Pad along any axes, including those of ragged lists. Each value is copied once."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import Array
from omniloader._tensors import check_fill, has_axis, is_array, to_tensor
from omniloader.collate._columns import check_shapes, positive_axes, require_all
from omniloader.collate._memory import empty
from omniloader.collate.rules import Key

# One sample's value. A list holds the items of its first axis, whose shapes may differ.
Block: TypeAlias = "Tensor | list[Block]"


@dataclass
class Blocks:
    """A column whose values may differ along `axes`."""

    key: Key
    blocks: list[Block]
    dtype: torch.dtype
    axes: list[int]  # counted from the front, in the order in which the rule names them
    shapes: Array  # a row for each sample

    @classmethod
    def of(
        cls, key: Key, values: list[Any], axes: Sequence[int], dtype: torch.dtype | None = None
    ) -> "Blocks":
        blocks = values
        if not (is_flat := set(map(type, values)) == {Tensor}) or dtype is not None:
            require_all(key, values)
            blocks = [_block(v, f"{key!r} in sample {i}", dtype) for i, v in enumerate(values)]
        shapes = [_shape(key, block) for block in blocks]
        known = _known_shapes(shapes, least_rank=max(max(axes) + 1, -min(axes), len(axes)))
        axes = positive_axes(key, axes, known)
        check_shapes(key, known, free=axes)
        for i, block in enumerate(() if is_flat else blocks):
            if isinstance(block, list) and (needed := _ragged_axes(key, block)) - set(axes):
                raise ValueError(
                    f"{key!r} is a ragged list in sample {i}; to pad it, use "
                    f"rules={{{key!r}: Pad(axis={tuple(sorted(needed | set(axes)))})}}"
                )
        leaves = blocks if is_flat else list(_leaves(blocks))
        given = {leaf.dtype for leaf in leaves if leaf.numel()} or {leaf.dtype for leaf in leaves}
        dtype = dtype or reduce(torch.promote_types, given or {torch.int64})
        rank = len(next(iter(known.values())))
        sizes = np.array([shape + (0,) * (rank - len(shape)) for shape in shapes])
        return cls(key, blocks, dtype, axes, sizes)

    @property
    def longest(self) -> list[int]:
        """The largest size along each of `axes`."""
        return self.shapes[:, self.axes].max(axis=0).tolist()

    @property
    def lengths(self) -> Array:
        """Each sample's size along the padded axes, in the order of the mask's axes."""
        return self.shapes[:, sorted(self.axes) if self.axes[1:] else self.axes[0]]

    def to(self, dtype: torch.dtype) -> "Blocks":
        return replace(self, dtype=dtype)

    def mask(self, widths: Sequence[int], left: bool = False) -> Array:
        """Return the mask of the real cells. `widths` has the padded size of each of `axes`."""
        if len(widths) == 1:
            return length_mask(np.minimum(self.lengths, widths[0]), widths[0], left)
        ordered = [width for _, width in sorted(zip(self.axes, widths, strict=True))]
        mask = np.zeros((len(self.blocks), *ordered), bool)
        for cells, block in zip(mask, self.blocks, strict=True):
            self._mark(cells, block, 0, left)
        return mask

    def padded(self, mask: Array, fill: float, left: bool = False) -> Tensor:
        """Return a new tensor of the samples, padded with `fill` or cropped to fit `mask`."""
        check_fill(self.key, fill, self.dtype)
        shape = self.shapes.max(axis=0)
        shape[sorted(self.axes)] = mask.shape[1:]
        like = next(_leaves(self.blocks), torch.empty(0)).new_empty(0, dtype=self.dtype)
        batch = empty((len(self.blocks), *shape.tolist()), like)
        cells, blocks = batch, self.blocks
        # NumPy slices and copies faster, but has no gradients, no bfloat16 and no devices.
        with suppress(TypeError, RuntimeError):
            cells, blocks = _as_arrays([cells, blocks])
        _write(cells, blocks, fill, left)
        return batch

    def _mark(self, cells: Array, block: Block, axis: int, left: bool) -> None:
        if isinstance(block, Tensor):
            if block.shape != (0,):
                sizes = [n for at, n in enumerate(block.shape, axis) if at in self.axes]
                pairs = zip(sizes, cells.shape, strict=True)
                cells[tuple(_span(size, width, left) for size, width in pairs)] = True
        elif axis in self.axes:
            own = cells[_span(len(block), len(cells), left)]
            for i, item in enumerate(block[: len(own)]):
                self._mark(own[i, ...], item, axis + 1, left)
        elif block:  # along an axis that is not padded, the items all have one shape
            self._mark(cells, block[0], axis + 1, left)


def length_mask(lengths: Array, width: int, left: bool) -> Array:
    """Return a row of `width` flags for each length, with that many of them true."""
    # Copying windows out of one run of trues and falses is faster than comparing every cell.
    run = b"\0" * width + b"\1" * width if left else b"\1" * width + b"\0" * width
    start, step = (0, 1) if left else (width, -1)
    windows = np.ndarray((width + 1, width), bool, run, start, (step, 1))
    return windows[lengths]


def _as_arrays(blocks: list[Any]) -> list[Any]:
    return [_as_arrays(each) if isinstance(each, list) else each.numpy() for each in blocks]


def _write(cells: Any, block: Any, fill: float, left: bool) -> None:
    """Write `block` into `cells`, and `fill` around it. Both are tensors, or both are arrays."""
    sizes = (len(block),) if isinstance(block, list) else block.shape
    for axis, (size, width) in enumerate(zip(sizes, cells.shape, strict=False)):
        before = (slice(None),) * axis
        if size < width:
            cells[(*before, _span(width - size, width, not left))] = fill
            cells = cells[(*before, _span(size, width, left))]
        elif size > width:
            block = block[:width] if isinstance(block, list) else block[(*before, slice(width))]
    if isinstance(block, list):
        for i, item in enumerate(block):
            _write(cells[i, ...], item, fill, left)
    elif block.ndim == cells.ndim:  # otherwise it is [], and there is nothing to copy
        cells[...] = block


def _span(size: int, width: int, left: bool) -> slice:
    """Return where `size` cells lie in `width`, if the others are on the left or on the right."""
    return slice(max(width - size, 0), width) if left else slice(0, size)


def _known_shapes(shapes: list[tuple[int, ...]], least_rank: int) -> dict[int, tuple[int, ...]]:
    """Return the shapes by sample, without those of `[]` and `[[]]`, which fit any rank."""
    rank = max((len(shape) for shape in shapes if shape != (0,)), default=least_rank)
    known = {i: s for i, s in enumerate(shapes) if s != (0,) and (len(s) == rank or s[-1:] != (0,))}
    return known or {0: (0,) * rank}


def _block(value: Any, what: str, dtype: torch.dtype | None) -> Block:
    if not isinstance(value, list | tuple) or not all(map(has_axis, value)):
        return to_tensor(value, what, dtype)
    if value and not is_array(value[0]):
        try:  # nested lists convert much faster whole
            if (whole := to_tensor(value, what, dtype)).numel():
                return whole
        except ValueError:
            pass
    return [_block(item, what, dtype) for item in value]


def _leaves(blocks: list[Block]) -> Iterator[Tensor]:
    for block in blocks:
        if isinstance(block, Tensor):
            yield block
        else:
            yield from _leaves(block)


def _shape(key: Key, block: Block) -> tuple[int, ...]:
    """Return the smallest shape that holds `block`."""
    if isinstance(block, Tensor):
        return tuple(block.shape)
    shapes = {_shape(key, item) for item in block}
    rank = max(map(len, shapes), default=0)
    if any(len(shape) < rank and shape[-1] for shape in shapes):
        raise ValueError(f"{key!r} has items with different numbers of axes: {sorted(shapes)}")
    full = (shape for shape in shapes if len(shape) == rank)
    return (len(block), *map(max, zip(*full, strict=True)))


def _ragged_axes(key: Key, block: Block, axis: int = 0) -> set[int]:
    """Return the axes of a ragged list that must be padded for its mask to be exact."""
    if isinstance(block, Tensor):
        return set()
    sizes = enumerate(zip(*{_shape(key, item) for item in block}, strict=False), axis + 1)
    inner = {at for at, each in sizes if len(set(each)) > 1}
    inner = inner.union(*(_ragged_axes(key, item, axis + 1) for item in block))
    return inner | {axis} if inner else inner
