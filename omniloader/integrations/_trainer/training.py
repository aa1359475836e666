"""One call of `train()` on omniloader's batches."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from typing_extensions import override

from omniloader.integrations._trainer import checkpoints
from omniloader.integrations._trainer.loaders import TrainerLoader
from omniloader.integrations._trainer.schedule import Schedule
from omniloader.integrations._trainer.steps import Steps
from omniloader.integrations._trainer.swapping import swapped, wrapped


class TrainerRun(ExitStack, TrainerCallback):
    """Wraps a Trainer's methods for one run. Leaving the block undoes every change.

    Attributes:
        served: The run's loader, once the Trainer has asked for it.
    """

    def __init__(self, trainer: Any, checkpoint: str | None) -> None:
        super().__init__()
        self._trainer, self._checkpoint, self._passes = trainer, checkpoint, count()
        self.served: TrainerLoader | None = None

    def __enter__(self) -> "TrainerRun":
        args = self._trainer.args
        if args.auto_find_batch_size:
            warnings.warn(
                "auto_find_batch_size has no effect, because omniloader sets the batch size. If "
                "memory runs out, lower the limit and resume with train(replan=True)",
                stacklevel=3,
            )
        self.enter_context(swapped(args, auto_find_batch_size=False))
        self.enter_context(wrapped(self._trainer, set_initial_training_values=self._begin))
        return self

    def _begin(self, own: Callable[..., Any], args: Any, given: Any, *rest: Any) -> tuple[Any, ...]:
        """Resume, and return the Trainer's own values with our counts of epochs and steps."""
        trainer, values = self._trainer, own(args, given, *rest)
        served = given if isinstance(given, TrainerLoader) else self.served  # it may be wrapped
        if served is None:
            warnings.warn(
                "omniloader's batches are not used, because a subclass's get_train_dataloader() "
                "does not call super()",
                stacklevel=2,
            )
            return values
        _check_even(served)
        self._served = served
        self.callback(served.end_pass)
        done = checkpoints.resume(served, Path(self._checkpoint)) if self._checkpoint else 0
        schedule = self._schedule = Schedule(served, done)
        # The other callbacks read what the first sets, and may peek at the loader before the last.
        callbacks = trainer.callback_handler.callbacks
        callbacks[:] = schedule, *callbacks, self
        self.callback(trainer.remove_callback, schedule)
        self.callback(trainer.remove_callback, self)
        self.enter_context(swapped(args, ignore_data_skip=True))  # until `on_train_begin`
        self._steps = Steps(trainer, served.has_steps)
        self.enter_context(
            swapped(trainer, training_step=self._steps, get_batch_samples=self._take)
        )
        self.enter_context(wrapped(trainer, save_model=self._save))

        steps = 2 * max(schedule.max_steps, done) + 1  # an epoch may outgrow its count
        batches = values[5] and steps * args.gradient_accumulation_steps  # or no length
        return schedule.passes, steps, *values[2:5], batches, schedule.max_steps

    @override
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._schedule.begin_pass(next(self._passes), state)
        self._served.is_due = True

    def _take(self, items: Iterator[Any], size: int, device: Any) -> tuple[list[Any], Any]:
        """Return an optimizer step, or end the epoch if there is none."""
        step, num_items = self._steps.take(items, size, device)
        if step:
            self._schedule.served += 1 if self._served.has_steps else len(step[-1].parts)
        else:
            self._schedule.end_pass(self._trainer.state, self._trainer.control)
        return step, num_items

    def _save(self, own: Callable[..., None], output_dir: Any = None, **kwargs: Any) -> None:
        # A checkpoint begins here, so one that has its trainer_state.json has our file too.
        own(output_dir, **kwargs)
        if output_dir and kwargs.get("_internal_call"):
            checkpoints.save(self._served, self._schedule.trained, Path(output_dir))


def _check_even(served: TrainerLoader) -> None:
    feed = served.loader.feed
    if feed.world.num_replicas > 1 and feed.uneven and not feed.endless:
        raise ValueError(
            "the Trainer's processes wait for each other at every step, so training with "
            "tail='uneven' would hang; leave tail at its default"
        )
