"""Hugging Face `datasets` columns, read from their Arrow storage without decoding rows.

This module never imports `datasets`, because a caller who has a `Dataset` has imported it already.
It reads the private `_indices` table that `select`, `shuffle` and `filter` leave behind, because
the public way to apply that table copies every row.
"""

import re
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
    is_flat_list = column.type.num_fields == 1 and not column.type.field(0).type.num_fields
    if axis and not (axis == -1 and is_flat_list):
        return None
    if types.is_integer(column.type) or types.is_floating(column.type):
        chunks = column.chunks
    elif all(hasattr(chunk, "value_lengths") for chunk in column.chunks):
        chunks = [chunk.value_lengths() for chunk in column.chunks]
    else:
        return None
    if not chunks:
        return None
    values = np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])
    if dataset._indices is not None:
        values = values[dataset._indices.column(0).to_numpy()]
    if column.null_count and np.isnan(values).any():
        return None  # reading the rows tells a null from a NaN
    return values if types.is_floating(column.type) else values.astype(np.int64)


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


def sliced_row(dataset: Any, index: int, length: int, start: int, stop: int) -> Any:
    """Return a row of tokens with its lists cut to `start:stop`; None for any other row."""
    if not _is_stored(dataset):
        return None
    formats, form = sys.modules["datasets.formatting"], dataset.format
    row = formats.query_table(dataset.data, index, dataset._indices)
    lists = {name: row[name][0] for name in row.column_names if row[name].type.num_fields}
    has_tokens = "input_ids" in lists or all("int" in str(each.type) for each in lists.values())
    if not (lists and has_tokens) or not all(
        re.fullmatch(r"(large_)?list<\w+: \w+>", str(each.type))
        and len(each.values or ()) == length
        for each in lists.values()
    ):
        return None
    for name, each in lists.items():
        values = each.values[start:stop]
        column = type(row[name].chunk(0)).from_arrays([0, len(values)], values)
        row = row.set_column(row.column_names.index(name), name, column)
    formatter = formats.get_formatter(
        form["type"], features=dataset.features, **form["format_kwargs"]
    )
    return formats.format_table(row, 0, formatter, form["columns"], form["output_all_columns"])


def _is_stored(dataset: Any) -> bool:
    # A transform can change rows as they are read, so the stored lengths may be wrong.
    is_arrow = isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))
    return is_arrow and dataset.format["type"] != "custom"


def _stored_column(dataset: Any, key: object) -> Any:
    return dataset.data.column(key) if _is_stored(dataset) and key in dataset.column_names else None
