"""Checking that a model keeps the samples of a pack apart."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel, send_to_device
from torch import Tensor
from transformers import DataCollatorWithFlattening

from omniloader._tensors import LABEL_KEYS
from omniloader.collate import PackedCollator

_FIRST_LENGTH, _SECOND_LENGTH = 7, 5
# Differences count as a fraction of what the first sample changes when the model does see it.
_SHIFT_LIMIT, _LEAK_LIMIT, _LEAK_LIMIT_IF_NOISY = 0.25, 1e-6, 0.15
_REMEDY = (
    "Try PackedCollator(block_mask=True), or PackedCollator(seq_idx=True) for a model with "
    "convolutional or state-space layers. If neither passes, do not pack this model: use "
    "TokenBudgetBatchSampler with DynamicCollator"
)


def check_packing(model: Any, collator: Callable[[list[Any]], Any]) -> None:
    """Raise an error if the samples that `collator` packs together affect each other in `model`.

    It runs two tiny samples packed and apart, and compares the logits. It changes neither the
    model nor the random generators. If the model is sharded, call it on every process.

    Args:
        model: A transformers causal language model.
        collator: A `PackedCollator`, or another collator that joins samples with `input_ids`
            into one row.

    Raises:
        ValueError: The samples affect each other. The message says what to try instead.
    """
    if fault := packing_fault(model, collator):
        raise ValueError(fault)


def packing_fault(model: Any, collator: Callable[[list[Any]], Any]) -> str | None:
    """Return what is wrong with `model` on the collator's packs, and the remedy, if anything is."""
    core = extract_model_from_parallel(model, keep_torch_compile=False)
    if isinstance(collator, PackedCollator):
        collator = copy.copy(collator)  # the tiny samples have nothing but their tokens
        collator.pad_to, collator.rules, collator.loss_masks = None, {}, ()
    first, other, second = _samples(core.config.get_text_config().vocab_size)
    start = _FIRST_LENGTH + -_FIRST_LENGTH % getattr(collator, "multiple_of", 1)

    def logits(batch: Any, start: int) -> Tensor:
        inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
        if len(inputs["input_ids"]) != 1:
            raise ValueError(f"{collator!r} does not pack: it puts each sample in its own row")
        output = model(**send_to_device(inputs, core.device))
        rows = output["logits"] if isinstance(output, dict) else output[0]
        return rows[0, start : start + _SECOND_LENGTH].float()

    def collated(*samples: list[int]) -> Any:
        batch = collator([{"input_ids": sample} for sample in samples])
        # TRL's trainer switches the cache off, and so its collator does not.
        return batch | {"use_cache": False} if hasattr(collator, "padding_free") else batch

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            packed = logits(collated(first, second), start)
            repacked = logits(collated(other, second), start)
            apart = logits({"input_ids": torch.tensor([second])}, 0)
            joined = logits({"input_ids": torch.tensor([first + second])}, _FIRST_LENGTH)
    finally:
        for module, mode in modes.items():
            module.training = mode

    effect = (joined - apart).norm() + 1e-3 * apart.norm()
    # Experts get batches whose sizes depend on every token, so they round differently each time.
    has_experts = any("expert" in name or "moe" in name for name, _ in core.named_parameters())
    is_exact = core.dtype == torch.float32 and apart.is_cpu and not has_experts
    name = type(core).__name__
    if (packed - repacked).norm() > effect * (_LEAK_LIMIT if is_exact else _LEAK_LIMIT_IF_NOISY):
        return f"in {name}, the samples of a pack see each other. {_REMEDY}"
    if (packed - apart).norm() > effect * _SHIFT_LIMIT:
        return (
            f"{name} gives a sample other logits in a pack than alone, so it probably numbers its "
            "positions differently. Set PackedCollator(position_start=...) to the model's first "
            "position, or use TokenBudgetBatchSampler with DynamicCollator"
        )
    return None


def packs_tokens(collator: Any) -> bool:
    """Say whether `collator` is known to join the samples' `input_ids` into one row."""
    if isinstance(collator, PackedCollator):
        return collator.key == "input_ids"
    is_trls = getattr(collator, "padding_free", False)
    return is_trls or isinstance(collator, DataCollatorWithFlattening)


def is_causal(model: Any) -> bool:
    """Say whether `model` is a language model that predicts each token from those before it."""
    can_generate = hasattr(model, "can_generate") and model.can_generate()
    return can_generate and not model.config.is_encoder_decoder


def _samples(vocab_size: int) -> list[list[int]]:
    """Return three samples from the middle of the vocabulary, away from the special tokens."""
    generator = torch.Generator().manual_seed(0)
    lengths = (_FIRST_LENGTH, _FIRST_LENGTH, _SECOND_LENGTH)
    low, high = vocab_size // 4, vocab_size - vocab_size // 4
    return [torch.randint(low, high, (n,), generator=generator).tolist() for n in lengths]
