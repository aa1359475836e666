"""Lengths from JSON: a record a line, one array of records, or one object keyed by id."""

import json
import warnings
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from omniloader._checks import Array
from omniloader.report._files.fields import MissingFieldError, measure, only_field, terms, value_at
from omniloader.report._files.lines import Lines, LocatedError


def read_json(lines: Lines, fields: list[str], suffix: str) -> Array:
    lengths = array("d")
    for place, record in _records(lines, fields, suffix):
        try:
            fields = fields or [only_field(record)]
            if fields == [""] and isinstance(record, list):
                raise ValueError("expected a number like the first record, got a list")
            lengths.extend([measure(record, field) for field in fields])
        except ValueError as error:
            raise LocatedError(place, error) from None
    return np.asarray(lengths).reshape(-1, len(fields) or 1)


def _records(lines: Lines, fields: list[str], suffix: str) -> Iterator[tuple[str, Any]]:
    """Yield each record, after the words that say where it is."""
    filled = ((lines.number, line) for line in lines if line.strip())
    number, first = next(filled, (0, ""))
    if not first:
        return
    if _opens_document(first, suffix):
        yield from _entries(first + "".join(lines), number, fields, suffix)
    elif second := next(filled, None):
        for at, line in chain([(number, first), second], filled):
            yield f"line {at}", _parsed(line.rstrip(), at)
    else:
        yield from _entries(first, number, fields, suffix)


def _opens_document(line: str, suffix: str) -> bool:
    """Say whether a file's first line is the start of a value that goes on below."""
    try:
        json.loads(line)
    except json.JSONDecodeError:
        # A damaged first line is no reason to load a whole JSON Lines file.
        return suffix == ".json" or line.strip() in ("[", "{")
    return False


def _entries(text: str, number: int, fields: list[str], suffix: str) -> Iterator[tuple[str, Any]]:
    """Yield the records of a file that is one JSON value, which starts at line `number`."""
    whole = _parsed(text.rstrip(), number, object_pairs_hook=_without_repeats)
    items = whole.values() if isinstance(whole, dict) else whole
    # In JSON Lines, a lone line is one record, unless it holds nothing but records.
    holds_records = isinstance(whole, list | dict) and (
        suffix == ".json" or all(isinstance(item, dict) for item in items)
    )
    if not holds_records or _is_record(whole, fields):
        if holds_records and any(isinstance(item, list) for item in items):
            warnings.warn(
                "the file is one JSON object, which is read as one sample; "
                "if a list inside it holds the samples, save that list as the whole file",
                stacklevel=2,
            )
        yield f"line {number}", whole
    else:
        pairs = whole.items() if isinstance(whole, dict) else enumerate(whole, 1)
        yield from ((f"record {key!r}", record) for key, record in pairs)


def _is_record(whole: Any, fields: list[str]) -> bool:
    """Tell one sample's object from an object that is keyed by id."""
    if not isinstance(whole, dict):
        return False
    nested = [isinstance(value, list | dict) for value in whole.values()]
    if any(nested) and not all(nested):
        return True
    if not fields:
        return len(whole) == 1 and not any(isinstance(value, dict) for value in whole.values())
    if fields[0] == ".":
        return "." in whole
    if sum(nested) > 1 and all(map(str.isdecimal, whole)):
        return False
    try:
        terms(fields[0], lambda path: value_at(whole, path))
    except MissingFieldError:
        return not any(nested)
    return True


def _parsed(text: str, number: int, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise LocatedError(
            f"line {number + error.lineno - 1}",
            f"not valid JSON near {near!r} ({error.msg}); "
            "JSON allows no comments, code fences or trailing commas",
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Python would keep only the last of two samples with the same id.
    unique = dict(pairs)
    if len(unique) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise LocatedError(f"key {key!r}", "it appears more than once in one object")
    return unique
