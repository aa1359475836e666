"""Finding the value that a field names in a record, and its length."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, TypeAlias

import numpy as np

from omniloader._checks import Array

Path: TypeAlias = tuple[str | int, ...]  # the keys that lead to a value

MEASURE = "measure the samples with sequence_lengths, or give the command a --tokenizer for text"
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

_shortened = reprlib.Repr()
_shortened.maxdict = _shortened.maxlist = 12
shown = _shortened.repr


def unchosen(record: Any) -> ValueError:
    """The error for a record that does not say where its length is. Its numbers may be ids."""
    return ValueError(
        f"the first record is {shown(record)}. If it has a length, choose it with --field: a name, "
        f"a number from 1, a path such as 2.1, or a difference such as 4-3. If not, {MEASURE}"
    )


def paths_of(field: str, record: Any, names: Sequence[str] = ()) -> list[Path]:
    """Return the path to a field, or two paths for a difference. `names` are a table's header."""
    if (path := _path(field, record, names)) is not None:
        return [path]
    for dash in re.finditer("-", field):
        end, start = (_path(s, record, names) for s in (field[: dash.start()], field[dash.end() :]))
        if end and start:
            return [end, start]
    if field == ".":
        return [()]
    raise ValueError(f"there is no field {field!r} in {shown(names or record)}")


def _path(field: str, record: Any, names: Sequence[str] = ()) -> Path | None:
    """A name that has a dot in it wins over a path."""
    if (key := _key(field, record, names)) is not None:
        return (key,)
    for dot in re.finditer(r"\.", field):
        key = _key(field[: dot.start()], record, names)
        if key is not None and (rest := _path(field[dot.end() :], _inside(record[key]))):
            return (key, *rest)
    return None


def _key(name: str, record: Any, names: Sequence[str]) -> Any:
    keys: list[Any]
    if isinstance(record, Mapping):
        keys = names = list(record)
    else:
        keys = list(range(len(record))) if isinstance(record, list | np.ndarray) else []
    found = [at for at, each in enumerate(names) if each == name]
    found = found or [at for at, each in enumerate(names) if each.lower() == name.lower()]
    if len(found) > 1:
        raise ValueError(f"{name!r} is both field {found[0] + 1} and field {found[1] + 1}")
    at = found[0] if found else int(name) - 1 if name.isdecimal() else -1
    return keys[at] if 0 <= at < len(keys) else None


def _inside(value: Any) -> Any:
    """Return what a cell holds: JSON, or else a shape such as `412,80`."""
    text = value.decode() if isinstance(value, bytes) else value
    if not isinstance(text, str):
        return value
    try:
        return json.loads(text) if text.lstrip().startswith(("[", "{")) else text.split(",")
    except json.JSONDecodeError:
        raise ValueError(f"{shown(text)} is not valid JSON; if it is text, {MEASURE}") from None


def value_at(path: Path, record: Any) -> Any:
    try:
        for key in path:
            record = _inside(record)[key]
    except (LookupError, TypeError):
        name = key + 1 if isinstance(key, int) else key
        raise ValueError(f"there is no field {name!r} in {shown(record)}") from None
    return record


def length_of(value: Any) -> float:
    """A number is a length as it stands, and a list counts as its number of items."""
    if isinstance(value, str):
        value = value.strip() or None
        if value and (value[0] == "[" or NUMBER.fullmatch(value)):
            value = _inside(value) if value[0] == "[" else float(value)
    if isinstance(value, int | float | np.number) and not isinstance(value, bool):
        overflows = isinstance(value, int) and value > 1e300
        return inf if overflows else float(value)
    if value is None:
        raise ValueError("the value is missing")
    if not isinstance(value, list | np.ndarray):
        raise ValueError(f"{shown(value)} is not a number; if it is text, {MEASURE}")
    if len(value) and isinstance(value[0], Mapping) and {"role", "from"} & value[0].keys():
        raise ValueError(f"these are chat messages; {MEASURE}")
    return len(value)


def combined(parts: Sequence[Array]) -> Array:
    """Return a field's lengths, from those at each of its paths."""
    return parts[0] if len(parts) == 1 else np.round(parts[0] - parts[1], 9)


def first_unsound(lengths: Array) -> tuple[int, str] | None:
    """Return the first row that has an impossible length, and what is wrong with it."""
    if not lengths.size or (lengths.min() >= 0 and float(lengths.max()) < 2**53):
        return None
    at = tuple(np.argwhere(~((lengths >= 0) & (lengths.astype(float) < 2**53)))[0])
    return at[0], f"a length must be at least 0 and below 2**53, got {lengths[at]}"
