"""How far a stream's lanes have come, as tables that name samples but do not hold them."""

import dataclasses
import io
import json
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from omniloader._checks import Array

RING = 2**32  # lanes share a shard by the points of its samples on a ring of this size
SHARD = ["lane", "source", "shard"]
COUNTS = ("samples", "tokens", "skipped", "padding", "unreadable")
PUT_BACK = -1  # the age of a sample that is in no window until a `Mix` draws it again
LENGTHS = -1  # the position of a check that covers the lengths of all of a shard's held samples
MODULUS = 2**31 - 1


def table(integers: Iterable[str], floats: Iterable[str] = ()) -> np.dtype[np.void]:
    return np.dtype([(name, "i8") for name in integers] + [(name, "f8") for name in floats])


# A row for each lane and source. `cycle` is -1 before the first, `owed` is how far the source is
# behind its share, and a lane's `drawn` sum to its tokens. `digest` tells presharded shards apart.
TOTAL = table(("lane", "source", "cycle", "digest"), ("owed", "drawn", *COUNTS))
# The samples that a lane has still to read of a shard. See `Part`.
PART = table((*SHARD, "start", "stride", "low", "high"))
# A sample that was read, of which the tokens from `start` to `stop` (0 is its end) are unserved.
# `age` counts the rounds that it has waited.
HELD = table((*SHARD, "position", "start", "stop", "age"))
# A checksum of the sample at a position, by which a resume notices that its shard has changed.
CHECK = table((*SHARD, "position", "value"))


class Progress(NamedTuple):
    """All that some lanes need to go on. Each table is in the order of the lanes."""

    totals: Array
    parts: Array = np.zeros(0, PART)
    held: Array = np.zeros(0, HELD)
    checks: Array = np.zeros(0, CHECK)

    @staticmethod
    def blank(lanes: Sequence[int], sources: int) -> "Progress":
        totals = np.zeros(len(lanes) * sources, TOTAL)
        totals["lane"], totals["cycle"] = np.repeat(lanes, sources), -1
        totals["source"] = np.tile(np.arange(sources), len(lanes))
        return Progress(totals)

    @staticmethod
    def joined(several: Iterable["Progress"]) -> "Progress":
        tables = map(stacked, zip(*several, strict=True))
        return Progress(*(each.take(np.argsort(each["lane"], kind="stable")) for each in tables))

    @property
    def lanes(self) -> list[int]:
        return np.unique(self.totals["lane"]).tolist()

    def of(self, lanes: range) -> "Progress":
        ends = lanes.start, lanes.stop
        return Progress(*(each[slice(*each["lane"].searchsorted(ends))] for each in self))

    def unchecked(self) -> "Progress":
        return Progress(self.totals, self.parts, self.held)

    def confirms(self, saved: "Progress") -> bool:
        """Return whether this is the `saved` progress, which may have fewer checks."""
        has_checks = set(saved.checks.tolist()) <= set(self.checks.tolist())
        return has_checks and all(map(np.array_equal, self.unchecked(), saved.unchecked()))

    def caught_up(
        self, source: int, cycle: int, deal: Callable[[int], Iterable[Any]]
    ) -> "Progress":
        """Give each lane its parts of the cycles up to `cycle`, which `deal` returns for all."""
        totals, parts = self.totals.copy(), self.parts.tolist()
        rows = totals["source"] == source
        reached = dict(totals[["lane", "cycle"]][rows].tolist())
        for later in range(min(reached.values()) + 1, cycle + 1):
            parts += [part for part in deal(later) if reached.get(part[0], later) < later]
        totals["cycle"][rows] = cycle
        return Progress.joined([self._replace(totals=totals, parts=np.array(parts, PART))])


class Listing(NamedTuple):
    """What a state knows of a source: its name, and its shards' names and sizes."""

    name: str
    shards: Sequence[str]
    sizes: Sequence[int] | None


class Saved(NamedTuple):
    """A stream's state, taken apart. It is a rank's own, or as rank 0 of 1 the whole job's."""

    epoch: int
    step: int
    finished: bool
    rank: int
    num_replicas: int
    settings: dict[str, Any]
    lanes: int
    listings: list[Listing]
    progress: Progress
    within: Sequence[int] = (0, 0)  # the batches that each rank has served of a step, of how many
    replay: tuple[int, Progress] | None = None
    redraw: bool = False


def as_json(shard: Any) -> str:
    """Describe a shard for a state. Most objects' repr may hold an address, so is not used."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if dataclasses.is_dataclass(value):
            return [getattr(value, field.name) for field in dataclasses.fields(value)]
        return repr(value) if isinstance(value, bytes | range | slice) else type(value).__name__

    return json.dumps(shard, default=plain, skipkeys=True)


def length_checks(rows: Array, lengths: Array) -> Array:
    """Return a check for each run of one shard's `rows`. Those of a shard can be added up."""
    firsts = np.flatnonzero(~repeats(rows, *SHARD))
    weights = rows["position"] % MODULUS * 48271 % MODULUS + 1
    terms = weights * (np.round(lengths * 1000).astype(np.int64) % MODULUS + 1) % MODULUS
    checks = np.full(len(firsts), LENGTHS, CHECK)
    checks[SHARD], checks["value"] = rows[SHARD][firsts], np.add.reduceat(terms, firsts) % MODULUS
    return checks


def repeats(rows: Array, *names: str) -> Array:
    """Return which rows agree with the row before them in these columns."""
    same = np.arange(len(rows)) > 0
    for name in names:
        same[1:] &= rows[name][1:] == rows[name][:-1]
    return same


def stacked(tables: Sequence[Array]) -> Array:
    return np.concatenate(tables, dtype=tables[0].dtype) if len(tables) > 1 else tables[0]


def pack(tables: Iterable[Array]) -> bytes:
    """Return tables as compressed columns. A run of positions takes about a bit for each."""
    file = io.BytesIO()
    for rows in tables:
        for name in rows.dtype.names or ():
            column = np.diff(rows[name], prepend=0) if name == "position" else rows[name]
            if column.dtype.kind == "i" or not (column % 1).any():
                column = column.astype(np.min_scalar_type(-1 - int(np.abs(column).max(initial=0))))
            np.save(file, column)
    return zlib.compress(file.getvalue())


def unpack(data: bytes, kinds: Iterable[np.dtype[np.void]]) -> list[Array]:
    file, tables = io.BytesIO(zlib.decompress(data)), []
    for kind in kinds:
        columns = {name: np.load(file) for name in kind.names or ()}
        tables.append(np.empty(len(columns["lane"]), kind))
        for name, column in columns.items():
            tables[-1][name] = column.cumsum(dtype=np.int64) if name == "position" else column
    return tables
