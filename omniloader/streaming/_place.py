"""How far a stream has come. A place is either a `Start`, or a point `Within` a round."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from omniloader._checks import Array
from omniloader.streaming._backlog import Backlog, Ledger, add_counts


class RoundStart(NamedTuple):
    """The step and the backlog at which a round began. From them it can be planned again."""

    step: int
    backlog: Backlog


class Start(NamedTuple):
    """A place as it is saved. Its `backlog` is enough to serve each remaining sample once.

    To go on batch for batch, the round is planned again from `replay`. That is used only if it
    leads to the same backlog, so no change of the settings can go unnoticed.
    """

    epoch: int
    position: int  # the batches that each rank has served, which is its lanes' number for a step
    finished: bool
    backlog: Backlog
    replay: RoundStart | None = None
    released: Mapping[str, Any] | None = None  # a state of format 1 that other ranks must complete

    def start(self) -> "Start":
        return self

    def tallies(self, own: range) -> Array:
        return self.backlog.of(own).tallies


@dataclass(frozen=True, eq=False)
class Round:
    """A run of `steps` steps from `first` on that the lanes agreed on. It holds no sample."""

    epoch: int
    first: int
    steps: int
    is_last: bool
    before: Callable[[], Backlog]
    ledger: Ledger
    tallies: Array  # this rank's, before the first step
    pieces: Array  # those that this rank serves, in order
    turns: Array  # the number of this rank's batches before each of them

    @property
    def batches(self) -> int:
        return self.steps * self.ledger.width


class Within(NamedTuple):
    """The place after each rank has served so many `batches` of a round."""

    round: Round
    batches: int

    @property
    def epoch(self) -> int:
        return self.round.epoch

    @property
    def position(self) -> int:
        return self.round.first * self.round.ledger.width + self.batches

    @property
    def finished(self) -> bool:
        return self.round.is_last and self.batches == self.round.batches

    def start(self) -> Start:
        this = self.round
        replay = RoundStart(this.first, this.before()) if self.batches < this.batches else None
        backlog = this.ledger.backlog(self.batches)
        return Start(self.epoch, self.position, self.finished, backlog, replay)

    def tallies(self, own: range) -> Array:
        this, tallies = self.round, self.round.tallies.copy()
        add_counts(tallies, this.pieces[: this.turns.searchsorted(self.batches)])
        return tallies


StreamPlace: TypeAlias = Start | Within
