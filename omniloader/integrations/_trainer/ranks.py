"""The Trainer on several processes: which share a batch, and how they stay in step."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from omniloader._run.ranks import gather_from_ranks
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


def is_sharded(trainer: Any) -> bool:
    """Say whether the processes share the model's weights or gradients among them."""
    is_split = any(type(each).__name__ == "DTensor" for each in trainer.model.parameters())
    return is_split or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled


def is_unsynchronised(trainer: Any) -> bool:
    """Say whether each of several processes would train a copy of the model on its own."""
    if trainer.args.world_size == 1 or is_sharded(trainer):
        return False
    modules = trainer.model_wrapped.modules()
    return not any(isinstance(each, DistributedDataParallel) for each in modules)


def undo_evaluation_setup(trainer: Any) -> None:
    """Let the Trainer wrap a model in DDP, though Accelerate has marked it for evaluation."""
    if is_unsynchronised(trainer):
        trainer.model_wrapped = trainer.model
        trainer.model._is_accelerate_prepared = False


def of_any_size(gather: Callable[[Tensor], Tensor], processes: int) -> Callable[[Any], Any]:
    """Return Accelerate's `gather`, made to work when the processes' batch sizes differ."""

    def gather_one(own: Tensor) -> Tensor:
        if not own.ndim or processes == 1:
            return gather(own)
        sizes = gather_from_ranks(len(own), processes)
        padded = torch.cat([own.detach(), own.new_zeros(max(sizes) - len(own), *own.shape[1:])])
        parts = zip(gather(padded).chunk(processes), sizes, strict=True)
        return torch.cat([part[:size] for part, size in parts])

    return lambda tensors: recursively_apply(gather_one, tensors, error_on_other_type=True)
