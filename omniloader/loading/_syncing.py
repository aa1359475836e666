"""Making a wrapped model synchronise its gradients once a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_OPEN_STEPS = "_omniloader_open_steps"


def refuse_data_parallel(model: Any) -> None:
    if any(isinstance(module, nn.DataParallel) for module in _modules(model)):
        raise ValueError(
            "nn.DataParallel cuts each batch again and averages the parts' losses, so the step's "
            "weights would be wrong; start one process for each GPU with torchrun, or show this "
            "one a single GPU with CUDA_VISIBLE_DEVICES"
        )


def sync_switches(model: Any) -> list[tuple[Any, str]]:
    """Return the modules and attributes that `no_sync` would switch, where a step should use it."""
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    if isinstance(model, DistributedDataParallel):
        # A static graph fails if its first backward pass does not synchronise.
        return [] if model.static_graph else [(model, "require_backward_grad_sync")]
    # FSDP would hold whole gradients. But with CPU offload, FSDP1 adds them up in no other way.
    shards = [module for module in _modules(model) if "_sync_gradients" in vars(module)]
    is_offloaded = any(module.cpu_offload.offload_params for module in shards)
    return [(module, "_sync_gradients") for module in shards if is_offloaded]


@contextmanager
def open_step(switches: list[tuple[Any, str]]) -> Iterator[Callable[[bool], None]]:
    """Give a function to call before each micro-batch, with whether that is the step's last.

    `no_sync` restores what it found, so two steps that are looped over side by side would leave it
    on for good. Here the model knows its open steps, and synchronises if any of them is ending.
    """
    notes = vars(switches[0][0]) if switches else {}
    steps, this = notes.setdefault(_OPEN_STEPS, {}), object()

    def before(is_last: bool) -> None:
        steps[this] = is_last
        for module, name in switches:
            setattr(module, name, any(steps.values()))

    try:
        yield before
    finally:
        before(True)
        del steps[this]


def _modules(model: Any) -> list[Any]:
    return list(model.modules()) if isinstance(model, nn.Module) else []
