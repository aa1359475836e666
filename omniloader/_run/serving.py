"""From a place to the batches after it."""

import copy
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from omniloader._checks import WarnOnce
from omniloader._run.feed import Event, Feed, Job, Place, ReadySteps, Slot, event_at
from omniloader._run.settings import Settings
from omniloader._run.workers import Loaded, Work, Workers
from omniloader._samples import to_device

MOST_IN_VAIN = 100  # so many batches or steps in a row without anything to learn are an error
_NO_SAMPLE = "every sample is None; check what `load` or the dataset returns"


class Item(NamedTuple):
    """A batch or a step, and the place after it. Without a `value`, a loop passes over it.

    The last item of an epoch has no value, and the finished place.
    """

    value: Any
    indices: list[Any]
    place: Place
    events: list[Event]


class Server:
    """Loads a feed's jobs. It holds no place, so any number of loops can use it at once."""

    def __init__(
        self, settings: Settings, feed: Feed, collate_fn: Callable[[list[Any]], Any] | None
    ) -> None:
        self.settings, self.feed, self.collate_fn = settings, feed, collate_fn
        self.work = Work(feed.fetch, settings.load, collate_fn, feed.seed)
        self.warn, self._workers = WarnOnce(), Workers(settings, self.work)

    def batches(self, start: Place) -> Generator[Item, None, None]:
        """Yield this rank's batches from `start` to the epoch's end."""
        # The other ranks take every step, and would wait for ever for one that passed over it.
        must_serve = self.feed.world.num_replicas > 1 and not self.feed.uneven
        previous, in_vain, has_served = None, 0, False
        with closing(self.loaded(start, whole_steps=False)) as results:
            for loaded, place, events in results:
                if not loaded:  # the epoch's end
                    if in_vain and not (has_served or start.position or self.feed.uneven):
                        raise ValueError(f"epoch {start.epoch} has no batch, because {_NO_SAMPLE}")
                    yield Item(None, [], place, events)
                    return
                (this,) = loaded
                in_vain = in_vain + bool(this.unreadable) if this.batch is None else 0
                if in_vain == MOST_IN_VAIN:
                    raise ValueError(f"in {in_vain} batches in a row, {_NO_SAMPLE}")
                if this.batch is None or this.is_repeat:
                    if not must_serve:
                        yield Item(None, [], place, events)
                        continue
                    this = (previous or self._spare(start)) if this.batch is None else this
                    events.append(event_at(this.indices[0], "repeated"))
                if must_serve:  # the loop may pop the batch's keys
                    previous = this._replace(batch=copy.copy(this.batch))
                has_served = True
                yield Item(self.on_device(this.batch), this.indices, place, events)

    def loaded(
        self, start: Place, whole_steps: bool
    ) -> Generator[tuple[list[Loaded], Place, list[Event]], None, None]:
        """Yield each batch or step as it was loaded, and then none with the finished place."""
        queue = self.feed.open(start)
        with closing(self._workers.run(queue, start.epoch, whole_steps)) as results:
            for loaded, place in results:
                yield loaded, place, self._unreadable(loaded)
        yield [], queue.end(), []

    def load(self, jobs: Iterable[Job]) -> Generator[Loaded, None, None]:
        """Yield the batches of any jobs. The dataset keeps the epoch that it has."""
        place = self.feed.first_place()
        queue = ReadySteps([Slot(job, place)] for job in jobs)
        with closing(self._workers.run(queue, None, whole_steps=False)) as results:
            for (each,), _ in results:
                self._unreadable([each])
                yield each._replace(batch=self.on_device(each.batch))

    def skipped(self, start: Place, steps: int) -> Place:
        """Return the place `steps` steps after `start`, without loading them."""
        queue = self.feed.open(start)
        try:
            queue.start()
            for step in islice(iter(queue.take, None), steps):
                start, steps = step[-1].place, steps - 1
        finally:
            queue.close("it had skipped its steps")
        if steps:
            self.warn(
                f"skip stopped at the epoch's end, with {steps} steps still to go; choose the "
                "epoch with set_epoch, and count the steps from its start"
            )
        return start

    def on_device(self, batch: Any) -> Any:
        return batch if self.settings.device is None else to_device(batch, self.settings.device)

    def _unreadable(self, loaded: list[Loaded]) -> list[Event]:
        """Warn of the samples that are left out, and return their events."""
        indices = [index for each in loaded if not each.is_repeat for index in each.unreadable]
        if indices:
            self.warn(
                f"the sample at {self.feed.fetch.where(indices[0])} is None, or one of its "
                "together group is; such samples are left out, and loader.counts has their number",
                topic="unreadable",
            )
        return [event_at(index, "unreadable") for index in indices]

    def _spare(self, start: Place) -> Loaded:
        for job in islice(self.feed.spares(), 10 * MOST_IN_VAIN):
            if (loaded := self.work.run(job, start.epoch)).batch is not None:
                return loaded
        raise ValueError(f"this rank has no batch to take a step with, because {_NO_SAMPLE}")
