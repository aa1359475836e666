"""The one owner of an epoch and a place: for loaders, batch samplers and wrappers alike."""

import copy
from collections import Counter, deque
from collections.abc import Generator, Iterable
from typing import Any

from omniloader._checks import whole_number, whole_number_or_none
from omniloader._run.feed import EVENTS, Event, Feed, Place

MAX_REWIND = 64  # how far back `consumed` can always reach


class Loop:
    """The record of one `for` loop.

    Attributes:
        place: The place that a state saves.
        events: How often each event has happened up to there, in earlier loops too.
        items: What it is served from, while it runs.
        early: The position of an item that it was given out of turn, as its first.
    """

    items: Generator[Any, None, None] | None = None
    early: int | None = None
    is_confirmed = has_failed = False
    missed_a_save = False  # a state was saved of another iterator while this one was open

    def __init__(self, start: Place, events: Counter[Event]) -> None:
        self.start, self.place, self.events = start, start, events.copy()
        # Each place with the number of items before it, in one value: a signal handler may save.
        self._recent = deque([(0, start)], MAX_REWIND + 1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"items": None}

    @property
    def received(self) -> int:
        return self._recent[-1][0]

    @property
    def reached(self) -> Place:
        """The place after the latest item. If that is a step, `place` may still be before it."""
        return self._recent[-1][1]

    def receive(self, place: Place) -> None:
        self._recent.append((self._recent[-1][0] + 1, place))

    def reach(self, place: Place) -> None:
        """Go on to the place after the latest item, unless the loop is beyond it."""
        if place is self._recent[-1][1]:
            self.place = place

    def move_to(self, place: Place) -> None:
        """Go on to a place that lies before the next item."""
        self.place, self._recent[-1] = place, (self.received, place)

    def place_after(self, consumed: int) -> Place | None:
        """Return the place after so many items, if it is still known."""
        return dict(self._recent).get(consumed)

    def stop(self) -> None:
        """End its workers and threads."""
        items, self.items = self.items, None
        if items:
            items.close()


class Cursor:
    """Knows where the loops over a feed are, and where the next one begins.

    Whoever knows what was trained on calls `begin` and `commit`. A loader cannot tell a look from a
    loop at first, so it calls `open`, and `keep` once it can.

    Attributes:
        origin: Where the first loop goes on from, if not from the beginning.
        loaded: The arguments of the `load` that gave that place, if one did.
        asked: The epoch from `set_epoch`, until a loop serves it.
        running: The loops that are open, the innermost last.
        latest: The loop that was last given an item and is no look. The next epoch follows it.
    """

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.origin: Place | None = None
        self.loaded: tuple[Any, bool] | None = None
        self.asked: int | None = None
        self.running: list[Loop] = []
        self.latest: Loop | None = None
        self._events: Counter[Event] = Counter()
        self._failed_at: tuple[int, int] | None = None  # an epoch and a position

    def __getstate__(self) -> dict[str, Any]:
        # A copy has no iterators, so all its loops have been broken off.
        return vars(self) | {"running": []}

    @property
    def loop(self) -> Loop | None:
        """The loop that holds the place."""
        return self.running[-1] if self.running else self.latest

    @property
    def place(self) -> Place:
        """The place after what was committed, or else where the first loop will begin."""
        return loop.place if (loop := self.loop) else self.origin or self.feed.first_place()

    @property
    def reached(self) -> Place:
        """The same, but after all of the latest step, which the loop may not have gone through."""
        return loop.reached if (loop := self.loop) else self.place

    @property
    def start(self) -> Place:
        """Where the running loop began, or else where the next one will."""
        return self.running[-1].start if self.running else self.upcoming()

    def upcoming(self, epoch: int | None = None) -> Place:
        """Return where the next loop begins, or would if `epoch` were set."""
        loop, epoch = self.latest, self.asked if epoch is None else epoch
        place = loop.place if loop else self.origin or self.feed.first_place()
        if self.feed.endless:
            return place
        is_left = loop is not None and not loop.has_failed
        if epoch is None:
            epoch = place.epoch + (is_left or place.finished)
        return self.feed.first_place(epoch, place) if is_left or epoch != place.epoch else place

    def set_epoch(self, epoch: int) -> None:
        self.asked = whole_number("epoch", epoch, 0)

    def seek(self, place: Place | None) -> None:
        """Make the next loop go on from one of the feed's places."""
        self._events = self._counted
        self._stop_all()
        self.origin, self.latest = place, None
        self.loaded = self.asked = self._failed_at = None

    def begin(self) -> Place:
        """Begin a loop that is no look, and return where. Every rank must call it."""
        self.keep(loop := self.open(self.upcoming()))
        return loop.start

    def commit(self, place: Place, events: Iterable[Event] = ()) -> None:
        """Note that all before `place` has been trained on."""
        if not (loop := self.loop):
            loop = self.latest = Loop(self.place, self._events)
        loop.events.update(events)
        loop.receive(place)
        loop.place = place

    def end(self) -> None:
        """End the running loop."""
        if self.running:
            self.close(self.running[-1])

    def open(self, start: Place) -> Loop:
        """Return a new loop. It holds the place while it runs, but moves nothing until kept."""
        self.running.append(loop := Loop(start, self._counted))
        if self.latest and self.latest.place is start:  # it goes on where that one stopped
            loop.early = self.latest.early
        return loop

    def keep(self, loop: Loop) -> None:
        """Make `loop` the only one, now that it is more than a look."""
        if loop not in self.running:
            raise RuntimeError(
                "this iterator is out of date: the loader has since loaded a state or begun "
                "another loop"
            )
        # Only now is it known which of two open iterators was the training loop.
        if loop.missed_a_save:
            raise RuntimeError(
                "the last state_dict() was of a second iterator that you kept open inside this "
                "loop, so a run resumed from it would lose the rest of this epoch; look with "
                "next(iter(loader)), and keep no iterator"
            )
        self._stop_all(but=loop)
        self.latest = loop
        if self.asked == loop.start.epoch:  # some frameworks ask after the first batch
            self.asked = None
        self.confirm(loop)

    def confirm(self, loop: Loop) -> None:
        """Check, once, that the other ranks run the same loop."""
        if not loop.is_confirmed:
            failed_at, self._failed_at = self._failed_at, None
            # After an error on this rank alone, the others are still in the loop that it left.
            if failed_at != (loop.start.epoch, loop.start.position):
                try:
                    self.feed.confirm(loop.start)
                except BaseException:
                    self.fail(loop)
                    raise
            loop.is_confirmed = True

    def fail(self, loop: Loop) -> None:
        """Note that `loop` could not get its next item. The next loop goes on from there."""
        loop.has_failed = True
        if loop.is_confirmed:
            self._failed_at = loop.place.epoch, loop.place.position

    def close(self, loop: Loop) -> None:
        """Note that `loop` has ended, or that its iterator is gone."""
        loop.stop()
        self.running = [each for each in self.running if each is not loop]

    def state(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the place as plain data, or that after the loop's first `consumed` items."""
        whole_number_or_none("consumed", consumed, 0)
        loop = self.loop
        if consumed and not loop:
            raise ValueError(f"consumed={consumed}, but no batch has been served")
        if self.asked is not None and not (self.running or consumed):
            return self.feed.save(self.upcoming())
        if self.latest and self.latest is not loop:
            self.latest.missed_a_save = True
        place = loop.place_after(consumed) if loop and consumed is not None else self.place
        if loop and not place:
            raise ValueError(
                f"consumed={consumed}, but the loop has received {loop.received} batches, and the "
                f"loader can go back by {MAX_REWIND}"
            )
        return self.feed.save(place)

    def load(self, state: Any, data_changed: bool = False) -> None:
        """Make the next loop go on from a state. A refused one changes nothing."""
        self.seek(self.feed.restore(state, data_changed))
        self.loaded, self._events = (copy.deepcopy(state), data_changed), Counter()

    def counts(self) -> dict[Any, dict[str, float]]:
        """Return what this rank has served up to the place, by source."""
        counts = self.feed.counts(self.place)
        counts = {name: row | {e: row.get(e, 0) for e in EVENTS} for name, row in counts.items()}
        events = loop.events if (loop := self.loop) else self._events
        for (source, event), times in events.items():
            row = counts.get(source) or next(iter(counts.values()))
            row[event] += times
            row["samples"] -= times * (event == "unreadable")
        return counts

    @property
    def _counted(self) -> Counter[Event]:
        return self.latest.events if self.latest else self._events

    def _stop_all(self, but: Loop | None = None) -> None:
        for loop in self.running:
            if loop is not but:
                self.close(loop)
