"""An optimizer step with any number of batches, under a Trainer that expects a fixed number."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor

from omniloader._tensors import IGNORE_INDEX, LABEL_KEYS
from omniloader.integrations._trainer.losses import on_its_own
from omniloader.integrations._trainer.ranks import parallel_size
from omniloader.integrations._trainer.swapping import swapped


class WholeStep(dict[str, Tensor]):
    """One of the Trainer's batches. As a dict, it has the inputs that the Trainer counts.

    Attributes:
        parts: The batches that are trained on, each with its share of the step's targets.
    """

    def __init__(self, counted: Mapping[str, Tensor], parts: list[tuple[Any, Tensor]]) -> None:
        super().__init__(counted)
        self.parts = parts


class Steps:
    """A `training_step` whose gradients add up to those of one batch with the step's samples.

    Some models divide their summed loss by the `num_items_in_batch` of the whole step. Others
    accept that argument and return a mean anyway, and nothing tells the two apart. So a model is
    given only this batch's share of that number. Both kinds then return the batch's mean, which
    is multiplied by the same share.
    """

    def __init__(self, trainer: Any, has_steps: bool) -> None:
        self._trainer, self._has_steps = trainer, has_steps
        self._training_step, self._batch_samples = trainer.training_step, trainer.get_batch_samples
        # A step's targets are counted over `processes`, of which `copies` hold the same ones.
        self._processes = self._copies = 1
        if trainer.args.average_tokens_across_devices:
            self._processes, self._copies = trainer.args.world_size, parallel_size(trainer, "tp")
            if Version(transformers.__version__).major < 5:  # it overlooks DeepSpeed's copies
                self._copies = getattr(trainer.accelerator.parallelism_config, "tp_size", 1)

    def take(self, items: Iterator[Any], size: int, device: Any) -> tuple[list[WholeStep], Any]:
        """Return what `get_batch_samples` does: `size` batches, of which the last has the step."""
        if self._has_steps:
            pairs = [*next(items, ())]
            batches, is_real = [batch for batch, _ in pairs], [weight > 0 for _, weight in pairs]
            counted = map(_counted, batches, is_real)
            num_items = self._batch_samples(counted, len(batches), device)[1]
        else:
            batches, num_items = self._batch_samples(items, size, device)
            is_real = [True] * len(batches)
        if not batches:
            return [], None
        trainer = self._trainer
        counts = [
            trainer.count_targets(each) * real for each, real in zip(batches, is_real, strict=True)
        ]
        own = torch.stack([torch.as_tensor(count, device=device) for count in counts]).float()
        total = trainer.accelerator.gather(own.sum()).sum() if self._processes > 1 else own.sum()
        shares = torch.where(own > 0, own / total, 0)
        inputs = {
            key: torch.cat(
                [
                    each[key].flatten()[: None if real else 0]
                    for each, real in zip(batches, is_real, strict=True)
                ]
            )
            for key in (getattr(trainer.model, "main_input_name", "input_ids"), "attention_mask")
            if all(isinstance(each.get(key), Tensor) for each in batches)
        }
        empty = WholeStep({key: values[:0] for key, values in inputs.items()}, [])
        step = WholeStep(inputs, [*zip(batches, shares, strict=True)])
        return [*[empty] * (size - 1), step], num_items

    def __call__(self, model: Any, step: WholeStep, num_items_in_batch: Any = None) -> Tensor:
        trainer = self._trainer
        loss = torch.zeros((), device=trainer.args.device)
        for number, (batch, share) in enumerate(step.parts, 1):
            is_last = number == len(step.parts)
            trainer.accelerator.gradient_state._set_sync_gradients(is_last)  # DeepSpeed steps on it
            with nullcontext() if is_last else self._unsynced(model):
                loss += self._train(model, batch, share, num_items_in_batch)
        return loss

    def _unsynced(self, model: Any) -> AbstractContextManager[Any]:
        """Put off the ranks' exchange. A sharded model would have to hold whole gradients."""
        trainer = self._trainer
        is_eager = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        if is_eager or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            return nullcontext()
        return trainer.accelerator.no_sync(model)

    def _train(self, model: Any, batch: Any, share: Tensor, num_items: Any) -> Tensor:
        trainer = self._trainer
        compute_loss: Callable[..., Any] = trainer.compute_loss
        if num_items is not None:
            own_items = num_items * share * self._copies
            num_items = torch.where(own_items > 0, own_items, 1)

        def weighted_loss(*args: Any, **kwargs: Any) -> Any:
            # The ranks' gradients are averaged, and should be added.
            loss, weight = compute_loss(*args, **kwargs), share * self._processes
            if isinstance(loss, tuple):
                return _weighed(loss[0], weight), *loss[1:]
            return _weighed(loss, weight)

        with on_its_own(trainer), swapped(trainer, compute_loss=weighted_loss):
            return self._training_step(model, batch, num_items)


def _counted(batch: Any, is_real: bool) -> Any:
    """Return the batch for the Trainer's count of labels, to which a stand-in adds nothing."""
    keys = () if is_real else (key for key in LABEL_KEYS if isinstance(batch.get(key), Tensor))
    return {**batch, **{key: torch.full(batch[key].shape, IGNORE_INDEX) for key in keys}}


def _weighed(loss: Tensor, weight: Tensor) -> Tensor:
    return torch.where(weight > 0, loss, 0) * weight  # the mean of no targets is NaN
