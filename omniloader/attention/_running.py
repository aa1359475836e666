"""Running a transformers model for a check, without changing it or importing its framework."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from omniloader._tensors import LABEL_KEYS

Collator: TypeAlias = Callable[[list[Any]], Any]
Run: TypeAlias = Callable[[Mapping[str, Any]], Any]


@contextmanager
def trial(model: Any, within_forward: bool = False) -> Iterator[Run]:
    """Give a function that runs `model` on a batch, and leave all as it was afterwards."""
    device = next((each.device for each in model.parameters() if not each.is_meta), None)
    forward = model.forward if within_forward else model  # its hooks have then already run

    def run(batch: Mapping[str, Any]) -> Any:
        return forward(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()})

    modes = {module: module.training for module in model.modules()}
    # Layers that were compiled in place would be compiled again for each small sample.
    stance = getattr(torch.compiler, "set_stance", nullcontext)
    gpus = [device] if device and device.type == "cuda" else []
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus), stance("force_eager"):
            yield run
    finally:
        torch.clear_autocast_cache()  # weights that were cast without gradients would get none
        for module, mode in modes.items():
            module.training = mode
            if not within_forward and "FSDPModule" in class_names(module):
                module.reshard()  # the root would wait for a backward pass


def first_output(run: Run, batch: Mapping[str, Any], keep_labels: bool = False) -> Tensor:
    """Return the model's first output other than a loss, such as its logits."""
    unread = () if keep_labels else (*LABEL_KEYS, "start_positions")
    output = run({key: value for key, value in batch.items() if key not in unread})
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    return next(each for each in output if each.ndim > 1).float()


def random_tokens(model: Any, *shape: int) -> Tensor:
    """Return the same tokens on every rank, from the middle of the vocabulary."""
    size = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    return torch.randint(size // 4, size - size // 4, shape, generator=generator, device="cpu")


def unwrapped(model: Any) -> Any:
    """Take off DDP and `torch.compile`. FSDP stays on, since it gathers the weights."""
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = getattr(model, "_orig_mod", None) or model.module
    return model


def models_in(module: nn.Module, sharded: bool = False) -> Iterator[tuple[Any, bool]]:
    """Yield the outermost transformers models in `module`, and whether each can run by itself.

    One cannot before its weights are loaded, or if FSDP gathers them in a module around it.
    """
    names = class_names(module)
    if "PreTrainedModel" in names:
        yield module, not sharded and not any(each.is_meta for each in module.parameters())
        return
    for child in module.children():
        yield from models_in(child, sharded or bool({*names} & _SHARDED))


_SHARDED = {"FSDPModule", "FullyShardedDataParallel"}


def class_names(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]


def name_of(model: nn.Module) -> str:
    inner = next((each for each, _ in models_in(model)), model)
    return type(inner).__name__.removeprefix("FSDP")


def is_causal(model: Any) -> bool:
    """Say whether `model` is a language model that predicts each token from those before it."""
    can_generate = hasattr(model, "can_generate") and model.can_generate()
    return can_generate and not model.config.is_encoder_decoder


def is_coarse(model: Any) -> bool:
    """Say whether the model's products are rounded more coarsely than in float32."""
    # Accelerate keeps the plain forward under this name when it adds mixed precision.
    is_mixed = hasattr(model, "_original_forward") or torch.is_autocast_enabled(model.device.type)
    # Once the newer setting has been used, torch refuses to show the older one.
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    is_tf32 = precision == "tf32" if precision else torch.backends.cuda.matmul.allow_tf32
    is_tf32 = is_tf32 and model.device.type != "cpu"
    return is_mixed or is_tf32 or model.dtype not in (torch.float32, torch.float64)


def keeps_apart(model: Any, moved: Tensor, effect: Tensor, has_seq_idx: bool = False) -> bool:
    """Judge how far a change to one sample `moved` another's outputs, beside a real `effect`.

    Not one bit may change, except that experts get batches whose sizes depend on every token, and
    so round differently. A convolution's leak can be smaller than such rounding, or than one bit.
    """
    has_experts = any("expert" in key or "moe" in key for key, _ in model.named_parameters())
    convolutions = [each for each in model.get_decoder().modules() if isinstance(each, nn.Conv1d)]
    if (has_experts or is_coarse(model)) and convolutions and not has_seq_idx:
        return False
    return bool(moved <= effect * has_experts * (0.15 if is_coarse(model) else 1e-3))
