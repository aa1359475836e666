"""Make a batch's targets. Padded and packed batches share this, so they have the same loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import Array
from omniloader._tensors import IGNORE_INDEX, has_axis, is_numeric

LOSS_MASKS = ("completion_mask", "assistant_masks")


def refuse_class_label(key: str, label: Any) -> None:
    """Refuse one number for a whole sample, where a causal model needs a label for each token."""
    if is_numeric(label) and not has_axis(label):
        raise ValueError(
            f"causal=True needs one entry for each token in {key!r}, but it is a single number; "
            "for a classifier, pass causal=False"
        )


def targets(
    key: str, labels: Tensor, masks: Mapping[Any, Tensor], real: Array, first: Array, causal: bool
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
        cause = "causal=True" if causal else "a loss mask"
        names = " and ".join(map(repr, [key, *masks]))
        raise ValueError(f"{cause} needs one entry for each token in {names}")
    hidden = ~real
    for mask in masks.values():
        hidden |= (mask == 0).numpy(force=True)
    if key == "shift_labels":
        hidden = np.roll(hidden & real & ~first, -1, axis=1) | ~real
    elif causal:
        hidden |= first
    if labels.is_cpu and not labels.is_floating_point():  # NumPy takes half the time
        kept = labels.numpy().astype(np.int64)
        kept[hidden] = IGNORE_INDEX
        return torch.from_numpy(kept)
    wide = labels if labels.is_floating_point() else labels.long()
    hidden = hidden.reshape(real.shape + (1,) * (labels.ndim - 2))
    return wide.masked_fill(torch.from_numpy(hidden).to(labels.device), IGNORE_INDEX)


def filled_mask(flags: list[Any], lengths: list[int]) -> list[Any]:
    """Return the samples' loss masks. A sample without one is trained on in full."""
    pairs = zip(flags, lengths, strict=True)
    return [[True] * length if own is None else own for own, length in pairs]
