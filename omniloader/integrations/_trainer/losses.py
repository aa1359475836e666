"""What a batch's loss is a mean of."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from omniloader._tensors import IGNORE_INDEX, is_label
from omniloader.attention import is_causal
from omniloader.integrations._trainer.inputs import base_of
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


@contextmanager
def on_its_own(trainer: Any) -> Iterator[None]:
    """Make the Trainer's loss that of this one batch, whatever size the other ranks' have."""
    gather = of_any_size(trainer.accelerator.gather, trainer.args.world_size)
    with (
        swapped(trainer.args, average_tokens_across_devices=False),
        swapped(trainer.accelerator, gather=gather),  # TRL gathers a value for each sample
    ):
        yield


def num_items(trainer: Any, batch: Any) -> Tensor | None:
    """Return the `num_items_in_batch` under which a loss is the mean of this batch alone.

    Some models divide their summed loss by that argument. Others accept it and return a mean
    anyway, and nothing tells the two apart. Given the batch's own count, both return its mean.
    """
    device = trainer.args.device
    if trainer._get_num_items_in_batch([batch], device) is None:
        return None
    labels = batch["labels"]
    count = labels.numel() if labels.is_floating_point() else count_targets(trainer.model, batch)
    return torch.full((), max(int(count), 1) / parallel_size(trainer, "cp"), device=device)


def _is_ctc(model: Any) -> bool:
    return any(kind.__name__.endswith("ForCTC") for kind in type(base_of(model)).__mro__)
