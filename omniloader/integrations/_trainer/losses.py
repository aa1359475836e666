"""Weighing each batch's mean loss by what it is a mean of."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from omniloader._tensors import IGNORE_INDEX, is_label
from omniloader.integrations._trainer.inputs import base_of
from omniloader.integrations._trainer.packing import is_causal
from omniloader.integrations._trainer.ranks import of_any_size, parallel_size
from omniloader.integrations._trainer.swapping import swapped


def count_targets(model: Any, inputs: Mapping[str, Any]) -> Tensor | int:
    """Return the number of terms in the mean that is the model's loss for this batch."""
    key = "shift_labels" if "shift_labels" in inputs else "labels"
    labels = inputs.get(key)
    if _is_ctc(model) and labels is not None:
        return 1 if sums_its_loss(model) else len(labels)
    if isinstance(labels, Tensor) and is_label(key, labels.dtype):
        is_unshifted = key == "labels" and labels.ndim > 1 and is_causal(model)
        return ((labels[:, 1:] if is_unshifted else labels) != IGNORE_INDEX).sum()
    rows = inputs.get(getattr(model, "main_input_name", "input_ids"), labels)
    return find_batch_size(inputs if rows is None else rows) or 1


def sums_its_loss(model: Any) -> bool:
    return _is_ctc(model) and model.config.ctc_loss_reduction == "sum"


def _is_ctc(model: Any) -> bool:
    return any(kind.__name__.endswith("ForCTC") for kind in type(base_of(model)).__mro__)


@contextmanager
def on_its_own(trainer: Any) -> Iterator[None]:
    """Make the Trainer's loss that of this one batch, whatever size the other ranks' have."""
    with ExitStack() as stack:
        stack.enter_context(swapped(trainer, current_gradient_accumulation_steps=1))
        if trainer.args.world_size > 1:
            stack.enter_context(swapped(trainer.args, average_tokens_across_devices=False))
            gather = of_any_size(trainer.accelerator.gather)  # TRL gathers a value for each sample
            stack.enter_context(swapped(trainer.accelerator, gather=gather))
        yield


class WeightedSteps:
    """A `training_step` whose gradients add up to those of one batch with the step's samples.

    Some models divide their summed loss by the `num_items_in_batch` of the whole step. Others
    accept that argument and return a mean anyway, and nothing tells the two apart. So a model is
    given only this batch's share of that number. Both kinds then return the batch's mean, which
    is multiplied by the same share.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._training_step: Callable[..., Tensor] = trainer.training_step
        self._shares: Iterator[Tensor] = iter(())
        # A step's targets are counted over `processes`, of which `copies` hold the same ones.
        self._processes = self._copies = 1
        if trainer.args.average_tokens_across_devices:
            self._processes, self._copies = trainer.args.world_size, parallel_size(trainer, "tp")
            if Version(transformers.__version__).major < 5:  # it overlooks DeepSpeed's copies
                self._copies = getattr(trainer.accelerator.parallelism_config, "tp_size", 1)

    def begin(self, batches: list[Any]) -> None:
        """Count the targets in the batches of one optimizer step."""
        trainer, device = self._trainer, self._trainer.args.device
        counts = torch.stack(
            [torch.as_tensor(trainer.count_targets(batch), device=device) for batch in batches]
        ).float()
        total = counts.sum()
        if self._processes > 1:
            total = trainer.accelerator.gather(total).sum()
        self._shares = iter(torch.where(counts > 0, counts / total, 0))

    def __call__(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        trainer, compute_loss = self._trainer, self._trainer.compute_loss
        if not inputs:  # a filler from `Training`
            return torch.zeros((), device=trainer.args.device)
        share = next(self._shares)
        if num_items_in_batch is not None:
            own_items = num_items_in_batch * share * self._copies
            num_items_in_batch = torch.where(own_items > 0, own_items, 1)

        def weighted_loss(*args: Any, **kwargs: Any) -> Any:
            # The ranks' gradients are averaged, and should be added.
            loss, weight = compute_loss(*args, **kwargs), share * self._processes
            if isinstance(loss, tuple):
                return _weighed(loss[0], weight), *loss[1:]
            return _weighed(loss, weight)

        with on_its_own(trainer), swapped(trainer, compute_loss=weighted_loss):
            return self._training_step(model, inputs, num_items_in_batch)


def _weighed(loss: Tensor, weight: Tensor) -> Tensor:
    return torch.where(weight > 0, loss, 0) * weight  # the mean of no targets is NaN
