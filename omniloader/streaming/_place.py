"""How far a stream has come. A place is either a `Start`, or a point `Within` a round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from omniloader._checks import Array
from omniloader._state.stream_tables import (
    CHECK,
    COUNTS,
    HELD,
    PART,
    PUT_BACK,
    SHARD,
    TOTAL,
    Progress,
    length_checks,
    repeats,
    stacked,
    table,
    unpack,
)
from omniloader.streaming._setup import Setup

# A piece of a sample, from token `start` to `after` tokens before its end. The lane `taker` serves
# it at `step` of the round, which adds the last four columns to that lane's counts.
PIECE = table((*SHARD, "position", "start", "after", "age", "step", "taker"), COUNTS[:4])


class Report(NamedTuple):
    """What a rank tells the others of a round. It gives its lanes' progress at each step."""

    totals: Array  # with the counts before the round's first step
    parts: Array
    pieces: Array
    checks: Array


class Start(NamedTuple):
    """A place as it is saved. Its `progress` is enough to serve each remaining sample once.

    To go on batch for batch, the round is planned again from `replay`: the step and the progress
    at which it began. That is used only if it leads to `progress`, so no change goes unnoticed.
    """

    setup: Setup  # a state may have a window of its own
    epoch: int
    position: int  # the batches that each rank has served, which is its lanes' number for a step
    finished: bool
    progress: Progress
    replay: tuple[int, Progress] | None = None
    redraw: bool = False  # the `Mix` or its shares have changed, so it puts back what is held
    own_state: Mapping[str, Any] | None = None  # this rank's alone, to be joined with the others'

    def start(self) -> "Start":
        return self

    def totals(self) -> Array:
        return self.progress.of(self.setup.lanes.own).totals


@dataclass(frozen=True, eq=False)
class Round:
    """A run of `steps` steps from `first` on that the lanes agreed on. It holds no sample."""

    setup: Setup
    epoch: int
    first: int
    steps: int
    is_last: bool
    ends_in_redraw: bool
    before: Callable[[], Progress]
    reports: Sequence[Report | bytes]  # those of ranks that talk stay packed until they are used
    totals: Array  # this rank's, before the first step
    pieces: Array  # those that this rank serves

    @property
    def width(self) -> int:
        return len(self.setup.lanes.own)

    @property
    def end(self) -> "Within":
        return Within(self, self.steps * self.width)


class Within(NamedTuple):
    """The place after each rank has served so many `batches` of a round."""

    round: Round
    batches: int

    @property
    def epoch(self) -> int:
        return self.round.epoch

    @property
    def setup(self) -> Setup:
        return self.round.setup

    @property
    def position(self) -> int:
        return self.round.first * self.round.width + self.batches

    @property
    def finished(self) -> bool:
        return self.round.is_last and self == self.round.end

    def start(self) -> Start:
        this = self.round
        replay = None if self == this.end else (this.first, this.before())
        progress = progress_after(this.reports, this.width, self.batches)
        head = this.setup, self.epoch, self.position, self.finished
        return Start(*head, progress, replay, this.ends_in_redraw and not replay)

    def totals(self) -> Array:
        this, totals = self.round, self.round.totals.copy()
        add_counts(totals, this.pieces.compress(_turns(this.pieces, this.width) < self.batches))
        return totals


StreamPlace: TypeAlias = Start | Within


def progress_after(reports: Sequence[Report | bytes], width: int, batches: int) -> Progress:
    """Return the lanes' progress once each rank has served so many batches of a round."""
    kinds = TOTAL, PART, PIECE, CHECK
    every = [unpack(each, kinds) if isinstance(each, bytes) else each for each in reports]
    totals, several = stacked([report[0] for report in every]).copy(), []
    for _, parts, pieces, checks in every:
        is_served = _turns(pieces, width) < batches
        add_counts(totals, pieces.compress(is_served))
        held, firsts = held_of(rest := pieces.compress(~is_served))
        wholes = (rest["start"] + rest["tokens"] + rest["skipped"] + rest["after"])[firsts]
        checks = stacked([checks, length_checks(held, wholes)])
        several.append(Progress(totals[:0], parts, held, checks))
    return Progress.joined([Progress(totals), *several])


def add_counts(totals: Array, pieces: Array) -> None:
    """Add served `pieces` to the `totals` of the lanes that took them."""
    sources = totals["source"][-1] + 1
    cells = (pieces["taker"] - totals["lane"][0]) * sources + pieces["source"]
    for name in COUNTS[:4]:
        totals[name] += np.bincount(cells, pieces[name], len(totals))


def held_of(pieces: Array) -> tuple[Array, Array]:
    """Join unserved `pieces` that follow each other. Return the rows, and their first pieces."""
    starts = pieces["start"]
    stops = starts + pieces["tokens"] + pieces["skipped"]
    follows = repeats(pieces, *SHARD, "position") & (starts > 0)
    follows[1:] &= starts[1:] == stops[:-1]
    firsts, lasts = np.flatnonzero(~follows), np.flatnonzero(~np.roll(follows, -1))
    held = np.zeros(len(firsts), HELD)
    for name in (*SHARD, "position", "start", "age"):
        held[name] = pieces[name][firsts]
    held["age"] += held["age"] != PUT_BACK
    held["stop"] = np.where(pieces["after"][lasts], stops[lasts], 0)
    return held, firsts


def _turns(pieces: Array, width: int) -> Array:
    """Return how many of the round's batches each piece's rank serves before that piece."""
    return pieces["step"] * width + pieces["taker"] % width
