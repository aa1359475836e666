"""How far a rank has come in a stream. A place names samples, but does not hold them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from omniloader._checks import Array
from omniloader.streaming._dealing import Cursor, Part, Span
from omniloader.streaming._setup import Setup
from omniloader.streaming._tables import NO_BATCHES, NO_PIECES, Batches, Pieces

COUNTS = ("samples", "tokens", "skipped")
Counts: TypeAlias = Array  # a row of COUNTS for each source


class Progress(NamedTuple):
    """How far the reading has come."""

    cursors: tuple[Cursor, ...]
    owed: tuple[float, ...]  # by how much each source of a mix is behind its share
    tokens: float  # read by all ranks, estimated from this rank's


class Due(NamedTuple):
    """Batches that this rank has read, each with the step and the rank that serve it."""

    steps: Array
    ranks: Array
    batches: Batches

    def only(self, which: Array) -> "Due":
        return Due(self.steps[which], self.ranks[which], self.batches[which])


NOTHING_DUE = Due(np.arange(0), np.arange(0), NO_BATCHES)


class Place(NamedTuple):
    """All that a rank needs to go on batch for batch."""

    epoch: int
    step: int  # the number of batches served in this epoch
    progress: Progress
    counts: Counts
    until: int = 0  # the step at which this round ends
    last: bool = False  # whether the epoch ends with this round
    finished: bool = False  # whether the epoch has ended, and its left-out tokens are counted
    windows: int = 0  # the number of windows read in this epoch, which seeds the next one's shuffle
    due: Due = NOTHING_DUE  # batches to be served in this round
    surplus: Batches = NO_BATCHES  # batches for later rounds
    waiting: Pieces = NO_PIECES  # pieces to be cut with the next window
    left_out: int = 0  # the number of samples that no rank serves; set in the last round

    def held(self) -> Pieces:
        """Return all that this rank has read, and no rank has served."""
        return Pieces.joined([self.due.batches.pieces, self.surplus.pieces, self.waiting])

    def at(self, step: int, counts: Counts) -> "Place":
        """Return the place at a later step of the same round."""
        place = self._replace(step=step, counts=counts, due=self.due.only(self.due.steps >= step))
        if self.finished or not (self.last and step == self.until):
            return place
        held, counts = place.held(), counts.copy()
        np.add.at(counts[:, COUNTS.index("skipped")], held.names["source"], held.tokens)
        return place._replace(finished=True, counts=counts, surplus=NO_BATCHES, waiting=NO_PIECES)


def first_place(setup: Setup, epoch: int, counts: Counts | None = None) -> Place:
    sources = range(len(setup.catalog.sources))
    lap = epoch if setup.shuffle else 0
    cursors = tuple(setup.dealer(source).begin(lap, setup.source_rank) for source in sources)
    counts = np.zeros((len(sources), len(COUNTS))) if counts is None else counts
    return Place(epoch, 0, Progress(cursors, (0,) * len(sources), 0), counts)


def redealt(places: Sequence[Place], setup: Setup) -> Place:
    """Return this rank's share of all that the ranks at `places` have not served."""
    # Each rank's counts go to one rank, so that their sums over the ranks carry on.
    counts = sum(
        (place.counts for place in places[setup.rank :: setup.num_replicas]),
        np.zeros_like(places[0].counts),
    )
    step = max(place.step for place in places)
    if setup.presharded:
        places = [places[setup.rank]]
    held = Pieces.joined(place.held() for place in places)
    names = held.rows()
    cursors = tuple(
        setup.dealer(source).redeal(cursors, parts_of(names, source), setup.source_rank)
        for source, cursors in enumerate(zip(*(p.progress.cursors for p in places), strict=True))
    )
    # The unserved pieces will be read again, so take their tokens off the count.
    unread = float(held.tokens.sum()) * (setup.num_replicas if setup.presharded else 1)
    tokens = max(0, sum(place.progress.tokens for place in places) / len(places) - unread)
    progress = Progress(cursors, (0,) * len(cursors), tokens)
    windows = max(place.windows for place in places)
    return Place(places[0].epoch, step, progress, counts, until=step, windows=windows)


def parts_of(names: Iterable[tuple[Any, ...]], source: int) -> list[Part]:
    """Return a part for each shard that `names` have in `source`."""
    spans: dict[int, list[Span]] = defaultdict(list)
    for name in names:
        if name[0] == source:
            spans[name[1]].append(name[2:])
    return [Part(shard, tuple(sorted(spans[shard])), None) for shard in sorted(spans)]
