"""What lanes have still to serve, as tables that name samples but do not hold them."""

import io
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader.streaming._dealing import Part

COUNTS = ("samples", "tokens", "skipped", "padding", "unreadable")


def _table(integers: Iterable[str], floats: Iterable[str]) -> np.dtype[np.void]:
    return np.dtype([(name, "i8") for name in integers] + [(name, "f8") for name in floats])


# A row for each lane and source. `lap` is -1 before the first, `owed` is how far the source is
# behind its share, and a lane's `read` sum to its tokens. `digest` tells presharded shards apart.
TALLY = _table(("lane", "source", "lap", "digest"), ("owed", "read", *COUNTS))
PART = _table(Part._fields[:-1], Part._fields[-1:])
# A sample that was read, of which the tokens from `start` to `stop` (0 is its end) are unserved.
# `age` counts the rounds that it has waited. A shard's `check`s sum to those of its lengths.
HELD = _table(("lane", "source", "shard", "position", "start", "stop", "age", "check"), ())
# A piece of a sample, from token `start` to `after` tokens before its end. The lane `taker` serves
# it at `step` of the round, which adds the last four columns to that lane's counts.
PIECE = _table(
    ("lane", "source", "shard", "position", "start", "after", "age", "step", "taker"), COUNTS[:4]
)


class Backlog(NamedTuple):
    """All that some lanes need to go on, in the order of the lanes."""

    tallies: Array
    parts: Array
    held: Array

    @staticmethod
    def blank(lanes: Sequence[int], sources: int) -> "Backlog":
        tallies = np.zeros(len(lanes) * sources, TALLY)
        tallies["lane"], tallies["lap"] = np.repeat(lanes, sources), -1
        tallies["source"] = np.tile(np.arange(sources), len(lanes))
        return Backlog(tallies, np.zeros(0, PART), np.zeros(0, HELD))

    @staticmethod
    def joined(backlogs: Iterable["Backlog"]) -> "Backlog":
        tables = map(stacked, zip(*backlogs, strict=True))
        return Backlog(*(each.take(np.argsort(each["lane"], kind="stable")) for each in tables))

    @staticmethod
    def unpacked(data: bytes) -> "Backlog":
        return Backlog(*_unpack(data, (TALLY, PART, HELD)))

    @property
    def lanes(self) -> list[int]:
        return np.unique(self.tallies["lane"]).tolist()

    def of(self, lanes: range) -> "Backlog":
        ends = lanes.start, lanes.stop
        return Backlog(*(table[slice(*table["lane"].searchsorted(ends))] for table in self))

    def equals(self, other: "Backlog") -> bool:
        return all(map(np.array_equal, self, other))


class Note(NamedTuple):
    """What lanes tell the others of a round. It gives their backlog at each of its steps."""

    tallies: Array  # with the counts before the round's first step
    parts: Array
    pieces: Array

    @staticmethod
    def unpacked(data: bytes) -> "Note":
        return Note(*_unpack(data, (TALLY, PART, PIECE)))


class Ledger(NamedTuple):
    """The notes of all ranks on one round. Those of other ranks stay packed until they are used."""

    notes: Sequence[Note | bytes]
    width: int  # the number of lanes of each rank

    def backlog(self, batches: int) -> Backlog:
        """Return the lanes' backlog after each rank has served so many of the round's batches."""
        notes = [Note.unpacked(note) if isinstance(note, bytes) else note for note in self.notes]
        tallies, helds = stacked([note.tallies for note in notes]), []
        for *_, pieces in notes:
            is_served = turns_of(pieces, self.width) < batches
            add_counts(tallies, pieces.compress(is_served))
            helds.append(held_of(pieces.compress(~is_served))[0])
        return Backlog(tallies, stacked([note.parts for note in notes]), stacked(helds))


def stacked(tables: Sequence[Array]) -> Array:
    return np.concatenate(tables, dtype=tables[0].dtype) if len(tables) > 1 else tables[0].copy()


def turns_of(pieces: Array, width: int) -> Array:
    """Return how many of the round's batches each piece's rank serves before that piece."""
    return pieces["step"] * width + pieces["taker"] % width


def add_counts(tallies: Array, pieces: Array) -> None:
    """Add served `pieces` to the `tallies` of the lanes that took them."""
    sources = tallies["source"][-1] + 1
    cells = (pieces["taker"] - tallies["lane"][0]) * sources + pieces["source"]
    for name in COUNTS[:4]:
        tallies[name] += np.bincount(cells, pieces[name], len(tallies))


def held_of(pieces: Array) -> tuple[Array, Array]:
    """Join unserved `pieces` that follow each other. Return the rows, and their first pieces."""
    if not len(pieces):
        return np.zeros(0, HELD), np.arange(0)
    starts, after = pieces["start"], pieces["after"]
    stops = starts + pieces["tokens"] + pieces["skipped"]
    follows = repeats(pieces, "lane", "source", "shard", "position") & (starts > 0)
    follows[1:] &= starts[1:] == stops[:-1]
    firsts = np.flatnonzero(~follows)
    lasts = np.append(firsts[1:], len(pieces)) - 1
    held = np.zeros(len(firsts), HELD)
    for name in ("lane", "source", "shard", "position", "start", "age"):
        held[name] = pieces[name][firsts]
    held["age"] += 1
    held["stop"] = np.where(after[lasts], stops[lasts], 0)
    # One sum for each shard, in its first row, keeps the saved column nearly empty.
    shards = shard_starts(held)
    checks = checks_of(held["position"], (stops + after)[firsts])
    held["check"][shards] = np.add.reduceat(checks, shards) % CHECKS
    return held, firsts


CHECKS = 2**31 - 1


def checks_of(positions: Array, tokens: Array) -> Array:
    """Return numbers whose sum modulo `CHECKS` changes if a length changes or moves."""
    weights = positions % CHECKS * 48271 % CHECKS + 1
    return weights * (np.round(tokens * 1000).astype(np.int64) % CHECKS + 1) % CHECKS


def shard_starts(held: Array) -> Array:
    return np.flatnonzero(~repeats(held, "lane", "source", "shard"))


def pack(tables: Iterable[Array]) -> bytes:
    """Return tables as compressed columns. A run of positions takes about a bit for each."""
    file = io.BytesIO()
    for table in tables:
        for name in table.dtype.names or ():
            column = np.diff(table[name], prepend=0) if name == "position" else table[name]
            np.save(file, _narrowed(column))
    return zlib.compress(file.getvalue())


def _unpack(data: bytes, kinds: Iterable[np.dtype[np.void]]) -> list[Array]:
    file, tables = io.BytesIO(zlib.decompress(data)), []
    for kind in kinds:
        columns = {name: np.load(file) for name in kind.names or ()}
        tables.append(np.empty(len(columns["lane"]), kind))
        for name, column in columns.items():
            tables[-1][name] = column.cumsum(dtype=np.int64) if name == "position" else column
    return tables


def _narrowed(column: Array) -> Array:
    if column.dtype.kind == "f" and (column % 1).any():
        return column
    return column.astype(np.min_scalar_type(-1 - int(np.abs(column).max(initial=0))))


def repeats(table: Array, *names: str) -> Array:
    """Return which rows agree with the row before them in these columns."""
    same = np.arange(len(table)) > 0
    for name in names:
        same[1:] &= table[name][1:] == table[name][:-1]
    return same
