"""Measure a dataset once, so that samplers never have to read a sample."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, zip_longest
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm
from typing_extensions import override

from omniloader._arrow import column_lengths
from omniloader._checks import Array, non_negative_numbers, whole_number
from omniloader._tensors import has_axis
from omniloader.data._cache import check_writable, read_cache, spread, write_cache

__all__ = ["sequence_lengths"]


def sequence_lengths(
    dataset: Any,
    key: str | int | Callable[[Any], Any] | None = None,
    *,
    axis: int = 0,
    num_workers: int = 0,
    cache: str | os.PathLike[str] | None = None,
) -> Array:
    """Return the length of every sample of a map-style dataset.

    The length of a sequence is its size along `axis`. A number, such as a duration, is used as it
    is. A column of a Hugging Face dataset is measured in its Arrow storage, without decoding rows.

    Args:
        dataset: Anything with `len` and integer indexing.
        key: What to measure: a dict key, a tuple position, or a function of the sample. If the
            function returns a tuple, each sample gets a row of lengths. `None` measures the
            sample itself.
        axis: The axis to measure, such as -1 for `[1, T]` audio. You get a warning if this axis
            has the same size in every sample while another axis varies.
        num_workers: The number of DataLoader workers that read samples.
        cache: The path of a `.npy` file. It is read if it exists, and written if not. Reading it
            measures the longest samples and a few others again, and raises if they have changed.

    Examples:
        >>> sequence_lengths([{"text": [5, 6, 7]}, {"text": [8]}], "text")
        array([3, 1])
        >>> sequence_lengths([(torch.ones(1, 400), "yes"), (torch.ones(1, 90), "no")], 0, axis=-1)
        array([400,  90])
    """
    if isinstance(key, list):
        raise TypeError(
            f"key names one value, got {key}; to measure several, pass a function that returns a "
            "tuple, such as lambda sample: (sample['source'], sample['target'])"
        )
    if isinstance(axis, bool) or not isinstance(axis, Integral):
        raise TypeError(f"axis must be an integer, got {axis!r}")
    whole_number("num_workers", num_workers, 0)
    measured = _Measured(dataset, key, axis)
    path = None if cache is None else Path(cache)
    lengths = column_lengths(dataset, key, axis)
    if path is not None and path.exists():
        lengths = read_cache(path, measured if lengths is None else lengths)
    else:
        if path is not None:
            check_writable(path)
        lengths = _measure_all(measured, num_workers) if lengths is None else lengths
        lengths = non_negative_numbers("lengths", lengths)
        if path is not None:
            write_cache(path, lengths)
    _warn_of_another_axis(measured, lengths)
    return lengths


class _Measured(Dataset[Any]):
    """A dataset's lengths, so that workers send back numbers and not samples."""

    def __init__(self, dataset: Any, key: Any, axis: int) -> None:
        self.dataset, self.key, self.axis = dataset, key, axis

    def __len__(self) -> int:
        return len(self.dataset)

    @override
    def __getitem__(self, index: int) -> Any:
        value = _value(self.key, self.dataset[index], index)
        fields = self._fields(value)
        lengths = [_length(field, self.axis, index) for field in fields]
        if self.axis and not any(map(_shape, fields)):
            raise ValueError(f"sample {index} gives a number, so axis={self.axis} has no effect")
        return lengths if fields is value else lengths[0]

    def shapes(self, index: int) -> list[tuple[int, ...]]:
        """Return the shape of each field of a sample."""
        return list(map(_shape, self._fields(_value(self.key, self.dataset[index], index))))

    def _fields(self, value: Any) -> tuple[Any, ...]:
        return value if callable(self.key) and isinstance(value, tuple) else (value,)


def _value(key: Any, sample: Any, index: int) -> Any:
    if callable(key):
        return key(sample)
    if key is None:
        if isinstance(sample, tuple) and not all(isinstance(item, Real) for item in sample):
            raise TypeError(f"sample {index} is a tuple; say which position to measure with key=")
        return sample
    if isinstance(sample, Mapping):
        if key not in sample:
            raise ValueError(f"sample {index} has no key {key!r}; its keys are {list(sample)}")
    elif not (isinstance(sample, Sequence) and key in range(-len(sample), len(sample))):
        raise ValueError(f"sample {index} is a {type(sample).__name__} without position {key!r}")
    return sample[key]


def _length(value: Any, axis: int, index: int) -> Any:
    if isinstance(value, Mapping):
        raise TypeError(f"sample {index} gives a dict of {list(value)}; choose one with key=")
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, Real):
        return value
    if not hasattr(value, "__len__"):
        raise TypeError(f"sample {index} gives {value!r}, which is not a sequence or a number")
    if axis == 0:
        return len(value)
    shape = _shape(value)
    if shape == (0,):
        return 0  # an empty list does not say how many axes its items would have
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"sample {index} has shape {shape}, which has no axis {axis}")
    return shape[axis]


def _shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, or the smallest one that holds a nested list."""
    if hasattr(value, "ndim"):
        return tuple(value.shape)
    if not isinstance(value, list | tuple) or not value or not has_axis(value[0]):
        return (len(value),) if hasattr(value, "__len__") else ()
    return (len(value), *map(max, zip_longest(*map(_shape, value), fillvalue=0)))


def _warn_of_another_axis(measured: _Measured, lengths: Array) -> None:
    if len(lengths) < 2:
        return
    is_constant = np.atleast_1d(lengths.min(axis=0) == lengths.max(axis=0))
    if not is_constant.any():
        return
    by_field = zip(*map(measured.shapes, spread(len(lengths)).tolist()), strict=True)
    for shapes in compress(by_field, is_constant):
        first = shapes[0]
        odd = next((shape for shape in shapes if shape != first and len(shape) == len(first)), None)
        if odd is not None:
            axis = max(at for at in range(len(first)) if first[at] != odd[at])
            warnings.warn(
                f"axis {measured.axis} has the same size in every sample, but another axis varies, "
                f"as in the shapes {first} and {odd}; to measure that one, pass "
                f"axis={-1 if 0 < axis == len(first) - 1 else axis}",
                stacklevel=3,
            )


def _measure_all(measured: _Measured, num_workers: int) -> Array:
    # Without its own generator, DataLoader would advance torch's global one.
    loader = DataLoader(
        measured, 64, num_workers=num_workers, collate_fn=list, generator=torch.Generator()
    )
    lengths = []
    with tqdm(total=len(measured), desc="Measuring lengths", unit="sample", delay=2) as progress:
        for chunk in loader:
            lengths += chunk
            progress.update(len(chunk))
    return np.array(lengths) if lengths else np.arange(0)
