"""The one interface between a loader and its data, whether that is indexed or a stream.

A feed decides what is served, and remembers nothing of how far the loop has come. That is in
places: frozen values that the feed hands out with each batch, and can save, restore and go on from.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

from omniloader._run.ranks import World

EVENTS = ("unreadable", "repeated", "empty_steps")  # what is counted that no place can know
Event: TypeAlias = tuple[Any, str]  # a source, and one of those


def event_at(index: Any, name: str) -> Event:
    """Return an event for the source of one of a job's `indices`."""
    return index[0] if isinstance(index, tuple) else None, name


class Place(Protocol):
    """A point between two batches. There is one for each batch, so it must be cheap to make."""

    @property
    def epoch(self) -> int: ...

    @property
    def position(self) -> int:
        """How much of the epoch is behind it on this rank, in the unit of `Feed.length`."""

    @property
    def finished(self) -> bool:
        """Whether the epoch has nothing more to serve."""


class Job(NamedTuple):
    """One batch, before it is loaded. Without samples, it is a slot for a stand-in."""

    number: int  # unique in the epoch over all ranks; it seeds the batch's augmentation
    indices: list[Any]  # what users know the samples by
    samples: list[Any]  # what `Fetch` needs to get them
    tokens: float
    groups: list[int] | None = None  # each sample's `together` key
    is_repeat: bool = False  # its samples are served elsewhere, and it only fills a step


class Slot(NamedTuple):
    """A batch of this rank, and the place after it."""

    job: Job
    place: Place


class Fetch(Protocol):
    """The part of a feed that runs in the workers, so it must be small and picklable."""

    @property
    def is_pure(self) -> bool:
        """Whether it is known to draw no random numbers."""

    def __call__(self, samples: list[Any], epoch: int | None) -> list[Any]:
        """Return the real samples of a job. Without an `epoch`, the dataset keeps its own."""

    def where(self, index: Any) -> str:
        """Describe one of a job's `indices` for an error."""


class StepQueue(Protocol):
    """This rank's steps from one place to the epoch's end. Only the loop's thread calls it.

    A step is a list of one slot or more. After a resume within a step, the first is the rest of it.
    """

    def start(self) -> None:
        """Start any threads. It is called once the workers have been forked."""

    def poll(self) -> list[Slot] | None:
        """Return the next step, if that needs no wait for other ranks or for reading."""

    def take(self) -> list[Slot] | None:
        """Wait for the next step, and return it, or `None` at the epoch's end."""

    def end(self) -> Place:
        """Return the finished place after `take` gave `None`, and warn of anything left out."""

    def close(self, reason: str) -> None:
        """Stop any threads and processes. Ranks that still need this one are told the `reason`."""


class Feed(Protocol):
    """The data and the settings, for one rank."""

    world: World
    seed: int
    per_step: int  # how much a whole step adds to a place's `position`
    has_fixed_length: bool  # epochs of equally many samples are known to have the same `length`
    endless: bool  # each loop goes on from the last, and does not begin a new epoch
    uneven: bool  # the ranks may take different numbers of steps

    @property
    def size(self) -> int | None:
        """The number of samples in the data. A stream does not know it."""

    @property
    def fetch(self) -> Fetch: ...

    def first_place(self, epoch: int | None = None, before: Any = None) -> Place:
        """Return the start of `epoch`, by default the first. Counts go on from a place `before`."""

    def open(self, place: Any) -> StepQueue:
        """Begin to serve from `place`. It may start processes, but no threads."""

    def confirm(self, place: Any) -> None:
        """Wait for the other ranks, and raise on all unless they begin the same loop at `place`."""

    def length(self, place: Any) -> int:
        """Return what `len` gives for the whole epoch of `place`. A stream raises `TypeError`."""

    def counts(self, place: Any) -> dict[Any, dict[str, float]]:
        """Return this rank's `samples`, `tokens`, `skipped` and `padding` so far, by source."""

    def save(self, place: Any) -> dict[str, Any]:
        """Return `place` as plain data, without waiting for another rank."""

    def restore(self, state: Any, data_changed: bool = False) -> Place:
        """Return the place that `state` means for this feed, or refuse it."""

    def spares(self) -> Iterator[Job]:
        """Yield small jobs from anywhere in the data, for a rank that has no batch to repeat."""


class ReadySteps:
    """A `StepQueue` of steps that need no waiting. A generator of them returns the end's place."""

    def __init__(self, steps: Iterator[list[Slot]]) -> None:
        self._steps = steps
        self._end: Any = None

    def start(self) -> None:
        pass

    def take(self) -> list[Slot] | None:
        try:
            return next(self._steps)
        except StopIteration as stop:
            self._end = self._end or stop.value
            return None

    poll = take

    def end(self) -> Place:
        return self._end

    def close(self, reason: str) -> None:
        pass
