"""Measuring a dataset once, so that planning never reads a sample."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm
from typing_extensions import override

from omniloader._arrow import column_lengths
from omniloader._checks import Array, non_negative_numbers, whole_number

__all__ = ["sequence_lengths"]

_SPOT_CHECKS = 16


def sequence_lengths(
    dataset: Any,
    key: str | int | Callable[[Any], Any] | None = None,
    *,
    num_workers: int = 0,
    cache: str | os.PathLike[str] | None = None,
) -> Array:
    """Return the length of every sample of a map-style dataset.

    A sequence counts as its first axis, and a number (a duration, say) as itself. A column of a
    Hugging Face dataset is measured in its Arrow storage, without decoding rows.

    Args:
        dataset: Anything with `len` and integer indexing.
        key: Where the sequence is: a dict key, a tuple position, or a function of the sample.
            A function that returns a tuple gives one field for each entry. `None` measures the
            sample itself.
        num_workers: The number of DataLoader workers that read samples.
        cache: A `.npy` file to read if it exists, and else to write. One that does not match the
            dataset's size, and a few samples measured again, is refused.

    Examples:
        >>> sequence_lengths([{"text": [5, 6, 7]}, {"text": [8]}], "text")
        array([3, 1])
    """
    if isinstance(key, list):
        raise TypeError(
            f"key names one value, got {key}; for several, return a tuple from a function"
        )
    whole_number("num_workers", num_workers, 0)
    measured = _Measured(dataset, partial(_measure, key))
    if cache is not None and Path(cache).exists():
        return _read_cache(Path(cache), measured)
    lengths = column_lengths(dataset, key)
    lengths = _measure_all(measured, num_workers) if lengths is None else lengths
    lengths = non_negative_numbers("lengths", lengths)
    if cache is not None:
        _write_cache(Path(cache), lengths)
    return lengths


class _Measured(Dataset[Any]):
    """A dataset's lengths, so that workers send back numbers and not samples."""

    def __init__(self, dataset: Any, measure: Callable[[Any, int], Any]) -> None:
        self.dataset, self.measure = dataset, measure

    def __len__(self) -> int:
        return len(self.dataset)

    @override
    def __getitem__(self, index: int) -> Any:
        return self.measure(self.dataset[index], index)


def _measure(key: Any, sample: Any, index: int) -> Any:
    if callable(key):
        value = key(sample)
        if isinstance(value, tuple):
            return [_length(field, index) for field in value]
        return _length(value, index)
    if key is None:
        if isinstance(sample, tuple) and not all(isinstance(item, Real) for item in sample):
            raise TypeError(f"sample {index} is a tuple; say which position to measure with key=")
        return _length(sample, index)
    if isinstance(sample, Mapping):
        if key not in sample:
            raise ValueError(f"sample {index} has no key {key!r}; its keys are {list(sample)}")
    elif not (isinstance(sample, Sequence) and key in range(-len(sample), len(sample))):
        raise ValueError(f"sample {index} is a {type(sample).__name__} without position {key!r}")
    return _length(sample[key], index)


def _length(value: Any, index: int) -> Any:
    if isinstance(value, Mapping):
        raise TypeError(f"sample {index} gives a dict of {list(value)}; choose one with key=")
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, Real):
        return value
    if not hasattr(value, "__len__"):
        raise TypeError(f"sample {index} gives {value!r}, which is no sequence and no number")
    return len(value)


def _measure_all(measured: _Measured, num_workers: int) -> Array:
    # With a generator of its own, DataLoader leaves torch's global one alone.
    loader = DataLoader(
        measured, 64, num_workers=num_workers, collate_fn=list, generator=torch.Generator()
    )
    lengths = []
    with tqdm(total=len(measured), desc="Measuring lengths", unit="sample", delay=2) as progress:
        for chunk in loader:
            lengths += chunk
            progress.update(len(chunk))
    return np.array(lengths) if lengths else np.arange(0)


def _read_cache(path: Path, measured: _Measured) -> Array:
    remedy = "delete it to measure again"
    try:
        with path.open("rb") as file:
            lengths = non_negative_numbers("lengths", np.lib.format.read_array(file))
    except (ValueError, TypeError) as error:
        raise ValueError(f"cache {path} holds no lengths ({error}); {remedy}") from None
    if len(lengths) != len(measured):
        raise ValueError(
            f"cache {path} has {len(lengths)} lengths for {len(measured)} samples; {remedy}"
        )
    spots = np.linspace(0, len(lengths) - 1, min(_SPOT_CHECKS, len(lengths)), dtype=int)
    for index in spots.tolist():
        cached, fresh = lengths[index].tolist(), measured[index]
        if cached != fresh:
            raise ValueError(f"cache {path} has {cached} for sample {index}, not {fresh}; {remedy}")
    return lengths


def _write_cache(path: Path, lengths: Array) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid4().hex}")  # several ranks may write at once
    try:
        with draft.open("wb") as file:
            np.save(file, lengths)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
