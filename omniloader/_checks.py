"""Checks of arguments, so that every entry point refuses bad input in the same words."""

import reprlib
import warnings
from collections.abc import Sequence
from math import inf
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from omniloader._arrow import column_values

Array: TypeAlias = NDArray[Any]


class WarnOnce:
    """Gives each warning once, or one for each topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._topics:
            self._topics.add(topic or message)
            warnings.warn(message, stacklevel=2)


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def whole_number_or_none(name: str, value: object, minimum: int = 1) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def positive_number(name: str, value: object) -> float:
    """Return `value` as an int or a float above zero. NumPy's narrow types would overflow."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {reprlib.repr(value)}")
    if not 0 < float(value) < inf:
        raise ValueError(f"{name} must be above zero and finite, got {value}")
    return int(value) if isinstance(value, Integral) else float(value)


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def non_negative_numbers(name: str, values: Any) -> Array:
    """Return `values` as an array of finite numbers from zero up. An array is not copied."""
    array = _numbers(name, values)
    check_range(name, array)
    return array


def check_range(name: str, values: Array, indices: Array | None = None) -> None:
    """Refuse a value that is negative or not finite. `indices` say where the values came from."""
    if values.size and not (values.min() >= 0 and np.isfinite(values.max())):
        at = int(np.argwhere(~(np.isfinite(values) & (values >= 0)))[0, 0])
        index = at if indices is None else indices[at]
        raise ValueError(
            f"{name} must be finite and not negative, but {name}[{index}] is {values[at]}"
        )


def _numbers(name: str, values: Any) -> Array:
    values = column_values(values)
    if hasattr(values, "detach"):  # a tensor: any device, and dtypes that NumPy lacks
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(
            f"{name} must hold numbers, got rows of unequal size; "
            "to measure sequences, use sequence_lengths()"
        ) from None
    if array.ndim == 0:
        raise TypeError(f"{name} must be a list or an array of numbers, got {values!r}")
    if array.dtype.kind not in "iuf":
        odd = (i for i, value in enumerate(values) if np.asarray(value).dtype.kind not in "iuf")
        index = next(odd, None)
        if index is not None:
            raise TypeError(f"{name} must hold numbers, but {name}[{index}] is {values[index]!r}")
        array = np.array(array.tolist())
    return array


def as_lengths(lengths: Any) -> Array:
    """Return checked lengths of shape `(n,)`, or `(n, fields)` for two fields or more."""
    array = unread_lengths(lengths)
    check_range("lengths", array)
    return array


def unread_lengths(lengths: Any) -> Array:
    """Return `lengths` with their type and shape checked. No value of an array is read."""
    array = _numbers("lengths", lengths)
    if array.ndim > 2 or 0 in array.shape[1:]:
        raise ValueError(f"lengths must have shape (n,) or (n, fields), got {array.shape}")
    return array[:, 0] if array.shape[1:] == (1,) else array


def as_indices(name: str, values: Any, size: int) -> Array:
    """Return `values` as an array of indices into `size` lengths."""
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must yield single integers, got {array[:3].tolist()}; "
            "pass dataset indices, such as ShuffledSampler(len(dataset))"
        )
    if array.size and not (array.min() >= 0 and array.max() < size):
        index = array[(array < 0) | (array >= size)][0]
        raise ValueError(
            f"{name} holds index {index}, but lengths has {size} entries; "
            "give one length for each sample of the dataset"
        )
    return array.astype(np.int32 if size <= 2**31 else np.int64, copy=False)
