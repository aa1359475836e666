"""Reading one source: a rank's parts, several in turn."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

from omniloader.streaming._dealing import Cursor, Dealer, Part, Span
from omniloader.streaming._fitting import Entry

Opener: TypeAlias = Callable[[Part], Iterator[Entry]]


class Interleaver:
    """Takes a sample from each of `width` open parts in turn, and can say where it stands."""

    def __init__(self, dealer: Dealer, cursor: Cursor, width: int, open_part: Opener) -> None:
        self._dealer, self._width, self._open_part = dealer, width, open_part
        self._open: deque[_Feed] = deque()
        self.move_to(cursor)

    def move_to(self, cursor: Cursor) -> None:
        self.lap, self._next = cursor.lap, cursor.next
        self._order = self._dealer.order(cursor.lap)
        self._queued = deque(map(_Feed, cursor.parts))

    def take(self) -> Entry | None:
        """Return the next sample, or None at the lap's end."""
        while len(self._open) == self._width or self._top_up():
            entry = self._open[0].take()
            if entry:
                self._open.rotate(-1)
                return entry
            self._open.popleft()
        return None

    def cursor(self) -> Cursor:
        """Return what is left. It looks one sample ahead, so as to name no finished part."""
        while self._open and not all(feed.peek() for feed in self._open):
            self._open = deque(feed for feed in self._open if feed.peek())
            self._top_up()
        feeds = (*self._open, *self._queued)
        return Cursor(self.lap, self._next, tuple(feed.rest() for feed in feeds))

    def read_again(self, wanted: Sequence[Part]) -> Iterator[Entry]:
        """Yield the spans of `wanted`. A shard that is to go on from there is read only once."""
        feeds = {feed.part.shard: feed for feed in islice(self._queued, self._width)}
        streams, closed = [], []
        for part in wanted:
            feed = feeds.get(part.shard)
            if feed and feed.part.spans and part.spans[-1][0] < feed.part.spans[0][0]:
                streams.append(feed.start(self._open_part, before=part.spans))
            else:
                closed.append(part)
        for at in range(0, len(closed), self._width):
            for stream in list(map(self._open_part, closed[at : at + self._width])):
                yield from stream
        for stream in streams:
            yield from stream

    def _top_up(self) -> bool:
        while len(self._open) < self._width and (self._queued or self._next < len(self._order)):
            if not self._queued:
                self._queued.append(_Feed(Part(self._order[self._next])))
                self._next += self._dealer.ranks
            self._open.append(self._queued.popleft())
            self._open[-1].start(self._open_part)
        return bool(self._open)


class _Feed:
    """One part, as far as it has been read."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self._entries: Iterator[Entry] = iter(())
        self._started = False
        self._head: Entry | None = None
        self._taken = 0

    def start(self, open_part: Opener, before: tuple[Span, ...] = ()) -> Iterator[Entry]:
        """Open the part, unless it is open, and return the entries of the spans `before` it."""
        if not self._started:
            self._entries = open_part(self.part._replace(spans=before + self.part.spans))
            self._started = True
        return islice(self._entries, len(before))

    def peek(self) -> Entry | None:
        self._head = self._head or next(self._entries, None)
        return self._head

    def take(self) -> Entry | None:
        entry, self._head = self._head or next(self._entries, None), None
        self._taken += 1
        return entry

    def rest(self) -> Part:
        if self._head is None or self._taken < len(self.part.spans):
            return self.part._replace(spans=self.part.spans[self._taken :])
        # With the next sample's length in it, the part can tell when its shard has changed.
        span = self._head[0]
        return self.part._replace(spans=(span,), start=span[0] + self.part.stride)
