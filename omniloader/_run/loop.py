"""What every loader does with its feed: epochs, looks, and the place of the loop."""

import copy
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias, TypeVar

from torch.optim.optimizer import register_optimizer_step_post_hook
from typing_extensions import Self

from omniloader._checks import whole_number, whole_number_or_none
from omniloader._run import bare
from omniloader._run.feed import Feed, Place
from omniloader._run.ranks import World, check_alone, group_size
from omniloader._run.workers import NO_WORKERS, Loaded, Pipeline, Workers

T = TypeVar("T")

_MAX_REWIND = 64  # how far back `consumed` can always reach
_MANY_LOOKS = 3
EVENTS = ("unreadable", "repeated", "empty_steps")


class Loop:
    """One `for` loop over a loader. It is only a look until it is asked for a second item.

    Attributes:
        place: The place that a state saves.
        events: How often each of `EVENTS` has happened, by source and name.
    """

    def __init__(self, feed: Feed, start: Place, events: Counter[Any]) -> None:
        self.feed, self.start, self.place, self.events = feed, start, start, events.copy()
        self.pipeline: Pipeline | None = None  # until the loop ends
        # Each place with the number of items before it, in one value: a signal handler may save.
        self._recent = deque([(0, start)], _MAX_REWIND + 1)
        self._is_confirmed = self.was_trained_on = False
        self.missed_a_save = False  # a state was saved of another iterator, while this one was open

    @property
    def received(self) -> int:
        return self._recent[-1][0]

    def receive(self, place: Place) -> None:
        self._recent.append((self.received + 1, place))

    def move_to(self, place: Place) -> None:
        """Go on to a place that lies before the next item."""
        self.place, self._recent[-1] = place, (self.received, place)

    def reach(self, place: Place) -> None:
        """Go on to the place after the latest item, unless the loop is beyond it."""
        if place is self._recent[-1][1]:
            self.place = place

    def place_after(self, consumed: int | None) -> Place:
        place = self.place if consumed is None else dict(self._recent).get(consumed)
        if place is None:
            raise ValueError(
                f"consumed={consumed}, but the loop has received {self.received} batches, and the "
                f"loader can go back by {_MAX_REWIND}"
            )
        return place

    def count(self, event: str, index: Any) -> None:
        """Count an event for the source of the sample at `index`."""
        self.events[_source_of(index), event] += 1

    def watch_training(self) -> AbstractContextManager[Any]:
        """Return a context that notes whether an optimizer steps during the loop's first item."""
        if self.received > 1:
            return nullcontext()
        return register_optimizer_step_post_hook(lambda *_: setattr(self, "was_trained_on", True))

    def confirm(self) -> None:
        """Check, once, that the other ranks serve the same run."""
        if self.pipeline and not self._is_confirmed:
            self._is_confirmed = True
            self.pipeline.queue.confirm()

    def close(self, reason: str = "its loop stopped", failed: bool = False) -> None:
        pipeline, self.pipeline = self.pipeline, None
        if pipeline:
            pipeline.close(reason, failed)


# Makes what the loop gets from loaded batches, or returns None to pass over them. It calls its last
# argument once the loop has all of that.
Present: TypeAlias = Callable[[Loop, list[Loaded], Callable[[], None]], T | None]


class FeedLoader:
    """The base of `Loader` and `StreamLoader`. It alone moves the epoch and the place.

    Args:
        feed_of: Returns the feed of a rank. Ranks are looked up late, since the process group may
            start after the loader is made.
        workers: How batches are loaded.
        arguments: What the subclass was made with, `num_replicas`, `rank` and `group` among them.
    """

    def __init__(
        self, feed_of: Callable[[World], Feed], workers: Workers, arguments: Mapping[str, Any]
    ) -> None:
        self._feed_of, self._workers, self._arguments = feed_of, workers, dict(arguments)
        self._made: Feed | None = None
        self._loaded: tuple[Any, bool] | None = None  # what `load_state_dict` was given
        self._origin: Place | None = None  # where the first loop since then goes on from
        self._asked: int | None = None  # the epoch from `set_epoch`, until a loop serves it
        self._loop: Loop | None = None  # the latest that was more than a look
        self._looks: list[Loop] = []  # those that are still open, the innermost last
        self._looks_in_a_row = 0
        self._events: Counter[Any] = Counter()
        self._has_warned = False
        num_replicas = whole_number_or_none("num_replicas", arguments.get("num_replicas"))
        rank = whole_number_or_none("rank", arguments.get("rank"), 0)
        are_known = (num_replicas is None) == (rank is None) or arguments.get("group") is not None
        if are_known or group_size():
            self._made = self.feed  # so that bad arguments are refused now

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that the loader was made with, by name."""
        return dict(self._arguments)

    @property
    def feed(self) -> Feed:
        """The feed for the ranks that there are now."""
        world = World.of(*map(self._arguments.get, ("num_replicas", "rank", "group")))
        if self._made is None or self._made.world != world:
            feed = self._feed_of(world)
            loaded = self._loaded
            if self._made and (self._loop or (self._origin and not loaded)):
                loaded = self._made.save(self._start(self._made)), False
            self._reset(feed.restore(*loaded) if loaded else None)
            self._made, self._loaded = feed, loaded
        return self._made

    def checked_feed(self) -> Feed:
        """Return the feed, unless a launcher has started ranks that it does not know of."""
        if self._arguments.get("num_replicas") is None and not group_size():
            check_alone(type(self).__name__)
        if self._arguments.get("num_replicas") is None and self._arguments.get("group") is None:
            bare.check_accelerate(type(self).__name__)
        return self.feed

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any] | None:
        """The function that makes a batch of a list of samples."""
        return self._workers.collate_fn

    def __copy__(self) -> Self:
        """Return a loader with the same data and settings, which stands at this one's `start`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _arguments=self.arguments, _events=self._events.copy())
        twin._loop, twin._looks = None, []
        if self.loop:
            twin.go_to(self.start)
        return twin

    def __getitems__(self, indices: Any) -> Any:
        raise TypeError(
            f"a {type(self).__name__} makes its own batches, so it cannot be the dataset of a "
            "DataLoader; loop over it directly, or under a framework use omniloader.integrations"
        )

    @property
    def endless(self) -> bool:
        """Whether the source has no epochs, so that each loop goes on from the last."""
        return self.feed.endless

    def replace(self, **changes: Any) -> Self:
        """Return a loader with some arguments changed, such as `num_replicas`, `rank` and `group`.

        It starts from the state and epoch that were given to `load_state_dict` and `set_epoch`,
        and after any `skip`. It does not know which batches this loader has served since.
        """
        other = type(self)(**(self._arguments | changes))
        if self._loaded is not None:
            other.load_state_dict(self._loaded[0], data_changed=self._loaded[1])
        if self._asked is not None:
            other.set_epoch(self._asked)
        return other

    @property
    def epoch(self) -> int:
        """The epoch being served, or else the next. After loading a state, loop from here."""
        return self.start.epoch

    @property
    def start(self) -> Place:
        """Where the running loop began, or else where the next one will."""
        feed, running = self.feed, self._running
        return running.start if running else self._start(feed)

    @property
    def place(self) -> Place:
        """The place after what the latest loop received, or else where the first will begin."""
        feed, loop = self.feed, self.loop
        return loop.place if loop else self._first(feed)

    @property
    def reached(self) -> Place:
        """The same, but after all of the latest step, which the loop may not have gone through."""
        return loop.place_after(loop.received) if (loop := self.loop) else self.place

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. A `Mix` stays in its one epoch."""
        self._asked = whole_number("epoch", epoch, 0)

    @property
    def counts(self) -> dict[Any, dict[str, float]]:
        """What this rank has served, for each source of a `Mix`, or else under the key 0.

        `samples`, `tokens`, `padding` and the tokens `skipped` add up over epochs and resumes. A
        state does not hold the others: samples that were `None` and so `unreadable`, batches
        `repeated` in their place, and `empty_steps` that had no target. After a resume those start
        from 0, and `samples` includes the ones that were unreadable before it.
        """
        counts, loop = self.feed.counts(self.place), self.loop
        counts = {name: row | {e: row.get(e, 0) for e in EVENTS} for name, row in counts.items()}
        for (source, event), times in (loop.events if loop else self._events).items():
            row = counts.get(source) or next(iter(counts.values()))
            row[event] += times
            row["samples"] -= times * (event == "unreadable")
        return counts

    def __iter__(self) -> Iterator[Any]:
        bare.check_lightning(self)
        bare.check_trainer(self)
        return (loaded.batch for loaded in self._batches())

    def with_indices(self) -> Iterator[tuple[list[Any], Any]]:
        """Loop over `(indices, batch)`: dataset indices, or `(source, shard, position)`."""
        return ((loaded.indices, loaded.batch) for loaded in self._batches())

    def skip(self, steps: int) -> None:
        """Pass over the epoch's next `steps` steps without loading them. Call it on every rank."""
        steps, feed = whole_number("steps", steps, 0), self.feed
        if (loop := self._running) and loop.pipeline:
            self._adopt(loop)
            loop.move_to(loop.pipeline.skip(steps) or loop.place)
            return
        start, work = self._start(feed), NO_WORKERS.work(feed.fetch, 0)
        pipeline = Pipeline(feed.open(start), NO_WORKERS, work, None, whole_steps=True)
        try:
            pipeline.start()
            self.go_to(pipeline.skip(steps) or start)
        finally:
            pipeline.close("it had skipped its steps")
        self._loaded = self.state_dict(), False

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the whole job's place after the last batch that the loop received.

        It is the same on every rank, and waits for none, so rank 0 may save it alone.

        Args:
            consumed: How many batches or steps of the latest loop were trained on. Give it only if
                your own code reads ahead of training. It may be up to 64 behind.
        """
        whole_number_or_none("consumed", consumed, 0)
        feed, loop = self.feed, self.loop
        if consumed and not loop:
            raise ValueError(f"consumed={consumed}, but no batch has been served")
        if self._asked is not None and not (self._running or consumed):
            return feed.save(self._start(feed))
        if self._loop and self._looks:
            self._loop.missed_a_save = True
        return feed.save(loop.place_after(consumed) if loop else self._first(feed))

    def load_state_dict(self, state: Any, *, data_changed: bool = False) -> None:
        """Make the next loop go on from a saved state. A refused one leaves the loader as it was.

        Args:
            state: What `state_dict` returned, on any number of ranks and under any policy.
            data_changed: Accept that a stream's sources or shards have been added or removed.
        """
        self._reset(self.feed.restore(state, data_changed))
        self._loaded, self._asked = (copy.deepcopy(state), data_changed), None
        self._events = Counter()

    def go_to(self, place: Place) -> None:
        """Make the next loop go on from one of the feed's places."""
        self._reset(place)
        self._loaded = self._asked = None

    def keep_look(self) -> None:
        """Count the open loop as begun, though it has had only one batch, which was trained on."""
        if running := self._running:
            self._adopt(running)

    def serve(self, present: Present[T], whole_steps: bool) -> Generator[T, None, None]:
        """Run one loop, and yield what `present` makes of each batch or step."""
        bare.check_lightning(self)
        feed = self.checked_feed()
        loop = Loop(feed, self._start(feed), self._events)
        work = self._workers.work(feed.fetch, feed.seed)
        loop.pipeline = pipeline = Pipeline(
            feed.open(loop.start), self._workers, work, loop.start.epoch, whole_steps
        )
        self._looks.append(loop)
        try:
            pipeline.start()
            while taken := pipeline.take():
                loaded, place = taken
                for each in loaded:
                    self._count_unreadable(loop.events, each.unreadable)
                if (item := present(loop, loaded, partial(loop.reach, place))) is None:
                    loop.move_to(place)
                    continue
                loop.receive(place)
                if not whole_steps:
                    loop.reach(place)
                with loop.watch_training():
                    yield item
                self._adopt(loop)
                loop.reach(place)
                loop.confirm()
            self._adopt(loop)
            loop.confirm()
            loop.move_to(pipeline.queue.end())
        except GeneratorExit:
            is_alone = self._looks == [loop] and not (self._loop and self._loop.pipeline)
            if loop.was_trained_on and is_alone:
                self._adopt(loop)
            elif loop in self._looks:
                self._count_look()
            raise
        except BaseException as error:
            loop.close(f"{type(error).__name__}: {error}", failed=True)
            raise
        finally:
            loop.close()
            self._looks = [each for each in self._looks if each is not loop]

    def _batches(self) -> Iterator[Loaded]:
        previous: Loaded | None = None

        def present(loop: Loop, loaded: list[Loaded], _: Any) -> Loaded | None:
            nonlocal previous
            (this,), feed = loaded, loop.feed
            if feed.world.num_replicas == 1 or feed.uneven:
                return None if this.batch is None else this
            if this.batch is None:  # the other ranks take this step, and would wait for ever
                this = previous or self._spare(loop)
                loop.count("repeated", this.indices[0])
            previous = this._replace(batch=copy.copy(this.batch))  # the loop may pop its keys
            return this

        return self.serve(present, whole_steps=False)

    def _spare(self, loop: Loop) -> Loaded:
        work = self._workers.work(loop.feed.fetch, loop.feed.seed)
        for job in loop.feed.spares():
            if (loaded := work.run(job, loop.start.epoch)).batch is not None:
                return loaded
        raise ValueError("every sample is None, so this rank has no batch to take a step with")

    def _count_unreadable(self, events: Counter[Any], indices: list[Any]) -> None:
        for index in indices:
            events[_source_of(index), "unreadable"] += 1
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"the sample at {self.feed.fetch.where(index)} is None; such samples are left "
                    "out, and loader.counts has their number",
                    stacklevel=4,
                )

    def _count_look(self) -> None:
        self._looks_in_a_row += 1
        if self._looks_in_a_row == _MANY_LOOKS:
            warnings.warn(
                f"the loader was left after its first batch {_MANY_LOOKS} times in a row, and each "
                "time it gave the same batch; to move on, keep one iterator and call next() on it",
                stacklevel=4,
            )

    @property
    def loop(self) -> Loop | None:
        """The loop that holds the place: an open look, or else the latest since a load."""
        return self._looks[-1] if self._looks else self._loop

    @property
    def _running(self) -> Loop | None:
        return loop if (loop := self.loop) and loop.pipeline else None

    def _adopt(self, loop: Loop) -> None:
        """Make `loop` the one that holds the place, now that it is more than a look."""
        if not loop.pipeline:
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
        if self._loop is not loop or self._looks:
            self._close_all(but=loop)
            self._loop, self._events, self._looks_in_a_row = loop, loop.events, 0
        if self._asked == loop.start.epoch:  # some frameworks ask after the first batch
            self._asked = None

    def _reset(self, origin: Place | None) -> None:
        self._close_all()
        self._origin, self._loop, self._looks_in_a_row = origin, None, 0

    def _close_all(self, but: Loop | None = None) -> None:
        for each in (self._loop, *self._looks):
            if each and each is not but:
                each.close()
        self._looks = []

    def _first(self, feed: Feed) -> Place:
        return self._origin or feed.first_place()

    def _start(self, feed: Feed) -> Place:
        """Return where the next loop begins."""
        place = self._loop.place if self._loop else self._first(feed)
        if feed.endless:
            return place
        is_over = place.finished or self._loop is not None
        epoch = place.epoch + is_over if self._asked is None else self._asked
        return place if epoch == place.epoch and not self._loop else feed.first_place(epoch, place)


def _source_of(index: Any) -> Any:
    return index[0] if isinstance(index, tuple) else None
