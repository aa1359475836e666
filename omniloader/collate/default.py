"""The collator that a `Loader` uses when it is given none."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._core.policies import Policy, limits_of
from omniloader._core.regimes import NativeLength, Regime
from omniloader._samples import Columns, default_key
from omniloader._tensors import (
    IGNORE_INDEX,
    LABEL_KEYS,
    has_axis,
    is_hollow,
    is_integer,
    is_numeric,
    to_tensor,
)
from omniloader.collate._columns import exemplar, require_all
from omniloader.collate._levels import named_columns
from omniloader.collate._masks import positions_by_token
from omniloader.collate._sequences import has_time_axis, is_classes, is_image, rank_of, sizes
from omniloader.collate._targets import LOSS_MASKS, filled_mask, refuse_class_label, targets
from omniloader.collate.dynamic import DynamicCollator
from omniloader.collate.packed import PackedCollator
from omniloader.collate.rules import Concat, Key, Pad

_Columns = dict[Any, list[Any]]

# The names that transformers' processors use.
_AUDIO = ("input_values", "input_features")
_MAIN_INPUTS = ("input_ids", "pixel_values", *_AUDIO)
_IMAGE_PARTS = ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw")
_UNMASKED = ("_mask", "_masks", "labels", "token_type_ids", "position_ids", "offset_mapping")


def default_collator(
    policy: Policy, pad_id: int | None, causal: bool | None, key: Key | None = None
) -> "DefaultCollator":
    """Return the collator that fits `policy`. `key` is the key that the loader measures."""
    if isinstance(pad_id, bool) or not isinstance(pad_id, int | np.integer | None):
        raise TypeError(f"pad_id must be a token id, got {pad_id!r}")
    if not isinstance(causal, bool | None):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    if policy.packed and causal is None:
        raise ValueError(
            "packs need causal=True, for a model that predicts the next token, or causal=False"
        )
    given = limits_of(policy).regime
    regime, *others = [given] if isinstance(given, Regime) else given
    if any(other != regime for other in others):
        raise ValueError(
            "the policy has a regime for each field, but the loader cannot tell which key each "
            "field is; pass collate_fn=DynamicCollator(regime={key: regime, ...})"
        )
    if policy.packed and not (isinstance(regime, NativeLength) and regime.multiple_of % 1 == 0):
        raise ValueError(
            f"the samples of a pack cannot be padded by {regime!r}; use NativeLength with a whole "
            "multiple_of, or pass your own collate_fn"
        )
    return DefaultCollator(bool(policy.packed), regime, pad_id, bool(causal), key)


@dataclass(frozen=True)
class DefaultCollator:
    """Sets up a `DynamicCollator` or a `PackedCollator` from the keys of each batch's samples."""

    packed: bool
    regime: Regime
    pad_id: int | None
    causal: bool
    key: Key | None

    def __call__(self, samples: Sequence[Any]) -> Any:
        """Return the batch of `samples`."""
        if len(samples) and _is_bare(samples[0]):
            if not _holds_ids(list(samples)):
                batch = self([(sample,) for sample in samples])
                return batch if self.packed else batch[0]
            samples = [{"input_ids": sample} for sample in samples]
        columns, is_dict = named_columns(samples), isinstance(samples[0], Mapping)
        main = self._main_key(samples[0], columns)
        if "input_ids" in columns:
            tokens: Any = "input_ids"
        else:
            tokens = main if main is not None and _holds_ids(columns[main]) else None
        self._check_effect(columns, tokens, is_dict)
        if is_dict:
            columns = self._named_for_models(columns, tokens)
        if self.packed:
            return self._pack(columns, main, tokens)
        if is_dict:
            return self._pad_dicts(columns, tokens)
        return self._padder(columns, tokens, masks=True)(samples)

    def _main_key(self, sample: Any, columns: _Columns) -> Any:
        """Return the key of the sequence that gives a sample its length, if there is one."""
        key: Any = self.key
        if key not in columns or not has_axis(columns[key][0]):
            key = None
            with suppress(ValueError):
                key = default_key(sample)
        return key if key is None or key in columns else list(columns)[key]  # a named tuple's field

    def _check_effect(self, columns: _Columns, tokens: Any, is_dict: bool) -> None:
        ids = _id_keys(columns, None)
        if self.pad_id is None and ids and not self.packed:
            raise ValueError(
                f"to pad {ids[0]!r}, the loader needs pad_id, such as tokenizer.pad_token_id"
            )
        if self.pad_id is not None and tokens is None and not ids:
            raise ValueError(
                f"pad_id has no effect, since the loader finds no token ids in {list(columns)}; "
                "leave it out, or name the tokens with length="
            )
        if self.causal and (tokens is None or not is_dict):
            raise ValueError(
                "causal=True makes labels of the tokens, so a sample must be a list of token ids "
                f"or a dict with 'input_ids', but its keys are {list(columns)}"
            )
        if self.causal and "labels" in columns:
            refuse_class_label("labels", columns["labels"][0])

    def _named_for_models(self, columns: _Columns, tokens: Any) -> _Columns:
        """Return the columns with a class `label` as `labels`, and with no gaps in a loss mask."""
        if not self.causal and "labels" not in columns and columns.keys() & _MAIN_INPUTS:
            columns = {"labels" if key == "label" else key: columns[key] for key in columns}
        for name in () if tokens is None else columns.keys() & LOSS_MASKS:
            columns[name] = filled_mask(columns[name], _lengths(columns, tokens))
        return columns

    def _pack(self, columns: _Columns, main: Any, tokens: Any) -> Any:
        if main is None:
            raise ValueError(f"cannot tell which of {list(columns)} to pack; name it with length=")
        rules, multiple_of = tuple(_image_rules(columns).items()), int(self.regime.padded_length(1))
        batch = _packer(main, self.causal, self.pad_id or 0, multiple_of, rules)(Columns(columns))
        if main == tokens and batch[main].dtype != torch.int64:
            batch[main] = batch[main].long()
        return batch

    def _pad_dicts(self, columns: _Columns, tokens: Any) -> Any:
        has_axes = False
        if "position_ids" in columns and tokens is not None:
            own, lengths = columns["position_ids"], _lengths(columns, tokens)
            columns["position_ids"], has_axes = positions_by_token(own, lengths)
        ids = _id_keys(columns, tokens)
        masked = [key for key in _sequences(columns) if not str(key).endswith(_UNMASKED)]
        masked += [key for key in columns if is_image(key, columns)]
        masks = {key: _mask_name(key) for key in (*masked, *ids)}
        batch = self._padder(columns, tokens, masks)(Columns(columns))
        if has_axes:
            batch["position_ids"] = batch["position_ids"].movedim(2, 0).contiguous()
        if tokens is not None:
            self._add_targets(batch, batch[tokens], batch[masks[tokens]])
        for key in ids:
            batch[key] = batch[key].long()
            if masks[key].endswith("attention_mask"):  # some models subtract it from 1
                batch[masks[key]] = batch[masks[key]].long()
        for key in () if "input_ids" in columns else masks.keys() & _AUDIO:
            mask = batch.pop(masks[key])
            # Spectrograms of one size need no mask, and their first axis may not be time.
            if batch[key].ndim == 2 or not mask.all():
                batch.setdefault("attention_mask", mask.long())
        return batch

    def _padder(self, columns: _Columns, tokens: Any, masks: Any) -> DynamicCollator:
        padded, ids = _sequences(columns), _id_keys(columns, tokens)
        fills = {key: IGNORE_INDEX for key in padded if ids and str(key).endswith("labels")}
        return DynamicCollator(
            regime=dict.fromkeys(self._rounded(columns, padded), self.regime),
            pad_values=fills | dict.fromkeys(ids, self.pad_id or 0),
            masks=masks,
            rules=_image_rules(columns),
        )

    def _rounded(self, columns: _Columns, padded: list[Any]) -> list[Any]:
        """Return the keys that the policy's regime pads: what it measured, and what runs beside."""
        if self.regime == NativeLength():
            return []
        if self.key in columns and isinstance(columns[self.key][0], float):
            raise ValueError(
                f"the policy's regime is in the unit of {self.key!r}, which the loader cannot "
                "turn into a number of steps; pass collate_fn=DynamicCollator(regime=...)"
            )
        # transformers takes float labels beside tokens only as classes.
        steps = [key for key in padded if not is_classes(key, columns, "input_ids" in columns)]
        if self.key not in steps:
            return steps
        measured = sizes(columns[self.key])
        return [key for key in steps if sizes(columns[key]) == measured or key in LABEL_KEYS]

    def _add_targets(self, batch: dict[Any, Any], tokens: Tensor, real: Tensor) -> None:
        if self.causal:
            batch.setdefault("labels", tokens)
        masks = {name: batch[name] for name in LOSS_MASKS if name in batch}
        if "labels" in batch and getattr(batch.get("labels_mask"), "ndim", 0) > 1:
            # These labels need not run beside the tokens, so their own mask is all that is real.
            own = batch.pop("labels_mask").numpy(force=True)
            batch["labels"] = targets("labels", batch["labels"], {}, own, own, causal=False)
        for key in batch.keys() & LABEL_KEYS if masks or self.causal else ():
            flags = real.numpy(force=True)
            first = flags & (flags.cumsum(1) == 1)
            batch[key] = targets(key, batch[key], masks, flags, first, self.causal)


@lru_cache(maxsize=32)  # checking the arguments anew would show in a small pack's time
def _packer(key: Key, causal: bool, fill: int, multiple: int, rules: Any) -> PackedCollator:
    return PackedCollator(
        key, causal=causal, pad_value=fill, multiple_of=multiple, rules=dict(rules)
    )


def _sequences(columns: _Columns) -> list[Any]:
    """Return the keys that are padded along their first axis, without the samples' own masks."""
    ruled = _image_rules(columns)
    found = [key for key in columns if key not in ruled and has_time_axis(key, columns)]
    masks = {name for key in found for name in (f"{key}_mask", _mask_name(key))}
    return [key for key in found if key not in masks]


def _id_keys(columns: _Columns, tokens: Any) -> list[Any]:
    return [key for key in columns if key == tokens or str(key).endswith("input_ids")]


def _lengths(columns: _Columns, key: Any) -> list[int]:
    require_all(key, columns[key])
    return list(map(len, columns[key]))


def _is_bare(sample: Any) -> bool:
    """Say whether `sample` is one sequence, and not a dict or a tuple of values."""
    if isinstance(sample, tuple):
        return not hasattr(sample, "_fields") and all(isinstance(item, int) for item in sample)
    return has_axis(sample)


def _holds_ids(values: list[Any]) -> bool:
    """Say whether the values are flat sequences of integers. Empty lists may be."""
    value = exemplar(values)
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    if rank_of(value) != 1 or not is_numeric(value):
        return False
    return is_hollow(value) or is_integer(to_tensor(value[:1], "a sample").dtype)


def _mask_name(key: Key) -> str:
    prefix = str(key).removesuffix("input_ids")
    return f"{key}_mask" if prefix == str(key) else f"{prefix}attention_mask"


def _image_rules(columns: _Columns) -> dict[Any, Pad | Concat]:
    """Pad whole `[C, H, W]` images, and join the parts that a vision-language processor makes."""
    rules: dict[Any, Pad | Concat] = {}
    for key in columns.keys() & {"image", *_IMAGE_PARTS}:
        if is_image(key, columns):
            rules[key] = Pad(axis=(1, 2))
        elif key != "image" and "input_ids" in columns:
            rules[key] = Concat()
    return rules
