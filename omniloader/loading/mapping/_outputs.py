"""From a batch's output to a row for each sample."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from omniloader._checks import Array
from omniloader._core.plan import offsets_of
from omniloader._samples import own_copy
from omniloader._tensors import has_axis, is_array
from omniloader.collate.rules import Padded

Cutter = Callable[[Any], list[Any]]  # from an output for each token to each sample's share


def rows_of(output: Any, size: int) -> list[Any]:
    """Return a batch's output as a row for each sample, each with its own memory."""
    if isinstance(output, Mapping) and output:
        rows = rows_of(tuple(output.values()), size)
        return [dict(zip(output, row, strict=True)) for row in rows]
    if isinstance(output, tuple) and output:
        rows = list(zip(*(rows_of(each, size) for each in output), strict=True))
        return list(map(getattr(output, "_make", tuple), rows))
    if not has_axis(output) or len(output) != size:
        got = f"{len(output)} rows" if has_axis(output) else reprlib.repr(output)
        raise ValueError(
            f"map's function must return a row for each of the batch's {size} samples, got {got}; "
            "return a tensor, an array or a list, or a dict or tuple of those, and pass per_token "
            "for a pack's tokens"
        )
    return list(map(own_copy, output.cpu() if isinstance(output, Tensor) else output))


def cut_tokens(output: Any, keys: Any, cutter: Cutter) -> Any:
    """Return `output` with the values under `keys`, or all if that is `True`, cut into samples."""
    items = named(output)
    if keys is True and not items:
        return cutter(output.cpu() if isinstance(output, Tensor) else output)
    for key in () if keys is True else set(keys) - items.keys():
        raise ValueError(f"per_token names {key!r}, but the output's keys are {list(items)}")
    for key in items if keys is True else set(keys):
        items[key] = cut_tokens(items[key], True, cutter)
    return items if isinstance(output, Mapping) else getattr(output, "_make", tuple)(items.values())


def named(output: Any) -> dict[Any, Any]:
    """Return the items of a dict or a tuple by key, field or position. Other values have none."""
    if isinstance(output, tuple):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return dict(output) if isinstance(output, Mapping) else {}


def cutter_of(batch: Any, lengths: Array, room: Array) -> Cutter:
    """Find the samples' tokens in a batch. In a pack, each has `room` for its `lengths`."""
    if not (isinstance(batch, Mapping) and "cu_seq_lens_q" in batch):
        real = _mask_of(batch).numpy(force=True).astype(bool)
        return lambda output: [
            row[np.flatnonzero(flags)]
            for row, flags in zip(_of_shape(output, real.shape), real, strict=True)
        ]
    boundaries = batch["cu_seq_lens_q"].tolist()
    if lengths.ndim > 1 or (lengths % 1).any() or {*offsets_of(room).tolist()} - {*boundaries}:
        raise ValueError(
            f"per_token cannot find samples of the lengths {lengths.tolist()} in a pack with the "
            f"boundaries {boundaries}; let length count tokens, and round in the policy's regime"
        )
    spans = list(zip(offsets_of(room).tolist(), lengths.astype(int).tolist(), strict=False))
    return lambda output: [
        _of_shape(output, (1, boundaries[-1]))[0, start : start + size] for start, size in spans
    ]


def _mask_of(batch: Any) -> Tensor:
    items: dict[Any, Any] = {0: batch} if isinstance(batch, Padded) else named(batch)
    masks = [value.mask for value in items.values() if isinstance(value, Padded)]
    masks += [items[key] for key in ("attention_mask", "input_ids_mask") if key in items][:1]
    masks = masks or [items[f"{key}_mask"] for key in items if f"{key}_mask" in items]
    if len(masks) != 1 or getattr(masks[0], "ndim", 0) != 2:
        raise ValueError(
            "per_token needs a pack, or a batch with an attention_mask or just one other mask, to "
            "tell where the samples' tokens are"
        )
    return masks[0]


def _of_shape(output: Any, shape: tuple[int, ...]) -> Any:
    if not is_array(output) or output.shape[:2] != shape:
        got = f"the shape {tuple(output.shape)}" if is_array(output) else reprlib.repr(output)
        raise ValueError(
            f"an output for each token must be a tensor or an array whose shape begins with {shape}"
            f", got {got}; if only some outputs are such, list their keys as per_token"
        )
    return output
