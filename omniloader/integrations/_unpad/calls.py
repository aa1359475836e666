"""Deciding from a call's arguments whether it can run without its padding."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from omniloader._tensors import IGNORE_INDEX
from omniloader.attention import is_causal
from omniloader.integrations._attention import NAME, boundaries_in

if TYPE_CHECKING:
    from omniloader.integrations._unpad.rows import Row

CACHES = ("cache", "past_key_values")
_NARROWEST = 5  # below this, the axis of the tokens could be mistaken for that of image positions


class Unpadding:
    """What an unpadded model keeps from call to call: its settings, and its counts."""

    def __init__(self, model: Any, layers: str, own_attention: str) -> None:
        self.model, self.layers, self.own_attention = model, layers, own_attention
        self.share_prefixes: bool | None = None
        self.counts: Counter[str] = Counter()
        self.said: set[str] = set()
        self.check: Callable[[Unpadding, bool], None] | None = None  # until it has passed
        # The check finds these three.
        self.reads_left_padding = self.reads_pad_id = self.has_flat_head = False
        self.filler = 0  # the token whose outputs stand at the padded places

    def say(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warnings.warn(f"unpad {message}", stacklevel=1)


class Call:
    """One forward pass. It travels down to the layers in their keyword arguments.

    It is no dataclass, because FSDP would hand each module a copy.
    """

    def __init__(self, owner: Unpadding, arguments: dict[str, Any]) -> None:
        self.owner, self.arguments, self.unpads = owner, arguments, False
        self.row: Row | None = None  # the first layer makes it
        self.head: Row | None = None  # that of the real tokens, if the head gets only these
        # A wrapper, such as FSDP's or a checkpoint's, may have taken the layer's place in the list.
        self.last_layer = {*owner.model.get_submodule(owner.layers)[-1].modules()}
        tokens, mask = arguments.get("input_ids"), arguments.get("attention_mask")
        if (tokens := arguments.get("inputs_embeds") if tokens is None else tokens) is None:
            return
        has_flags = torch.is_tensor(mask) and mask.shape == tokens.shape[:2]
        flags: Any = mask if has_flags else torch.ones(tokens.shape[:2], device="cpu")
        self.real = flags.cpu() != 0
        size, real = self.real.numel(), int(self.real.sum())
        owner.counts.update(padded=size, real=real, computed=size)
        if (len(tokens) == 1 and real == size) or tokens.shape[1] < _NARROWEST or not real:
            return
        if reason := self._obstacle(has_flags):
            owner.say(f"runs this batch padded, because {reason}")
        self.unpads = not reason

    def _obstacle(self, has_flags: bool) -> str | None:
        owner, get, padding = self.owner, self.arguments.get, ~self.real
        config = owner.model.config.get_text_config()
        if config._attn_implementation != NAME:
            return "the model has been given another attention. Call unpad again"
        if owner.check:
            return "the model has no pad_token_id. Set it in the model's configuration"
        if get("use_cache") or has_cache(self.arguments):
            return "the call asks for a cache or has one. Leave use_cache=True out, if you can"
        if get("output_attentions"):
            return "the call asks for attention weights. Leave output_attentions out"
        if get("encoder_hidden_states") is not None:
            return "the call has cross-attention. Batch its samples by length, with Loader"
        if get("attention_mask") is None:
            positions = get("position_ids")
            restart = positions is not None and (positions.diff() != 1).any()
            is_packed = restart or boundaries_in(self.arguments) is not None
            return "its rows are packs. Put each batch in one row" if is_packed else None
        if not has_flags:
            return "its attention_mask is not one flag for each token. Pass a mask of that kind"
        if owner.reads_left_padding and padding[:, 0].any():
            return "the model or its loss reads the padding before a row. Pad on the right"
        ids, needs_pad_id = get("input_ids"), owner.reads_pad_id and padding.any()
        if needs_pad_id and (ids is None or (ids.cpu()[padding] != config.pad_token_id).any()):
            return "the model finds a row's end by its pad_token_id. Pass input_ids padded with it"
        name = "labels" if get("shift_labels") is None else "shift_labels"
        if (labels := get(name)) is not None and labels.shape == padding.shape:
            is_target = labels.cpu() != IGNORE_INDEX
            if name == "labels" and is_causal(owner.model):
                is_target, padding = is_target[:, 1:], padding[:, :-1]
            if (is_target & padding).any():
                return (
                    "a label is predicted from a padded place. Set the labels of the padding to "
                    "-100, and for a causal model also that of a left-padded row's first token"
                )
        return None


def has_cache(arguments: dict[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in CACHES)


def implied_boundaries(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the boundaries of a pack that has only positions, as flash attention finds them."""
    positions = arguments.get("position_ids")
    if positions is None or positions.shape[:-1] != (1,) or has_cache(arguments):
        return {}
    if arguments.get("attention_mask") is not None or boundaries_in(arguments) is not None:
        return {}
    (row,) = positions.cpu()
    starts = (row[1:] == row[0]).nonzero().flatten().add(1).tolist()
    return {"pack_boundaries": torch.tensor([0, *starts, len(row)])} if starts else {}
