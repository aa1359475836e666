"""Lengths from the files that people keep them in."""

import csv
import gzip
import json
import os
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from math import inf, isclose
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from omniloader._checks import Array, as_lengths

__all__ = ["read_lengths"]

_DECIMAL_COMMA = re.compile(r"\d+,\d+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_LONGEST_CELL = 2**31 - 1


def read_lengths(path: str | os.PathLike[str], field: str | None = None) -> Array:
    """Read one length for each sample, holding no more of the file than a record at a time.

    Args:
        path: A `.npy` file, a table with a header (`.csv`, `.tsv`), JSON Lines (`.jsonl`,
            `.ndjson`, `.json`), or text with a number a line. Text of any kind is UTF-8, and may
            be gzipped (`.gz`). Nothing is ever unpickled.
        field: The column or key, in any letter case. A list there counts as its length.

    Returns:
        An int64 array where all lengths are whole, else float64.

    Raises:
        ValueError: Something is ambiguous or wrong. It names the file, the line and the cause.
    """
    path = Path(path)
    name = path.name.lower()
    lengths = _read_npy(path, field) if name.endswith(".npy") else _read_text(path, name, field)
    if not len(lengths):
        raise ValueError(f"{path}: it holds no lengths")
    whole = lengths.max() < 2**53 and not (lengths % 1).any()
    return lengths.astype(np.int64 if whole else np.float64)


def _read_npy(path: Path, field: str | None) -> Array:
    try:
        if field is not None:
            raise ValueError(f"an array has no field {field!r}; leave the field out")
        try:
            stored = np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            raise ValueError(f"not a .npy array of plain numbers ({error})") from None
        if stored.ndim == 0 or stored.size != len(stored):
            raise ValueError(f"the array has shape {stored.shape}, not one length a sample")
        return np.array(as_lengths(stored))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _read_text(path: Path, name: str, field: str | None) -> Array:
    opener = gzip.open if name.endswith(".gz") else open
    suffix = Path(name.removesuffix(".gz")).suffix
    line_number = 0

    def counted(file: Iterable[str]) -> Iterator[str]:
        nonlocal line_number
        for line in tqdm(file, f"Reading {path.name}", leave=False, unit="line", delay=2):
            line_number += 1
            if "\0" in line:
                raise ValueError(
                    "this is not UTF-8 text; save it as UTF-8, or name it by its format"
                )
            yield line

    # Only numbers are read, so a stray byte in a transcript is no reason to stop.
    with opener(path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
        if suffix in (".jsonl", ".ndjson", ".json"):
            values = _json_lengths(counted(file), field)
        elif suffix in (".csv", ".tsv") or field is not None:
            values = _table_lengths(counted(file), field)
        else:
            values = (_text_length(line) for line in counted(file) if line.strip())
        limit = csv.field_size_limit(_LONGEST_CELL)  # a cell may list a long sample's tokens
        try:
            return np.asarray(array("d", values))
        except (ValueError, OverflowError, RecursionError, csv.Error) as error:
            raise ValueError(f"{path}: line {line_number}: {error}") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}: line {line_number + 1}: bad gzip data ({error})") from None
        finally:
            csv.field_size_limit(limit)


def _text_length(line: str) -> float:
    try:
        return _number(line)
    except ValueError as error:
        raise ValueError(f"{error}; give one length a line, or name a column's field") from None


def _json_lengths(lines: Iterator[str], field: str | None) -> Iterator[float]:
    for line in filter(str.strip, lines):
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"not one JSON value a line ({error.msg})") from None
        if isinstance(record, dict):
            keys = list(record)
            key = field if field in record else keys[_position(keys, field)]
            field, record = field or key, record[key]
        elif field is not None or isinstance(record, list):
            # A bare list could be one sample's tokens, or every sample's length.
            raise ValueError(f"expected a JSON object, got {_shown(record)}")
        yield len(record) if isinstance(record, list) else _number(record)


def _table_lengths(lines: Iterator[str], field: str | None) -> Iterator[float]:
    first = next((line for line in lines if line.strip(" \t\r\n,;")), None)
    if first is None:
        return
    delimiter = _delimiter(first, field)
    # Tab-separated manifests hold unpaired quotes, which would swallow the lines after them.
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    rows = csv.reader(
        filter(str.strip, chain([first], lines)),
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=True,
        strict=True,
    )
    header = [name.strip().strip('"') for name in next(rows)]
    if (
        field is None
        and len(header) == 1
        and not re.match(r"(?!nan$|inf$)[^\W\d]", header[0], re.I)
    ):
        yield _number(header[0])  # a single column needs no header
    column, marks, total = _position(header, field), set[str](), 0.0
    for row in rows:
        if len(row) > 1 and not "".join(row).strip():  # a spreadsheet's empty row
            continue
        if len(row) != len(header):
            raise ValueError(f"the row has {len(row)} columns, but the first has {len(header)}")
        length = _cell_length(row[column].strip().strip('"'), marks)
        if isclose(length, total) and any(_folded(cell) in ("total", "sum") for cell in row):
            raise ValueError("this row is a spreadsheet's total, not a sample; remove it")
        total += length
        yield length


def _delimiter(header: str, field: str | None) -> str:
    unquoted = re.sub(r'"[^"]*"', "", header)
    found = [mark for mark in "\t;," if mark in unquoted]
    for mark in found:
        names = next(csv.reader([header], delimiter=mark, skipinitialspace=True))
        if field is not None and _folded(field) in map(_folded, names):
            return mark
    return found[0] if found else ","


def _position(names: list[str], field: str | None) -> int:
    if field is None:
        if len(names) != 1:
            raise ValueError(f"choose the field that holds the length (--field): {_shown(names)}")
        return 0
    matches = [i for i, name in enumerate(names) if name == field]
    matches = matches or [i for i, name in enumerate(names) if _folded(name) == _folded(field)]
    if len(matches) != 1:
        problem = "more than one field is named" if matches else "there is no field"
        raise ValueError(f"{problem} {field!r} among {_shown(names)}")
    return matches[0]


def _cell_length(cell: str, marks: set[str]) -> float:
    """Return a cell's length. `marks` collects the decimal marks that the column has used."""
    if cell.startswith("["):
        try:
            return len(json.loads(cell))
        except json.JSONDecodeError:
            raise ValueError(f"{_shown(cell)} is not a JSON list") from None
    if _DECIMAL_COMMA.fullmatch(cell):
        if "," not in marks and _THOUSANDS.fullmatch(cell):
            raise ValueError(f"{cell!r} may be a decimal or thousands; write 1.234 or 1234")
        marks.add(",")
    elif "." in cell:
        marks.add(".")
    if len(marks) > 1:
        raise ValueError(f"{cell!r}: the column has both decimal commas and points; use points")
    return _number(cell.replace(",", ".", 1) if "," in marks else cell)


def _number(value: Any) -> float:
    value = value.strip() if isinstance(value, str) else value
    try:
        if isinstance(value, bool) or "_" in str(value):  # float() would take True and 19_198
            raise ValueError
        number = float(value)
    except (TypeError, ValueError):
        problem = "the value is missing" if value in ("", None) else f"{_shown(value)} is no number"
        raise ValueError(problem) from None
    if not 0 <= number < inf:
        raise ValueError(f"a length must be finite and not negative, got {_shown(value)}")
    return number


def _folded(name: str) -> str:
    return name.strip().casefold()


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 160 else f"{text[:157]}..."
