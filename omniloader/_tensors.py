"""Turning a sample's values into tensors, for datasets and collators alike."""

import reprlib
from array import array
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

IGNORE_INDEX = -100  # what torch's losses skip
LABEL_KEYS = ("labels", "shift_labels")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def is_label(key: object, dtype: torch.dtype) -> bool:
    """Say whether `key` holds class indices, which a loss takes as int64 and skips at -100."""
    return key in LABEL_KEYS and is_integer(dtype)


def model_dtype(key: object, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype`, or int64 if `key` holds integers that a loss or an embedding would refuse."""
    is_ids = str(key).endswith(("input_ids", "token_type_ids", "position_ids"))
    is_narrow = is_ids and is_integer(dtype) and dtype != torch.int32
    return torch.int64 if is_narrow or is_label(key, dtype) else dtype


def is_array(value: object) -> bool:
    """Say whether `value` is a tensor or a NumPy array of numbers."""
    return isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def is_hollow(value: Any) -> bool:
    """Say whether `value` is an empty list, or nested lists that are all empty."""
    return isinstance(value, list | tuple) and all(map(is_hollow, value))


def is_numeric(value: Any) -> bool:
    """Say whether `value` is a number, an array, or a list that is empty or starts with one."""
    while isinstance(value, list | tuple):
        value = next((item for item in value if not is_hollow(item)), 0)
    return is_array(value) or isinstance(value, Number | np.bool_)


def has_axis(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def to_tensor(value: Any, what: str, dtype: torch.dtype | None = None) -> Tensor:
    """Return `value` as a tensor, sharing its memory where it can. `what` names it in errors."""
    try:
        tensor = _convert(value, dtype)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(
            f"{what} must be numbers, and not ragged, got {reprlib.repr(value)}"
        ) from error
    if dtype is None or tensor.dtype == dtype:
        return tensor
    cast = tensor.to(dtype)
    is_exact = dtype.is_floating_point or dtype.is_complex or cast.to(tensor.dtype).equal(tensor)
    if not is_exact:
        raise ValueError(f"{what} holds {tensor.dtype} values that {dtype} cannot represent")
    return cast


def check_fill(key: object, fill: float, dtype: torch.dtype) -> None:
    if fill == 0 or dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not low <= fill <= high or fill % 1:
        raise ValueError(f"{key!r} is {dtype}, which cannot hold the pad value {fill}")


def _convert(value: Any, dtype: torch.dtype | None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], Tensor):
            return torch.stack(list(value))
        if type(value[0]) is int:
            try:  # token ids: several times faster than inferring a dtype from every element
                return torch.frombuffer(array("q", value), dtype=torch.int64)
            except TypeError:
                pass
    numbers = np.asarray(value)
    if not numbers.flags.writeable or min(numbers.strides, default=0) < 0:
        numbers = numbers.copy()  # torch cannot wrap read-only or reversed arrays
    tensor = torch.from_numpy(numbers)
    is_python_float = tensor.dtype == torch.float64 and not hasattr(value, "dtype")
    return tensor.to(torch.get_default_dtype()) if is_python_float and dtype is None else tensor
