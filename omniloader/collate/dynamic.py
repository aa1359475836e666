"""Collators that pad each batch to a length of its own."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import Array, one_of
from omniloader._tensors import has_axis, is_array
from omniloader.collate._columns import (
    IGNORE_INDEX,
    Ragged,
    columns_of,
    exemplar,
    is_sequence,
    stack,
    stack_or_list,
)
from omniloader.collate.regimes import FixedLength, NativeLength, Regime
from omniloader.data.schema import DatasetSchema, UnifiedSchema

__all__ = ["DynamicCollator", "pad_collate", "unified_collate"]


class DynamicCollator:
    """Collate dicts of tensors, arrays or lists, padding the first axis of each sequence.

    Numbers and other arrays are stacked, and the rest is listed. Masks come from lengths and from
    the masks that samples supply, never from values. The batch shares no memory with the samples.

    Args:
        schema: Names the sequences, and gives their dtypes, fills and `time_dim`.
        keys: The keys to pad. By default the schema's sequences, or without a schema, every
            numeric value that has an axis.
        regime: To what length to pad: one regime, or a mapping from key to regime.
        pad_values: The fill of each key. By default the spec's placeholder, else -100 for integer
            `labels`, else 0.
        side: Where the padding goes.
        masks: `True` adds a bool `<key>_mask` for every sequence. A mapping from key to mask name
            adds just those. A supplied mask of either name is combined with it.
        lengths: Add `<key>_lengths`: each sample's steps, up to its last unmasked one.

    Examples:
        >>> collate = DynamicCollator(masks={"input_ids": "attention_mask"})
        >>> batch = collate([{"input_ids": [7, 8, 9]}, {"input_ids": [5]}])
        >>> batch["input_ids"].tolist(), batch["attention_mask"].tolist()
        ([[7, 8, 9], [5, 0, 0]], [[True, True, True], [True, False, False]])
    """

    def __init__(
        self,
        schema: DatasetSchema | UnifiedSchema | None = None,
        keys: Iterable[str] | None = None,
        *,
        regime: Regime | Mapping[str, Regime] = NativeLength(),
        pad_values: Mapping[str, float] | None = None,
        side: Literal["right", "left"] = "right",
        masks: bool | Mapping[str, str] = True,
        lengths: bool = False,
    ) -> None:
        if not isinstance(schema, DatasetSchema | UnifiedSchema | None):
            raise TypeError(f"schema must be a schema or None, got {schema!r}; name keys by keys=")
        if isinstance(keys, str):
            raise TypeError(f"keys must be a list of keys, such as [{keys!r}]")
        if not isinstance(masks, bool | Mapping):
            raise TypeError(f"masks must be a bool or a mapping of key to name, got {masks!r}")
        if not isinstance(pad_values, Mapping | None):
            raise TypeError(f"pad_values must map keys to fills, got {pad_values!r}")
        self._regimes = dict(regime) if isinstance(regime, Mapping) else {}
        self._regime = NativeLength() if isinstance(regime, Mapping) else regime
        if not all(isinstance(each, Regime) for each in (self._regime, *self._regimes.values())):
            raise TypeError(f"regime must be a Regime such as NativeLength(), got {regime!r}")
        self._specs = {} if schema is None else {spec.name: spec for spec in schema.specs}
        if keys is None and schema is not None:
            keys = [spec.name for spec in schema.specs if spec.is_sequence]
        self._keys = None if keys is None else list(keys)
        self._pad_values = dict(pad_values or {})
        self._left = one_of("side", side, ("right", "left")) == "left"
        self._mask_all = masks is True
        self._mask_names = dict(masks) if isinstance(masks, Mapping) else {}
        self._lengths = lengths
        if self._keys is not None:
            self._check_options(self._keys)
            for key in self._keys:
                self._width(key, 0)

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return the batch of `samples`."""
        columns = columns_of(samples)
        keys = self._sequence_keys(columns)
        # Taken out first, so that no mask is mistaken for a value.
        supplied = {key: self._take_masks(key, columns) for key in keys}
        batch: dict[str, Any] = {}
        for key, values in columns.items():
            if key in supplied:
                batch.update(self._pad(key, values, supplied[key]))
            elif key in self._specs:
                batch[key] = stack(key, values, self._specs[key].dtype)
            elif key not in batch:
                batch[key] = stack_or_list(key, values, may_lack=bool(self._specs))
        return batch

    def _sequence_keys(self, columns: dict[str, list[Any]]) -> list[str]:
        keys = self._keys
        if keys is None:
            keys = [key for key in columns if _has_time_axis(key, columns)]
            self._check_options(keys)
        for key in keys:
            if key not in columns:
                raise ValueError(f"sample 0 lacks the key {key!r}; its keys are {list(columns)}")
        masks = {f"{key}_mask" for key in keys} | set(self._mask_names.values())
        return [key for key in keys if key not in masks]

    def _check_options(self, keys: list[str]) -> None:
        named: dict[str, Iterable[str]] = {
            "regime": self._regimes,
            "pad_values": self._pad_values,
            "masks": self._mask_names,
        }
        for name, option in named.items():
            for key in option:
                if key not in keys:
                    raise ValueError(f"{name} names {key!r}, but the sequence keys are {keys}")

    def _take_masks(self, key: str, columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        names = dict.fromkeys([f"{key}_mask", self._mask_names.get(key)])
        return {name: columns.pop(name) for name in names if name in columns}

    def _pad(self, key: str, values: list[Any], supplied: dict[str, list[Any]]) -> dict[str, Any]:
        spec = self._specs.get(key)
        rows = Ragged.of(key, values, spec.dtype if spec else None)
        if spec and spec.is_sequence and rows.lengths.any():
            step = tuple(rows.pieces[0].shape[1:])
            if step != spec.trailing_shape:
                raise ValueError(
                    f"{key!r} has steps of shape {step} in sample {rows.lengths.argmax()}, "
                    f"but its spec says {spec.trailing_shape}"
                )
        fill = self._fill(key, rows.dtype)
        if fill == IGNORE_INDEX and not rows.dtype.is_signed and spec is None:
            rows = rows.to(torch.int64)
        width = self._width(key, rows.longest)
        if rows.longest == 1 and any(map(_all_false, supplied.values())):
            # Only OmniLoader's placeholders. Budgets count them as 0, so they are not rounded up.
            width = max(1, self._width(key, 0))
        own = rows.mask(width, self._left)
        padded = {key: rows.padded(own, fill, self._left)}
        mask = own
        for name, flags in supplied.items():
            mask = mask & self._padded_mask(name, flags, rows, own)
        # A key such as special_tokens_mask is padded like any other, but needs no mask of its own.
        is_mask = key.endswith("_mask")
        if key in self._mask_names or supplied or (self._mask_all and not is_mask):
            name = self._mask_names.get(key, f"{key}_mask")
            padded[name] = torch.from_numpy(mask).to(padded[key].device)
        if self._lengths and not is_mask:
            reaches = np.logical_or.accumulate(mask[:, ::-1], axis=1)[:, ::-1]
            padded[f"{key}_lengths"] = torch.from_numpy((reaches & own).sum(axis=1))
        return padded

    def _padded_mask(self, name: str, flags: list[Any], rows: Ragged, own: Array) -> Array:
        # One flag, or none, speaks for all of a sample's steps.
        flags = [
            flag if has_axis(flag) else [flag is None or bool(flag)] * length
            for flag, length in zip(flags, rows.lengths.tolist(), strict=True)
        ]
        given = Ragged.of(name, flags)
        wrong = np.flatnonzero(given.lengths != rows.lengths)
        if wrong.size or given.pieces[0].ndim > 1:
            i = wrong[0] if wrong.size else 0
            raise ValueError(
                f"{name!r} in sample {i} must have one flag for each of the {rows.lengths[i]} "
                f"steps of {rows.key!r}, got shape {tuple(np.shape(flags[i]))}"
            )
        return given.padded(own, 0, self._left).bool().numpy(force=True)

    def _width(self, key: str, longest: int) -> int:
        regime = self._regimes.get(key, self._regime)
        if key in self._specs and regime == FixedLength():
            regime = FixedLength(self._specs[key].time_dim)
        try:
            width = regime.padded_length(longest)
        except ValueError as error:
            raise ValueError(f"cannot pad {key!r}: {error}") from None
        if width % 1:
            raise ValueError(f"cannot pad {key!r} to {width}; a collator's regime counts steps")
        return int(width)

    def _fill(self, key: str, dtype: torch.dtype) -> float:
        if key in self._pad_values:
            return self._pad_values[key]
        if key in self._specs:
            return self._specs[key].placeholder
        is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
        return IGNORE_INDEX if key == "labels" and is_integer else 0


def _has_time_axis(key: str, columns: dict[str, list[Any]]) -> bool:
    # One flag for the whole value is how OmniLoader marks a vector that has no time axis.
    mask = columns.get(f"{key}_mask", [None])[0]
    return is_sequence(columns[key]) and getattr(mask, "ndim", None) != 0


def _all_false(masks: list[Any]) -> bool:
    return not any(mask is None or torch.as_tensor(mask).any() for mask in masks)


def unified_collate(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Collate dicts whose shapes are equal already: stack tensors and arrays, and list the rest.

    Examples:
        >>> unified_collate([{"x": torch.tensor(1), "id": "a"}, {"x": torch.tensor(2)}])
        {'x': tensor([1, 2]), 'id': ['a', None]}
    """
    return {
        key: stack(key, values) if is_array(exemplar(values)) else values
        for key, values in columns_of(samples).items()
    }


def pad_collate(samples: Sequence[tuple[Any, int]]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Collate `(sequence, label)` pairs into `(padded, lengths, mask, labels)`.

    Sequences are padded with 0 to the longest, and the mask is true on real tokens.

    Examples:
        >>> [part.tolist() for part in pad_collate([([4, 0], 1), ([9], 0)])]
        [[[4, 0], [9, 0]], [2, 1], [[True, True], [True, False]], [1, 0]]
    """
    columns = columns_of([{"sequence": sequence, "label": label} for sequence, label in samples])
    rows = Ragged.of("sequence", columns["sequence"])
    mask = rows.mask(rows.longest)
    labels = stack_or_list("label", columns["label"], may_lack=False)
    return rows.padded(mask, 0), torch.from_numpy(rows.lengths), torch.from_numpy(mask), labels
