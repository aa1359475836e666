"""The one row that a padded batch becomes for the layers, and the way back."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from omniloader._checks import Array
from omniloader._core.trees import Tree, lay_out
from omniloader.attention.packed import Layout
from omniloader.integrations._attention import LateMask, attend, changes_scores
from omniloader.integrations._unpad.calls import Call

LEAST_SAVING = 0.05  # of a batch's places; less does not pay for the copies
_WORTH_SAYING = 0.1  # of the real tokens
_RATE = re.compile("^p$|drop|jitter|noise")  # the attributes that hold a rate of randomness


class Row:
    """Moves tensors between a batch of the shape of `real` and the row that `tree` lays out."""

    def __init__(self, tree: Tree, real: Array, device: torch.device, filler: int = 0) -> None:
        self.shape, self.size, self.shares = real.shape, len(tree.cells), tree.shared.any()
        self.has_gaps = (np.diff(real, prepend=False).sum(1) > 2).any()
        self.layout = Layout(torch.from_numpy(tree.boundaries), torch.from_numpy(tree.shared))
        tokens = np.where(real.ravel(), tree.tokens, filler % self.size)
        sources = np.where(real.ravel(), tree.cells[tokens], np.arange(real.size))
        self._cells, self._columns, self._tokens, self._sources = (
            torch.from_numpy(each).to(device, non_blocking=True)
            for each in (tree.cells, tree.cells % real.shape[1], tokens, sources)
        )

    def axis_of(self, value: Any) -> int | None:
        """Return the axis of the rows, if `value` has an entry for each place of the batch."""
        fitting = self.shape, (1, self.shape[1])
        shapes = [value.shape[:2], value.shape[1:3]] if torch.is_tensor(value) else []
        return next((i for i, each in enumerate(shapes) if each in fitting), None)

    def gather(self, value: Any) -> Any:
        """Return the row's part of a tensor of the batch, or of each in a tuple."""
        if type(value) is tuple:
            return tuple(map(self.gather, value))
        if (axis := self.axis_of(value)) is None:
            return value
        index = self._columns if value.shape[axis] == 1 else self._cells
        flat = value.flatten(axis, axis + 1)
        return flat.index_select(axis, index.to(value.device)).unsqueeze(axis)

    def spread(self, value: Any) -> Any:
        """Return a tensor of the row, or each in a tuple, in the shape of the batch."""
        if type(value) is tuple:
            return tuple(map(self.spread, value))
        if not torch.is_tensor(value):
            return value
        tokens = self._tokens.to(value.device)
        for axis in (0, 1):
            if value.shape[axis : axis + 2] == (1, self.size):
                return value.squeeze(axis).index_select(axis, tokens).unflatten(axis, self.shape)
        is_flat = value.ndim == 2 and len(value) == self.size  # as a router's logits are
        return value.index_select(0, tokens) if is_flat else value

    def keeps(self, value: Tensor) -> bool:
        """Say whether every real cell has the `value` of the token that stands for it."""
        flat = _by_cell(self, value).flatten(0, 1)
        return not flat.index_select(0, self._sources.to(flat.device)).ne_(flat).sum()

    def attention(self, mask: LateMask) -> Callable[..., Any]:
        """Return the attention of a layer that was to get `mask`."""
        if self.shares and not (mask.causal and mask.is_plain()):
            raise RuntimeError("a later layer sees ahead, so pass unpad share_prefixes=False")
        # A window counts the padding inside a row, which the branches do not have.
        if mask.is_plain() and not (mask.window and self.has_gaps):
            return partial(_on_branches, self.layout, mask.causal, mask.window)
        return partial(self._on_batch, mask.dense())

    def _on_batch(self, mask: Tensor | None, module: nn.Module, *qkv: Tensor, **kwargs: Any) -> Any:
        q, k, v = (self.spread(each.transpose(1, 2)).transpose(1, 2) for each in qkv)
        return self.gather(sdpa_attention_forward(module, q, k, v, mask, **kwargs)[0]), None


def _on_branches(*args: Any, **kwargs: Any) -> Any:
    if changes_scores(kwargs):
        raise ValueError("its attention adds a bias to the scores, or caps them")
    return attend(*args, **kwargs)


def row_for(call: Call, mask: LateMask, hidden: Tensor, others: list[Any]) -> Row | None:
    """Return the row for the first layer's arguments, or `None` if it would save too little."""
    flags = mask.arguments["attention_mask"]
    real = np.ones((mask.shape[0], mask.shape[2]), bool) if flags is None else flags.cpu().numpy()
    make = partial(Row, real=real, device=hidden.device, filler=call.owner.filler)
    row = make(lay_out(real))
    if mask.causal and call.owner.share_prefixes is not False:
        placed = [x for each in others for x in (each if type(each) is tuple else [each])]
        placed = [each for each in placed if row.axis_of(each) is not None]
        row = _sharing(call, mask, real, row, make, [hidden, *placed])
    if row.size > (1 - LEAST_SAVING) * real.size:
        return None
    if not mask.is_plain():
        call.owner.say(
            "runs the attention of this batch padded and shares no prefix, because the model asks "
            "for a mask of its own, as images may. Batch such samples by length, with Loader"
        )
    call.owner.counts["computed"] -= real.size - row.size
    return row


def _sharing(
    call: Call, mask: LateMask, real: Array, row: Row, make: Callable[..., Row], inputs: list[Any]
) -> Row:
    """Return a row in which tokens are one if their ids and the layer's `inputs` are equal."""
    given = {name: each for name, each in call.arguments.items() if torch.is_tensor(each)}
    tokens = given.get("input_ids", inputs[0])
    at_best = lay_out(real, _identities(real, row, [tokens]))
    if not at_best.shared.any() or not mask.is_plain():
        return row
    owner, shared = call.owner, row
    layers = owner.model.base_model.modules()
    draws = any(each.training and _has_rate(each) for each in layers)
    if torch.is_grad_enabled() and any(each.requires_grad for each in given.values()):
        reason = "its inputs need gradients. Pass input_ids, or inputs that need none"
    elif draws and not owner.share_prefixes:
        reason = "dropout is active. Switch it off, or pass share_prefixes=True"
    else:
        reason = (
            "equal tokens have other images, noise or positions. If it is the positions, pad on "
            "the right, or pass position_ids that skip the padding"
        )
        if draws and not any(each.is_floating_point() for each in given.values()):
            inputs = inputs[1:]  # the embeddings have been through dropout, and the ids tell all
        ids = [each for name, each in given.items() if name.endswith("_ids")]
        ids = [each for each in ids if each.shape == real.shape]
        shared = make(lay_out(real, _identities(real, row, ids + inputs)))
        if not all(map(shared.keeps, inputs)):  # sums can be equal by chance
            shared = row
    if shared.size - len(at_best.cells) > _WORTH_SAYING * row.size:
        owner.say(f"computes shared prefixes again, because {reason}")
    return shared


def _has_rate(module: nn.Module) -> bool:
    rates = (name for name, value in vars(module).items() if type(value) is float and value > 0)
    return any(map(_RATE.search, rates))


def _by_cell(row: Row, value: Tensor) -> Tensor:
    """Return a tensor of the batch as `[rows, width, any]`."""
    value = value.detach().movedim(0, 2) if row.axis_of(value) else value.detach()
    return value.reshape(*value.shape[:2], -1).expand(*row.shape, -1)


def _identities(real: Array, row: Row, values: list[Tensor]) -> Array:
    """Return numbers for each cell that are equal where the `values` and the gaps before are."""
    sums = [_by_cell(row, each).sum(2) for each in values]
    sums = [each.float().view(torch.int32) if each.is_floating_point() else each for each in sums]
    numbers = torch.stack([each.long().to(sums[0].device) for each in sums], 2).cpu().numpy()
    from_start = np.arange(real.shape[1]) - real.argmax(1)[:, None]
    return np.dstack([numbers, from_start])
