"""Lengths from tables: cells split by commas, semicolons, tabs or spaces."""

import csv
import json
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from math import isclose

import numpy as np

from omniloader._checks import Array
from omniloader.report._files.fields import (
    combined,
    combined_columns,
    folded,
    length_of,
    shown,
    value_at,
)
from omniloader.report._files.head import SHAPE
from omniloader.report._files.layout import Layout, Term, find_layout
from omniloader.report._files.lines import Lines

_HEAD = 100  # the header must be within this many lines that are not blank
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_LONGEST_CELL = 2**31 - 1  # a cell may list a long sample's tokens


def read_table(lines: Lines, fields: list[str], suffix: str, header: bool | None) -> Array:
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        head = _head(lines)
        if not head:
            return np.empty(0)
        layout = find_layout(head, fields, suffix, header)
        lines.skip(layout.start)
        return _Table(lines, layout).read()
    except csv.Error as error:
        raise ValueError(f"{error}; check the quotes on this line and above it") from None
    finally:
        csv.field_size_limit(limit)


def _head(lines: Lines) -> list[str]:
    """Return the first lines without taking them, or none if the whole file is blank."""
    count = _HEAD
    while True:
        head = lines.ahead(count)[:count]
        filled = sum(bool(line.strip(" \t\n,;") and not line.isspace()) for line in head)
        if filled >= _HEAD or len(head) < count:
            return head if filled else []
        count *= 2


class _Table:
    """Reads blocks of plain numbers at once, and every other block row by row."""

    def __init__(self, lines: Lines, layout: Layout) -> None:
        self._lines, self._layout = lines, layout
        self._lengths = array("d")
        self._marks: set[str] = set()  # the decimal marks seen so far
        self._total = 0.0  # of the first field

    def read(self) -> Array:
        while block := self._lines.ahead(3):
            if not self._take_block(block):
                end = self._lines.number + len(block)
                while self._lines.number < end:
                    self._take_row(self._next_row())
        return np.asarray(self._lengths).reshape(-1, len(self._layout.fields))

    def _split(self, lines: Iterable[str]) -> Iterator[list[str]]:
        delimiter = self._layout.delimiter
        if delimiter == " ":
            return map(str.split, lines)
        # Tab-separated manifests hold unpaired quotes, which would swallow the lines after them.
        if delimiter == "\t":
            return csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)

    def _take_block(self, block: list[str]) -> bool:
        """Take all lines but the last, which may begin a longer row, if nothing in them is odd."""
        if len(block) < 2:
            return False
        try:
            found = [
                combined_columns([self._plain_numbers(block[:-1], term) for term in field])
                for field in self._layout.fields
            ]
        except (ValueError, csv.Error):
            return False
        columns = [column for column in found if column is not None]
        if len(columns) < len(found) or columns[0].max() > 0.99 * self._total:  # perhaps a total
            return False
        self._total += columns[0].sum()
        self._lengths.frombytes(np.stack(columns, axis=1).tobytes())
        self._lines.skip(len(block) - 1)
        return True

    def _plain_numbers(self, block: list[str], term: Term) -> Array:
        """Return a column, or raise ValueError unless each line is a row with a plain number."""
        (column, path), width = term, self._layout.width
        if width == 1:
            cells = block
        else:  # keeping whole rows would keep the garbage collector busy
            cells = [row[column] for row in self._split(block) if len(row) == width]
        text = "".join(cells)
        if path or len(cells) != len(block) or "_" in text:
            raise ValueError
        if "," in self._marks:
            if "." in text or width == 1:
                raise ValueError
            cells = [cell.replace(",", ".") for cell in cells]
        numbers = np.fromiter(map(float, cells), np.float64, len(cells))
        if "." in text:
            self._marks.add(".")
        return numbers

    def _next_row(self) -> list[str]:
        line = next(self._lines)
        if line.isspace():
            return []
        if self._layout.delimiter == "\t" and '"' in line and (row := self._quoted_row(line)):
            return row
        return next(self._split(chain([line], self._lines)))

    def _quoted_row(self, line: str) -> list[str]:
        """Heed the quotes in a tab-separated row only if the table has the wrong width without."""
        tabs = self._layout.width - 1
        if all(each.count("\t") == tabs for each in [line, *self._lines.ahead(1)[:1]]):
            return []
        reader = csv.reader([line, *self._lines.ahead(_HEAD)], delimiter="\t", strict=True)
        with suppress(csv.Error):
            row = next(reader)
            swallowed = self._lines.ahead(_HEAD)[: reader.line_num - 1]
            fits = all(each.count("\t") == tabs or each.isspace() for each in [line, *swallowed])
            if len(row) == self._layout.width and not fits:
                self._lines.skip(len(swallowed))
                return row
        return []

    def _take_row(self, row: list[str]) -> None:
        if len(row) != 1 and not "".join(row).strip():  # a blank line or a spreadsheet's empty row
            return
        if len(row) != self._layout.width:
            raise ValueError(
                f"{shown(row)} does not have the table's {self._layout.width} column(s); "
                "every row must be a sample, and a cell that holds the delimiter needs quotes"
            )
        lengths = [
            combined([self._cell_length(row, term) for term in field])
            for field in self._layout.fields
        ]
        if isclose(lengths[0], self._total) and {"total", "sum"} & set(map(folded, row)):
            raise ValueError("this row is a spreadsheet's total, not a sample; remove it")
        self._total += lengths[0]
        self._lengths.extend(lengths)

    def _cell_length(self, row: list[str], term: Term) -> float:
        column, path = term
        cell = row[column].strip().strip('"')
        if not cell:
            raise ValueError(f"the value is missing in {shown(row)}; every row must be a sample")
        if cell.startswith("["):
            with suppress(json.JSONDecodeError):
                return length_of(value_at(json.loads(cell), path))
        elif path:
            return length_of(value_at(cell.split(","), path))
        elif "," in cell and SHAPE.fullmatch(cell):
            cell = self._with_point(cell, column, row)
        elif "." in cell:
            self._marks.add(".")
        length = length_of(cell)
        if len(self._marks) > 1:
            raise ValueError(f"{row[column]!r}: the table has both decimal commas and points")
        return length

    def _with_point(self, cell: str, column: int, row: list[str]) -> str:
        first_item = f"pass --field {column + 1}.1 to read {cell.partition(',')[0]}"
        if not self._layout.decimal_commas or cell.count(",") > 1:
            raise ValueError(
                f"{shown(cell)} in {shown(row)} may be a shape, or a number with a decimal or "
                f"thousands comma; {first_item}, or write the number without commas"
            )
        if "," not in self._marks and _THOUSANDS.fullmatch(cell):
            choices = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
            raise ValueError(f"{cell!r} may be a decimal or thousands; write {choices}")
        self._marks.add(",")
        return cell.replace(",", ".")
