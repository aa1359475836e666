"""Lengths from `.npy` and Parquet files."""

from pathlib import Path
from typing import Any

import numpy as np

from omniloader._checks import Array, as_lengths
from omniloader.report._files.fields import (
    TOO_LONG,
    combined,
    combined_columns,
    first_step,
    length_of,
    only_field,
    terms,
    value_at,
)

_MOST_FIELDS = 16  # a wider array is far more likely to hold tokens or features


def read_npy(path: Path, fields: list[str]) -> Array:
    """Return the lengths, mapped from the file."""
    if fields:
        raise ValueError(f"an array has no field {fields[0]!r}; leave the field out to read it all")
    try:
        stored: Array = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # a damaged header raises whatever Python's parser raises
        raise ValueError(f"not a .npy array of plain numbers, or a damaged one ({error})") from None
    if stored.dtype.kind not in "iuf":
        raise ValueError(f"the array holds {stored.dtype}, not plain numbers")
    if stored.ndim > 2 and stored.size == len(stored):
        stored = stored.reshape(-1)
    if stored.ndim not in (1, 2) or stored[:1].size > _MOST_FIELDS:
        raise ValueError(
            f"the array has shape {stored.shape}, not (n,) or (n, up to {_MOST_FIELDS} fields)"
        )
    if stored.size and float(as_lengths(stored).max()) >= TOO_LONG:
        raise ValueError(f"{stored.max()} is too large to be a length")
    return stored


def read_parquet(path: Path, fields: list[str]) -> Array:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ImportError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow") from None
    with path.open("rb") as file:
        try:
            return _parquet_lengths(pq.ParquetFile(file), fields)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"not a Parquet file, or a damaged one ({error})") from None


def _parquet_lengths(file: Any, fields: list[str]) -> Array:
    if not file.metadata.num_rows:
        return np.empty(0)
    (first,) = next(file.iter_batches(1)).to_pylist()

    def find(path: str) -> tuple[str, str]:
        position, rest = first_step(path, list(first), len(first))
        name = list(first)[position]
        value_at(first[name], rest)
        return name, rest

    chosen = [terms(field, find) for field in fields or [only_field(first)]]
    names = sorted({name for field in chosen for name, _ in field})
    parts, done = [], 0
    for batch in file.iter_batches(4096, columns=names):
        parts.append(np.stack([_batch_lengths(batch, field, done) for field in chosen], axis=1))
        done += len(batch)
    return np.concatenate(parts)


def _batch_lengths(batch: Any, field: list[tuple[str, str]], done: int) -> Array:
    """Measure in Arrow where that is possible, and else row by row, which also explains errors."""
    columns = [None if rest else _in_arrow(batch[name]) for name, rest in field]
    plain = [column for column in columns if column is not None]
    lengths = combined_columns(plain) if len(plain) == len(field) else None
    if lengths is not None:
        return lengths
    lengths = np.empty(len(batch))
    for i, row in enumerate(batch.to_pylist()):
        try:
            lengths[i] = combined([length_of(value_at(row[name], rest)) for name, rest in field])
        except ValueError as error:
            raise ValueError(f"row {done + i + 1}: {error}") from None
    return lengths


def _in_arrow(column: Any) -> Array | None:
    """Return a column's numbers, or its lists' lengths. A null becomes NaN."""
    import pyarrow as pa

    if hasattr(column, "value_lengths") and not pa.types.is_struct(column.type.field(0).type):
        column = column.value_lengths()  # lists of structs may be chats, so they are left out
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False).astype(np.float64)
    return None
