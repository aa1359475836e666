"""A table's first lines: their delimiter, their rows, and the preamble above them."""

import csv
import re
from itertools import dropwhile
from typing import NamedTuple

from omniloader.report._files.lines import LocatedError

SHAPE = re.compile(r"\d+(,\d+)+")
# What is meant as a number or a list. Whether it is a valid length is checked later.
_NUMERIC = re.compile(r"[-+]?(\.?\d[\d.,\xa0]*(e[-+]?\d+)?|nan|inf|infinity)|\[.*\]", re.I | re.S)
_REMARK = re.compile(r'"?(#+ |sep=.?"?$)')
_FOLDER = re.compile(r"(?!.*\.[a-z]\w{1,3}$)(.*[/\\].*|\.+)", re.I)


class Row(NamedTuple):
    """A row's cells. It comes after line `start`, and ends with line `end`."""

    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def numeric(self) -> list[int]:
        return [i for i, cell in enumerate(self.cells) if _NUMERIC.fullmatch(cell)]

    def error(self, problem: object) -> ValueError:
        return LocatedError(f"line {self.start + 1}", problem)


Tables = dict[str, list[Row]]  # the first lines as each delimiter splits them


def split_every_way(head: list[str]) -> Tables:
    return {delimiter: _rows(head, delimiter) for delimiter in ",\t; "}


def _rows(head: list[str], delimiter: str) -> list[Row]:
    if delimiter in "\t ":
        split = ((line.split(delimiter.strip(" ") or None), i) for i, line in enumerate(head, 1))
    else:
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        split = ((cells, reader.line_num) for cells in reader)
    rows, start = [], 0
    for cells, end in split:
        if head[start].strip(" \t\n,;"):
            rows.append(Row([cell.strip().strip('"') for cell in cells], start, end))
        start = end
    return rows


def likeliest_delimiter(tables: Tables, suffix: str) -> str:
    """Return the first delimiter that sets a number apart in about as many rows as any other.

    Spaces come before commas where every comma is inside a shape, as in `a1 412,80`.
    """
    rows = {
        delimiter: [row for row in table if len(row.filled) > 1 and not _is_remark(row)]
        for delimiter, table in tables.items()
    }
    counts = {delimiter: sum(bool(row.numeric) for row in rows[delimiter]) for delimiter in rows}
    # Text seldom holds a tab, so tabs need no further proof.
    counts["\t"] = sum(len(row.cells) > 1 and not _is_remark(row) for row in tables["\t"])
    if not any(counts.values()):  # text only
        counts = {delimiter: len(rows[delimiter]) for delimiter in "\t;,"} | {" ": 0}
    commas = [cell for row in rows[" "] for cell in row.cells if "," in cell]
    spaced = suffix != ".csv" and all(SHAPE.fullmatch(cell) for cell in commas)
    most = max(counts.values())
    if sum(len(row.filled) == 1 and bool(row.numeric) for row in tables[","]) >= most:
        return ","  # a single column
    return next(mark for mark in ("\t; ," if spaced else "\t;, ") if 2 * counts[mark] > most)


def _is_remark(row: Row) -> bool:
    return bool(_REMARK.match(" ".join(row.cells).strip()))


def without_preamble(rows: list[Row], delimiter: str) -> list[Row]:
    """Drop comments, `sep=;` and a root folder from the top. They are never samples."""
    rows = list(dropwhile(_is_remark, rows)) or rows
    first = rows[0]
    if len(first.filled) == 1 and not first.numeric and len(rows) > 1 and len(rows[-1].cells) > 1:
        lone_word = delimiter == "\t" and len(first.cells) == 1 and " " not in first.cells[0]
        if lone_word or _FOLDER.fullmatch(first.filled[0]):
            return list(dropwhile(_is_remark, rows[1:])) or rows
    return rows
