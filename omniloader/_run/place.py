"""A place in an epoch, and a pass that moves on from one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from omniloader._core.epochs import Bookmark, Epoch, Section
from omniloader._core.steps import Share


@dataclass(frozen=True, eq=False)
class Remaining:
    """What is left of an epoch, from the start of one section."""

    epoch: Epoch
    section: Section

    def sections(self) -> Iterator[Section]:
        return self.epoch.onwards(self.section)

    @property
    def digest(self) -> str:
        """What a state knows the plan by. One window says nothing of the stream's size."""
        size = f" of {len(self.epoch.order)}" if self.section.planner.window else ""
        return self.section.digest + size

    @cached_property
    def count(self) -> int:
        """The number of its batches, over all ranks. With windows, this may plan them all."""
        return self.epoch.count(self.section)


@dataclass(frozen=True)
class IndexedPlace:
    """A place between two batches. Only a place within an epoch has a `remaining`."""

    epoch: int
    torch_seed: int | None
    position: int = 0  # this rank's batches that are behind it
    finished: bool = False
    remaining: Remaining | None = None


@dataclass(eq=False)
class Pass:
    """One rank's trip from `place` to the end of its epoch.

    A DataLoader with workers asks for `lead` batches at once, and then for one more each time that
    it hands one to the loop, even past the end. So the loop has taken `asked - lead`.
    """

    place: IndexedPlace
    remaining: Remaining
    share: Share
    served: int = 0
    asked: int = 0
    lead: int = 0
    exhausted: bool = False
    _section: Section = field(init=False)
    _bookmarks: list[tuple[int, Bookmark]] = field(default_factory=list)  # by their sections' ends

    def __post_init__(self) -> None:
        self._section = self.remaining.section

    @property
    def epoch(self) -> int:
        return self.place.epoch

    @property
    def section(self) -> Section:
        """The section of the batch that was served last."""
        return self._section

    @property
    def length(self) -> int:
        """The number of this rank's batches in the whole epoch."""
        return self.remaining.section.step * self.share.per_step + self.share.count(
            self.remaining.count
        )

    @property
    def start(self) -> int:
        """The number of this rank's batches that were served before the pass."""
        return self.length if self.place.finished else self.place.position

    @property
    def taken(self) -> int:
        return min(max(self.asked - self.lead, 0), self.served)

    @property
    def done(self) -> bool:
        return self.exhausted and self.taken == self.served

    def batches(self) -> Iterator[list[int]]:
        """Yield the pass's batches from its start, without moving it."""
        return Pass(self.place, self.remaining, self.share).serve()

    def serve(self, tell: Callable[[str], None] = lambda note: None) -> Iterator[list[int]]:
        """Yield the batches. `tell` gets each section's warnings before its first batch."""
        for section in () if self.place.finished else self.remaining.sections():
            self._section = section
            self._bookmarks.append((section.end, section.bookmark))
            for note in section.notes:
                tell(note)
            behind = self.place.position + self.served - section.step * self.share.per_step
            for batch in self.share.of(section.plan).batches(behind):
                self.served += 1  # before yielding: a checkpoint counts the batch in hand
                yield batch
        self.exhausted = True

    def place_after(self, count: int) -> IndexedPlace:
        """Return the place after the first `count` batches that this pass has served."""
        position, section = self.place.position + count, self._section
        # With tail="uneven", a rank's own last batch need not be the epoch's. Rank 0's is.
        most = replace(self.share, rank=0).count(len(section.plan))
        at_end = section.last and 0 < position == section.step * self.share.per_step + most
        if self.place.finished or at_end or (self.exhausted and count == self.served):
            return IndexedPlace(self.epoch, self.place.torch_seed, finished=True)
        if not count:
            return self.place
        steps = -(-position // self.share.per_step)
        if steps <= section.step:  # workers have drawn ahead into a later window
            bookmark = next(bookmark for end, bookmark in self._bookmarks if end >= steps)
            section = self.remaining.epoch.find(bookmark, steps)
        return replace(
            self.place, position=position, remaining=Remaining(self.remaining.epoch, section)
        )
