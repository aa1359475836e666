"""A reader for each file format. Each yields a file's samples from number `start` on."""

import io
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby, islice, repeat
from operator import itemgetter
from typing import Any, TypeAlias

from omniloader.data._files import endings, needs, opened, without_query

# The columns that the caller wants. A reader may give others too.
Columns: TypeAlias = Sequence[str] | None

_BATCH_BYTES = 2**22


def read_file(path: str, start: int = 0, columns: Columns = None) -> Iterator[Any]:
    """Yield a file's samples, with the reader that its ending chooses."""
    return READERS[endings(path)[0]](path, start, columns)


def numbered_lines(file: Any) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, each with its number."""
    with io.TextIOWrapper(file, "utf-8-sig") as lines:
        yield from ((n, line) for n, line in enumerate(lines, 1) if not line.isspace())


def parse_json(number: int, text: str, **options: Any) -> Any:
    """Parse JSON that begins on line `number` of its file."""
    try:
        return json.loads(text.rstrip(), **options)
    except json.JSONDecodeError as error:
        line = number + error.lineno - 1
        raise ValueError(f"line {line} is not valid JSON, or is cut short: {error.msg}") from None


def whole_json(path: str) -> str | None:
    """Return the text of a `.json` file that holds one value, or `None` if it is JSON Lines."""
    with opened(path) as file, io.TextIOWrapper(file, "utf-8-sig") as text:
        first = list(islice((line for line in text if not line.isspace()), 2))
    if not first or (len(first) == 2 and _is_json(first[0])):
        return None
    with opened(path) as file:
        return file.read().decode("utf-8-sig")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except json.JSONDecodeError:
        return False
    return True


def _read_json_lines(path: str, start: int, _: Columns) -> Iterator[Any]:
    with opened(path) as file:
        for number, line in islice(numbered_lines(file), start, None):
            yield parse_json(number, line)


def _read_json(path: str, start: int, columns: Columns) -> Iterator[Any]:
    """Corpora use this ending both for JSON Lines and for one array of samples."""
    if (text := whole_json(path)) is None:
        yield from _read_json_lines(path, start, columns)
    else:
        value = parse_json(1, text)
        yield from (value if isinstance(value, list) else [value])[start:]


def _read_parquet(path: str, start: int, columns: Columns) -> Iterator[Any]:
    parquet = needs("pyarrow.parquet", "Parquet")
    with opened(path) as file:
        # Arrow's own threads would not survive a fork, so nothing is read ahead or in parallel.
        table = parquet.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
        columns = _among(table.schema_arrow.names, columns)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            if start < group.num_rows:
                size = min(1024, 1 + _BATCH_BYTES * group.num_rows // (1 + group.total_byte_size))
                yield from _rows(table.iter_batches(size, [index], columns, False), start)
            start = max(0, start - group.num_rows)


def _read_arrow(path: str, start: int, columns: Columns) -> Iterator[Any]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    ipc = needs("pyarrow.ipc", "Arrow")
    options = ipc.IpcReadOptions(use_threads=False)
    with opened(path) as file:
        is_stream = file.read(6) != b"ARROW1"
    with opened(path) as file:
        table = (ipc.open_stream if is_stream else ipc.open_file)(file, options=options)
        batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
        columns = _among(table.schema.names, columns)
        yield from _rows((batch.select(columns) for batch in batches), start)


def _among(names: list[str], columns: Columns) -> list[str]:
    for column in columns or ():
        if column not in names:
            raise ValueError(f"there is no column {column!r}; the columns are {names}")
    return list(columns or names)


def _rows(batches: Iterable[Any], start: int) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for at in range(start, len(batch), 1024):
            some, names = batch.slice(at, 1024), batch.schema.names
            rows = zip(*map(_values, some.columns), strict=True)
            yield from map(dict, map(zip, repeat(names), rows))
        start = max(0, start - len(batch))


def _values(column: Any) -> list[Any]:
    """Return an Arrow array's items. Lists of numbers become NumPy views, which cost no copy."""
    types = needs("pyarrow.types", "Arrow")
    if hasattr(column, "value_lengths") and not types.is_map(column.type):
        flat = column.flatten()
        if (types.is_integer(flat.type) or types.is_floating(flat.type)) and not flat.null_count:
            numbers, lengths = flat.to_numpy(), column.value_lengths().to_pylist()
            rows = zip(lengths, accumulate(n or 0 for n in lengths), strict=True)
            return [None if n is None else numbers[end - n : end] for n, end in rows]
    return column.to_pylist()


def _read_tar(path: str, start: int, _: Columns) -> Iterator[Any]:
    """In WebDataset's format, neighbours whose names agree up to the first dot are one sample."""
    for key, members in islice(groupby(_members(path), itemgetter(0)), start, None):
        sample: dict[str, Any] = {"__key__": key, "__url__": without_query(path)}
        for _key, ending, data in members:
            if ending in sample:
                raise ValueError(f"the archive holds {key}.{ending} twice")
            sample[ending] = data
        yield sample


def _members(path: str) -> Iterator[tuple[str, str, bytes]]:
    with opened(path) as file, tarfile.open(fileobj=file, mode="r|", bufsize=2**16) as archive:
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


READERS: dict[str, Callable[[str, int, Columns], Iterator[Any]]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".parquet": _read_parquet,
    ".arrow": _read_arrow,
    ".feather": _read_arrow,
    ".tar": _read_tar,
}
