"""Pad the samples' own masks, and compute lengths and positions from a mask."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import Array
from omniloader._tensors import has_axis, to_tensor
from omniloader.collate._blocks import Blocks
from omniloader.collate._rows import Rows


class Masked(NamedTuple):
    """A padded column. Its mask and lengths become tensors only if the batch needs them."""

    values: Tensor
    own: Array  # the cells that the samples filled
    real: Array  # the same, less the cells that the samples' own masks hide
    sizes: Array  # the samples' lengths before cropping

    def mask(self) -> Tensor:
        mask = torch.from_numpy(self.real)
        return mask if self.values.is_cpu else mask.to(self.values.device)

    def lengths(self) -> Tensor:
        """Return each sample's steps along each padded axis, up to its last real one."""
        if self.real is self.own:
            return torch.from_numpy(np.minimum(self.sizes, self.own.shape[1:]))
        axes, lengths = range(1, self.own.ndim), []
        for axis in axes:
            others = tuple(other for other in axes if other != axis)
            backwards = np.flip(self.real.any(others), axis=1)
            reaches = np.logical_or.accumulate(backwards, axis=1)[:, ::-1]
            lengths.append((reaches & self.own.any(others)).sum(axis=1))
        return torch.from_numpy(np.stack(lengths, axis=1).reshape(self.sizes.shape))


def supplied_mask(name: str, flags: list[Any], of: Rows | Blocks, own: Array, left: bool) -> Array:
    """Return the samples' own masks for the column `of`, padded as it is."""
    # A single flag applies to every step of its sample, and a missing mask keeps them all.
    flags = [
        flag if has_axis(flag) else np.full(length, flag is None or bool(flag))
        for flag, length in zip(flags, of.lengths.tolist(), strict=True)
    ]
    rank = own.ndim - 1
    given = Rows.of(name, flags) if rank == 1 else Blocks.of(name, flags, range(rank))
    wrong = (given.lengths != of.lengths).reshape(len(own), -1).any(axis=1)
    if rank > 1:  # two ragged lists can differ and still have the same padded shape
        wrong |= (own & ~given.mask(own.shape[1:], left)).reshape(len(own), -1).any(axis=1)
    if not wrong.any() and (mask := given.padded(own, 0, left)).shape == own.shape:
        return mask.bool().numpy(force=True)
    i = int(wrong.argmax())
    raise ValueError(
        f"{name!r} in sample {i} must have one flag for each of the {of.lengths[i]} "
        f"steps of {of.key!r}, and no other axis"
    )


def hides_all(flags: list[Any]) -> bool:
    return not any(flag is None or torch.as_tensor(flag).any() for flag in flags)


def positions(tokens: Masked, attention_mask: Any) -> Tensor:
    """Count the real tokens from 0 along the last padded axis. Padding has position 0."""
    real = tokens.mask()
    if isinstance(attention_mask, Tensor) and attention_mask.shape == real.shape:
        real = real & attention_mask.bool()
    return (real.cumsum(-1) - 1) * real


def positions_by_token(
    supplied: list[Any], lengths: list[int], start: int = 0
) -> tuple[list[Tensor], bool]:
    """Return each sample's positions with the tokens first, and whether the tokens came last.

    They come last in positions with several axes, which are `[axes, T]` or `[axes, 1, T]`. A sample
    without its own counts up from `start`, on every axis.
    """
    rows = [
        torch.arange(start, start + n) if own is None else to_tensor(own, "'position_ids'")
        for own, n in zip(supplied, lengths, strict=True)
    ]
    shapes = [(row.shape, n) for row, n in zip(rows, lengths, strict=True) if row.ndim > 1]
    if not shapes or any(shape[-1] != n for shape, n in shapes):
        return rows, False
    axes = shapes[0][0][0]
    return [torch.atleast_2d(row).flatten(0, -2).expand(axes, -1).T for row in rows], True


def checked_lengths(name: str, supplied: list[Any], padded: Masked) -> Tensor:
    """Return the column's lengths. Raise if the samples hold different ones under `name`."""
    lengths = padded.lengths()
    for i, given in enumerate(supplied):
        cropped = None if given is None else np.minimum(np.asarray(given), padded.own.shape[1:])
        if cropped is not None and cropped.tolist() != lengths[i].reshape(-1).tolist():
            raise ValueError(
                f"sample {i} has {name}={given}, which lengths=True would replace with "
                f"{lengths[i].tolist()}; rename the key, or leave lengths=False"
            )
    return lengths


def put(batch: dict[Any, Any], name: Any, value: Any) -> None:
    """Add `value` to the batch. Raise if `name` already holds a different value."""
    first = batch.setdefault(name, value)
    if first is value:
        return
    if not (torch.is_tensor(first) and torch.is_tensor(value) and first.equal(value.to(first))):
        raise ValueError(
            f"the batch would hold two different values under {name!r}; "
            "give each key a different mask name in masks="
        )
