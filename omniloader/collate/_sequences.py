"""Decide which keys of a sample to pad, and read their columns."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from omniloader._core.regimes import NativeLength
from omniloader._tensors import LABEL_KEYS, has_axis
from omniloader.collate._blocks import Blocks
from omniloader.collate._columns import exemplar, is_blank, is_sequence, stack
from omniloader.collate._levels import Level
from omniloader.collate._rows import Rows
from omniloader.collate.rules import Key, Pad
from omniloader.data.schema import TensorSpec

_FIRST_AXIS, _UNROUNDED = Pad(), Pad(regime=NativeLength())
# A tokenizer's other outputs. They must stay aligned with input_ids, so they follow its rule.
_BESIDE_TOKENS = (
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "mm_token_type_ids",
    "special_tokens_mask",
    "assistant_masks",
)


def pad_rules(
    level: Level, declared: list[Key] | None, named: Collection[Key], rounds: bool
) -> dict[Key, Pad]:
    """Return the rule of each key to pad.

    Args:
        level: The columns and their explicit rules.
        declared: The keys from `keys` or the schema. If `None`, the values decide what to pad.
        named: The keys that the collator's options treat as sequences.
        rounds: Whether one regime, which may change a length, applies to every key.
    """
    columns = level.columns
    pads = {key: rule for key, rule in level.rules.items() if isinstance(rule, Pad)}
    free = [key for key in columns if key not in level.rules and key not in level.nested]
    if declared is not None:
        found = [key for key in free if key in declared]
    else:
        found = [key for key in free if has_time_axis(key, columns)]
    if declared is None and found != free:
        # A column of empty lists could hold strings in other batches. So pad it only if its key is
        # known to hold numbers, or if the sample has nothing else to pad.
        blank = [key for key in free if key not in found and is_blank(columns[key])]
        has_other = bool(found or level.rules or level.nested)
        found += [key for key in blank if not has_other or _holds_numbers(key, columns, named)]
    for key in found:
        if "input_ids" in level.rules and "input_ids" in pads and _follows_tokens(key, columns):
            pads[key] = replace(pads["input_ids"], value=None)
        elif rounds and declared is None and (is_image(key, columns) or is_classes(key, columns)):
            pads[key] = _UNROUNDED
        else:
            pads[key] = _FIRST_AXIS
    return pads


def is_image(key: Key, columns: dict[Any, list[Any]]) -> bool:
    """Say whether `key` holds `[C, H, W]` images."""
    return key in ("image", "pixel_values") and rank_of(exemplar(columns[key])) == 3


def is_classes(key: Key, columns: dict[Any, list[Any]], floats_are: bool = False) -> bool:
    """Say whether `key` holds labels with an entry for each class, and not for each step.

    They have one width, and are floats or only 0 and 1. If every sample also has a sequence of that
    length, they could be either. Then only floats count that sum to 1, or all with `floats_are`.
    """
    values = columns[key]
    if key not in ("label", "labels") or len(set(sizes(values))) > 1 or rank_of(values[0]) != 1:
        return False
    labels = stack(key, values)
    names = columns.keys() - {key, f"{key}_mask"}
    others = [columns[name] for name in names if not is_image(name, columns)]
    if not any(is_sequence(own) and sizes(own) == sizes(values) for own in others):
        return labels.is_floating_point() or set(labels.unique().tolist()) <= {0, 1}
    return labels.is_floating_point() and (
        floats_are or bool((labels.sum(1) - 1).abs().max() < 1e-3)
    )


def sizes(values: list[Any]) -> list[int | None]:
    return [len(value) if has_axis(value) else None for value in values]


def _follows_tokens(key: Key, columns: dict[Any, list[Any]]) -> bool:
    """Say whether `key` runs beside `input_ids`. An encoder-decoder's labels do not."""
    if key not in (*LABEL_KEYS, "completion_mask"):
        return key in _BESIDE_TOKENS
    own, tokens = columns[key], columns["input_ids"]
    is_aligned = sizes(own) == sizes(tokens) and rank_of(own[0]) == rank_of(tokens[0])
    return is_aligned and not is_classes(key, columns)


def rank_of(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (rank_of(value[0]) if value else 0)
    return getattr(value, "ndim", 0)


def column_of(key: Key, values: list[Any], rule: Pad, spec: TensorSpec | None) -> Rows | Blocks:
    """Return the values ready to pad by `rule`, in the dtype of their spec."""
    dtype = spec.dtype if spec else None
    if rule.axes != (0,):
        return Blocks.of(key, values, rule.axes, dtype)
    rows = Rows.of(key, values, dtype)
    if spec and spec.is_sequence and rows.lengths.any():
        step = tuple(rows.pieces[0].shape[1:])
        if step != spec.trailing_shape:
            raise ValueError(
                f"{key!r} has steps of shape {step} in sample {rows.lengths.argmax()}, "
                f"but its spec says {spec.trailing_shape}"
            )
    return rows


def has_time_axis(key: Key, columns: dict[Any, list[Any]]) -> bool:
    # OmniLoader gives a vector without a time axis a scalar mask. Such a vector is not padded.
    mask = columns.get(f"{key}_mask", [None])[0]
    return is_sequence(columns[key]) and getattr(mask, "ndim", None) != 0


def _holds_numbers(key: Key, columns: dict[Any, list[Any]], named: Collection[Key]) -> bool:
    is_known = key in named or key in ("input_ids", *_BESIDE_TOKENS, *LABEL_KEYS)
    return is_known or f"{key}_mask" in columns or str(key).endswith("_mask")
