"""Padding along any axes, ragged lists included, with one copy of each value."""

from collections.abc import Callable, Iterator, Sequence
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
        require_all(key, values)
        blocks = [_block(v, f"{key!r} in sample {i}", dtype) for i, v in enumerate(values)]
        shapes = {i: _shape(key, block) for i, block in enumerate(blocks)}
        rank = max(max(axes) + 1, -min(axes), len(axes))
        known = {i: shape for i, shape in shapes.items() if shape != (0,)}  # [] fits any shape
        rank = max(map(len, known.values()), default=rank)
        # Nor does a list of empty lists say how many axes its items have.
        known = {i: s for i, s in known.items() if len(s) == rank or s[-1:] != (0,)}
        known = known or {0: (0,) * rank}
        axes = positive_axes(key, axes, known)
        check_shapes(key, known, free=axes)
        for i, block in enumerate(blocks):
            if isinstance(block, list) and (needed := _ragged_axes(key, block)) - set(axes):
                raise ValueError(
                    f"{key!r} is a ragged list in sample {i}; to pad it, use "
                    f"rules={{{key!r}: Pad(axis={tuple(sorted(needed | set(axes)))})}}"
                )
        leaves = list(_leaves(blocks))
        given = [leaf.dtype for leaf in leaves if leaf.numel()] or [leaf.dtype for leaf in leaves]
        dtype = dtype or reduce(torch.promote_types, set(given) or {torch.int64})
        sizes = np.array([shape + (0,) * (rank - len(shape)) for shape in shapes.values()])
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
        """Return where the samples' own cells are, once each of `axes` has its width."""
        ordered = [width for _, width in sorted(zip(self.axes, widths, strict=True))]
        mask = np.zeros((len(self.blocks), *ordered), bool)
        for cells, block in zip(mask, self.blocks, strict=True):
            self._mark(cells, block, 0, left)
        return mask

    def padded(self, mask: Array, fill: float, left: bool = False) -> Tensor:
        """Return a new tensor: the samples where `mask` is, cropped to it, and `fill` around."""
        shape = self.shapes.max(axis=0)
        shape[sorted(self.axes)] = mask.shape[1:]
        return paste(self.key, self.blocks, shape.tolist(), self.dtype, fill, left)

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


def paste(
    key: Key, blocks: list[Any], shape: Sequence[int], dtype: torch.dtype, fill: float, left: bool
) -> Tensor:
    """Return the batch of `blocks`, each padded or cropped to `shape`."""
    check_fill(key, fill, dtype)
    leaves = list(_leaves(blocks))
    filler = (leaves[0] if leaves else torch.empty(0)).new_full((), fill, dtype=dtype)
    batch = empty((len(blocks), *shape), filler)
    # NumPy slices several times faster than torch, but knows no gradients and no other device.
    is_plain = filler.is_cpu and not any(leaf.requires_grad for leaf in leaves)
    view: Callable[[Tensor], Any] = _bits if is_plain else torch.as_tensor

    def as_cells(leaf: Tensor) -> Any:
        return view(leaf if leaf.dtype == dtype else leaf.to(dtype))

    _write(view(batch), blocks, view(filler), left, as_cells)
    return batch


def _write(cells: Any, block: Block, fill: Any, left: bool, view: Callable[[Tensor], Any]) -> None:
    """Write `block` and the fill around it, so that each cell is written once."""
    sizes = block.shape if isinstance(block, Tensor) else (len(block),)
    own: tuple[slice, ...] = ()
    is_cropped = False
    for size, width in zip(sizes, cells.shape, strict=False):
        if size < width:
            cells[(*own, slice(width - size) if left else slice(size, None))] = fill
        own += (_span(size, width, left),)
        is_cropped |= size > width
    if isinstance(block, list):
        start = own[0].start
        for i, item in enumerate(block[: len(cells)], start):
            _write(cells[i], item, fill, left, view)
    elif block.ndim == cells.ndim:  # else it is [], with nothing to write
        cells[own] = view(block)[tuple(map(slice, cells.shape))] if is_cropped else view(block)


def _span(size: int, width: int, left: bool) -> slice:
    return slice(max(width - size, 0), width) if left else slice(0, size)


def _bits(tensor: Tensor) -> Array:
    """Return a NumPy view of `tensor`. A float type that NumPy lacks is viewed as integers."""
    if tensor.is_floating_point() and tensor.itemsize <= 2:
        tensor = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
    return tensor.numpy(force=True) if tensor.is_complex() else tensor.numpy()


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
        raise ValueError(f"{key!r} lists items of shapes {sorted(shapes)}, whose axes differ")
    full = (shape for shape in shapes if len(shape) == rank)
    return (len(block), *map(max, zip(*full, strict=True)))


def _ragged_axes(key: Key, block: Block, axis: int = 0) -> set[int]:
    """Return the axes that must be padded for the mask to tell a list's real cells."""
    if isinstance(block, Tensor):
        return set()
    sizes = enumerate(zip(*{_shape(key, item) for item in block}, strict=False), axis + 1)
    inner = {at for at, each in sizes if len(set(each)) > 1}
    inner = inner.union(*(_ragged_axes(key, item, axis + 1) for item in block))
    return inner | {axis} if inner else inner
