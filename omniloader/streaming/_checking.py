"""Checksums by which a lane notices, when it resumes, that a shard has changed."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from zlib import crc32

import numpy as np
from torch import Tensor

from omniloader._checks import Array
from omniloader._core.plan import field_sum
from omniloader._state.stream_tables import CHECK, LENGTHS, MODULUS, length_checks
from omniloader.streaming._setup import Setup
from omniloader.streaming._windows import NAME, Window

ACCEPT_CHANGES = (
    "to go on with the data as it is now, pass data_changed=True to load_state_dict. With "
    "torch.distributed.checkpoint, load into `loader.state_dict()` first, and pass it that"
)


def sample_checks(window: Window, lane: int, setup: Setup) -> Array:
    """Return a check of the last sample of each shard in `window`."""
    rows = window.rows
    lasts = len(rows) - 1 - np.unique(_shards(rows)[::-1], return_index=True)[1]
    return np.array([(lane, *check) for check in _checksums(window[lasts], setup)], CHECK)


def still_needed(checks: Array, held: Array, parts: Array) -> Array:
    """Return the last of the `checks` of a sample for each shard that is held or begun."""
    shards = np.append(_shards(held), _shards(parts[parts["start"] > 0]))
    checks = checks[np.isin(_shards(checks), shards) & (checks["position"] != LENGTHS)][::-1]
    return checks[np.unique(_shards(checks), return_index=True)[1]]


def verify(checks: Array, held: Window, others: Window, setup: Setup) -> None:
    """Raise if the `held` samples' lengths, or the checked samples among `others`, have changed."""
    errors = Counter[tuple[int, int]]()
    for _, source, shard, _, value in checks[checks["position"] == LENGTHS].tolist():
        errors[source, shard] += value
    for _, source, shard, _, value in length_checks(held.rows, field_sum(held.wholes)).tolist():
        if (source, shard) in errors:
            errors[source, shard] -= value
    found = {check[:3]: check[3] for check in _checksums(others, setup)}
    for _, source, shard, position, value in checks[checks["position"] != LENGTHS].tolist():
        errors[source, shard] += found.get((source, shard, position)) != value
    for name in (name for name, error in errors.items() if error % MODULUS):
        raise ValueError(
            f"{setup.where(*name)} does not give the samples that it gave before. A `read` of your "
            "own must yield the same each time, and with seek=True leave out the first `start`. "
            f"Restore the shard, or {ACCEPT_CHANGES}"
        )


def _shards(rows: Array) -> Array:
    return rows["source"] << 32 | rows["shard"]


def _checksums(window: Window, setup: Setup) -> Iterator[tuple[int, int, int, int]]:
    """Yield each sample's source, shard, position and checksum."""
    encode = json.JSONEncoder(default=_plain, skipkeys=True).encode
    columns = window.rows[NAME].tolist(), window.wholes.tolist(), window.samples
    for (source, shard, position), length, sample in zip(*columns, strict=True):
        sizes = setup.sources[source].sizes
        if isinstance(sample, Mapping):  # a key such as `__url__` says only where it was read from
            sample = [sample[key] for key in sample if not str(key).startswith("__")]
            sample = sample if sizes else sample[:1]  # in memory, `load` may have added keys to it
        # A state lists no presharded file, so that only this notices if one was cut.
        facts = encode([sizes and sizes[shard], length, sample])
        yield source, shard, position, crc32(facts.encode())


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | Tensor):
        values = value.reshape(-1)
        return values[:: len(values) // 32 + 1].tolist()
    return crc32(value) if isinstance(value, bytes) else None  # a repr may hold an address
