"""Which epoch comes next, and how far the last pass got."""

import warnings
from dataclasses import dataclass

from omniloader.sampling._planning.plan import Plan
from omniloader.sampling._source import Source, assigned_epoch, request_stamp


@dataclass(eq=False)
class Pass:
    """One trip through an epoch. Positions count this rank's batches."""

    epoch: int
    torch_seed: int | None
    plan: Plan  # the same on every rank
    share: Plan  # what this rank serves of it
    start: int = 0
    position: int = 0
    running: bool = False
    exhausted: bool = False


@dataclass(frozen=True)
class Bookmark:
    """A restored place, waiting for the next pass. `position` is None at the epoch's end."""

    epoch: int
    position: int | None


class Progress:
    """The epoch rules of every batch sampler."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.last: Pass | None = None  # the latest pass to have started
        self.superseded = False  # a newer iterator exists, but has not started
        self._bookmark: Bookmark | None = None
        self._counted = 0
        self._stamp = request_stamp(source)
        self._warned = False

    @property
    def coming_epoch(self) -> int:
        epoch = assigned_epoch(self.source)
        return self._counted if epoch is None else epoch

    @property
    def current(self) -> Pass | None:
        """The last pass, until a new iterator or another epoch takes its place."""
        if self.last and not self.superseded:
            return self.last if assigned_epoch(self.source) in (None, self.last.epoch) else None
        return None

    @property
    def running(self) -> Pass | None:
        return self.current if self.current and self.current.running else None

    @property
    def bookmark(self) -> Bookmark | None:
        """The restored place, unless somebody has since asked for another epoch."""
        if self._bookmark and (self._bookmark.epoch == self.coming_epoch or not self._requested):
            return self._bookmark
        return None

    @property
    def _requested(self) -> bool:
        return request_stamp(self.source) != self._stamp

    def coming_start(self, count: int) -> int:
        """Return where the next pass starts among its epoch's `count` batches."""
        if not self.bookmark or self.bookmark.epoch != self.coming_epoch:
            return 0
        return count if self.bookmark.position is None else self.bookmark.position

    def begin(self, new: Pass, shuffled: bool) -> None:
        repeats = self.last and self.last.epoch == new.epoch and not self._requested
        if repeats and shuffled and len(new.share) and not self._warned:
            self._warned = True
            warnings.warn(
                f"epoch {new.epoch} is being served again, in the same order; "
                "call set_epoch(epoch) before each pass",
                stacklevel=3,
            )
        self.last, self.superseded, self._bookmark = new, False, None
        self._stamp = request_stamp(self.source)
        if len(new.share):
            self._counted = new.epoch + 1

    def restore(self, bookmark: Bookmark) -> None:
        epoch = bookmark.epoch
        if bookmark.position is None:
            # StatefulDataLoader loads only as a pass begins, which is after the loop's set_epoch.
            asked = self._requested and self.coming_epoch >= epoch
            epoch = self.coming_epoch if asked else epoch + 1
        if assigned_epoch(self.source) is None:
            self._counted = epoch
        else:
            self.source.set_epoch(epoch)
        self.last, self._bookmark = None, bookmark
        self._stamp = request_stamp(self.source)
