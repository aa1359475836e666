"""Checking that a transformers model gives a sample the same result in a batch as alone.

The checks only call the model, so they import no framework. They change neither the model nor the
random generators. If the model is sharded, every process must run them.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from omniloader._tensors import LABEL_KEYS
from omniloader.collate import PackedCollator
from omniloader.collate.default import DefaultCollator

Collator = Callable[[list[Any]], Any]

_FIRST_LENGTH, _SECOND_LENGTH = 7, 5
_WIDEST_WINDOW = 512  # beyond this, a sample that outgrows the window costs too much to run
# Differences count as a fraction of what the first sample changes when the model does see it.
_SHIFT_LIMIT, _LEAK_LIMIT, _LEAK_LIMIT_IF_NOISY = 0.25, 1e-6, 0.15
# Differences count as a fraction of the outputs' size.
_PADDING_LIMIT, _PADDING_LIMIT_IF_NOISY = 0.01, 0.1
_PAD = "do not pack this model: use Budget, or TokenBudgetBatchSampler with DynamicCollator"


def check_model(model: Any, collator: Any) -> None:
    """Run `check_packing` if `model` is a transformers model and `collator` packs tokens."""
    if not packs_tokens(collator):
        return
    if not (isinstance(model, nn.DataParallel) or hasattr(_unwrapped(model), "can_generate")):
        return
    try:
        fault = packing_fault(model, collator)
    except Exception as error:  # the model may need more than tokens
        warnings.warn(f"could not check that packed samples stay apart ({error!r})", stacklevel=3)
        return
    if fault:
        raise ValueError(fault)


def check_packing(model: Any, collator: Collator) -> None:
    """Raise an error if the samples that `collator` packs together affect each other in `model`.

    It runs small samples packed and apart, and compares the outputs. It changes neither the model
    nor the random generators. If the model is sharded, call it on every process.

    Args:
        model: A transformers model.
        collator: A `PackedCollator`, or another collator that joins samples with `input_ids`
            into one row.

    Raises:
        ValueError: A sample's result in a pack is not its own. The message says what to do.
    """
    if fault := packing_fault(model, collator):
        raise ValueError(fault)


def packs_tokens(collator: Any) -> bool:
    """Say whether `collator` is known to join the samples' `input_ids` into one row."""
    if isinstance(collator, PackedCollator):
        return collator.key == "input_ids"
    if isinstance(collator, DefaultCollator):
        return collator.packed
    is_trls = getattr(collator, "padding_free", False)
    return is_trls or "DataCollatorWithFlattening" in _class_names(collator)


def is_causal(model: Any) -> bool:
    """Say whether `model` is a language model that predicts each token from those before it."""
    can_generate = hasattr(model, "can_generate") and model.can_generate()
    return can_generate and not model.config.is_encoder_decoder


def packing_fault(model: Any, collator: Collator) -> str | None:
    """Return what is wrong with `model` on the collator's packs, and the remedy, if anything is."""
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        return (
            "nn.DataParallel cuts the boundaries of a pack in half. Launch a process for each GPU "
            "with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES"
        )
    model = _unwrapped(model)
    window = _window(model.config.get_text_config())
    if fault := _setup_fault(model, collator, window):
        return fault
    if isinstance(collator, PackedCollator):
        collator = copy.copy(collator)  # the small samples have nothing but their tokens
        collator.pad_to, collator.rules, collator.loss_masks = None, {}, ()
    with _evaluating(model):
        fault = _pack_fault(model, collator, _SECOND_LENGTH)
        if not fault and window and window <= _WIDEST_WINDOW:
            most = getattr(model.config.get_text_config(), "max_position_embeddings", 4 * window)
            if 2 * window + 2 * _FIRST_LENGTH <= most:
                fault = _pack_fault(model, collator, 2 * window)
    return fault


def padding_fault(model: Any, collator: Collator, samples: Sequence[Any]) -> str | None:
    """Return how padding changes the model's results, and the remedy, if it does.

    It runs the shortest of `samples` alone, and then padded beside the longest.
    """
    model = _unwrapped(model)
    main = model.main_input_name
    singles = [_unpadded(collator([sample])) for sample in samples]
    sizes = [single[main].numel() for single in singles]
    short, long = sizes.index(min(sizes)), sizes.index(max(sizes))
    batch = collator([samples[short], samples[long]])
    if batch[main][0].numel() == sizes[short]:
        return None
    with _evaluating(model):
        alone, rows = _output(model, singles[short])[0], _output(model, batch)
    # The sample's own outputs are at one end of its row, since the padding is at the other.
    ends = (
        rows[0][tuple(slice(size) if at_start else slice(-size, None) for size in alone.shape)]
        for at_start in (True, False)
    )
    change = min(_size(end - alone) for end in ends) / max(_size(alone), _size(rows[1]))
    # Accelerate keeps the plain forward under this name when it adds mixed precision.
    is_noisy = model.dtype != torch.float32 or hasattr(model, "_original_forward")
    if change <= (_PADDING_LIMIT_IF_NOISY if is_noisy else _PADDING_LIMIT):
        return None
    fault = f"padding changes the outputs of {_name(model)} by {change:.0%}"
    return f"{fault}, so a sample's result depends on its batch. {_padding_remedy(model, batch)}"


def _padding_remedy(model: Any, batch: Mapping[str, Any]) -> str:
    mask, wanted = batch.get("attention_mask"), model.config.get_text_config().pad_token_id
    if "input_ids" in batch and mask is None:
        return "Give the batch an attention_mask"
    if "input_ids" in batch and (fills := batch["input_ids"][mask == 0]).numel():
        if wanted is not None and fills[0] != wanted:
            return f"Pad with the model's pad_token_id, {wanted}, and not with {int(fills[0])}"
        if not mask[0, 0]:
            return "Pad on the right, or give the batch position_ids"
    return "To get each sample's own result, use batches of one sample, or of equal lengths"


def _setup_fault(model: Any, collator: Any, window: int | None) -> str | None:
    """Return the faults that small samples would not show in the outputs."""
    name, causal = _name(model), getattr(collator, "causal", None)
    if model.config.is_encoder_decoder:
        return f"{name} has an encoder and a decoder, but a pack has one set of boundaries; {_PAD}"
    if causal is False and is_causal(model):
        return f"{name} would learn each sample's first label from the one before; set causal=True"
    if causal and name.endswith(("ForTokenClassification", "ForMaskedLM")):
        return f"{name} does not predict the next token, so its packs need causal=False"
    longest = getattr(collator, "pad_to", None) or math.inf
    if window and longest > window and getattr(collator, "block_mask", False):
        return (
            f"a block mask replaces the sliding window of {name}, which is {window} tokens. "
            "Leave block_mask out, and call use_packed_attention(model)"
        )
    return None


def _pack_fault(model: Any, collator: Collator, length: int) -> str | None:
    name = _name(model)
    first, other, second = _samples(model.config.get_text_config(), length)
    packs = [collator([{"input_ids": ids} for ids in (each, second)]) for each in (first, other)]
    if len(packs[0]["input_ids"]) != 1:
        return f"{collator!r} does not pack: it puts each sample in its own row"
    if hasattr(collator, "padding_free"):  # TRL's trainer switches the cache off itself
        packs = [pack | {"use_cache": False} for pack in packs]

    apart = _output(model, {"input_ids": torch.tensor([second])})
    if apart.ndim != 3 or apart.shape[1] != length:
        return f"{name} reads a whole row as one sample, so {_PAD}"
    joined = _output(model, {"input_ids": torch.tensor([first + second])})[:, _FIRST_LENGTH:]
    row = packs[0]["input_ids"][0].tolist()
    start = next((i for i in range(len(row)) if row[i : i + length] == second), _FIRST_LENGTH)
    try:
        packed, repacked = (_output(model, pack)[:, start : start + length] for pack in packs)
    except (RuntimeError, ValueError) as error:
        remedy = "Try block_mask=model.dtype. " if "dtype" in str(error) else ""
        return f"{name} fails on a pack ({error}). {remedy}If it must fail, {_PAD}"

    effect = (joined - apart).norm() + 1e-3 * apart.norm()
    # Experts get batches whose sizes depend on every token, so they round differently each time.
    has_experts = any("expert" in key or "moe" in key for key, _ in model.named_parameters())
    is_exact = model.dtype == torch.float32 and apart.is_cpu and not has_experts
    if (packed - repacked).norm() > effect * (_LEAK_LIMIT if is_exact else _LEAK_LIMIT_IF_NOISY):
        return (
            f"in {name}, the samples of a pack see each other. Try use_packed_attention(model), "
            "PackedCollator(block_mask=True), or PackedCollator(seq_idx=True) for a model with "
            f"convolutional or state-space layers. If none passes, {_PAD}"
        )
    if (packed - apart).norm() > effect * _SHIFT_LIMIT:
        return (
            f"{name} gives a sample other outputs in a pack than alone, so it probably numbers its "
            "positions differently. Try use_packed_attention(model), or set "
            f"PackedCollator(position_start=...) to its first position. If neither passes, {_PAD}"
        )
    return None


def _samples(config: Any, length: int) -> list[list[int]]:
    """Return two first samples and a second, from the middle of the vocabulary."""
    generator = torch.Generator().manual_seed(0)
    low, high = config.vocab_size // 4, config.vocab_size - config.vocab_size // 4
    lengths = (_FIRST_LENGTH, _FIRST_LENGTH, length)
    samples = [torch.randint(low, high, (n,), generator=generator).tolist() for n in lengths]
    if (masked := getattr(config, "mask_token_id", None)) is not None:
        samples[0][1:] = [masked] * (_FIRST_LENGTH - 1)  # ESM scales a row by its share of these
    return samples


def _window(config: Any) -> int | None:
    """Return how far the model's local layers see, if it has any."""
    layers = getattr(config, "layer_types", None)
    if layers and not {"sliding_attention", "chunked_attention"} & {*layers}:
        return None
    return getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)


def _unpadded(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a batch of one sample without the padding that a regime may have given it."""
    mask = batch.get("attention_mask")
    if mask is None or mask.ndim != 2:
        return batch
    return {
        key: value[:, mask[0] != 0]
        if getattr(value, "shape", ())[:2] == mask.shape
        and not key.startswith(("decoder", "label"))
        else value
        for key, value in batch.items()
    }


def _output(model: Any, batch: Mapping[str, Any]) -> Tensor:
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
    return next(each for each in output if each.ndim > 1).float()  # type: ignore[no-any-return]


def _size(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _unwrapped(model: Any) -> Any:
    """Take off DDP and `torch.compile`. FSDP stays on, since it gathers the weights."""
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = getattr(model, "_orig_mod", None) or model.module
    return model


def _class_names(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]


def _name(model: nn.Module) -> str:
    inner = (module for module in model.modules() if "PreTrainedModel" in _class_names(module))
    return type(next(inner, model)).__name__


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    # Layers that were compiled in place would be compiled again for each small sample.
    stance = getattr(torch.compiler, "set_stance", nullcontext)
    model.eval()
    try:
        with torch.no_grad(), stance("force_eager"):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
