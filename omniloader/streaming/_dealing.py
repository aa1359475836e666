"""Which rank reads which samples of a source. Nothing here opens a shard."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from omniloader._core.seeding import epoch_seed, permutation

Length: TypeAlias = Any  # a number, or a tuple with one for each field
# A sample or a piece of one, in a shard: (position, the sample's length, start, own length).
Span: TypeAlias = tuple[int, Length, int, Length]


class Part(NamedTuple):
    """Samples of one shard: first the `spans`, then every `stride`th from position `start` on.

    If `start` is None, the part has only its spans.
    """

    shard: int
    spans: tuple[Span, ...] = ()
    start: int | None = 0
    stride: int = 1


class Cursor(NamedTuple):
    """What a rank has still to read of one lap through a source.

    It reads its `parts` first. Then it reads the shard at index `next` of the lap's order, and
    every `ranks`th after it. Those are not listed, so a cursor does not grow with the source.
    """

    lap: int
    next: int
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Dealer:
    """Deals the shards of one source to the ranks, lap after lap."""

    source: int
    shards: int
    ranks: int
    seed: int | None  # None keeps the shards in their order

    def order(self, lap: int) -> Sequence[int]:
        if self.seed is None or self.shards == 1:
            return range(self.shards)
        return permutation(
            self.shards, epoch_seed(self.seed, lap, f"shards {self.source}")
        ).tolist()

    def begin(self, lap: int, rank: int) -> Cursor:
        # Rotate the ranks every lap, so that none always gets the larger share.
        first = (rank + lap) % self.ranks
        if self.shards >= self.ranks:
            return Cursor(lap, first)
        parts = [Part(shard) for shard in self.order(lap)]
        return Cursor(lap, self.shards, share(parts, self.ranks, first))

    def redeal(self, cursors: Sequence[Cursor], leftovers: Sequence[Part], rank: int) -> Cursor:
        """Return `rank`'s share of what an earlier run's ranks did not serve.

        `leftovers` is what they had read already, and `cursors` is what each had still to read.
        """
        before = replace(self, ranks=len(cursors))
        lap = max(cursor.lap for cursor in cursors)
        untouched = max(cursor.next for cursor in cursors if cursor.lap == lap)
        if self.shards - untouched < self.ranks:
            untouched = self.shards
        parts: list[Part] = []
        for old_rank, cursor in enumerate(cursors):
            laps = range(cursor.lap + 1, lap + 1)
            for rest in (cursor, *(before.begin(later, old_rank) for later in laps)):
                stop = untouched if rest.lap == lap else None
                parts += rest.parts
                parts += map(Part, self.order(rest.lap)[rest.next : stop : before.ranks])
        own = share(leftovers, self.ranks, rank) + share(parts, self.ranks, rank)
        return Cursor(lap, untouched + rank, own)


def share(parts: Sequence[Part], ranks: int, rank: int) -> tuple[Part, ...]:
    """Return `rank`'s parts. With fewer parts than ranks, ranks take a part's samples in turn."""
    if not 0 < len(parts) < ranks:
        return tuple(parts[rank::ranks])
    turn, index = divmod(rank, len(parts))
    turns = len(range(index, ranks, len(parts)))
    shard, spans, start, stride = parts[index]
    if start is not None:
        return (Part(shard, spans[turn::turns], start + turn * stride, stride * turns),)
    return (Part(shard, spans[turn::turns], None),) if turn < len(spans) else ()
