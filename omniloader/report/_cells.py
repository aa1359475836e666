"""The numbers in a table's column, where `1.234` and `1,234` can each mean two things."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader.report._fields import Path, length_of, value_at

# The marks that may group thousands, for each decimal mark.
_GROUPS = {".": ",'\u2019\xa0\u202f", ",": ".'\u2019\xa0\u202f"}
_FITS = {
    mark: re.compile(
        rf"(\d+|[1-9]\d?\d?([{groups}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?"
    ).fullmatch
    for mark, groups in _GROUPS.items()
}


class Style(NamedTuple):
    """What is known of how a table writes numbers."""

    decimal: str | None
    has_shapes: bool  # a cell such as `412,80` may be a shape
    has_semicolons: bool  # as tables do in places where a point marks thousands


def column_lengths(lines: Sequence[int], cells: list[str], path: Path, style: Style) -> Array:
    """Return the length at `path` in each cell."""
    mark = "." if path else style.decimal or _decimal_mark(lines, cells, style)
    if not path and mark == "." and "_" not in "".join(cells):  # float() takes 1_0 for 10
        with suppress(ValueError):  # the loop reads thousands and lists, and names a bad line
            return np.array(cells, float)
    lengths, plain = np.empty(len(cells)), str.maketrans(mark, ".", _GROUPS[mark])
    for at, cell in enumerate(map(bare, cells)):
        try:
            is_number = not path and _FITS[mark](cell)
            if mark == "," and not is_number and _FITS["."](cell):
                raise ValueError(f"{cell!r} has a decimal point, but the column has commas")
            lengths[at] = length_of(cell.translate(plain) if is_number else value_at(path, cell))
        except ValueError as error:
            raise ValueError(f"line {lines[at]}: {error}") from None
    return lengths


def bare(cell: str) -> str:
    return cell.strip(' "\xa0')


def _decimal_mark(lines: Sequence[int], cells: list[str], style: Style) -> str:
    """Return the mark that the column's cells show. Raise if a cell could have either."""
    text = "".join(cells)
    present = [mark for mark in ".," if mark in text]
    unclear: dict[str, tuple[int, str]] = {}
    shown = None
    for line, cell in zip(lines, map(bare, cells), strict=True) if present else ():
        marks = [mark for mark, fits in _FITS.items() if fits(cell)]
        if marks and style.has_shapes and "," in cell:
            raise ValueError(
                f"line {line}: {cell!r} may be a shape (add .1 to the field, as in --field 2.1) or "
                f"one number (--decimal {marks[-1]})"
            )
        if len(marks) == 1:
            shown = shown or marks[0]
            if present == marks or _GROUPS[shown][0] in cell:  # no other cell can be in doubt
                return shown
        elif marks and (own := [mark for mark in present if mark in cell]):
            unclear.setdefault(own[0], (line, cell))
    unclear.pop(shown or "", None)
    # A program that writes three decimals does so in every row, and has fractions to show.
    is_fixed = text.count(".") == len(cells) > text.count(".000") and present == ["."]
    if not unclear or (is_fixed and not style.has_semicolons):
        return shown or "."
    mark, (line, cell) = next(iter(unclear.items()))
    raise ValueError(
        f"line {line}: {cell!r} may be {float(cell.replace(',', '.')):g} (--decimal {mark}) or "
        f"{cell.replace(mark, '')} (--decimal {_GROUPS[mark][0]})"
    )
