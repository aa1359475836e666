"""A place in an epoch, and a pass that moves on from one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from omniloader._core.epochs import Epoch, Route, Stretch
from omniloader._core.steps import Share


@dataclass(frozen=True, eq=False)
class Course:
    """What is left of an epoch, from the start of one stretch."""

    epoch: Epoch
    stretch: Stretch

    def stretches(self) -> Iterator[Stretch]:
        return self.epoch.onwards(self.stretch)

    @property
    def digest(self) -> str:
        """What a state knows the plan by. One window says nothing of the stream's size."""
        size = f" of {len(self.epoch.order)}" if self.stretch.planner.window else ""
        return self.stretch.digest + size

    @cached_property
    def count(self) -> int:
        """The number of its batches, over all ranks. With windows, this may plan them all."""
        return self.epoch.count(self.stretch)


@dataclass(frozen=True)
class Cursor:
    """A place between two batches. Only a place within an epoch has a `course`."""

    epoch: int
    torch_seed: int | None
    position: int = 0  # this rank's batches that are behind it
    finished: bool = False
    course: Course | None = None


@dataclass(eq=False)
class Pass:
    """One rank's trip from `cursor` to the end of its epoch.

    A DataLoader with workers asks for `lead` batches at once, and then for one more each time that
    it hands one to the loop, even past the end. So the loop has taken `asked - lead`.
    """

    cursor: Cursor
    course: Course
    share: Share
    served: int = 0
    asked: int = 0
    lead: int = 0
    exhausted: bool = False
    _stretch: Stretch = field(init=False)
    _routes: list[tuple[int, Route]] = field(default_factory=list)  # by where each stretch ends

    def __post_init__(self) -> None:
        self._stretch = self.course.stretch

    @property
    def epoch(self) -> int:
        return self.cursor.epoch

    @property
    def length(self) -> int:
        """The number of this rank's batches in the whole epoch."""
        return self.course.stretch.step * self.share.per_step + self.share.count(self.course.count)

    @property
    def start(self) -> int:
        """The number of this rank's batches that were served before the pass."""
        return self.length if self.cursor.finished else self.cursor.position

    @property
    def taken(self) -> int:
        return min(max(self.asked - self.lead, 0), self.served)

    @property
    def done(self) -> bool:
        return self.exhausted and self.taken == self.served

    def batches(self) -> Iterator[list[int]]:
        """Yield the pass's batches from its start, without moving it."""
        return Pass(self.cursor, self.course, self.share).serve()

    def serve(self, tell: Callable[[str], None] = lambda note: None) -> Iterator[list[int]]:
        """Yield the batches. `tell` gets each stretch's warnings before its first batch."""
        for stretch in () if self.cursor.finished else self.course.stretches():
            self._stretch = stretch
            self._routes.append((stretch.end, stretch.route))
            for note in stretch.notes:
                tell(note)
            behind = self.cursor.position + self.served - stretch.step * self.share.per_step
            for batch in self.share.of(stretch.plan).batches(behind):
                self.served += 1  # before yielding: a checkpoint counts the batch in hand
                yield batch
        self.exhausted = True

    def cursor_after(self, count: int) -> Cursor:
        """Return the place after the first `count` batches that this pass has served."""
        position, stretch = self.cursor.position + count, self._stretch
        # With tail="uneven", a rank's own last batch need not be the epoch's. Rank 0's is.
        most = replace(self.share, rank=0).count(len(stretch.plan))
        at_end = stretch.last and 0 < position == stretch.step * self.share.per_step + most
        if self.cursor.finished or at_end or (self.exhausted and count == self.served):
            return Cursor(self.epoch, self.cursor.torch_seed, finished=True)
        if not count:
            return self.cursor
        steps = -(-position // self.share.per_step)
        if steps <= stretch.step:  # workers have drawn ahead into a later window
            route = next(route for end, route in self._routes if end >= steps)
            stretch = self.course.epoch.find(route, steps)
        return replace(self.cursor, position=position, course=Course(self.course.epoch, stretch))
