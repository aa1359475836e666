"""Epochs that differ in length, under a Trainer that expects them all to be alike.

The Trainer finds its epoch and place by dividing its step count by one epoch's length. That is
wrong when lengths vary, and after a resume on other ranks. So it is told that an epoch is longer
than the run and that nothing must be skipped. Each of its epochs is ended when the steps run out,
and this callback reports the true epoch.
"""

import sys
import warnings
from collections.abc import Callable, Generator
from math import ceil
from typing import Any

from transformers import TrainerCallback
from typing_extensions import override

from omniloader._run.cursor import Cursor
from omniloader._run.feed import Place
from omniloader._run.serving import Item

# Counting an epoch plans it, and some runs ask for very many epochs and stop early.
_COUNTED_EPOCHS = 100


class Schedule(TrainerCallback):
    """How far a run goes, and how far it has come. It commits each step once it is trained on.

    Args:
        cursor: The training loader's.
        serve: Gives the optimizer steps after a place.
        per_step: How much of a place's position is one of those steps.
        args: The Trainer's arguments.
        done: The number of steps before a resume.

    Attributes:
        max_steps: The number of optimizer steps in the whole run.
        loops: The most loops over the loader that are left.
    """

    _items: Generator[Item, None, None]  # of the running loop

    def __init__(
        self,
        cursor: Cursor,
        serve: Callable[[Place], Generator[Item, None, None]],
        per_step: int,
        args: Any,
        done: int,
    ) -> None:
        self._cursor, self._serve, self._per_step, self._args = cursor, serve, per_step, args
        self._ignores_data_skip, self._is_sized = (
            args.ignore_data_skip,
            cursor.feed.size is not None,
        )
        self.max_steps, self.loops, self._has_learnt = args.max_steps, sys.maxsize, done > 0
        if args.max_steps <= 0:
            epochs = range(cursor.upcoming().epoch, ceil(args.num_train_epochs))
            self._counts = {e: self._left(cursor.upcoming(e)) for e in epochs[:_COUNTED_EPOCHS]}
            self._guess = ceil(sum(self._counts.values()) / _COUNTED_EPOCHS)
            later = len(epochs[_COUNTED_EPOCHS:]) * self._guess
            self.max_steps, self.loops = done + sum(self._counts.values()) + later, len(epochs)
        if done >= self.max_steps:
            self.loops = 0

    def next_step(self, state: Any, control: Any) -> Item | None:
        """Return the next optimizer step, or end the epoch. One without a target has no value."""
        self._item = item = next(self._items)
        if item.value is not None or any(name == "empty_steps" for _, name in item.events):
            self._has_served = True
            return item
        self._cursor.commit(item.place, item.events)
        if self._cursor.start.position and not self._has_served:
            self._begin(state)  # the Trainer would take an empty epoch for the run's end
            return self.next_step(state, control)
        state.epoch, control.should_epoch_stop = item.place.epoch + 1.0, True
        return None

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        args.ignore_data_skip = self._ignores_data_skip
        if args.max_steps <= 0:
            state.num_train_epochs = ceil(args.num_train_epochs)
        elif self._is_sized:
            steps = ceil(self._cursor.feed.length(self._cursor.start) / self._per_step)
            state.num_train_epochs = ceil(self.max_steps / max(steps, 1))

    @override
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._begin(state)

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._has_learnt |= self._item.value is not None
        if state.global_step >= state.max_steps and not self._has_learnt:
            raise ValueError(
                "no step of this run had a target; check the samples' labels, assistant_masks or "
                "completion_mask"
            )
        self._cursor.commit(place := self._item.place, self._item.events)
        state.epoch = float(place.epoch)  # a stream cannot tell how much of it is left
        if self._is_sized:
            state.epoch += 1 if place.finished else place.position / self._length

    def _begin(self, state: Any) -> None:
        """Begin a loop, and move the run's end if its epoch was miscounted."""
        start, self._has_served = self._cursor.begin(), False
        self._items = self._cursor.running[-1].items = self._serve(start)
        if self._is_sized:
            self._length = self._cursor.feed.length(start)
        if self._args.max_steps > 0:
            return
        left, expected = self._left(start), self._counts.get(start.epoch, self._guess)
        state.max_steps += left - expected
        if left != expected and start.epoch in self._counts:
            warnings.warn(
                f"epoch {start.epoch} has {left} steps, but it had {expected} when the learning "
                "rate was scheduled; if the sampler changes as it runs, set max_steps",
                stacklevel=2,
            )

    def _left(self, start: Place) -> int:
        """Count the steps after `start` in its epoch. A fractional last epoch ends early."""
        length = self._cursor.feed.length(start)
        left = 0 if start.finished else ceil((length - start.position) / self._per_step)
        unused = max(start.epoch + 1 - self._args.num_train_epochs, 0)
        return max(left - int(unused * ceil(length / self._per_step) + 1e-9), 0)
