"""Read lengths from manifests, tables and arrays."""

import os
from collections.abc import Sequence
from typing import Literal

import numpy as np

from omniloader._checks import Array, one_of
from omniloader.data._files import File, endings, files_at, find, without_query
from omniloader.data._formats import READERS, TEXT_FORMATS
from omniloader.report._fields import first_unsound
from omniloader.report._records import read_records
from omniloader.report._tables import read_table

__all__ = ["read_lengths"]

_CHUNK = 2**16
_MOST_FIELDS = 16


def read_lengths(
    path: str | os.PathLike[str],
    field: str | int | Sequence[str | int] | None = None,
    *,
    header: bool | None = None,
    decimal: Literal[".", ","] | None = None,
) -> Array:
    """Read the length of each sample from a file, in the file's order.

    A number is a length as it stands, and a list counts as its number of items. Text and chat
    messages are refused: measure those with `sequence_lengths` and a tokenizer.

    Args:
        path: A `.npy` file, a table, or any file that `Shards` reads. A pattern or a folder gives
            the lengths of all its files, in sorted order. Nothing is ever unpickled.
        field: Where the length is: a name in any letter case, a column's number from 1, a dotted
            path (`"audio.duration"`), or the difference of two of these (`"end-start"`). Give a
            list to read several. Leave it out for `input_ids`, or for just ids and lengths.
        header: Whether a table has a row of column names. Pass it only if a message asks.
        decimal: A table's decimal mark. Pass it only if a message asks.

    Returns:
        An array of shape `(n,)`, or `(n, fields)` for two fields or more. It is int64 if all
        lengths are whole numbers, and float64 otherwise.

    Raises:
        ValueError: The file is wrong, or can mean two things. The message names the file, the place
            and the cause, and the option to pass if there is one.
    """
    fields, parts = _as_fields(field), []
    if decimal is not None:
        one_of("decimal", decimal, (".", ","))
    for file in files_at(find(os.fspath(path))):
        try:
            parts.append(_read(file, fields, header, decimal))
        except ImportError:
            raise
        except Exception as error:  # each format's library has errors of its own for a bad file
            raise ValueError(f"{without_query(file.path)}: {error}") from error
    if not (parts := [part for part in parts if part.size]):
        raise ValueError(f"{without_query(os.fspath(path))}: it holds no lengths")
    # This is the only copy that is made of a mapped `.npy` file.
    dtype = np.int64 if all(map(_all_whole, parts)) else np.float64
    lengths = np.asarray(np.concatenate(parts, dtype=dtype, casting="unsafe"), order="C")
    return lengths[:, 0] if lengths.shape[1] == 1 else lengths


def _as_fields(field: object) -> list[str]:
    if field is None:
        return []
    fields = field if isinstance(field, Sequence) and not isinstance(field, str) else [field]
    if not fields or not all(isinstance(each, str) or type(each) is int for each in fields):
        raise TypeError(f"field must be a name, a column's number or a list of them, got {field!r}")
    return [str(each) for each in fields]


def _read(file: File, fields: list[str], header: bool | None, decimal: str | None) -> Array:
    ending = endings(file.path)[0]
    if ending in TEXT_FORMATS or ending not in (".npy", *READERS):
        return read_table(file, fields, header, decimal)
    if header is not None or decimal is not None:
        raise ValueError(f"a {ending} file is not a table of text; leave out header and decimal")
    return read_records(file, fields) if ending in READERS else _read_npy(file.local(), fields)


def _read_npy(path: str, fields: list[str]) -> Array:
    if fields:
        raise ValueError("a .npy file has no named fields; leave the field out")
    try:
        array = np.asarray(np.lib.format.open_memmap(path, "r"))
    except Exception as error:
        raise ValueError(
            f"it is not a .npy array of plain numbers, or is damaged: {error}"
        ) from None
    if array.dtype.kind not in "iuf":
        raise ValueError(f"it holds {array.dtype}, not plain numbers")
    rows = array.reshape(len(array), -1) if array.ndim and array.size else array.reshape(0, 1)
    if rows.shape[1] > _MOST_FIELDS or rows.shape[1] not in (1, *array.shape[1:2]):
        raise ValueError(f"its shape {array.shape} is not (n,) or (n, fields); is it tokens?")
    if unsound := first_unsound(rows):
        raise ValueError(f"index {unsound[0]}: {unsound[1]}")
    return rows


def _all_whole(lengths: Array) -> bool:
    chunks = (lengths[start : start + _CHUNK] for start in range(0, len(lengths), _CHUNK))
    return lengths.dtype.kind != "f" or all((np.trunc(chunk) == chunk).all() for chunk in chunks)
