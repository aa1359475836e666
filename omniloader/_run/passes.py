"""Which of several passes over one sampler holds the place that a state saves."""

from dataclasses import dataclass, field
from typing import Any

from omniloader._run.place import Pass


@dataclass(eq=False)
class Passes:
    """The passes since the last load. An inner pass gives the place back to an open outer one."""

    last: Pass | None = None  # the one that was last asked for a batch
    unstarted: int | None = None  # the id of an iterator that is newer than every pass
    whole_epoch: int | None = None  # of the last pass that was run to its end
    _open: list[Pass] = field(default_factory=list)  # innermost last
    _closed: Pass | None = None
    _peeks: list[Pass] = field(default_factory=list)  # one longer pass has ended within each

    def __getstate__(self) -> dict[str, Any]:
        # A copy has no iterators, so all its passes have been broken off.
        closed = self._open[-1] if self._open else self._closed
        return vars(self) | {"_open": [], "_peeks": [], "_closed": closed, "unstarted": None}

    def current(self, epoch: int | None) -> Pass | None:
        """Return the pass that holds the place. If an `epoch` was set, it must be of that one."""
        passes = () if self.unstarted else (*reversed(self._open), self._closed, self.last)
        return next((each for each in passes if each and epoch in (None, each.epoch)), None)

    def running(self, epoch: int | None) -> Pass | None:
        current = self.current(epoch)
        return current if current in self._open else None

    def follow(self, this: Pass) -> None:
        """Give the place to a pass that is asked for a batch."""
        self._open = [*(each for each in self._open if each is not this), this]
        self.last, self.unstarted = this, None

    def close(self, this: Pass) -> None:
        """Note that a pass has ended, or that its iterator is gone."""
        if self._open and self._open[-1] is this:
            self._closed = this
            if this.taken > 1 or this.exhausted:
                self._forget(self._peeks)
                self._peeks = [each for each in self._open if each.taken <= 1]
            if this.exhausted:
                self.whole_epoch = this.epoch
        self._open = [each for each in self._open if each is not this]

    def forget_peeks(self) -> None:
        self._forget(self._open)

    def _forget(self, passes: list[Pass]) -> None:
        """People keep the iterator that they peeked with. It must not hold the place for ever."""
        self._open = [each for each in self._open if each.taken > 1 or each not in passes]
