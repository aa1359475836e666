"""Making a wrapped model synchronise its gradients once a step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

from torch import nn
from torch.nn.parallel import DistributedDataParallel

# It is open during a step, and gives a function that is told if the next micro-batch is the last.
Switch: TypeAlias = Callable[[], AbstractContextManager[Callable[[bool], None]]]

_OPEN_STEPS = "_omniloader_open_steps"


def refuse_data_parallel(model: Any) -> None:
    if any(isinstance(module, nn.DataParallel) for module in _modules(model)):
        raise ValueError(
            "nn.DataParallel cuts each batch again and averages the parts' losses, so the step's "
            "weights would be wrong; start one process for each GPU with torchrun, or show this "
            "one a single GPU with CUDA_VISIBLE_DEVICES"
        )


def sync_switches(model: Any) -> tuple[Switch, ...]:
    """Return what does the work of `no_sync` for `model`, where a step should use that."""
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    modules: list[Any]
    if isinstance(model, DistributedDataParallel):
        # A static graph fails if its first backward pass does not synchronise.
        modules, flag = [] if model.static_graph else [model], "require_backward_grad_sync"
    else:
        flag = "_sync_gradients"
        modules = [module for module in _modules(model) if flag in vars(module)]
        # FSDP would hold whole gradients. But with CPU offload, FSDP1 adds them up in no other way.
        modules = modules if any(each.cpu_offload.offload_params for each in modules) else []
    return tuple(partial(syncing, each, partial(setattr, each, flag)) for each in modules)


@contextmanager
def syncing(owner: Any, set_sync: Callable[[bool], None]) -> Iterator[Callable[[bool], None]]:
    """A `Switch` that calls `set_sync` with whether any of the open steps of `owner` is ending.

    `no_sync` restores what it found, so two steps that are looped over side by side would leave it
    on for good.
    """
    steps, this = vars(owner).setdefault(_OPEN_STEPS, {}), object()

    def before(is_last: bool) -> None:
        steps[this] = is_last
        set_sync(any(steps.values()))

    try:
        yield before
    finally:
        before(True)
        del steps[this]


@contextmanager
def around(context: Callable[[], AbstractContextManager[Any]]) -> Iterator[Callable[[bool], None]]:
    """A `Switch` that enters `context()` anew for each micro-batch but the last."""

    def before(is_last: bool) -> None:
        stack.close()
        if not is_last:
            stack.enter_context(context())

    with ExitStack() as stack:
        yield before


def _modules(model: Any) -> list[Any]:
    return list(model.modules()) if isinstance(model, nn.Module) else []
