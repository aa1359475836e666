"""Reading one source: a rank's parts, several in turn."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

import numpy as np

from omniloader.streaming._dealing import Cursor, Dealer, Part, Span
from omniloader.streaming._tables import NO_PIECES, Pieces

Opener: TypeAlias = Callable[[Part], Iterator[Pieces]]


class Interleaver:
    """Takes a sample from each of `width` open parts in turn.

    A turn is one sample from every open part. Parts are closed and opened only between turns, so
    the order does not depend on how many samples are read at a time.
    """

    def __init__(self, dealer: Dealer, cursor: Cursor, width: int, open_part: Opener) -> None:
        self._dealer, self._width, self._open_part = dealer, width, open_part
        self._open: deque[_OpenPart] = deque()
        self.move_to(cursor)

    def move_to(self, cursor: Cursor) -> None:
        self.lap, self._next = cursor.lap, cursor.next
        self._order = self._dealer.order(cursor.lap)
        self._queued = deque(map(_OpenPart, cursor.parts))

    def ahead(self) -> Pieces:
        """Return the samples of the next few turns, or none at the lap's end."""
        self._replace_finished()
        turns = min((len(feed.ahead()) for feed in self._open), default=0)
        by_part = Pieces.joined(feed.ahead()[:turns] for feed in self._open)
        return by_part[np.arange(len(by_part)).reshape(len(self._open), turns).T.ravel()]

    def take(self, count: int) -> Pieces:
        """Return the next `count` samples, or fewer at the lap's end."""
        taken = []
        while count and (some := self.ahead()[:count]):
            turns, extra = divmod(len(some), len(self._open))
            for i, feed in enumerate(self._open):
                feed.advance(turns + (i < extra))
            self._open.rotate(-extra)
            taken.append(some)
            count -= len(some)
        return Pieces.joined(taken)

    def cursor(self) -> Cursor:
        """Return what is left to read. It looks one sample ahead, to leave finished parts out."""
        if self._open:
            self._replace_finished()
        feeds = (*self._open, *self._queued)
        return Cursor(self.lap, self._next, tuple(feed.rest() for feed in feeds))

    def read_again(self, wanted: Sequence[Part]) -> Iterator[Pieces]:
        """Yield the spans of `wanted`. A shard with more to read stays open, to be read once."""
        feeds = {feed.part.shard: feed for feed in islice(self._queued, self._width)}
        streams, closed = [], []
        for part in wanted:
            feed = feeds.get(part.shard)
            if feed and feed.part.spans and part.spans[-1][0] < feed.part.spans[0][0]:
                feed.start(self._open_part, before=part.spans)
                streams.append(feed.spans_before())
            else:
                closed.append(part)
        for at in range(0, len(closed), self._width):
            for stream in list(map(self._open_part, closed[at : at + self._width])):
                yield from stream
        for stream in streams:
            yield from stream

    def _replace_finished(self) -> None:
        self._top_up()
        while not all(feed.ahead() for feed in self._open):
            self._open = deque(feed for feed in self._open if feed.ahead())
            self._top_up()

    def _top_up(self) -> None:
        while len(self._open) < self._width and (self._queued or self._next < len(self._order)):
            if not self._queued:
                self._queued.append(_OpenPart(Part(self._order[self._next])))
                self._next += self._dealer.ranks
            self._open.append(self._queued.popleft())
            self._open[-1].start(self._open_part)


class _OpenPart:
    """One part, as far as it has been read."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self._chunks: Iterator[Pieces] | None = None
        self._ahead = NO_PIECES
        self._taken = 0  # negative while spans before the part's own are still to come

    def start(self, open_part: Opener, before: tuple[Span, ...] = ()) -> None:
        if self._chunks is None:
            self._chunks = open_part(self.part._replace(spans=before + self.part.spans))
            self._taken = -len(before)

    def spans_before(self) -> Iterator[Pieces]:
        while self._taken < 0:
            some = self.ahead()[: -self._taken]
            self.advance(len(some))
            yield some

    def ahead(self) -> Pieces:
        """Return the next few samples, or none at the part's end."""
        assert self._chunks is not None
        self._ahead = self._ahead or next(self._chunks, NO_PIECES)
        return self._ahead

    def advance(self, count: int) -> None:
        self._ahead = self._ahead[count:]
        self._taken += count

    def rest(self) -> Part:
        if not self._ahead or self._taken < len(self.part.spans):
            return self.part._replace(spans=self.part.spans[self._taken :])
        # Record the next sample's length, so that a resume notices if the shard has changed.
        span = self._ahead[:1].rows()[0][2:]
        return self.part._replace(spans=(span,), start=span[0] + self.part.stride)
