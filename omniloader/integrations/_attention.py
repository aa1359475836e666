"""`packed_attention` as an attention implementation of transformers."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from omniloader.attention import is_causal, packed_attention, packing_fault
from omniloader.collate import PackedCollator

_NAME = "packed_sdpa"  # transformers refuses a name with "sdpa" for a model that cannot use SDPA


def use_packed_attention(model: Any) -> None:
    """Make a transformers model attend inside each sample of a pack, at the samples' own cost.

    It works on causal models and encoders. Padded batches and `generate` run on SDPA. Call it
    before you wrap, shard or compile the model, and again after you load a saved one. A layer that
    needs more than causality and a window, or is not handed the boundaries, still costs `T * T`.

    Raises:
        ValueError: A sample's result in a pack would not be its own. The model is left as it was.
    """
    if "q_length" not in inspect.signature(sdpa_mask).parameters:
        raise ImportError("use_packed_attention needs a newer transformers, such as 5.27")
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    text = model.config.get_text_config()
    before = text._attn_implementation
    if before == _NAME and any(map(_is_ours, model.base_model._forward_pre_hooks.values())):
        return
    hook = model.base_model.register_forward_pre_hook(
        partial(_before_pack, _position_origin(model)), with_kwargs=True
    )
    try:
        _switch(model, _NAME)
        if text._attn_implementation != _NAME:
            raise ValueError("its attention does not go through transformers' AttentionInterface")
        if fault := packing_fault(model, PackedCollator(causal=is_causal(model))):
            raise ValueError(fault)
    except Exception as error:
        hook.remove()
        _switch(model, before)
        raise ValueError(
            f"{type(model).__name__} cannot use packed attention, so pad its batches with Budget, "
            f"or see if check_packing passes with its own attention. The cause: {error}"
        ) from error


def _switch(model: Any, name: str) -> None:
    """Set the attention of the text model. A vision tower gets no packs, and keeps its own."""
    config = model.config
    parts = [key for key in config.sub_configs if getattr(config, key) is config.get_text_config()]
    model.set_attn_implementation({parts[0]: name} if parts else name)


def _position_origin(model: nn.Module) -> int:
    """Return the first position. RoBERTa and its kin count on from that of their padding."""
    for name, module in model.named_modules():
        if (
            name.endswith("position_embeddings")
            and getattr(module, "padding_idx", None) is not None
        ):
            return int(module.padding_idx) + 1
    return 0


def _is_ours(hook: Any) -> bool:
    return getattr(hook, "func", None) is _before_pack


def _boundaries(kwargs: dict[str, Any]) -> Tensor | None:
    # The compiler looks only at the tensors that are read, and the first has a fixed shape.
    key = "pack_boundaries" if "pack_boundaries" in kwargs else "cu_seq_lens_q"
    return kwargs.get(key)


def _before_pack(origin: int, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Give the embeddings of a pack what those of each sample would have had."""
    if isinstance(kwargs.get("attention_mask"), _LateMask):  # generate made it ahead of the call
        kwargs["attention_mask"] = kwargs["attention_mask"].dense()
    if (boundaries := _boundaries(kwargs)) is None:
        return args, kwargs
    if getattr(kwargs.get("attention_mask"), "ndim", None) == 2:
        raise ValueError(
            "with an attention_mask, the samples of a pack see each other; leave it out"
        )
    if origin and (positions := kwargs.get("position_ids")) is not None:
        kwargs["position_ids"] = positions + origin * (positions[..., :1] == 0)
    if getattr(model.config, "token_dropout", False):  # ESM scales a row by its share of masks
        tokens = args[0] if args else kwargs.pop("input_ids")
        samples = tokens.split(boundaries.unique().diff().tolist(), 1)
        return (), kwargs | {"inputs_embeds": torch.cat(list(map(model.embeddings, samples)), 1)}
    return args, kwargs


class _LateMask:
    """The mask of a single row, which may be a pack. Its `T * T` cells are made on demand."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self._dense: list[Tensor | None] = []

    def dense(self) -> Tensor | None:
        if torch.compiler.is_compiling():  # a checkpointed layer may have no side effect
            return sdpa_mask(**self.arguments)
        self._dense = self._dense or [sdpa_mask(**self.arguments)]
        return self._dense[0]

    def is_plain(self, causal: bool, window: int | None) -> bool:
        """Say whether `causal` and `window` are all that the model asks for inside a sample."""
        if self.arguments.get("use_vmap") or (self.arguments.get("local_size") and not window):
            return False
        if not causal:
            return True
        # Some causal models let the tokens of an image, or of a prompt, see ahead.
        tokens = torch.arange(self.arguments["q_length"] - 1, device=self.arguments["device"])
        zero = tokens.new_zeros(1)
        sees_ahead = self.arguments["mask_function"](zero, zero, tokens, tokens + 1).any()
        if torch.compiler.is_compiling():
            torch._assert_async(~sees_ahead, "a causal pack that sees ahead cannot be compiled")
            return True
        return not sees_ahead


def _mask(**arguments: Any) -> _LateMask | Tensor | None:
    is_one_row = arguments["batch_size"] == 1 and arguments.get("attention_mask") is None
    if is_one_row and arguments["q_length"] == arguments["kv_length"]:
        return _LateMask(arguments)
    return sdpa_mask(**arguments)


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    mask, boundaries = attention_mask, _boundaries(kwargs)
    if isinstance(mask, _LateMask) and boundaries is not None:
        causal, window = kwargs.get("is_causal"), kwargs.get("sliding_window")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        changes_scores = any(kwargs.get(key) is not None for key in ("softcap", "position_bias"))
        if not changes_scores and mask.is_plain(causal, window):
            scale, dropout = kwargs.get("scaling"), kwargs.get("dropout", 0.0)
            output = packed_attention(
                q, k, v, boundaries, causal=causal, window=window, scale=scale, dropout=dropout
            )
            return output.transpose(1, 2).contiguous(), None
        tokens = torch.arange(q.shape[2], device=q.device)
        samples = torch.bucketize(tokens, boundaries.to(q.device), right=True)
        never_skipped: Any = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        own: Any = sdpa_mask(**mask.arguments | never_skipped)
        mask = own & (samples[:, None] == samples)
    elif isinstance(mask, _LateMask):
        mask = mask.dense()
    return sdpa_attention_forward(module, q, k, v, mask, **kwargs)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
