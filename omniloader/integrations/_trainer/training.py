"""One call of `train()` on omniloader's batches."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version
from typing_extensions import override

from omniloader.integrations._trainer import checkpoints
from omniloader.integrations._trainer.loaders import Loader
from omniloader.integrations._trainer.losses import WeightedSteps
from omniloader.integrations._trainer.schedule import Schedule
from omniloader.integrations._trainer.swapping import swapped

# Older Trainers take an optimizer step only when they have had all the batches they asked for.
_NEEDS_WHOLE_STEPS = Version(transformers.__version__) < Version("5.27")


class Training(ExitStack):
    """Wraps a Trainer's methods for one run. Leaving the block undoes every change.

    Attributes:
        loader: The run's loader, once the Trainer has asked for it.
    """

    def __init__(self, trainer: Any, checkpoint: str | None, replan: bool) -> None:
        super().__init__()
        self._trainer, self._checkpoint, self._replan = trainer, checkpoint, replan
        self.loader: Loader | None = None

    def __enter__(self) -> "Training":
        args = self._trainer.args
        if args.auto_find_batch_size:
            warnings.warn(
                "auto_find_batch_size has no effect, because the sampler sets the batch size. If "
                "memory runs out, lower the sampler's limit and resume with train(replan=True)",
                stacklevel=3,
            )
        self.enter_context(swapped(args, auto_find_batch_size=False))
        self._wrap(set_initial_training_values=self._begin)
        return self

    def _wrap(self, **wrappers: Callable[..., Any]) -> None:
        """Call each wrapper in place of the method of that name, and give it that method."""
        trainer = self._trainer
        methods = {name: partial(each, getattr(trainer, name)) for name, each in wrappers.items()}
        self.enter_context(swapped(trainer, **methods))

    def _begin(self, own: Callable[..., Any], args: Any, given: Any, *rest: Any) -> tuple[Any, ...]:
        """Resume, and return the Trainer's own values with our counts of epochs and steps."""
        trainer, values = self._trainer, own(args, given, *rest)
        loader = given if isinstance(given, Loader) else self.loader  # a subclass may wrap ours
        if loader is None:
            warnings.warn(
                "omniloader's batches are not used, because a subclass's get_train_dataloader() "
                "does not call super()",
                stacklevel=2,
            )
            return values
        done = 0
        if self._checkpoint:
            done = checkpoints.resume(loader, Path(self._checkpoint), self._replan)
        schedule = self._schedule = Schedule(loader, done)
        # The other callbacks read what the first sets, and may peek at the loader before the last.
        callbacks, last = trainer.callback_handler.callbacks, _BeginPass(schedule)
        callbacks[:] = schedule, *callbacks, last
        self.callback(trainer.remove_callback, schedule)
        self.callback(trainer.remove_callback, last)
        self.enter_context(swapped(args, ignore_data_skip=True))  # until `on_train_begin`
        self._steps = WeightedSteps(trainer)
        self.enter_context(swapped(trainer, training_step=self._steps))
        self._wrap(get_batch_samples=self._batches_of_step, save_model=partial(self._save, loader))

        steps = 2 * max(schedule.max_steps, done) + 1  # an epoch may outgrow its count
        batches = values[5] and steps * args.gradient_accumulation_steps  # or no length
        return schedule.passes, steps, *values[2:5], batches, schedule.max_steps

    def _batches_of_step(
        self, own: Callable[..., Any], epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> tuple[list[Any], Any]:
        """Return the batches of an optimizer step, or end the epoch if there are none."""
        batches, num_items = own(epoch_iterator, num_batches, device)
        self._schedule.served += len(batches)
        if not batches:
            self._schedule.end_pass(self._trainer.state, self._trainer.control)
            return batches, num_items
        self._steps.begin(batches)
        missing = num_batches - len(batches) if _NEEDS_WHOLE_STEPS else 0
        return [{}] * missing + batches, num_items

    def _save(
        self, loader: Loader, own: Callable[..., None], output_dir: Any = None, **kwargs: Any
    ) -> None:
        # A checkpoint begins here, so one that has its trainer_state.json has our file too.
        own(output_dir, **kwargs)
        if output_dir and kwargs.get("_internal_call"):
            checkpoints.save(loader, self._schedule.trained, Path(output_dir))


class _BeginPass(transformers.TrainerCallback):
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._numbers = schedule, count()

    @override
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._schedule.begin_pass(next(self._numbers), state)
