"""Lengths from a table of text, as the csv module splits it."""

import csv
import io
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice, pairwise
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader.data._files import File, endings
from omniloader.report._cells import Style, bare, column_lengths
from omniloader.report._fields import Path, combined, first_unsound, paths_of, shown, unchosen

_HEAD = 100  # the lines in which the delimiter and the header are looked for
_is_numeric = re.compile(r"[-+]?[\d.,]*\d([\d.,'_\s]|[eE][-+]?\d)*|[\[{].*", re.DOTALL).fullmatch
_is_missing = re.compile(r"#?n/?a|nan|inf|none|null|[-?]?", re.IGNORECASE).fullmatch
_labels_a_total = re.compile(r"((grand )?total|sum)\b|$", re.IGNORECASE).match
_names_a_length = re.compile(
    r"^n$|len|dur|frame|token|samples|sec|size|count", re.IGNORECASE
).search


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _UnevenError(ValueError):
    """A row has another number of cells than the table."""


def read_table(file: File, fields: list[str], header: bool | None, decimal: str | None) -> Array:
    """Return lengths of shape `(n, fields)`."""
    header = False if endings(file.path)[0] == ".fai" and header is None else header
    with _lines(file) as lines:
        delimiter = _delimiter(list(islice(lines, _HEAD)), endings(file.path)[0])
    read = partial(_read, file, fields, header, decimal, delimiter)
    if delimiter in "\t ":
        try:  # an unpaired quote in a transcript must not swallow the rows below it
            return read(csv.QUOTE_NONE)
        except _UnevenError:
            pass
    return read(csv.QUOTE_MINIMAL)


@contextmanager
def _lines(file: File) -> Iterator[Iterator[str]]:
    # Other code pages spell digits and delimiters as UTF-8 does, so their letters can be replaced.
    limit = csv.field_size_limit(2**31 - 1)  # a cell may hold a document's tokens
    try:
        with file.open() as data, io.TextIOWrapper(data, "utf-8-sig", "replace") as lines:
            yield lines
    finally:
        csv.field_size_limit(limit)


def _delimiter(lines: list[str], ending: str) -> str:
    """Return the delimiter that gives the most lines one width. Of equals, the rarest in a cell."""
    if any("\0" in line for line in lines):
        raise ValueError("this is not UTF-8 text; save it as UTF-8")

    def agreeing(delimiter: str) -> int:
        rows = csv.reader(map(str.strip, lines), delimiter=delimiter, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if row[1:] and not row[0].endswith(","))
        return max(widths.values(), default=0)

    best = max("\t;,|" if ending == ".csv" else "\t;| ,", key=agreeing)
    alone = sum(line.strip().replace(".", "").isdecimal() for line in lines)
    return best if agreeing(best) > alone else ";"


def _read(
    file: File,
    fields: list[str],
    header: bool | None,
    decimal: str | None,
    delimiter: str,
    quoting: Any,
) -> Array:
    with _lines(file) as lines:
        rows = _rows(lines, delimiter, quoting)
        head = [_Row(line, list(map(bare, row))) for line, row in islice(rows, _HEAD)]
        if not head:
            return np.empty(0)
        start, names = _start(head, fields, header, endings(file.path)[0] in (".csv", ".tsv"))
        if start == len(head):
            raise unchosen(head[0].cells)
        first, width = head[start].cells, len(names) or _usual_width(head[start:])
        _check_width(*head[start], width)
        paths = [paths_of(field, first, names) for field in fields or [_only(first, names)]]
        numbers, cells, last = _columns(chain(head[start:], rows), paths, width)
    style = Style(
        decimal,
        has_shapes=delimiter == " " or (delimiter == "\t" and not names),
        has_semicolons=delimiter == ";" and width > 1,
    )
    parts = ([column_lengths(numbers, cells[p[0]], p[1:], style) for p in each] for each in paths)
    lengths = np.column_stack(list(map(combined, parts)))
    if unsound := first_unsound(lengths):
        raise ValueError(f"line {numbers[unsound[0]]}: {unsound[1]}")
    is_sum = len(lengths) > 2 and np.isclose(lengths[:-1].sum(axis=0), lengths[-1]).any()
    if is_sum and any(_labels_a_total(bare(cell)) for cell in last):
        raise ValueError(f"line {numbers[-1]} is the total of the rows above; remove it")
    return lengths


def _rows(lines: Iterable[str], delimiter: str, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty, with their lines. A lone `""` is a missing value."""
    lines = map(methodcaller("strip", " \n" if delimiter == "\t" else None), lines)
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    try:
        for row in reader:
            if row == [""] or "".join(row).strip(' "'):
                yield reader.line_num, row
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}; is a quote left open?") from None


def _columns(
    rows: Iterable[tuple[int, list[str]]], paths: list[list[Path]], width: int
) -> tuple[Sequence[int], dict[Any, list[str]], list[str]]:
    """Return each row's line, the cells of the columns that `paths` begin in, and the last row."""
    if not all(chain.from_iterable(paths)):
        raise ValueError("a table has no field '.'; give a column's name or number")
    lines = array("q")
    cells: dict[Any, list[str]] = {path[0]: [] for path in chain.from_iterable(paths)}
    for line, row in rows:
        if len(row) != width:
            _check_width(line, row, width)
        lines.append(line)
        for at, column in cells.items():
            column.append(row[at])
    return lines, cells, row


def _check_width(line: int, row: list[str], width: int) -> None:
    if len(row) < width or any(map(bare, row[width:])):
        raise _UnevenError(f"line {line}: {shown(row)} does not have {width} cell(s)")


def _usual_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _start(
    rows: list[_Row], fields: list[str], header: bool | None, is_sheet: bool
) -> tuple[int, list[str]]:
    """Return the number of rows above the first sample, and the header if there is one."""
    width = _usual_width(rows)
    body = [at for at in range(len(rows)) if not _is_note(rows, at, width)] or [0]
    if header is False:
        return body[0], []
    if (at := _named_header(rows, fields, header)) is not None:
        return at + 1, rows[at].cells
    full = [at for at in body if len(rows[at].cells) == width] or body
    first = next((at for at in full if any(map(_is_numeric, rows[at].cells))), len(rows))
    # Of the rows of words above the samples, titles fill fewer cells than the header.
    at = min(
        (at for at in full if at < first), key=lambda at: rows[at].cells.count(""), default=first
    )
    cells = rows[at].cells
    is_unclear: object
    if at < first:
        is_unclear = _is_missing(cells[-1]) and (cells[-1] or not all(cells[:2]))
        is_unclear = is_unclear or (width > 1 and re.search(r"\d", "".join(cells)))
    else:  # pandas names columns 0, 1, 2
        filled = list(filter(None, cells))
        is_unclear = is_sheet and filled == list(map(str, range(len(filled))))
        is_unclear = is_unclear or (width > 1 and not set(cells).isdisjoint(fields))
    if is_unclear and not header:
        raise ValueError(
            f"line {rows[at].line}, {shown(cells)}, may name the columns (--header) or be a sample "
            "(--no-header)"
        )
    return (at + 1, cells) if header or at < first else (body[0], [])


def _named_header(rows: list[_Row], fields: list[str], header: bool | None) -> int | None:
    """Return the first row with the fields' names. A title may have them, but no numbers below."""
    named = [field for field in fields if re.search(r"[^\d.-]", field)]
    found = []
    for at, ((_, names), (_, below)) in enumerate(pairwise(rows) if named else ()):
        with suppress(ValueError):
            columns = [int(path[0]) for field in named for path in paths_of(field, below, names)]
            found.append((not all(_is_numeric(below[column]) for column in columns), at, columns))
    if not found:
        return None
    _, at, columns = min(found)
    for line, cells in rows[:at] if header is None else ():
        if len(cells) == len(rows[at].cells) and all(cells) and _is_numeric(cells[columns[0]]):
            raise ValueError(
                f"line {line}, {shown(cells)}, may be a note above the header (--header) or a "
                "sample that is out of place"
            )
    return at


def _is_note(rows: list[_Row], at: int, width: int) -> bool:
    """Whether a row is a comment, Excel's `sep=;`, or the folder that fairseq lists files under."""
    first, *rest = rows[at].cells
    is_alone = at == 0 and width > 1 and not any(rest) and not endings(first)[0]
    is_folder = is_alone and ("/" in first or "." in rows[-1].cells[0])
    return is_folder or first == "#" or first.startswith(("# ", "sep="))


def _only(cells: list[str], names: list[str]) -> str:
    """Return the field of a table that has only lengths, or only ids and lengths."""
    width = max((at + 1 for at, cell in enumerate(names or cells) if cell), default=1)
    has_id = " " not in cells[0] and not _is_numeric(cells[0])
    if width == 1 or (width == 2 and (_names_a_length(names[1]) if names else has_id)):
        return str(width)
    raise unchosen(dict(zip(names, cells, strict=False)) or cells)
