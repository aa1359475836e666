"""Cutting a long sample into pieces, for streams and `ChunkedDataset` alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from omniloader._tensors import has_axis


def cut_piece(sample: Any, length: int, start: int, stop: int, key: str | int | None = None) -> Any:
    """Return `sample` with every value whose first axis has `length` entries cut to `start:stop`.

    Other values are kept whole. So is text, since an id may have that length by chance, unless it
    is what was measured: the value at `key`, or the only value of that length.

    Examples:
        >>> cut_piece({"ids": [5, 6, 7], "position_ids": [0, 1, 2], "name": "abc"}, 3, 1, 3)
        {'ids': [6, 7], 'position_ids': [0, 1], 'name': 'abc'}
    """
    found = []

    def cut(value: Any, name: Any, all_text: bool) -> Any:
        if isinstance(value, Mapping):
            return {name: cut(item, name, all_text) for name, item in value.items()}
        if isinstance(value, str | bytes):
            is_sequence = all_text or (key is not None and name == key)
        else:
            is_sequence = has_axis(value)
        if is_sequence and len(value) == length:
            found.append(name)
            piece = _own_copy(value[start:stop])
            return _restarted(piece, value[0]) if name == "position_ids" else piece
        if isinstance(value, tuple):
            items = [cut(item, name, all_text) for name, item in enumerate(value)]
            return getattr(value, "_make", tuple)(items)
        return value

    for all_text in (False, True):
        piece = cut(sample, None, all_text)
        if found:
            return piece
    raise ValueError(f"the sample holds no sequence of its length, {length}, so it cannot be cut")


def _own_copy(piece: Any) -> Any:
    # A view would keep the whole sample alive, and pickle would send all of it to a worker.
    if isinstance(piece, Tensor):
        return piece.clone()
    return piece.copy() if isinstance(piece, np.ndarray) else piece


def _restarted(positions: Any, first: Any) -> Any:
    """Return `positions` counting from `first`, up to where they start again by themselves."""
    values = np.array(positions.tolist() if isinstance(positions, Tensor) else positions)
    restarts = np.flatnonzero((values[1:] <= values[:-1]).all(axis=tuple(range(1, values.ndim))))
    values[: restarts[0] + 1 if len(restarts) else None] -= values[0] - np.asarray(first)
    if isinstance(positions, Tensor):
        return positions.new_tensor(values)
    return values if isinstance(positions, np.ndarray) else type(positions)(values.tolist())
