"""Checking that a transformers model gives a sample the same result in a pack as alone."""

import copy
import math
import warnings
from typing import Any

import torch
from torch import nn

from omniloader.attention._running import (
    Collator,
    class_names,
    evaluating,
    first_output,
    name_of,
    unwrapped,
)
from omniloader.collate import PackedCollator
from omniloader.collate.default import DefaultCollator

_FIRST_LENGTH, _SECOND_LENGTH = 7, 5
_WIDEST_WINDOW = 512  # beyond this, a sample that outgrows the window costs too much to run
# Differences count as a fraction of what the first sample changes when the model does see it.
_SHIFT_LIMIT, _LEAK_LIMIT, _LEAK_LIMIT_IF_NOISY = 0.25, 1e-6, 0.15
_PAD = "do not pack this model: use Budget, or TokenBudgetBatchSampler with DynamicCollator"


def check_model(model: Any, collator: Any) -> None:
    """Run `check_packing` if `model` is a transformers model and `collator` packs tokens."""
    if not packs_tokens(collator):
        return
    if not (isinstance(model, nn.DataParallel) or hasattr(unwrapped(model), "can_generate")):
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
    return is_trls or "DataCollatorWithFlattening" in class_names(collator)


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
    model = unwrapped(model)
    window = _window(model.config.get_text_config())
    if fault := _setup_fault(model, collator, window):
        return fault
    if isinstance(collator, PackedCollator):
        collator = copy.copy(collator)  # the small samples have nothing but their tokens
        collator.pad_to, collator.rules, collator.loss_masks = None, {}, ()
    with evaluating(model):
        fault = _pack_fault(model, collator, _SECOND_LENGTH)
        if not fault and window and window <= _WIDEST_WINDOW:
            most = getattr(model.config.get_text_config(), "max_position_embeddings", 4 * window)
            if 2 * window + 2 * _FIRST_LENGTH <= most:
                fault = _pack_fault(model, collator, 2 * window)
    return fault


def _setup_fault(model: Any, collator: Any, window: int | None) -> str | None:
    """Return the faults that small samples would not show in the outputs."""
    name, causal = name_of(model), getattr(collator, "causal", None)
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
    name = name_of(model)
    first, other, second = _samples(model.config.get_text_config(), length)
    packs = [collator([{"input_ids": ids} for ids in (each, second)]) for each in (first, other)]
    if len(packs[0]["input_ids"]) != 1:
        return f"{collator!r} does not pack: it puts each sample in its own row"
    if hasattr(collator, "padding_free"):  # TRL's trainer switches the cache off itself
        packs = [pack | {"use_cache": False} for pack in packs]

    apart = first_output(model, {"input_ids": torch.tensor([second])})
    if apart.ndim != 3 or apart.shape[1] != length:
        return f"{name} reads a whole row as one sample, so {_PAD}"
    joined = first_output(model, {"input_ids": torch.tensor([first + second])})[:, _FIRST_LENGTH:]
    row = packs[0]["input_ids"][0].tolist()
    start = next((i for i in range(len(row)) if row[i : i + length] == second), _FIRST_LENGTH)
    try:
        packed, repacked = (first_output(model, pack)[:, start : start + length] for pack in packs)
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
