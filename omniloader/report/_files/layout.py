"""Working out a table's header and columns from its first lines."""

import re
import warnings
from dataclasses import dataclass
from functools import partial
from itertools import chain

from omniloader.report._files.fields import (
    MissingFieldError,
    ask_for_field,
    first_step,
    folded,
    shown,
    terms,
)
from omniloader.report._files.head import (
    Row,
    Tables,
    likeliest_delimiter,
    split_every_way,
    without_preamble,
)

_MISSING = ("na", "n/a", "null", "none")

Term = tuple[int, str]  # a column's position, and a path inside its cells


@dataclass(frozen=True)
class Layout:
    """How to read a table. The samples come after line `start`."""

    delimiter: str
    start: int
    width: int
    fields: list[list[Term]]
    decimal_commas: bool


def find_layout(head: list[str], fields: list[str], suffix: str, header: bool | None) -> Layout:
    """Return the layout of a table whose first lines are `head`, of which some are not blank."""
    tables = split_every_way(head)
    has_names = not all(re.fullmatch(r"[\d.-]+", field) for field in fields)
    if header is False or not has_names:
        layout = _with_odd_header(tables, fields, suffix, header)
        layout = layout or _by_position(tables, fields, suffix, header)
    else:
        delimiter, names = _header_with(fields, tables, suffix)
        if header is None:
            _check_no_sample_above(names, tables[delimiter])
        layout = _layout(delimiter, names, names, names.end, fields)
    _warn_of_thousands_points(layout, tables[layout.delimiter])
    return layout


def _by_position(tables: Tables, fields: list[str], suffix: str, header: bool | None) -> Layout:
    """Return the layout where no field's name shows which row is the header."""
    delimiter = likeliest_delimiter(tables, suffix)
    rows = without_preamble(tables[delimiter], delimiter)
    sample = next((row for row in rows if row.numeric), rows[-1])
    top = _header_above(sample, rows, header)
    start = top.end if top else rows[0].start
    samples = [row for row in rows if row.start >= start and len(row.cells) == len(sample.cells)]
    fields = fields or [_only_column(top, samples or [sample], delimiter)]
    return _layout(delimiter, top, top or sample, start, fields)


def _layout(delimiter: str, header: Row | None, row: Row, start: int, fields: list[str]) -> Layout:
    try:
        find = partial(_term, header.cells if header else [], len(row.cells))
        chosen = [terms(field, find) for field in fields]
    except ValueError as error:
        raise row.error(error if header else f"{error} in {shown(row.cells)}") from None
    # Toolkits write shapes such as 412,80 after a space or a tab, and without a header.
    decimal_commas = delimiter in ",;" or (delimiter == "\t" and header is not None)
    return Layout(delimiter, start, len(row.cells), chosen, decimal_commas)


def _term(names: list[str], width: int, path: str) -> Term:
    position, rest = first_step(path, names, width)
    if not re.fullmatch(r"[\d.]*", rest):
        raise MissingFieldError(f"there is no field {path!r}; a cell's items are numbered from 1")
    return position, rest


def _header_with(fields: list[str], tables: Tables, suffix: str) -> tuple[str, Row]:
    """Return the delimiter and the row that names the fields, below any title or metadata."""

    def has_fields(row: Row) -> bool:
        find = partial(_term, list(set(map(folded, row.cells))), len(row.cells))
        try:
            return all(terms(field, find) for field in fields)
        except MissingFieldError:
            return False

    def rank(candidate: tuple[str, Row]) -> tuple[int, ...]:
        # A title or a sample may contain a field's name, but the header is wider and has no number.
        delimiter, row = candidate
        names = 0 if row.numeric else len(row.filled)
        return delimiter == " ", -names, row.start, -len(row.cells)

    rows = [(delimiter, row) for delimiter, table in tables.items() for row in table]
    if candidates := [each for each in rows if has_fields(each[1])]:
        return min(candidates, key=rank)
    # Return the likeliest header, so that the error lists its names.
    delimiter = likeliest_delimiter(tables, suffix)
    rows = [(delimiter, row) for row in without_preamble(tables[delimiter], delimiter)]
    return min(rows, key=rank)


def _check_no_sample_above(header: Row, rows: list[Row]) -> None:
    position = rows.index(header)
    for sample in rows[position + 1 : position + 2] if not header.numeric else []:
        for row in rows[:position]:
            alike = row.numeric == sample.numeric and len(row.filled) == len(sample.filled)
            if row.numeric and alike and not row.cells[0].endswith(":"):
                raise row.error(
                    f"{shown(row.cells)} looks like a sample, but the header is below it, on line "
                    f"{header.start + 1}; pass --header to skip everything above the header"
                )


def _warn_of_thousands_points(layout: Layout, rows: list[Row]) -> None:
    """Point out `52.000` beside `412`: a program that writes decimals would write `412.000`."""
    rows = [row for row in rows if row.start >= layout.start and len(row.cells) == layout.width]
    for column, _ in chain.from_iterable(layout.fields):
        cells = [row.cells[column] for row in rows]
        grouped = all(re.fullmatch(r"0|[1-9]\d{0,2}(\.\d{3})?", cell) for cell in cells)
        odd = next((cell for cell in cells if "." in cell and cell.endswith("0")), None)
        if odd and grouped and any(cell.isdecimal() and len(cell) > 1 for cell in cells):
            warnings.warn(
                f"line {rows[cells.index(odd)].start + 1}: {odd!r} is read as {float(odd):g}; "
                f"if it means {odd.replace('.', '')}, save the file without thousands separators",
                stacklevel=2,
            )


def _header_above(sample: Row, rows: list[Row], header: bool | None) -> Row | None:
    """Return the first row of full width, if it has a name where the sample has a number."""
    width = len(sample.cells)
    wide = [row for row in rows if len(row.cells) == width]
    # A spreadsheet pads its title with empty cells. Only a header's first cell may be empty.
    top = next((row for row in wide if all(row.cells[1 : len(sample.filled)])), wide[0])
    if header is not None:
        return top if header else None
    cell = top.cells[sample.numeric[-1] if sample.numeric else -1]
    is_name = re.match(r"[^\W\d]", cell) and folded(cell) not in _MISSING
    spoilt_number = width > 1 and re.search(r" \d", cell)  # such as "about 30"
    is_above = top.start <= sample.start and not top.numeric
    return top if is_above and is_name and not spoilt_number else None


def _with_odd_header(
    tables: Tables, fields: list[str], suffix: str, header: bool | None
) -> Layout | None:
    """Read a header that looks like a sample: `id,2024`, pandas' `0,1,2`, or a lone `none`."""
    if header is False or suffix == ".fai":  # a FASTA index never has a header
        return None
    for delimiter in "\t;,":
        row, *rows = tables[delimiter]
        below = next((each for each in rows if len(each.cells) == len(row.cells)), None)
        if fields:
            counts = len(row.filled) > 1 and row.filled == list(map(str, range(len(row.filled))))
            is_header = counts or set(fields) <= set(row.cells)
        else:
            is_header = suffix in (".csv", ".tsv") and folded(",".join(row.cells)) in _MISSING
        if below and is_header:
            has_name_above_number = fields and set(below.numeric) - set(row.numeric)
            if not (header or has_name_above_number):
                warnings.warn(
                    f"line {row.start + 1}: {shown(row.cells)} is read as the header; pass "
                    "--header to confirm that, or --no-header if it is a sample",
                    stacklevel=2,
                )
            return _layout(delimiter, row, row, row.end, fields or ["1"])
    return None


def _only_column(header: Row | None, rows: list[Row], delimiter: str) -> str:
    """Return the field of a table of lengths, or of ids and lengths. Otherwise ask for one."""
    sample = next((row for row in rows if row.numeric), rows[0])
    if not any(any(row.cells[1:]) for row in [header or sample, *rows]):
        # After ids, an empty column is where the lengths should have been.
        return "1" if header or sample.numeric or len(sample.cells) == 1 else "2"
    # Sentences beside numbers are more likely a classifier's texts and labels.
    are_ids = 2 * sum(" " in row.cells[0] for row in rows) <= len(rows)
    if not header and are_ids and len(sample.filled) == 2 and sample.numeric == [1]:
        return "2"
    names = header.cells if header else [""] * len(sample.cells)
    values = {
        name or str(i + 1): cell.replace(",", ".") if delimiter == ";" else cell
        for i, (name, cell) in enumerate(zip(names, sample.cells, strict=True))
    }
    raise sample.error(ask_for_field(sample.cells, values))
