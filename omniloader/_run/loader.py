"""What `Loader` and `StreamLoader` share: a user's own loops over a server, with a cursor."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias

from typing_extensions import Self

from omniloader._checks import whole_number
from omniloader._run import guards
from omniloader._run.cursor import Cursor, Loop
from omniloader._run.feed import Feed, Place
from omniloader._run.ranks import World, check_alone, group_size
from omniloader._run.serving import Item, Server
from omniloader._run.settings import Settings

Serve: TypeAlias = Callable[[Place], Generator[Item, None, None]]
Built: TypeAlias = tuple[Callable[[World], Feed], Callable[[list[Any]], Any] | None]

_SAME_LOOKS = 3  # so many looks in a row show the same item


class _Looks(NamedTuple):
    """The looks in a row: their number, whether they were at steps, and the place after them."""

    number: int = 0
    at_steps: bool = False
    place: Place | None = None

    def next_item(self, serve: Serve) -> Item | None:
        """After many looks, return the item after the last, or some would see one for ever."""
        if self.number < _SAME_LOOKS or not self.place or self.place.finished:
            return None
        with closing(serve(self.place)) as later:
            return next((item for item in later if item.value is not None), None)


_NO_LOOKS = _Looks()


class BaseLoader(ABC):
    """Settings, a server and a cursor."""

    def __init__(self, settings: Settings) -> None:
        self._set_up(settings)

    @abstractmethod
    def _build(self, settings: Settings) -> Built:
        """Return the function that gives a rank its feed, and the collator."""

    def _set_up(self, settings: Settings) -> None:
        self._settings, (self._feed_of, self._collate_fn) = settings, self._build(settings)
        self._made: tuple[Server, Cursor] | None = None
        self._looks = _NO_LOOKS
        is_half_given = (settings.num_replicas is None) != (settings.rank is None)
        if not is_half_given or settings.group is not None or group_size():
            self._parts()  # so that bad arguments are refused now

    def _parts(self) -> tuple[Server, Cursor]:
        """Return the server and the cursor for the ranks that there are now."""
        world = self._settings.world()
        if self._made is None or self._made[0].feed.world != world:
            cursor = Cursor(self._feed_of(world))
            if self._made:
                _carry_over(self._made[1], cursor, with_loops=True)
            self._made = Server(self._settings, cursor.feed, self._collate_fn), cursor
        return self._made

    def __copy__(self) -> Self:
        """Return a loader with the same data and settings, which begins at this one's start."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _looks=_NO_LOOKS)
        if self._made:
            server, cursor = self._made
            other._made = server, copy.copy(cursor)
            if cursor.loop:
                other._made[1].seek(cursor.start)
        return other

    def __getitems__(self, indices: Any) -> Any:
        raise TypeError(
            f"a {type(self).__name__} makes its own batches, so it cannot be the dataset of a "
            "DataLoader; loop over it directly, or under a framework use omniloader.integrations"
        )

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that the loader was made with, by name."""
        return self._settings.arguments

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any] | None:
        """The function that makes a batch of a list of samples."""
        return self._collate_fn

    @property
    def endless(self) -> bool:
        """Whether the source has no epochs, so that each loop goes on from the last."""
        return cursor_of(self).feed.endless

    def replace(self, **changes: Any) -> Self:
        """Return a loader with some arguments changed, such as `num_replicas`, `rank` and `group`.

        It starts from the state and epoch that were given to `load_state_dict` and `set_epoch`,
        and after any `skip`. It does not know which batches this loader has served since.
        """
        other = copy.copy(self)
        other._set_up(self._settings.changed(**changes))
        if self._made and (self._made[1].loaded or self._made[1].asked is not None):
            _carry_over(self._made[1], cursor_of(other), with_loops=False)
        return other

    @property
    def epoch(self) -> int:
        """The epoch being served, or else the next. After loading a state, loop from here."""
        return cursor_of(self).start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. A `Mix` stays in its one epoch."""
        cursor_of(self).set_epoch(epoch)
        self._looks = _NO_LOOKS

    @property
    def counts(self) -> dict[Any, dict[str, float]]:
        """What this rank has served, for each source of a `Mix`, or else under the key 0.

        `samples`, `tokens`, `padding` and the tokens `skipped` add up over epochs and resumes. A
        state does not hold the others: samples that were `None` and so `unreadable`, batches
        `repeated` to fill a step, and `empty_steps` that had no target. After a resume those start
        from 0, and `samples` includes the ones that were unreadable before it.
        """
        return cursor_of(self).counts()

    def __iter__(self) -> Iterator[Any]:
        guards.check_lightning(self)
        guards.check_trainer(self)
        return (item.value for _, item in self._batches())

    def with_indices(self) -> Iterator[tuple[list[Any], Any]]:
        """Loop over `(indices, batch)`: dataset indices, or `(source, shard, position)`."""
        return ((item.indices, item.value) for _, item in self._batches())

    def skip(self, steps: int) -> None:
        """Pass over the epoch's next `steps` steps without loading them. Call it on every rank."""
        steps, (server, cursor) = whole_number("steps", steps, 0), self._parts()
        self._looks = _NO_LOOKS
        if cursor.running:
            cursor.keep(loop := cursor.running[-1])
            loop.stop()
            loop.move_to(server.skipped(loop.reached, steps))
        else:
            cursor.seek(server.skipped(cursor.upcoming(), steps))
            cursor.loaded = cursor.state(), False

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the whole job's place after the last batch that the loop received.

        It is the same on every rank, and waits for none, so rank 0 may save it alone. It counts
        the batch in hand, so call it once that is trained on, and not from a signal handler.

        Args:
            consumed: How many batches or steps of the latest loop were trained on. Give it only if
                your own code reads ahead of training. It may be up to 64 behind.
        """
        return cursor_of(self).state(consumed)

    def load_state_dict(self, state: Any, *, data_changed: bool = False) -> None:
        """Make the next loop go on from a saved state. A refused one leaves the loader as it was.

        Args:
            state: What `state_dict` returned, on any number of ranks and under any policy.
            data_changed: Accept that a stream's sources or shards were added, removed or edited.
        """
        cursor_of(self).load(state, data_changed)
        self._looks = _NO_LOOKS

    def _batches(self) -> Iterator[tuple[Loop, Item]]:
        if self._settings.has_step_size:
            raise TypeError(
                "with step_size or step_tokens, a batch is only part of an optimizer step; loop "
                "with `for step in loader.steps(mean_over=...)`, and then over the step"
            )
        return self._loop(lambda start: server_of(self).batches(start), at_steps=False)

    def _loop(self, serve: Serve, at_steps: bool) -> Generator[tuple[Loop, Item], None, None]:
        """Run one loop. It is only a look until it is asked for a second item."""
        guards.check_lightning(self)
        cursor = cursor_of(self)
        loop, looks = cursor.open(cursor.upcoming()), self._looks
        try:
            if at_steps:  # their first collective comes before the first item
                cursor.confirm(loop)
            early = looks.next_item(serve) if looks.at_steps == at_steps else None
            if item := early or _next_item(cursor, loop, serve):
                self._looks = _Looks(looks.number + 1, at_steps, item.place)
            if early:  # it moves no place, and is passed over when its turn comes
                loop.early, item = early.place.position, early._replace(place=loop.start)
            while item:
                loop.receive(item.place)
                if not at_steps:  # a step is behind the loop only with its last micro-batch
                    loop.place = item.place
                yield loop, item
                cursor.keep(loop)
                loop.reach(item.place)
                self._looks, item = _NO_LOOKS, _next_item(cursor, loop, serve)
            cursor.keep(loop)
        finally:
            cursor.close(loop)


def server_of(loader: BaseLoader) -> Server:
    """Return the loader's server, unless a launcher has started ranks that it does not know of."""
    settings, name = loader._settings, type(loader).__name__
    if settings.num_replicas is None and not group_size():
        check_alone(name)
    if settings.num_replicas is None and settings.group is None:
        guards.check_accelerate(name)
    return loader._parts()[0]


def cursor_of(loader: BaseLoader) -> Cursor:
    return loader._parts()[1]


def _next_item(cursor: Cursor, loop: Loop, serve: Serve) -> Item | None:
    """Return the loop's next item that has a value, and move it past those that have none."""
    try:
        loop.items = loop.items or serve(loop.place)  # `skip` stops them
        for item in loop.items:
            if item.events:
                loop.events.update(item.events)
            if item.value is not None and item.place.position != loop.early:
                return item
            loop.move_to(item.place)
    except BaseException:
        cursor.fail(loop)
        raise
    return None


def _carry_over(old: Cursor, new: Cursor, with_loops: bool) -> None:
    """Put `new`, whose feed is another, where `old` was put or where its loops have come."""
    if with_loops and (old.latest or (old.origin and not old.loaded)):
        new.load(old.feed.save(old.upcoming()))
    elif old.loaded:
        new.load(*old.loaded)
    new.asked = old.asked
