"""Checking that padding does not change a transformers model's results."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from omniloader.attention._running import (
    Collator,
    first_output,
    is_coarse,
    name_of,
    trial,
    unwrapped,
)

# Differences count as a fraction of the outputs' size.
_PADDING_LIMIT, _PADDING_LIMIT_IF_COARSE = 0.01, 0.1


def padding_fault(model: Any, collator: Collator, samples: Sequence[Any]) -> str | None:
    """Return how padding changes the model's results, and the remedy, if it does.

    It runs the shortest of `samples` alone, and then padded beside the longest.
    """
    model = unwrapped(model)
    main = model.main_input_name
    with torch.random.fork_rng([]):  # a collator may draw, as to mask tokens
        singles = [_unpadded(collator([sample])) for sample in samples]
        sizes = [single[main].numel() for single in singles]
        short, long = sizes.index(min(sizes)), sizes.index(max(sizes))
        batch = collator([samples[short], samples[long]])
    if batch[main][0].numel() == sizes[short]:
        return None
    single = dict(singles[short])
    if main == "input_ids" and "attention_mask" in batch:  # both runs need the same draw
        single[main] = batch[main][:1, batch["attention_mask"][0] != 0]
    needs_labels = model.config.is_encoder_decoder  # it makes its decoder's input from them
    with trial(model) as run:
        (alone, *_), rows = (first_output(run, each, needs_labels) for each in (single, batch))
    # The sample's own outputs are at one end of its row, since the padding is at the other.
    ends = (
        rows[0][tuple(slice(size) if at_start else slice(-size, None) for size in alone.shape)]
        for at_start in (True, False)
    )
    change = min(_size(end - alone) for end in ends) / max(_size(alone), _size(rows[1]))
    if change <= (_PADDING_LIMIT_IF_COARSE if is_coarse(model) else _PADDING_LIMIT):
        return None
    fault = f"padding changes the outputs of {name_of(model)} by {change:.0%}"
    return f"{fault}, so a sample's result depends on its batch. {_padding_remedy(model, batch)}"


def _padding_remedy(model: Any, batch: Mapping[str, Any]) -> str:
    mask: Any = batch.get("attention_mask")
    wanted = getattr(model.config.get_text_config(), "pad_token_id", None)
    if "input_ids" in batch and mask is None:
        return "Give the batch an attention_mask"
    if "input_ids" in batch and (fills := batch["input_ids"][mask == 0]).numel():
        if wanted is not None and fills[0] != wanted:
            return f"Pad with the model's pad_token_id, {wanted}, and not with {int(fills[0])}"
        if not mask[0, 0]:
            return "Pad on the right, or give the batch position_ids"
    return "To get each sample's own result, use batches of one sample, or of equal lengths"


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


def _size(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
