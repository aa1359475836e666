"""Checking that a transformers model gives a sample the same result in a pack as alone."""

import copy
import inspect
import math
import warnings
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from omniloader.attention._running import (
    Collator,
    Run,
    class_names,
    first_output,
    is_causal,
    keeps_apart,
    models_in,
    name_of,
    random_tokens,
    trial,
    unwrapped,
)
from omniloader.collate import PackedCollator
from omniloader.collate.default import DefaultCollator

_FIRST_LENGTH, _SECOND_LENGTH = 8, 5  # their sum is a prime, which no model has as a size
_WIDEST_WINDOW = 512  # beyond this, a sample that outgrows the window costs too much to run
_SHIFT_LIMIT = 0.25  # as a share of what the first sample changes when the model does see it
_PAD = "do not pack this model: use Budget, or unpad(model) with padded batches"


def check_model(model: Any, collator: Any) -> None:
    """Run `check_packing` if `collator` packs tokens and `model` holds a transformers model."""
    if not packs_tokens(collator) or not isinstance(model, nn.Module):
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
    nor the random generators. If the model is sharded, call it on every process. If its weights
    are not loaded yet, the check is made in its first forward pass.

    Args:
        model: A transformers model, or a module that holds one.
        collator: A `PackedCollator`, or another collator that joins samples with `input_ids`
            into one row.

    Raises:
        ValueError: A sample's result in a pack is not its own. The message says what to do.
    """
    if not any(models_in(model)):
        raise TypeError(f"check_packing found no transformers model in {type(model).__name__}")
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


def packing_fault(module: Any, collator: Collator) -> str | None:
    """Return what is wrong with `module` on the collator's packs, and the remedy, if anything."""
    if any(isinstance(each, nn.DataParallel) for each in module.modules()):
        return (
            "nn.DataParallel cuts the boundaries of a pack in half. Launch a process for each GPU "
            "with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES"
        )
    found = [each for each in models_in(module) if each[0].main_input_name == "input_ids"]
    # A frozen model beside a trained one, such as a reward model, may get other batches.
    trained = [each for each in found if any(w.requires_grad for w in each[0].parameters())]
    for model, can_run in trained or found:
        if fault := _setup_fault(model, collator):
            return fault
        outer, is_loaded = unwrapped(module), not any(w.is_meta for w in model.parameters())
        if is_loaded and hasattr(outer, "can_generate"):  # PEFT and FSDP stand in for their model
            model, can_run = outer, True
        if not can_run:
            _CheckInFirstForward(model, collator)
        elif fault := _running_fault(model, collator):
            return fault
    return None


class _CheckInFirstForward:
    def __init__(self, model: Any, collator: Collator) -> None:
        self.model, self.collator = model, collator
        self.hook = model.base_model.register_forward_pre_hook(self)

    def __call__(self, *_: Any) -> None:
        self.hook.remove()
        if fault := torch.compiler.disable(_running_fault)(self.model, self.collator, True):
            raise ValueError(fault)


def _setup_fault(model: Any, collator: Any) -> str | None:
    """Return the faults that small samples would not show in the outputs."""
    name, causal = name_of(model), getattr(collator, "causal", None)
    if model.config.is_encoder_decoder:
        return f"{name} has an encoder and a decoder, but a pack has one set of boundaries; {_PAD}"
    if causal is False and is_causal(model):
        return f"{name} would learn each sample's first label from the one before; set causal=True"
    if causal and name.endswith(("ForTokenClassification", "ForMaskedLM")):
        return f"{name} does not predict the next token, so its packs need causal=False"
    config = model.config.get_text_config()
    longest, window = getattr(collator, "pad_to", None) or math.inf, _window(config)
    if getattr(config, "attn_temperature_tuning", False) and longest >= config.floor_scale:
        return (
            f"{name} scales its attention by a token's place in the row, from {config.floor_scale} "
            "on. Keep its packs shorter than that with PackedCollator(pad_to=...), or use Budget"
        )
    if window and longest > window and getattr(collator, "block_mask", False):
        return (
            f"a block mask replaces the sliding window of {name}, which is {window} tokens. "
            "Leave block_mask out, and call use_packed_attention(model)"
        )
    return None


def _running_fault(model: Any, collator: Collator, within_forward: bool = False) -> str | None:
    if isinstance(collator, PackedCollator):
        collator = copy.copy(collator)  # the small samples have nothing but their tokens
        collator.pad_to, collator.rules, collator.loss_masks = None, {}, ()
    config, lengths = model.config.get_text_config(), [_SECOND_LENGTH]
    if (window := _window(config)) and window <= _WIDEST_WINDOW:
        most = getattr(config, "max_position_embeddings", math.inf)
        lengths += [2 * window] * (2 * window + 2 * _FIRST_LENGTH <= most)
    with trial(model, within_forward) as run, _SquareFinder() as finder:
        # All passes are made whatever they show, since the ranks of a sharded model wait for each.
        faults = [_pack_fault(model, run, collator, length, finder) for length in lengths]
    if finder.found and not any(faults):
        is_ours = "packed" in config._attn_implementation
        remedy = "Keep its packs short" if is_ours else "Call use_packed_attention(model)"
        warnings.warn(
            f"{name_of(model)} keeps packed samples apart, but its attention costs T * T on a "
            f"pack of T tokens, which can be slower than padding. {remedy}, or use Budget",
            stacklevel=1,
        )
    return next(filter(None, faults), None)


class _SquareFinder(TorchFunctionMode):
    """Notes whether a tensor is made with a cell for each pair of `size` tokens."""

    size, found = -1, False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.found |= torch.is_tensor(result) and result.shape[-2:] == (self.size, self.size)
        return result


def _pack_fault(
    model: Any, run: Run, collator: Collator, length: int, finder: _SquareFinder
) -> str | None:
    name, output = name_of(model), partial(first_output, run)
    first, other, second = _samples(model, length)
    packs = [collator([each, second]) for each in (first, other)]
    if len(packs[0]["input_ids"]) != 1:
        return f"{collator!r} does not pack: it puts each sample in its own row"
    if hasattr(collator, "padding_free"):  # TRL's trainer switches the cache off itself
        packs = [pack | {"use_cache": False} for pack in packs]

    tokens, row = second["input_ids"], packs[0]["input_ids"][0].tolist()
    apart = output({key: torch.tensor([second[key]]) for key in second})
    if apart.ndim != 3 or apart.shape[1] != length:
        return f"{name} reads a whole row as one sample, so {_PAD}"
    joined = output({key: torch.tensor([first[key] + second[key]]) for key in second})[:, -length:]
    start = next((i for i in range(len(row)) if row[i : i + length] == tokens), _FIRST_LENGTH)
    finder.size = len(row) if length == _SECOND_LENGTH else -1
    try:
        packed, repacked = (output(pack)[:, start : start + length] for pack in packs)
    except (RuntimeError, ValueError) as error:
        remedy = "Try block_mask=model.dtype. " if "dtype" in str(error) else ""
        return f"{name} fails on a pack ({error}). {remedy}If it must fail, {_PAD}"
    finder.size = -1

    effect = (joined - apart).norm() + 1e-3 * apart.norm()
    if not keeps_apart(model, (packed - repacked).norm(), effect, "seq_idx" in packs[0]):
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


def _samples(model: Any, length: int) -> list[dict[str, list[int]]]:
    """Return two first samples and a second."""
    config, lengths = model.config.get_text_config(), [_FIRST_LENGTH, _FIRST_LENGTH, length]
    rows = random_tokens(model, sum(lengths)).split(lengths)
    samples = [{"input_ids": row.tolist()} for row in rows]
    if (masked := getattr(config, "mask_token_id", None)) is not None:
        samples[0]["input_ids"][1:] = [masked] * (_FIRST_LENGTH - 1)  # ESM scales a row by these
    # Token types mark an image, whose tokens may see ahead. That needs no pixels.
    inner = next(models_in(model))[0]
    names = inspect.signature(type(inner).forward).parameters if config is not model.config else ()
    for key in {"token_type_ids", "mm_token_type_ids"}.intersection(names):
        for sample, length, image in zip(samples, lengths, (range(1, 7), (5, 6), ()), strict=True):
            sample[key] = [int(place in image) for place in range(length)]
    return samples


def _window(config: Any) -> int | None:
    """Return how far the model's local layers see, if it has any."""
    layers = getattr(config, "layer_types", None)
    if layers and not {"sliding_attention", "chunked_attention"} & {*layers}:
        return None
    return getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
