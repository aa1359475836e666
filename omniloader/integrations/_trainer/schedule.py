"""Epochs that differ in length, under a Trainer that expects them all to be alike.

The Trainer finds its epoch and place by dividing its step count by one epoch's length. That is
wrong when lengths vary, and after a resume on other ranks. So it is told that an epoch is longer
than the run and that nothing must be skipped. It then counts passes from 0, each pass is ended
when its batches run out, and this callback reports the true epoch.
"""

import sys
import warnings
from math import ceil
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from typing_extensions import override

from omniloader.integrations._trainer.loaders import TrainerLoader

# Counting an epoch plans it, and some runs ask for very many epochs and stop early.
_COUNTED_EPOCHS = 100


class Schedule(TrainerCallback):
    """How far a run goes, and how far it has come.

    Attributes:
        max_steps: The number of optimizer steps in the whole run, with those before a resume.
        passes: The most passes over the loader that are left.
        served: The number of items that the Trainer has taken from this pass.
        trained: The number of those that an optimizer step has used.
    """

    def __init__(self, loader: TrainerLoader, steps_done: int) -> None:
        self._loader, args = loader, loader.args
        self._ignores_data_skip = args.ignore_data_skip
        self._start = self._length = self.served = self.trained = 0
        self._counts: list[int] = []  # the steps in each of the first passes
        self._later_count = 0  # the guess for each of the others
        self.max_steps, self.passes = args.max_steps, sys.maxsize
        if args.max_steps <= 0:
            self.passes = max(ceil(args.num_train_epochs) - loader.first_epoch, 0)
            for number in range(min(self.passes, _COUNTED_EPOCHS)):
                loader.set_epoch(number)
                self._measure()
                self._counts.append(self._steps_left())
            self._later_count = ceil(sum(self._counts) / _COUNTED_EPOCHS)
            later_steps = (self.passes - len(self._counts)) * self._later_count
            self.max_steps = steps_done + sum(self._counts) + later_steps
        if steps_done >= self.max_steps:
            self.passes = 0
        loader.set_epoch(0)

    def _measure(self) -> None:
        self._length, self._start = self._loader.items, self._loader.loader.start.position

    def _steps_left(self) -> int:
        """Count the steps left in the loader's epoch. A fractional last epoch ends early."""
        args, accumulation = self._loader.args, self._loader.items_per_step
        left = ceil((self._length - self._start) / accumulation)
        unused = max(self._loader.epoch + 1 - args.num_train_epochs, 0)
        return max(left - int(unused * ceil(self._length / accumulation) + 1e-9), 0)

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        args.ignore_data_skip = self._ignores_data_skip
        if args.max_steps <= 0:
            state.num_train_epochs = ceil(args.num_train_epochs)
        elif self._loader.is_indexed:
            steps = ceil(len(self._loader) / args.gradient_accumulation_steps)
            state.num_train_epochs = ceil(self.max_steps / max(steps, 1))

    def begin_pass(self, number: int, state: TrainerState) -> None:
        """Start the Trainer's epoch `number`, and move the run's end if it was miscounted."""
        loader = self._loader
        loader.set_epoch(number)
        self.served = self.trained = 0
        if not self._loader.is_indexed:
            return
        self._measure()
        if loader.args.max_steps > 0:
            return
        is_counted = number < len(self._counts)
        expected = self._counts[number] if is_counted else self._later_count
        extra = self._steps_left() - expected
        state.max_steps += extra
        if extra and is_counted:
            warnings.warn(
                f"epoch {loader.epoch} has {expected + extra} steps, but it had {expected} when "
                "the learning rate was scheduled; if the sampler changes as it runs, set max_steps",
                stacklevel=2,
            )

    @override
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.trained = self.served
        state.epoch = float(self._loader.epoch)  # a stream cannot tell how much of it is left
        if self._loader.is_indexed:
            state.epoch += (self._start + self.trained) / self._length

    def end_pass(self, state: TrainerState, control: TrainerControl) -> None:
        """End the Trainer's epoch, because the loader has run out."""
        state.epoch, control.should_epoch_stop = self._loader.epoch + 1.0, True
