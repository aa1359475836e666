"""The Trainer on several processes: which share a batch, and how they stay in step."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from omniloader.integrations._ranks import Ranks


def parallel_size(trainer: Any, kind: str) -> int:
    """Return the size of tensor (`"tp"`), context (`"cp"`) or sequence (`"sp"`) parallelism."""
    size = getattr(trainer.accelerator.parallelism_config, f"{kind}_size", 1)
    return max(size, trainer.get_tp_size() or 1) if kind == "tp" else size


def ranks_of(trainer: Any) -> Ranks:
    """Return the data-parallel ranks. Neighbouring processes share one copy of the model."""
    if parallel_size(trainer, "sp") > 1:
        raise ValueError(
            "DeepSpeed's sequence parallelism regroups the batches itself, so it cannot be "
            "used with omniloader's; set sp_size=1, or use the plain Trainer"
        )
    peers = parallel_size(trainer, "tp") * parallel_size(trainer, "cp")
    return Ranks(trainer.args.world_size // peers, trainer.args.process_index // peers, peers)


def undo_evaluation_setup(trainer: Any) -> None:
    """Let the Trainer wrap a model for training on several ranks after it has evaluated it.

    Accelerate marks a model that it has prepared for evaluation, and then does not wrap it in DDP.
    Each rank would train its own copy, and nothing would say so.
    """
    model = trainer.model_wrapped
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if trainer.args.world_size == 1 or is_sharded:
        return
    is_wrapped = any(isinstance(each, DistributedDataParallel) for each in model.modules())
    if not is_wrapped and getattr(model, "_is_accelerate_prepared", False):
        trainer.model_wrapped = trainer.model
        trainer.model._is_accelerate_prepared = False


def gather_rows(gather: Callable[[Tensor], Tensor], own: Tensor) -> list[Tensor]:
    """Return every process's rows. `gather` is Accelerate's, which needs equal shapes."""
    sizes = gather(torch.tensor([len(own)], device=own.device)).tolist()
    padded = torch.cat([own.detach(), own.new_zeros(max(sizes) - len(own), *own.shape[1:])])
    parts = gather(padded).chunk(len(sizes))
    return [part[:size] for part, size in zip(parts, sizes, strict=True)]


def of_any_size(gather: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    """Return a `gather` that also works when the processes' batch sizes differ."""

    def gather_one(own: Tensor) -> Tensor:
        return torch.cat(gather_rows(gather, own)) if own.ndim else gather(own)

    return lambda tensors: recursively_apply(gather_one, tensors, error_on_other_type=True)
