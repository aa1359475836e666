"""Our attention as an implementation of transformers, for packs and for `unpad`."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from omniloader.attention import is_causal, packing_fault
from omniloader.attention.packed import Layout
from omniloader.collate import PackedCollator

NAME = "packed_sdpa"  # transformers refuses a name with "sdpa" for a model that cannot use SDPA


def use_packed_attention(model: Any) -> None:
    """Make a transformers model attend inside each sample of a pack, at the samples' own cost.

    It works on causal models and encoders. Padded batches and `generate` run on SDPA. Call it
    before you wrap, shard or compile the model, and again after you load a saved one. If the
    weights are not loaded yet, the model is checked in its first forward pass.

    Raises:
        ValueError: A sample's result in a pack would not be its own. The model is left as it was.
    """
    require_recent_transformers()
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    with ExitStack() as undo:
        try:
            install(model, undo)
            if fault := packing_fault(model, PackedCollator(causal=is_causal(model))):
                raise ValueError(fault)
        except Exception as error:
            raise ValueError(
                f"{type(model).__name__} cannot use packed attention, so pad its batches with "
                f"Budget, or see if check_packing passes with its own attention. The cause: {error}"
            ) from error
        undo.pop_all()


def require_recent_transformers() -> None:
    if "q_length" not in inspect.signature(sdpa_mask).parameters:
        raise ImportError("omniloader's attention needs a newer transformers, such as 5.27")


def install(model: Any, undo: ExitStack) -> None:
    """Give `model` our attention, and tell `undo` how to take it away."""
    config, base = model.config.get_text_config(), model.base_model
    undo.callback(_switch, model, config._attn_implementation)
    _switch(model, NAME)
    if config._attn_implementation != NAME:
        raise ValueError("its attention does not go through transformers' AttentionInterface")
    if all(
        getattr(each, "func", None) != _before_pack for each in base._forward_pre_hooks.values()
    ):
        hook = partial(_before_pack, _position_origin(model))
        undo.enter_context(base.register_forward_pre_hook(hook, with_kwargs=True))


@contextmanager
def attention_set_to(model: Any, name: str) -> Iterator[None]:
    before = model.config.get_text_config()._attn_implementation
    _switch(model, name)
    try:
        yield
    finally:
        _switch(model, before)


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


def boundaries_in(kwargs: dict[str, Any]) -> Tensor | None:
    # The compiler looks only at the tensors that are read, and the first has a fixed shape.
    key = "pack_boundaries" if "pack_boundaries" in kwargs else "cu_seq_lens_q"
    return kwargs.get(key)


def _before_pack(origin: int, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Lay a pack out, and give its embeddings what those of each sample would have had."""
    if (boundaries := boundaries_in(kwargs)) is None:
        return args, kwargs
    if getattr(kwargs.get("attention_mask"), "ndim", None) == 2:
        raise ValueError(
            "with an attention_mask, the samples of a pack see each other; leave it out"
        )
    kwargs["pack_layout"] = Layout(boundaries)
    types = kwargs.get("token_type_ids")
    types = kwargs.get("mm_token_type_ids") if types is None else types
    if model.config.sub_configs and types is not None and kwargs.get("attention_mask") is None:
        # Without a mask, transformers looks for every sample's images where the first has its own.
        kwargs["attention_mask"] = torch.ones_like(types)
    if origin and (positions := kwargs.get("position_ids")) is not None:
        kwargs["position_ids"] = positions + origin * (positions[..., :1] == 0)
    if getattr(model.config, "token_dropout", False):  # ESM scales a row by its share of masks
        tokens = args[0] if args else kwargs.pop("input_ids")
        samples = tokens.split(boundaries.unique().diff().tolist(), 1)
        return (), kwargs | {"inputs_embeds": torch.cat(list(map(model.embeddings, samples)), 1)}
    return args, kwargs


class LateMask:
    """The mask that a model asked for. Its cells, one for each pair of places, are made on demand.

    transformers builds every mask from a causal or bidirectional one, a window or chunks, blocks
    that see ahead, and overlays. The arguments tell which, except for the blocks.
    """

    ndim = 4

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        self.causal = "allow_is_bidirectional_skip" not in arguments
        size = arguments.get("local_size")
        self.window = size and size + (not self.causal)
        has_chunks = size and size != getattr(arguments.get("config"), "sliding_window", None)
        self._is_simple = not (has_chunks or arguments.get("use_vmap"))
        self._dense: list[Tensor | None] = []  # it may be None, if the kernel needs no mask
        self._is_plain: bool | None = None

    def dense(self) -> Tensor | None:
        if torch.compiler.is_compiling():  # a checkpointed layer may have no side effect
            return sdpa_mask(**self.arguments)
        self._dense = self._dense or [sdpa_mask(**self.arguments)]
        return self._dense[0]

    def is_plain(self) -> bool:
        """Say whether `causal` and `window` are all that the model asks for inside a sample."""
        if not (self._is_simple and self.causal):
            return self._is_simple
        if self._is_plain is None:
            rows = torch.arange(self.shape[0], device=self.arguments["device"])[:, None]
            places = torch.arange(self.shape[2] - 1, device=rows.device)[None]
            sees_ahead = self.arguments["mask_function"](rows, rows * 0, places, places + 1).any()
            if torch.compiler.is_compiling():
                torch._assert_async(~sees_ahead, "a causal pack that sees ahead cannot be compiled")
                return True
            self._is_plain = not sees_ahead
        return self._is_plain


def _mask(**arguments: Any) -> LateMask | Tensor | None:
    if isinstance(given := arguments.get("attention_mask"), LateMask):
        return given  # generate, or a model around this one, made it ahead of the call
    if arguments["q_length"] == arguments["kv_length"]:
        return LateMask(arguments)
    return sdpa_mask(**arguments)


def attend(
    layout: Layout, causal: bool, window: int | None, _: nn.Module, *qkv: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Do what transformers' SDPA does, on the branches of `layout`."""
    q, k, v = qkv
    output = layout.attend(q, k, v, causal, window, kwargs.get("scaling"), kwargs.get("dropout", 0))
    return output.transpose(1, 2).contiguous(), None


def changes_scores(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("softcap") is not None or kwargs.get("position_bias") is not None


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    mask, boundaries = attention_mask, boundaries_in(kwargs)
    if callable(mask):  # in place of a mask, unpad hands a layer the way to attend
        return mask(module, q, k, v, **kwargs)
    if isinstance(mask, LateMask) and boundaries is not None and len(q) == 1:
        if not changes_scores(kwargs) and mask.is_plain():
            layout = kwargs.get("pack_layout") or Layout(boundaries)
            return attend(layout, mask.causal, mask.window, module, q, k, v, **kwargs)
        if not torch.compiler.is_compiling():
            warnings.warn(
                "this pack needs the model's own mask, as images may, so its attention costs "
                "T * T on T tokens. Keep such packs short, or use Budget",
                stacklevel=1,
            )
        tokens = torch.arange(q.shape[2], device=q.device)
        samples = torch.bucketize(tokens, boundaries.to(q.device), right=True)
        never_skipped: Any = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        own: Any = sdpa_mask(**mask.arguments | never_skipped)
        mask = own & (samples[:, None] == samples)
    elif isinstance(mask, LateMask):
        mask = mask.dense()
    return sdpa_attention_forward(module, q, k, v, mask, **kwargs)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
