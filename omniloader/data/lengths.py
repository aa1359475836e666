"""Measure a dataset once, so that samplers never have to read a sample."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from itertools import compress, zip_longest
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from omniloader._arrow import column_lengths
from omniloader._checks import Array, non_negative_numbers, whole_number
from omniloader._samples import as_dataset, look_up, read_samples, seeded, size_of
from omniloader._tensors import has_axis
from omniloader.data._cache import check_writable, read_cache, spread, write_cache

__all__ = ["sequence_lengths"]

_CHUNK = 64
_MOST_FIELDS = 8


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
        dataset: Anything with `len` and integer indexing, or a mapping of columns such as a
            tokenizer's output. A sample that is `None` has length 0.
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
    dataset = as_dataset(dataset)
    path = None if cache is None else Path(cache)
    lengths = column_lengths(dataset, key, axis)
    if path is not None and path.exists():
        lengths = read_cache(path, dataset, partial(measure, key, axis), lengths)
    else:
        if path is not None:
            check_writable(path)
        if lengths is None:
            lengths = as_array(read_each(dataset, partial(_known, key, axis), num_workers))
        lengths = non_negative_numbers("lengths", lengths)
        if path is not None:
            write_cache(path, lengths)
    _warn_of_another_axis(dataset, key, axis, lengths)
    return lengths


def length_of(key: Any, sample: Any, axis: int = 0) -> Any:
    """Return a sample's length, or a tuple with each field's. `None` says that it has none."""
    if sample is None or (value := _value(key, sample)) is None:
        return None
    fields = _fields(key, value)
    if axis and not any(map(_shape, fields)):
        raise ValueError(f"it gives a number, so axis={axis} has no effect")
    if fields is value:
        return tuple(_length(field, axis) for field in fields)
    is_row = callable(key) and (type(value) is list or getattr(value, "ndim", 0) == 1)
    is_few = is_row and not axis and 0 < len(value) <= _MOST_FIELDS
    return _FewItems(len(value)) if is_few else _length(value, axis)


def measure(key: Any, axis: int, sample: Any, index: int) -> Any:
    """Return `length_of` the sample. An error names its index."""
    try:
        return length_of(key, sample, axis)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot measure sample {index}: {error}") from error


def _known(key: Any, axis: int, sample: Any, index: int) -> Any:
    """An array cannot say that a sample is to be left out, and a 0 would hide it from a budget."""
    if (length := measure(key, axis, sample, index)) is None and sample is not None:
        raise TypeError(f"cannot measure sample {index}: got None, which has no length")
    return length


class _FewItems(int):
    """The length of a function's row that is so short that its items may be meant as fields."""


def as_array(lengths: list[Any]) -> Array:
    """Return what `measure` gave as an array. A sample that is `None` has length 0."""
    known = [length for length in lengths if length is not None]
    if not known:
        return np.zeros(len(lengths), np.int64)
    if len(known) > 1 and set(map(type, known)) == {_FewItems} and len(set(known)) == 1:
        raise ValueError(
            f"the function returns a row of {known[0]} items for every sample, which may be one "
            "sequence or several fields; return a tuple for fields, such as (source, target), or "
            "else the row's len()"
        )
    blank = np.zeros_like(known[0]).tolist()
    return np.array([blank if length is None else length for length in lengths])


def read_each(
    dataset: Any, function: Callable[[Any, int], Any], num_workers: int, context: Any = None
) -> list[Any]:
    """Return `function(sample, index)` for every sample. Workers send back only those results."""
    loader: DataLoader[Any] = DataLoader(
        range(len(dataset)),  # type: ignore[arg-type]
        _CHUNK,
        num_workers=num_workers,
        collate_fn=partial(_read_chunk, dataset, function),
        multiprocessing_context=context if num_workers else None,
        generator=torch.Generator(),  # or else it would advance torch's global one
    )
    results = []
    # With `disable=None`, a bar is drawn only on a terminal, and so never into a log file.
    with tqdm(desc="Measuring lengths", total=len(dataset), delay=2, disable=None) as progress:
        for chunk in loader:
            results += chunk
            progress.update(len(chunk))
    return results


def _read_chunk(dataset: Any, function: Callable[[Any, int], Any], indices: list[int]) -> list[Any]:
    with seeded(indices[0] // _CHUNK):  # so that a random crop gives all ranks one result
        return list(map(function, read_samples(dataset, indices), indices))


def _fields(key: Any, value: Any) -> tuple[Any, ...]:
    return value if callable(key) and isinstance(value, tuple) else (value,)


def _value(key: Any, sample: Any) -> Any:
    if key is None and isinstance(sample, tuple) and not all(isinstance(x, Real) for x in sample):
        raise TypeError("it is a tuple; say which position to measure")
    return look_up(key, sample)


def _length(value: Any, axis: int) -> Any:
    length = size_of(value)
    if not axis or not (shape := _shape(value)):
        return length
    if shape == (0,):
        return 0  # an empty list does not say how many axes its items would have
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"it has shape {shape}, which has no axis {axis}")
    return shape[axis]


def _shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, or the smallest one that holds a nested list."""
    if hasattr(value, "ndim"):
        return tuple(value.shape)
    if not isinstance(value, list | tuple) or not value or not has_axis(value[0]):
        return (len(value),) if hasattr(value, "__len__") else ()
    return (len(value), *map(max, zip_longest(*map(_shape, value), fillvalue=0)))


def _warn_of_another_axis(dataset: Any, key: Any, axis: int, lengths: Array) -> None:
    if len(lengths) < 2 or not (is_constant := np.atleast_1d(np.ptp(lengths, 0) == 0)).any():
        return
    samples = (dataset[index] for index in spread(len(lengths)).tolist())
    rows = (map(_shape, _fields(key, _value(key, each))) for each in samples if each is not None)
    for first, *others in compress(zip(*rows, strict=True), is_constant):
        if odd := next((each for each in others if each != first and len(each) == len(first)), ()):
            varying = max(at for at in range(len(first)) if first[at] != odd[at])
            warnings.warn(
                f"axis {axis} has the same size in every sample, but another axis varies, as in "
                f"the shapes {first} and {odd}; to measure that one, pass "
                f"axis={-1 if 0 < varying == len(first) - 1 else varying}",
                stacklevel=3,
            )
