"""Running a transformers model for a check, without changing it or importing its framework."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from omniloader._tensors import LABEL_KEYS

Collator = Callable[[list[Any]], Any]


def first_output(model: Any, batch: Mapping[str, Any]) -> Tensor:
    """Return the model's first output, such as its logits."""
    # An encoder-decoder makes its decoder's input from the labels.
    unread = () if model.config.is_encoder_decoder else (*LABEL_KEYS, "start_positions")
    inputs = {
        key: value.to(model.device) if isinstance(value, Tensor) else value
        for key, value in batch.items()
        if key not in unread
    }
    output = model(**inputs)
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    return next(each for each in output if each.ndim > 1).float()


def unwrapped(model: Any) -> Any:
    """Take off DDP and `torch.compile`. FSDP stays on, since it gathers the weights."""
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = getattr(model, "_orig_mod", None) or model.module
    return model


def class_names(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]


def name_of(model: nn.Module) -> str:
    inner = (module for module in model.modules() if "PreTrainedModel" in class_names(module))
    return type(next(inner, model)).__name__


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    # Layers that were compiled in place would be compiled again for each small sample.
    stance = getattr(torch.compiler, "set_stance", nullcontext)
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng([]), stance("force_eager"):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
