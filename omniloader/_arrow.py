"""Hugging Face `datasets` columns, read from their Arrow storage without decoding rows.

This module never imports `datasets`, because a caller who has a `Dataset` has imported it already.
It reads the private `_indices` table that `select`, `shuffle` and `filter` leave behind, because
the public way to apply that table copies every row.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def column_lengths(dataset: Any, key: object, axis: int = 0) -> NDArray[Any] | None:
    """Return a list column's lengths or a numeric column's values; None for anything else."""
    column = _stored_column(dataset, key)
    if column is None:
        return None
    types = sys.modules["pyarrow"].types
    if axis and not (axis == -1 and _is_flat_list(column.type)):
        return None
    if types.is_integer(column.type) or types.is_floating(column.type):
        chunks = column.chunks
    elif all(hasattr(chunk, "value_lengths") for chunk in column.chunks):
        chunks = [chunk.value_lengths() for chunk in column.chunks]
    else:
        return None
    if not chunks:
        return None
    # Nulls arrive as NaN, which the caller's check reports with the row's index.
    values = np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])
    if dataset._indices is not None:
        values = values[dataset._indices.column(0).to_numpy()]
    if not types.is_floating(column.type) and not np.isnan(values).any():
        return values.astype(np.int64)
    return values


def column_values(values: Any) -> Any:
    """Return a numeric `dataset[name]` as an array, and any other object as it is."""
    dataset, name = getattr(values, "source", None), getattr(values, "column_name", None)
    column = _stored_column(dataset, name)
    if column is None or column.type.num_fields:
        return values
    numbers = column_lengths(dataset, name)
    return values if numbers is None else numbers


def column_keys(dataset: Any, key: object) -> list[Any] | None:
    """Return the values of a column of single values; None for anything else."""
    column = _stored_column(dataset, key)
    if column is None or column.type.num_fields:
        return None
    rows = dataset._indices
    return (column if rows is None else column.take(rows.column(0))).to_pylist()


def _is_flat_list(kind: Any) -> bool:
    return kind.num_fields == 1 and not kind.field(0).type.num_fields


def _stored_column(dataset: Any, key: object) -> Any:
    # A transform can change rows as they are read, so the stored lengths may be wrong.
    is_arrow = isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))
    if is_arrow and dataset.format["type"] != "custom" and key in dataset.column_names:
        return dataset.data.column(key)
    return None
