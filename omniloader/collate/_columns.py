"""Gather a column (one key's values across a batch), and join it without padding."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from omniloader._tensors import (
    LABEL_KEYS,
    has_axis,
    is_array,
    is_hollow,
    is_integer,
    is_numeric,
    to_tensor,
)
from omniloader.collate import _memory
from omniloader.collate.rules import Key

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def columns_of(samples: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """Return each key's values, with `None` where a sample lacks the key."""
    if not len(samples):
        raise ValueError("cannot collate an empty batch")
    if set(map(type, samples)) == {dict} and len(set(map(len, samples))) == 1:
        try:
            return {key: [sample[key] for sample in samples] for key in samples[0]}
        except KeyError:
            pass  # the samples have equally many keys, but not the same ones
    keys: dict[Any, Any] = {}
    for i, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise TypeError(f"samples must be dicts, but sample {i} is a {type(sample).__name__}")
        keys |= sample
    return {key: [sample.get(key) for sample in samples] for key in keys}


def exemplar(values: list[Any]) -> Any:
    """Return the first value that shows what type the column holds."""
    return next(filter(tells_kind, values), values[0])


def tells_kind(value: Any) -> bool:
    """Say whether `value` shows its column's type. `None` and empty lists do not."""
    return value is not None and not is_hollow(value)


def is_sequence(values: list[Any]) -> bool:
    """Say whether the values are known to be numbers with an axis."""
    if isinstance(values[0], Tensor):
        return values[0].ndim > 0
    first = exemplar(values)
    return tells_kind(first) and is_numeric(first) and has_axis(first)


def is_blank(values: list[Any]) -> bool:
    """Say whether the values are all empty lists, which may stand for numbers or for strings."""
    return all(map(is_hollow, values))


def require_key(key: Key, keys: Collection[Key]) -> None:
    if key not in keys:
        raise ValueError(f"sample 0 lacks the key {key!r}; its keys are {list(keys)}")


def require_all(key: Key, values: list[Any]) -> None:
    for i, value in enumerate(values):
        if value is None:
            raise ValueError(f"sample {i} lacks the key {key!r}, which the batch needs")


def tensors_of(key: Key, values: list[Any], dtype: torch.dtype | None) -> list[Tensor]:
    if dtype is None and set(map(type, values)) == {Tensor}:
        return values
    require_all(key, values)
    return [_tensor(key, i, value, dtype) for i, value in enumerate(values)]


def promoted(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors converted to a common dtype."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return tensors
    # torch promotes no wide unsigned type, and a mix may hold token files beside lists.
    common = reduce(
        torch.promote_types, (torch.int64 if each in _UNSIGNED else each for each in dtypes)
    )
    return [tensor.to(common) for tensor in tensors]


def for_loss(key: Key, value: Any) -> Any:
    """Return integer labels as int64, and anything else as it is."""
    is_target = key in ("label", *LABEL_KEYS) and isinstance(value, Tensor)
    return value.long() if is_target and is_integer(value.dtype) else value


def stack(key: Key, values: list[Any], dtype: torch.dtype | None = None) -> Tensor:
    tensors = tensors_of(key, values, dtype)
    check_shapes(key, dict(enumerate(tensor.shape for tensor in tensors)), free=())
    return _memory.stack(promoted(tensors))


def concat(key: Key, values: list[Any], axis: int, dtype: torch.dtype | None) -> Tensor | None:
    given = {i: _tensor(key, i, v, dtype) for i, v in enumerate(values) if tells_kind(v)}
    # A formatted Hugging Face dataset turns [] into an empty tensor of any dtype.
    tensors = {i: tensor for i, tensor in given.items() if tensor.shape != (0,)}
    if not tensors:
        return None
    shapes = {i: tensor.shape for i, tensor in tensors.items()}
    check_shapes(key, shapes, free=positive_axes(key, (axis,), shapes))
    return _memory.cat(promoted(list(tensors.values())), axis)


def stack_or_list(key: Key, values: list[Any], may_lack: bool) -> Any:
    """Stack arrays and numbers, and list the rest. With `may_lack`, list numbers with gaps too."""
    first = exemplar(values)
    if is_array(first):
        return stack(key, values)
    if not is_numeric(first) or has_axis(first) or (may_lack and not all(map(is_numeric, values))):
        return values
    is_plain = set(map(type, values)) <= {bool, int, float}
    return to_tensor(values, repr(key)) if is_plain else stack(key, values)


def positive_axes(key: Key, axes: Sequence[int], shapes: Mapping[int, Sequence[int]]) -> list[int]:
    """Return `axes` counted from the front. `shapes` has the shape of each sample, by index."""
    rank = min(map(len, shapes.values()))
    if not -rank <= min(axes) <= max(axes) < rank:
        i = next(i for i, shape in shapes.items() if len(shape) == rank)
        if not rank:
            raise ValueError(f"{key!r} is a scalar in sample {i}, so it has no axis to pad or join")
        raise ValueError(
            f"{key!r} has shape {tuple(shapes[i])} in sample {i}, which has no axis "
            f"{max(axes) if max(axes) >= rank else min(axes)}"
        )
    positive = [axis % rank for axis in axes]
    if len(set(positive)) < len(axes):
        raise ValueError(f"axis={axes} names one axis of {key!r} twice")
    return positive


def check_shapes(key: Key, shapes: Mapping[int, Sequence[int]], free: Collection[int]) -> None:
    """Refuse shapes that differ outside the `free` axes, and name the rule that pads them."""
    distinct = set(shapes.values())
    sizes = enumerate(zip(*distinct, strict=False))
    varying = [axis for axis, each in sizes if len(set(each)) > 1]
    same_rank = len(set(map(len, distinct))) == 1
    if same_rank and all(axis in free for axis in varying):
        return

    def fixed(i: int) -> list[int | None]:
        return [None if axis in free else size for axis, size in enumerate(shapes[i])]

    first = next(iter(shapes))
    odd = next(i for i in shapes if fixed(i) != fixed(first))
    remedy = "give every sample the same number of axes"
    if same_rank:
        axes = [-1] if varying == [len(shapes[first]) - 1] != [0] else varying
        remedy = (
            f"to pad it, use rules={{{key!r}: Pad(axis={tuple(axes) if axes[1:] else axes[0]})}}"
        )
    raise ValueError(
        f"{key!r} has shape {tuple(shapes[odd])} in sample {odd} but "
        f"{tuple(shapes[first])} in sample {first}; {remedy}"
    )


def _tensor(key: Key, index: int, value: Any, dtype: torch.dtype | None) -> Tensor:
    try:
        return to_tensor(value, f"{key!r} in sample {index}", dtype)
    except ValueError as error:
        is_rows = isinstance(value, list | tuple) and all(map(has_axis, value))
        if is_rows and len(set(map(len, value))) > 1:
            remedy = f"to pad a ragged list, use rules={{{key!r}: Pad(axis=(0, 1))}}"
            raise ValueError(f"{error}; {remedy}") from None
        raise
