"""Reading samples, and finding and measuring their values, for datasets and streams alike."""

import copy
import random
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from typing_extensions import override

from omniloader._tensors import has_axis, is_numeric

Key: TypeAlias = str | int | Callable[[Any], Any]


def look_up(key: Key | None, sample: Any) -> Any:
    """Return what `key` names in `sample`. `None` names the sample itself."""
    if key is None or callable(key):
        return sample if key is None else key(sample)
    try:
        return sample[key]
    except (LookupError, TypeError):
        if isinstance(sample, Mapping):
            raise ValueError(
                f"the sample has no key {key!r}; its keys are {list(sample)}"
            ) from None
        raise ValueError(f"the sample {reprlib.repr(sample)} has no key {key!r}") from None


def size_of(value: Any) -> float:
    """Return the length of a sequence. A number, such as a duration, is its own length."""
    if type(value) is list:
        return len(value)
    if isinstance(value, Mapping):
        raise TypeError(f"got a dict of {list(value)}; choose the key to measure")
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, Real):
        return value  # type: ignore[return-value]
    if not hasattr(value, "__len__"):
        raise TypeError(f"got {reprlib.repr(value)}, which is not a sequence or a number")
    return len(value)


def default_key(sample: Any) -> str | int | None:
    """Return the key of `input_ids`, or of the sample's only sequence. `None` is the sample."""
    if isinstance(sample, Mapping):
        items = dict(sample)
    elif isinstance(sample, tuple) and not all(isinstance(item, Real) for item in sample):
        items = dict(enumerate(sample))
    elif has_axis(sample):
        return None
    else:
        raise ValueError(
            f"the sample {reprlib.repr(sample)} is not a sequence of numbers; tokenize or decode "
            "it first, or say what to measure with length="
        )
    if "input_ids" in items:
        return "input_ids"
    found = [key for key, value in items.items() if has_axis(value) and is_numeric(value)]
    found = [key for key in found if not str(key).endswith("_mask")]
    if len(found) != 1:
        has = f"the sequences {found}" if found else f"no sequence of numbers, only {list(items)}"
        first = "" if found else "tokenize or decode it first, or "
        raise ValueError(f"the sample has {has}; {first}say what to measure with length=")
    return found[0]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, and put them back afterwards."""
    generator = torch.default_generator  # torch.manual_seed would seed the GPUs' too
    pythons, torchs = random.getstate(), generator.get_state()
    numpys: Any = np.random.get_state(legacy=False)
    if (key := numpys["state"].get("key")) is not None:
        numpys["state"]["key"] = key.tolist()  # NumPy sets a list twenty times as fast
    random.seed(seed)
    # NumPy and torch fill their twisters alike, so one seed would give both the same numbers.
    np.random.seed(seed ^ 0x9E3779B9)
    generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        generator.set_state(torchs)


def read_samples(dataset: Any, indices: list[int]) -> Iterable[Any]:
    """Return the samples at `indices`, in one call if the dataset has `__getitems__`."""
    if not (read_many := getattr(dataset, "__getitems__", None)):
        return map(dataset.__getitem__, indices)
    samples = read_many(indices)
    if not isinstance(samples, list) or len(samples) != len(indices):
        raise TypeError(
            f"{type(dataset).__name__}.__getitems__ must return a list with one sample for each "
            f"index, got {reprlib.repr(samples)}"
        )
    return samples


def plain_key(key: Any) -> Any:
    """Return a `group_by`, `together` or `apart` value that compares by its contents."""
    return key.item() if hasattr(key, "item") else key  # a tensor hashes by its address


def own_copy(value: Any) -> Any:
    """Return `value` with its tensors on the CPU, and no view that keeps a whole batch alive."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    return type(value)(map(own_copy, value)) if type(value) in (list, tuple) else value


def to_device(batch: Any, device: torch.device) -> Any:
    """Return `batch` with all its tensors on `device`. Only a copy to the CPU is waited for."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type != "cpu")
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            moved[key] = to_device(value, device)
        return moved
    if hasattr(batch, "to"):  # it may keep a part on the CPU, as a PackedSequence does
        return batch.to(device)
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(to_device(each, device) for each in batch)
    if is_dataclass(batch) and not isinstance(batch, type):
        batch = copy.copy(batch)
        for name in (each.name for each in fields(batch)):
            object.__setattr__(batch, name, to_device(getattr(batch, name), device))
    return batch


class Columns(Sequence[Any]):
    """Columns of one size, such as a tokenizer's output, read as a sequence of dicts."""

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        self.columns = dict(columns)

    @override
    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @override
    def __getitem__(self, index: Any) -> Any:
        return {name: column[index] for name, column in self.columns.items()}


def as_dataset(data: Any) -> Any:
    """Return `data` as something that gives a sample for each index."""
    if not isinstance(data, Mapping) or 0 in data:
        return data
    if any(hasattr(column, "column_names") for column in data.values()):
        raise TypeError(f"the data has the splits {list(data)}; pass one of them")
    sizes = {name: len(each) if hasattr(each, "__len__") else None for name, each in data.items()}
    if len(set(sizes.values())) != 1 or None in sizes.values():
        raise ValueError(f"a mapping must hold columns of one size, but has the sizes {sizes}")
    return Columns(data)
