"""One call of `train()`. Our steps have any number of batches, and the Trainer's a fixed one."""

import inspect
from collections.abc import Callable, Generator
from contextlib import ExitStack
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from omniloader._run.feed import Place
from omniloader._run.loader import cursor_of
from omniloader._run.ranks import sum_over_ranks
from omniloader._run.serving import Item
from omniloader._state.wrappers import write_entry
from omniloader.integrations._trainer.checkpoints import resume
from omniloader.integrations._trainer.cutting import check_loss
from omniloader.integrations._trainer.dataloader import TrainerLoader
from omniloader.integrations._trainer.losses import num_items, on_its_own
from omniloader.integrations._trainer.ranks import is_unsynchronised
from omniloader.integrations._trainer.schedule import Schedule
from omniloader.integrations._trainer.swapping import swapped, unsupported, wrapped
from omniloader.integrations._wrapper import entry_of
from omniloader.loading.steps import Step, steps_from


class _Carrier(dict[str, Tensor]):
    """Carries a `step` through the Trainer as one batch. As a dict, it has the inputs to count."""

    step: Step | None = None


class TrainerRun(ExitStack):
    """Wraps a Trainer's methods for one run. Leaving the block undoes every change."""

    _is_sum: bool | None

    def __init__(self, trainer: Any, checkpoint: str | None) -> None:
        super().__init__()
        self._trainer, self._checkpoint = trainer, checkpoint
        if "_internal_call" not in inspect.signature(Trainer.save_model).parameters:
            unsupported("Trainer.save_model has no _internal_call")
        if trainer.accelerator.gradient_accumulation_steps > 1 and not trainer.is_deepspeed_enabled:
            unsupported("Accelerate would divide the gradient by the accumulation a second time")
        self.enter_context(wrapped(trainer, set_initial_training_values=self._begin))
        self.enter_context(swapped(trainer.args, auto_find_batch_size=False))

    def _begin(
        self, own: Callable[..., Any], args: Any, served: Any, *rest: Any
    ) -> tuple[Any, ...]:
        """Resume, and return the Trainer's own values with our counts of epochs and steps."""
        if not isinstance(served, TrainerLoader):
            raise TypeError(
                "get_train_dataloader() must return what BatchSamplerTrainer's does, or its "
                "batches would not be used; to change the batches, change the collator"
            )
        trainer, values, server = self._trainer, own(args, served, *rest), served.server
        self._served, self._is_sum = served, None
        done = resume(served, args, Path(self._checkpoint)) if self._checkpoint else 0
        self._batches = None if server.settings.has_step_size else args.gradient_accumulation_steps
        cursor = cursor_of(served.loader)
        schedule = self._schedule = Schedule(cursor, self._steps, self._batches or 1, args, done)
        self.callback(cursor.end)
        trainer.callback_handler.callbacks.insert(0, schedule)  # the others read what it sets
        self.callback(trainer.remove_callback, schedule)
        self.enter_context(swapped(args, ignore_data_skip=True))  # until `on_train_begin`
        self.enter_context(swapped(trainer, get_batch_samples=self._take))
        self.enter_context(wrapped(trainer, training_step=self._train, save_model=self._save))

        steps = 2 * max(schedule.max_steps, done) + 1  # an epoch may outgrow its count
        batches = values[5] and steps * args.gradient_accumulation_steps  # or no length
        self.enter_context(swapped(served, told_length=batches))
        return schedule.loops, steps, *values[2:5], batches, schedule.max_steps

    def _steps(self, start: Place) -> Generator[Item, None, None]:
        trainer = self._trainer
        if is_unsynchronised(trainer):
            unsupported("the Trainer has not wrapped the model for its processes")
        is_eager = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        model, server = None if is_eager else trainer.model_wrapped, self._served.server
        count = trainer.count_targets
        return steps_from(server, start, count, model, batches=self._batches)

    def _take(self, _: Any, size: int, device: Any) -> tuple[list[_Carrier], None]:
        """Return the `size` batches that the Trainer expects. The last one carries the step."""
        trainer, empty, last = self._trainer, _Carrier(), _Carrier()
        trainer._checks.run()
        if self._is_sum is None:  # only now is the model ready to run
            self._is_sum = not self._batches and check_loss(trainer, self._served)
        if not (item := self._schedule.next_step(trainer.state, trainer.control)):
            return [], None
        last.step, pairs = item.value, list(item.value or ())
        for key in (getattr(trainer.model, "main_input_name", "input_ids"), "attention_mask"):
            if all(isinstance(batch.get(key), Tensor) for batch, _ in pairs):
                real = [batch[key].flatten() for batch, weight in pairs if weight]
                last[key] = torch.cat(real) if real else torch.zeros(0)
                empty[key] = last[key][:0]
        if not pairs and not trainer.is_deepspeed_enabled:  # the plain Trainer steps on zeros
            for parameter in filter(lambda each: each.requires_grad, trainer.model.parameters()):
                parameter.grad = torch.zeros_like(parameter)
            # A gradient scaler must have scaled a loss before its first step.
            trainer.accelerator.backward(torch.zeros((), device=device, requires_grad=True))
        return [*[empty] * (size - 1), last], None

    def _train(self, own: Callable[..., Tensor], model: Any, carrier: _Carrier, _: None) -> Tensor:
        """Train on a step, so that the gradient is that of one batch with all its samples."""
        trainer = self._trainer
        loss = torch.zeros((), device=trainer.args.device)
        if not (step := carrier.step):
            return loss
        of_a_sum = self._weight_of_a_sum(step) if self._is_sum else None
        for number, (batch, weight) in enumerate(step, 1):
            trainer.accelerator.sync_gradients = number == len(step)  # DeepSpeed steps on it
            loss += self._backward(partial(own, model), batch, weight and (of_a_sum or weight))
        return loss

    def _backward(self, training_step: Callable[..., Tensor], batch: Any, weight: float) -> Tensor:
        trainer, is_weighed = self._trainer, False

        def weighed(compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal is_weighed
            loss, is_weighed = compute_loss(*args, **kwargs), True
            return (loss[0] * weight, *loss[1:]) if isinstance(loss, tuple) else loss * weight

        with (
            on_its_own(trainer),
            swapped(trainer, current_gradient_accumulation_steps=1),
            wrapped(trainer, compute_loss=weighed),
        ):
            loss = training_step(batch, num_items(trainer, batch))
        if not is_weighed:
            unsupported("training_step does not call self.compute_loss")
        return loss

    def _weight_of_a_sum(self, step: Step) -> float:
        """Weigh a summed loss as the plain Trainer does, which takes the mean over its batches."""
        args, world = self._trainer.args, self._served.server.feed.world
        samples = float(len(step.indices))
        if world.num_replicas > 1:
            (samples,) = sum_over_ranks([samples], world)
        batches = ceil(samples / (args.per_device_train_batch_size * world.num_replicas))
        return 1 / min(args.gradient_accumulation_steps, batches)

    def _save(self, own: Callable[..., None], output_dir: Any = None, **kwargs: Any) -> None:
        # A checkpoint begins here, so one that has its trainer_state.json has our file too.
        own(output_dir, **kwargs)
        if output_dir and kwargs.get("_internal_call"):
            entry = entry_of(self._served.server.feed, self._served.loader.state_dict())
            if self._trainer.args.should_save:
                write_entry(entry, Path(output_dir))
