"""What a field such as `duration`, `2`, `audio.frames` or `end-start` selects, and its length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from math import inf
from typing import Any, TypeVar

import numpy as np

from omniloader._checks import Array

T = TypeVar("T")

TOO_LONG = 2**53  # from here on, a float64 cannot hold every whole number
TOKENIZE = "has no length without a tokenizer, so measure it with sequence_lengths()"
_DECIMALS = 9  # rounding a difference makes 4.1 - 1.1 exactly 3


class MissingFieldError(ValueError):
    """The record has nothing under this name or number."""


def first_step(path: str, names: Sequence[str], count: int = 0) -> tuple[int, str]:
    """Return the position that a dotted path starts at, and the rest of the path.

    The path starts with one of `names`, which may contain dots, or with a number up to `count`.
    """
    parts = path.split(".")
    for cut in range(len(parts), 0, -1):
        wanted = ".".join(parts[:cut])
        found = [i for i, name in enumerate(names) if name == wanted]
        found = found or [i for i, name in enumerate(names) if folded(name) == folded(wanted)]
        if len(found) > 1:
            raise ValueError(f"more than one field is named {wanted!r} among {shown(names)}")
        if found:
            return found[0], ".".join(parts[cut:])
    if parts[0].isdecimal() and 1 <= int(parts[0]) <= count:
        return int(parts[0]) - 1, ".".join(parts[1:])
    among = f" among {shown(names)}" if names else ""
    numbers = f"; they are numbered from 1 to {count}" if count else ""
    raise MissingFieldError(f"there is no field {path!r}{among}{numbers}")


def value_at(value: Any, path: str) -> Any:
    """Follow a dotted path through dicts and lists. The path `.` is the value itself."""
    if isinstance(value, dict) and path in value:
        return value[path]
    if path in ("", "."):
        return value
    if isinstance(value, dict):
        position, rest = first_step(path, list(value))
        return value_at(list(value.values())[position], rest)
    if isinstance(value, list):
        position, rest = first_step(path, [], len(value))
        return value_at(value[position], rest)
    raise MissingFieldError(f"there is no field {path!r} in {shown(value)}")


def terms(field: str, find: Callable[[str], T]) -> list[T]:
    """Return what `find` gives for the field or, failing that, for both sides of `end-start`."""
    try:
        return [find(field)]
    except MissingFieldError:
        for cut in range(1, len(field) - 1):
            if field[cut] == "-":
                with suppress(MissingFieldError):
                    return [find(field[:cut]), find(field[cut + 1 :])]
        raise


def combined(values: Sequence[float]) -> float:
    """Return a field's length from the one or two values of its terms."""
    if len(values) == 1:
        return values[0]
    end, start = values
    if end < start:
        raise ValueError(f"the end, {end}, is before the start, {start}; write end-start")
    return (
        round((end - start) * 10**_DECIMALS) / 10**_DECIMALS if (end - start) % 1 else end - start
    )


def combined_columns(columns: Sequence[Array]) -> Array | None:
    """Do what `combined` does for many rows at once. Return None if any of them is no length."""
    if not all(column.min() >= 0 and float(column.max()) < TOO_LONG for column in columns):
        return None
    if len(columns) == 1:
        return columns[0]
    spans = np.subtract(*columns, dtype=np.float64)
    return np.where(spans % 1, spans.round(_DECIMALS), spans) if spans.min() >= 0 else None


def measure(record: Any, field: str) -> float:
    """Return the length that a field selects in a record of dicts and lists."""
    return combined([length_of(value) for value in terms(field, lambda at: value_at(record, at))])


def length_of(value: Any) -> float:
    """Return a number as it is, and a list's number of items."""
    if isinstance(value, list):
        if value and _is_message(value[0]):
            raise ValueError(f"{shown(value)} is a list of chat messages, which {TOKENIZE}")
        return len(value)
    value = value.strip() if isinstance(value, str) else value
    if value in ("", None):
        raise ValueError("the value is missing")
    try:
        if isinstance(value, bool) or "_" in str(value):  # float() would take True and 19_198
            raise ValueError
        number = value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{shown(value)} is not a number{_advice(value)}") from None
    if not 0 <= number < inf:
        raise ValueError(f"a length must be finite and not negative, got {shown(value)}")
    if number >= TOO_LONG:
        raise ValueError(f"{shown(value)} is too large to be a length")
    return number


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or {"from", "value"} <= item.keys())


def _advice(value: Any) -> str:
    if isinstance(value, dict):
        return "; name one of its keys with a dotted path"
    if isinstance(value, str) and value.startswith("[") and "'role'" not in value:
        return "; write a list as JSON, with commas and double quotes"
    if isinstance(value, str) and any(map(str.isalpha, value)):
        return f"; if it is the sample's text, it {TOKENIZE}"
    return "; write plain digits, without units or thousands separators"


def only_field(record: Any) -> str:
    """Return the path to a record's only value, or raise the error that asks for a field."""
    keys, value = [], record
    while isinstance(value, dict) and len(value) == 1:
        ((key, value),) = value.items()
        keys.append(key)
    # A bare list could be one sample's tokens, its shape, or every sample's length.
    if isinstance(value, dict) or isinstance(record, list):
        raise ValueError(ask_for_field(record, record))
    return ".".join(keys)


def ask_for_field(record: Any, values: Any) -> str:
    """Return a message that shows the first record, and each option with what it would read."""
    found = dict(islice(_lengths_in(values, ""), 8))
    if not found:
        return f"the first record, {shown(record)}, holds no number; text or a chat {TOKENIZE}"
    if len(found) > 1:
        (start, low), (end, high) = list(found.items())[-2:]
        if low < high and ((start.isdecimal() and len(found) == 2) or "start" in folded(start)):
            found[f"{end}-{start}"] = combined([high, low])
    options = ", ".join(f"--field {_typed(at)} for {value:.12g}" for at, value in found.items())
    return f"choose the field that holds the length. The first record is {shown(record)}: {options}"


def _lengths_in(value: Any, path: str) -> Iterator[tuple[str, float]]:
    with suppress(ValueError):
        yield path or ".", length_of(value)
    if isinstance(value, list) and not path:
        value = dict(enumerate(value[:3], 1))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _lengths_in(item, f"{path}.{key}" if path else str(key))


def _typed(field: str) -> str:
    return field if all(c.isalnum() or c in "._-" for c in field) else repr(field)


def folded(name: str) -> str:
    return name.strip().casefold()


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 160 else f"{text[:157]}..."
