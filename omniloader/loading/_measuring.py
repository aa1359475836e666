"""Finding the lengths and the keys of indexed data, in one reading of it."""

import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from omniloader._arrow import column_keys, column_lengths
from omniloader._run.settings import Settings
from omniloader._samples import default_key, look_up, plain_key, read_samples, seeded
from omniloader.data.lengths import as_array, measure, read_each

RULES = ("group_by", "together", "apart")


class Measured(NamedTuple):
    """What a loader has found in its data.

    Attributes:
        key: The key that the lengths are of, if they have one.
        keys: Each rule's keys, or `None`.
        withheld: The samples that have no length, and those whose `together` group lacks one.
    """

    lengths: Any
    key: str | int | None
    keys: dict[str, Any]
    withheld: frozenset[int]


def is_indexed(data: Any) -> bool:
    can_be_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return can_be_indexed and not isinstance(data, IterableDataset | str | bytes)


def measure_all(dataset: Any, settings: Settings) -> Measured:
    """Return the lengths and each rule's keys, whether given as a key, a function or an array."""
    key = length = settings.length
    if length is None:
        samples = (each for at in range(len(dataset)) for each in read_samples(dataset, [at]))
        with seeded(0):
            some = list(islice((sample for sample in samples if sample is not None), 2))
        key = default_key(some[0] if some else [])
        if any(isinstance(each, Mapping) and _is_padded(each) for each in some):
            warnings.warn(
                "the samples are padded already, so the loader cannot save that padding; tokenize "
                "them with padding=False",
                stacklevel=6,
            )
        # Our own datasets know their lengths. Another's attribute may be in any unit.
        is_ours = type(dataset).__module__.startswith("omniloader.")
        length = getattr(dataset, "lengths", key) if is_ours else key
    found = {"length": length, **{name: getattr(settings, name) for name in RULES}}
    wanted = {name: each for name, each in found.items() if _is_key(name, each)}
    for name, each in list(wanted.items()):
        column = (column_lengths if name == "length" else column_keys)(dataset, each)
        if column is not None:
            found[name] = column
            del wanted[name]
    withheld: set[int] = set()
    if wanted:
        rows = read_each(dataset, partial(_values, wanted), settings.num_workers, settings.context)
        for at, name in enumerate(wanted):
            values = [row[at] for row in rows]
            found[name] = as_array(values) if name == "length" else _filled(name, values)
            if name == "length":
                withheld |= {index for index, value in enumerate(values) if value is None}
            elif name == "together":
                withheld |= _in_broken_groups(values)
    key = key if isinstance(key, str | int) else None
    return Measured(found.pop("length"), key, found, frozenset(withheld))


def _in_broken_groups(keys: list[Any]) -> set[int]:
    """Return the samples whose group has lost a member. That one is `None`, and so has no key."""
    sizes, lost = Counter(key for key in keys if key is not ...), keys.count(...)
    if not (lost and sizes):
        return set()
    whole = max(sizes.values())
    lacking = sum(whole - size for size in sizes.values())
    if lacking > lost or (lost - lacking) % whole:
        raise ValueError(
            f"the sample at index {keys.index(...)} is None, and since the together groups differ "
            "in size, it is not known which one it belongs to; pass together as an array"
        )
    return {index for index, key in enumerate(keys) if key is not ... and sizes[key] < whole}


def _is_padded(sample: Mapping[Any, Any]) -> bool:
    mask = sample.get("attention_mask")
    return mask is not None and np.ndim(mask) == 1 and not all(mask)


def _is_key(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return (name, value) != ("apart", "copies")
    is_bare = name == "length" and value is None  # the sample itself is the sequence
    return is_bare or callable(value) or isinstance(value, int | np.integer)


def _values(keys: Mapping[str, Any], sample: Any, index: int) -> list[Any]:
    return [
        measure(key, 0, sample, index) if name == "length" else _rule_key(name, key, sample, index)
        for name, key in keys.items()
    ]


def _rule_key(name: str, key: Any, sample: Any, index: int) -> Any:
    if sample is None:
        return ...
    try:
        return plain_key(look_up(key, sample))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} failed at index {index}: {error}") from error


def _filled(name: str, keys: list[Any]) -> list[Any]:
    """Give each sample that is `None` a key that binds it to no other, and makes no new group."""
    group = next((key for key in keys if key is not ...), 0)
    return [
        key if key is not ... else group if name == "group_by" else f"None at {index}"
        for index, key in enumerate(keys)
    ]
