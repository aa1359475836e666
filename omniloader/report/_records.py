"""Lengths from the formats that `Shards` reads, and from one JSON object of samples."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np

from omniloader._checks import Array
from omniloader.data._files import File, endings
from omniloader.data._formats import parse_json, read_file, whole_json
from omniloader.report._fields import (
    MEASURE,
    Path,
    combined,
    first_unsound,
    length_of,
    paths_of,
    shown,
    unchosen,
    value_at,
)


def read_records(file: File, fields: list[str]) -> Array:
    """Return lengths of shape `(n, fields)`."""
    ending = endings(file.path)[0]
    text = whole_json(file) if ending in (".json", ".jsonl") else None
    if text is not None and (ending == ".json" or re.match(r"\s*\[\s*{", text)):
        records, fields = _samples_in(parse_json(1, text, object_pairs_hook=_unique), fields)
        return _measured(records, _paths(records[0], fields)) if records else np.empty(0)
    if not (first := list(islice(read_file(file), 1))):
        return np.empty(0)
    paths = _paths(first[0], fields)
    columns = {str(key) for each in chain.from_iterable(paths) for key in each[:1]}
    return _measured(read_file(file, 0, lambda _: columns), paths)


def _paths(record: Any, fields: list[str]) -> list[list[Path]]:
    if fields:
        return [paths_of(field, record) for field in fields]
    if isinstance(record, Mapping) and ("input_ids" in record or len(record) == 1):
        return [[("input_ids" if "input_ids" in record else next(iter(record)),)]]
    if isinstance(record, list):
        raise ValueError(
            f"the first record, {shown(record)}, may be a sample's tokens (--field .) or its "
            "fields (--field 1 is the first)"
        )
    if isinstance(record, Mapping):
        raise unchosen(record)
    return [[()]]


def _measured(records: Iterable[Any], paths: list[list[Path]]) -> Array:
    flat, values = list(chain.from_iterable(paths)), array("d")
    for number, record in enumerate(records, 1):
        try:
            values.extend([length_of(value_at(path, record)) for path in flat])
        except ValueError as error:
            raise ValueError(f"record {number}: {error}") from None
    columns = iter(np.reshape(values, (-1, len(flat))).T)
    lengths = np.column_stack([combined(list(islice(columns, len(each)))) for each in paths])
    if unsound := first_unsound(lengths):
        raise ValueError(f"record {unsound[0] + 1}: {unsound[1]}")
    return lengths


def _samples_in(value: Any, fields: list[str]) -> tuple[list[Any], list[str]]:
    """Return the records in a file's one value, and the fields within them."""
    if fields and all("*" in field.split(".") for field in fields):
        outer, inner = zip(*(field.split("*", 1) for field in fields), strict=True)
        if len(set(outer)) > 1:
            raise ValueError(f"the fields {fields} are in different lists of samples")
        value = value_at(paths_of(outer[0][:-1] or ".", value)[0], value)
        fields = [field[1:] or "." for field in inner]
    elif isinstance(value, dict) and not any(
        all(isinstance(each, kind) for each in value.values()) for kind in (dict, int | float)
    ):
        raise ValueError(f"the object {shown(value)} may " + ", or ".join(_meanings(value)))
    records = list(value.values()) if isinstance(value, dict) else value
    return records if isinstance(records, list) else [records], fields


def _meanings(value: dict[str, Any]) -> Iterator[str]:
    lists = {key: each for key, each in value.items() if isinstance(each, list) and each}
    numbers = [key for key, each in lists.items() if isinstance(each[0], int | float)]
    if len(numbers) == len(value):
        yield "give each id its tokens (--field '*') or its shape (--field '*.1')"
    else:
        yield "be one sample (rename the file to .jsonl)"
    if numbers:
        yield f"wrap a list of lengths (--field {numbers[0] + '.*'!r})"
    else:
        yield (
            "describe a dataset. If its list KEY has an item for each sample, with the length at "
            f"NAME, pass --field 'KEY.*.NAME'. If not, {MEASURE}"
        )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep only the last sample of an id."""
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once")
    return found
