"""Read lengths from manifests, tables and arrays."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from omniloader._checks import Array
from omniloader.report._files.binary import read_npy, read_parquet
from omniloader.report._files.lines import open_lines
from omniloader.report._files.records import read_json
from omniloader.report._files.tables import read_table

__all__ = ["read_lengths"]

_BINARY = {".npy": read_npy, ".parquet": read_parquet}
_JSON = (".json", ".jsonl", ".ndjson")
_CHUNK = 2**16


def read_lengths(
    path: str | os.PathLike[str],
    field: str | int | Sequence[str | int] | None = None,
    *,
    header: bool | None = None,
) -> Array:
    """Read the length of each sample from a file, in the file's order.

    A number is a length as it stands, and a list counts as its number of items. Text and chat
    messages are refused: measure those with `sequence_lengths` and a tokenizer.

    Args:
        path: A `.npy`, `.parquet`, `.json`, `.jsonl` or `.ndjson` file. Any other file is read as
            a table. Text is UTF-8, and may be gzipped (`.gz`). Nothing is ever unpickled.
        field: Where the length is: a name in any letter case, a column's number from 1, a dotted
            path (`"audio.duration"`), or the difference of two of these (`"end-start"`). Give a
            list to read several. Leave it out if the file has only lengths, or ids and lengths.
        header: Whether a table has a row of column names. Pass it only if a message asks.

    Returns:
        An array of shape `(n,)`, or `(n, fields)` for two fields or more. It is int64 if all
        lengths are whole numbers, and float64 otherwise.

    Raises:
        ValueError: The file is ambiguous or wrong. The message names the file, the line and the
            cause, and the option to pass if there is one.
    """
    path, fields = Path(path), _as_fields(field)
    try:
        lengths = _read(path, fields, header)
        if not lengths.size:
            raise ValueError("it holds no lengths")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if lengths.shape[1:] == (1,):
        lengths = lengths[:, 0]
    # This is the only copy that is made of a mapped `.npy` file.
    return np.array(lengths, np.int64 if _all_whole(lengths) else np.float64, order="C")


def _as_fields(field: object) -> list[str]:
    if field is None:
        return []
    fields = field if isinstance(field, Sequence) and not isinstance(field, str) else [field]
    if not fields or not all(isinstance(each, str) or type(each) is int for each in fields):
        raise TypeError(f"field must be a name, a column's number or a list of them, got {field!r}")
    return [str(each) for each in fields]


def _read(path: Path, fields: list[str], header: bool | None) -> Array:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if header is not None and suffix in (*_BINARY, *_JSON):
        raise ValueError(f"a {suffix} file has no header row; leave the header option out")
    if suffix in _BINARY:
        return _BINARY[suffix](path, fields)
    with open_lines(path) as lines:
        if suffix in _JSON:
            return read_json(lines, fields, suffix)
        return read_table(lines, fields, suffix, header)


def _all_whole(lengths: Array) -> bool:
    chunks = (lengths[start : start + _CHUNK] for start in range(0, len(lengths), _CHUNK))
    return lengths.dtype.kind != "f" or all((np.trunc(chunk) == chunk).all() for chunk in chunks)
