"""A reader for each file format. Each yields a file's samples from number `start` on."""

import csv
import io
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, groupby, islice, starmap
from operator import itemgetter
from typing import Any, TypeAlias

from omniloader.data._files import File, endings, without_query
from omniloader.data._remote import needs

# Chooses the columns to read among a file's own. A reader may give others too.
Choose: TypeAlias = Callable[[list[str]], Iterable[str]]

TEXT_FORMATS = (".txt", ".csv", ".tsv")
_BATCH_BYTES, _CSV_ROWS = 2**22, 10_000


def read_file(file: File, start: int = 0, choose: Choose = list) -> Iterator[Any]:
    """Yield a file's samples, with the reader that its ending chooses."""
    return READERS[endings(file.path)[0]](file, start, choose)


def parse_json(number: int, text: str, **options: Any) -> Any:
    """Parse JSON that begins on line `number` of its file."""
    try:
        return json.loads(text.rstrip(), **options)
    except json.JSONDecodeError as error:
        line = number + error.lineno - 1
        raise ValueError(f"line {line} is not valid JSON, or is cut short: {error.msg}") from None


def whole_json(file: File) -> str | None:
    """Return the text of a `.json` file that holds one value, or `None` if it is JSON Lines."""
    first = list(islice((line for line in _lines(file) if not line.isspace()), 2))
    is_lines = not first or (len(first) == 2 and _is_json(first[0]))
    return None if is_lines else "".join(_lines(file))


def _lines(file: File) -> Iterator[str]:
    with file.open() as data, io.TextIOWrapper(data, "utf-8-sig") as lines:
        yield from lines


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except json.JSONDecodeError:
        return False
    return True


def _read_json_lines(file: File, start: int, _: Choose) -> Iterator[Any]:
    lines = ((number, line) for number, line in enumerate(_lines(file), 1) if not line.isspace())
    return starmap(parse_json, islice(lines, start, None))


def _read_json(file: File, start: int, choose: Choose) -> Iterator[Any]:
    """Corpora use this ending both for JSON Lines and for one array of samples."""
    if (text := whole_json(file)) is None:
        yield from _read_json_lines(file, start, choose)
    else:
        value = parse_json(1, text)
        yield from (value if isinstance(value, list) else [value])[start:]


def _read_text(file: File, start: int, _: Choose) -> Iterator[Any]:
    return ({"text": line.removesuffix("\n")} for line in islice(_lines(file), start, None))


def _read_csv(file: File, start: int, _: Choose) -> Iterator[Any]:
    """As in `datasets`, pandas reads it, and the first rows decide which columns are text."""
    pandas, header = needs("pandas", "CSV"), next(filter(str.strip, _lines(file)), "")
    if not header:
        return
    options = {"sep": max("\t" if endings(file.path)[0] == ".tsv" else ",;\t", key=header.count)}
    with file.open() as data:
        head = pandas.read_csv(data, nrows=_CSV_ROWS, low_memory=False, **options)
    if not isinstance(head.index, pandas.RangeIndex):  # pandas would shift the columns
        raise ValueError(f"the first row has more cells than the header, {list(head.columns)}")
    texts = {key: str for key in head if pandas.api.types.infer_dtype(head[key]) == "string"}
    with file.open() as data:
        tables = pandas.read_csv(data, chunksize=_CSV_ROWS, dtype=texts, **options)
        rows = (each.astype(object).where(each.notna(), None).to_dict("records") for each in tables)
        may_join = options["sep"] == "\t"
        for row in islice(chain.from_iterable(rows), start, None):
            if may_join and any(isinstance(cell, str) and "\n" in cell for cell in row.values()):
                _check_quotes(file)
                may_join = False
            yield row


def _check_quotes(file: File) -> None:
    """TSV is often written without quoting. pandas then reads a stray quote's lines as one cell."""
    marks = (re.sub(r'[^"\t\n]+', "x", line) for line in _lines(file))  # csv limits a cell's size
    records, before = csv.reader(marks, delimiter="\t", strict=True), -1
    while records.line_num > before:
        before = records.line_num
        try:
            next(records, None)
        except csv.Error:
            if records.line_num > before + 1:
                raise ValueError(
                    f"a quote on line {before + 1} would make one row of all up to line "
                    f"{records.line_num}; if cells are not quoted, pass a read= that splits at tabs"
                ) from None


def _parquet_batches(file: File, start: int, choose: Choose) -> Iterator[Any]:
    parquet = needs("pyarrow.parquet", "Parquet")
    with file.open(seeks=True) as data:
        # Arrow's own threads would not survive a fork, so nothing is read ahead or in parallel.
        table = parquet.ParquetFile(data, buffer_size=_BATCH_BYTES, pre_buffer=False)
        columns = _among(table.schema_arrow.names, choose)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            if start < group.num_rows:
                size = min(1024, 1 + _BATCH_BYTES * group.num_rows // (1 + group.total_byte_size))
                yield from _from(table.iter_batches(size, [index], columns, False), start)
            start = max(0, start - group.num_rows)


def _arrow_batches(file: File, start: int, choose: Choose) -> Iterator[Any]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    ipc = needs("pyarrow.ipc", "Arrow")
    options = ipc.IpcReadOptions(use_threads=False)
    with file.open() as data:
        is_stream = data.read(6) != b"ARROW1"
    with file.open(seeks=not is_stream) as data:
        table = (ipc.open_stream if is_stream else ipc.open_file)(data, options=options)
        batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
        columns = _among(table.schema.names, choose)
        yield from _from((batch.select(columns) for batch in batches), start)


def _among(names: list[str], choose: Choose) -> list[str]:
    for column in (columns := list(choose(names))):
        if column not in names:
            raise ValueError(f"there is no column {column!r}; the columns are {names}")
    return columns or names


def _from(batches: Iterable[Any], start: int) -> Iterator[Any]:
    for batch in batches:
        yield from (batch.slice(at, 1024) for at in range(start, len(batch), 1024))
        start = max(0, start - len(batch))


def _read_rows(batches: Callable[..., Iterator[Any]], *args: Any) -> Iterator[dict[str, Any]]:
    return chain.from_iterable(map(_rows, batches(*args)))


def _rows(batch: Any) -> list[dict[str, Any]]:
    (name, values), *others = zip(batch.schema.names, map(_values, batch.columns), strict=True)
    rows = [{name: value} for value in values]
    for name, values in others:
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def _values(column: Any) -> list[Any]:
    """Return an Arrow array's items. Lists of numbers become NumPy views, which cost no copy."""
    types = needs("pyarrow", "Arrow").types
    kind = column.type
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    has_numbers = is_list and (
        types.is_integer(kind.value_type) or types.is_floating(kind.value_type)
    )
    if has_numbers and not column.values.null_count:
        return column.to_numpy(zero_copy_only=False).tolist()
    return column.to_pylist()


def _read_tar(file: File, start: int, _: Choose) -> Iterator[Any]:
    """In WebDataset's format, neighbours whose names agree up to the first dot are one sample."""
    for key, members in islice(groupby(_members(file), itemgetter(0)), start, None):
        sample: dict[str, Any] = {"__key__": key, "__url__": without_query(file.path)}
        for _key, ending, data in members:
            if ending in sample:
                raise ValueError(f"the archive holds {key}.{ending} twice")
            sample[ending] = data
        yield sample


def _members(file: File) -> Iterator[tuple[str, str, bytes]]:
    with file.open() as data, tarfile.open(fileobj=data, mode="r|", bufsize=2**16) as archive:
        tar: Any = archive
        while member := tar.next():
            name = re.fullmatch(r"(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]*)", member.name)
            if name and member.isreg():
                yield name[1], name[2].lower(), tar.extractfile(member).read()
            tar.members.clear()
        # tarfile takes a missing or damaged header for the end. A real end is followed by zeros.
        rest = tar.fileobj.read(2**20)
        if len(rest) < tarfile.BLOCKSIZE or any(rest):
            raise ValueError(f"the archive is cut short or damaged at byte {tar.offset}")


READERS: dict[str, Callable[[File, int, Choose], Iterator[Any]]] = {
    ".jsonl": _read_json_lines,
    ".json": _read_json,
    ".parquet": partial(_read_rows, _parquet_batches),
    ".arrow": partial(_read_rows, _arrow_batches),
    ".tar": _read_tar,
    ".txt": _read_text,
    ".csv": _read_csv,
    ".tsv": _read_csv,
}
