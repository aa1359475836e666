"""Cutting a long sample into pieces, for streams and indexed data alike."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from omniloader._arrow import sliced_row
from omniloader._tensors import LABEL_KEYS, has_axis

_names_words = re.compile(r"(^|_)(te?xt|transcri|sentence|caption|translation)").search
_names_a_thing = re.compile(r"(^|_)(id|label|class|name|path|file|url|source|speaker)").search


def read_piece(dataset: Any, index: int, length: int, start: int, stop: int) -> Any:
    """Return a piece of the sample at `index`. Of a Hugging Face row, only that part is decoded."""
    is_whole = (start, stop) == (0, length)
    if not is_whole and (piece := sliced_row(dataset, index, length, start, stop)) is not None:
        if "position_ids" in piece:
            first = sliced_row(dataset, index, length, 0, 1)["position_ids"][0]
            piece["position_ids"] = _restarted(piece["position_ids"], first)
        return piece
    sample = dataset[index]
    try:
        return sample if is_whole or sample is None else cut_piece(sample, length, start, stop)
    except ValueError as error:
        raise ValueError(f"at index {index}, {error}") from None


def cut_piece(sample: Any, length: int, start: int, stop: int, key: str | int | None = None) -> Any:
    """Return `sample` with every value whose first axis has `length` entries cut to `start:stop`.

    Other values are kept whole. So is text, since an id may have that length by chance, unless it
    is what was measured: the value at `key`, or the only value of that length. A transcript or a
    target sequence is about the whole sample, so a later piece that would get one is an error.

    Examples:
        >>> cut_piece({"ids": [5, 6, 7], "position_ids": [0, 1, 2], "name": "abc"}, 3, 1, 3)
        {'ids': [6, 7], 'position_ids': [0, 1], 'name': 'abc'}
    """
    found: dict[Any, Any] = {}
    kept: dict[Any, Any] = {}

    def cut(value: Any, name: Any, all_text: bool) -> Any:
        if isinstance(value, Mapping):
            return {name: cut(item, name, all_text) for name, item in value.items()}
        if isinstance(value, str | bytes):
            is_sequence = all_text or (key is not None and name == key)
        else:
            is_sequence = has_axis(value)
        if is_sequence and len(value) == length:
            piece = found[name] = _own_copy(value[start:stop])
            return _restarted(piece, value[0]) if name == "position_ids" else piece
        if isinstance(value, tuple):
            items = [cut(item, name, all_text) for name, item in enumerate(value)]
            return getattr(value, "_make", tuple)(items)
        kept[name] = value
        return value

    for all_text in (False, True):
        kept.clear()
        piece = cut(sample, None, all_text)
        if found:
            if start and kept:
                _refuse_targets(found, kept)
            return piece
    raise ValueError(
        f"the sample holds no sequence of its length, {length}, so it cannot be cut; if the data "
        "has changed, measure it again"
    )


def _type_of(values: Any) -> str:
    return str(values.dtype if hasattr(values, "dtype") else np.asarray(values[:1]).dtype)


def _refuse_targets(cut: dict[Any, Any], kept: dict[Any, Any]) -> None:
    """Ids, classes and the text that tokens were made from may go into every piece."""
    types = " ".join(map(_type_of, cut.values()))
    is_signal = "input_ids" not in cut and re.search(r"float|\bint16", types)  # audio, not tokens
    for name, value in kept.items():
        is_target: object
        if isinstance(value, str | bytes):
            is_prose = len(value.split()) > 1 and not _names_a_thing(str(name).lower())
            is_target = is_signal and (is_prose or _names_words(str(name).lower()))
        else:
            may_be = (is_signal or name in LABEL_KEYS) and has_axis(value) and len(value)
            # Zeros and ones are classes, or a mask.
            is_target = may_be and "int" in _type_of(value) and np.max(np.asarray(value)) > 1
        if is_target:
            raise ValueError(
                f"{name!r} is about the whole sample, and would be copied into each of its pieces; "
                "cut such samples yourself, leave them out with oversize='skip', or remove the key"
            )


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
