"""Deciding from a call's arguments whether it can run without its padding."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from omniloader._tensors import IGNORE_INDEX
from omniloader.attention import is_causal
from omniloader.integrations._attention import boundaries_in

if TYPE_CHECKING:
    from omniloader.integrations._unpad.rows import Row

CACHES = ("cache", "past_key_values")
_NARROWEST = 5  # below this, the axis of the tokens could be mistaken for that of image positions


class Unpadding:
    """What an unpadded model keeps from call to call: its settings, and its counts."""

    def __init__(self, model: Any, layers: str) -> None:
        self.model, self.layers = model, layers
        self.share_prefixes: bool | None = None
        self.counts: Counter[str] = Counter()
        self.said: set[str] = set()
        # The check sets these. It stays here if it must wait for the first forward pass.
        self.check: Callable[[Unpadding, bool], None] | None = None
        self.reads_first_place = self.reads_pad_id = self.has_flat_head = False
        self.is_on, self.filler = True, 0  # the token whose outputs stand at padded places

    def last_layer(self) -> nn.Module:
        return self.model.get_submodule(self.layers)[-1]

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
        tokens = arguments.get("input_ids")
        tokens = arguments.get("inputs_embeds") if tokens is None else tokens
        is_generation = any(arguments.get(name) is not None for name in CACHES)
        if tokens is None or is_generation or not owner.is_on:
            return
        mask = arguments.get("attention_mask")
        if is_flat := torch.is_tensor(mask) and mask.shape == tokens.shape[:2]:
            self.real = mask.cpu() != 0
        else:
            self.real = torch.ones(tokens.shape[:2], dtype=torch.bool, device="cpu")
        size, real = self.real.numel(), int(self.real.sum())
        owner.counts.update(padded=size, real=real, computed=size)
        is_one_row = len(tokens) == 1 and real == size and (is_flat or mask is None)
        if is_one_row or tokens.shape[1] < _NARROWEST or not real:
            return
        if reason := self._obstacle() if is_flat or mask is None else _OWN_MASK:
            owner.say(f"runs this batch padded, because {reason}")
        self.unpads = not reason

    def _obstacle(self) -> str | None:
        owner, get, padding = self.owner, self.arguments.get, ~self.real
        config = owner.model.config.get_text_config()
        if get("use_cache"):
            return "the call asks for a cache. Leave use_cache=True out"
        if get("output_attentions") or config.output_attentions:
            return "the call asks for attention weights. Leave output_attentions out"
        if get("encoder_hidden_states") is not None:
            return "the call has cross-attention. Batch its samples by length, with Loader"
        if get("attention_mask") is None:
            positions = get("position_ids")
            restart = positions is not None and (positions.diff() != 1).any()
            is_packed = restart or boundaries_in(self.arguments) is not None
            return "its rows are packs. Put each batch in one row" if is_packed else None
        if owner.reads_first_place and padding[:, 0].any():
            return "the model reads each row's first place, which is padding. Pad on the right"
        ids = get("input_ids")
        needs_pad_id = owner.reads_pad_id and padding.any()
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


_OWN_MASK = "its attention_mask is not one flag for each token. Pass a mask of that kind"
