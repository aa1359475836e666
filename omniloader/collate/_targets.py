"""Make a batch's targets. Padded and packed batches share this, so they have the same loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from omniloader._tensors import IGNORE_INDEX

LOSS_MASKS = ("completion_mask", "assistant_masks")


def targets(
    key: str, labels: Tensor, masks: Mapping[Any, Tensor], real: Tensor, first: Tensor, causal: bool
) -> Tensor:
    """Return `labels` with -100 wherever nothing is to be learnt.

    Args:
        key: `"labels"`, or `"shift_labels"` if each cell is the label of the token after it.
        labels: The rows of labels.
        masks: Each loss mask, which is 0 on the tokens that are not trained on.
        real: True on the samples' tokens, and false on padding.
        first: True on each sample's first token.
        causal: Whether a token is predicted from those before it, so that the first cannot be.
    """
    if labels.shape[:2] != real.shape or any(mask.shape != real.shape for mask in masks.values()):
        cause = "causal=True" if causal else f"the loss mask {next(iter(masks))!r}"
        names = " and ".join(map(repr, [key, *masks]))
        raise ValueError(f"{cause} needs one entry for each token in {names}")
    hidden = torch.zeros_like(real)
    for mask in masks.values():
        hidden |= mask.to(real.device) == 0
    if key == "shift_labels":
        hidden = (hidden & real & ~first).roll(-1, 1)
    elif causal:
        hidden |= first
    hidden = (hidden | ~real).to(labels.device).view(*real.shape, *[1] * (labels.ndim - 2))
    return (labels if labels.is_floating_point() else labels.long()).masked_fill(
        hidden, IGNORE_INDEX
    )


def filled_mask(flags: list[Any], lengths: list[int]) -> list[Any]:
    """Return the samples' loss masks. A sample without one is trained on in full."""
    pairs = zip(flags, lengths, strict=True)
    return [[True] * length if own is None else own for own, length in pairs]
