"""The keys that say who may share a batch, by dataset index."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from omniloader._arrow import column_values
from omniloader._checks import Array
from omniloader._core.cutting import small_keys
from omniloader._core.dealing import met_before
from omniloader._core.sorting import runs_of


@dataclass(frozen=True, eq=False)
class Keys:
    """An integer for each sample. Without `codes`, that is the sample's own index."""

    codes: Array | None = None
    names: tuple[Any, ...] = ()  # the user's own keys, by code, where those were not integers

    def at(self, indices: Array) -> Array:
        return (indices if self.codes is None else self.codes[indices]).astype(np.int64)

    def name(self, code: int) -> str:
        return repr(self.names[code] if self.names else int(code))


@dataclass(frozen=True)
class Rules:
    group_by: Keys | None = None
    together: Keys | None = None
    apart: Keys | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def at(self, indices: Array) -> dict[str, Any]:
        """Return each rule's keys for the samples at `indices`."""
        return {name: keys.at(indices) for name, keys in vars(self).items() if keys}

    def check(self, indices: Array) -> None:
        """Refuse samples that one rule puts together and another keeps apart."""
        if not (self.together and len(indices)):
            return
        units = self.together.at(indices)
        if self.group_by:
            order = runs_of(units)[0]
            groups = self.group_by.at(indices[order])
            for at in np.flatnonzero((np.diff(units[order]) == 0) & (np.diff(groups) != 0)):
                raise ValueError(
                    f"the samples with together key {self.together.name(units[order[at]])} must "
                    f"share a batch, but have the group_by keys {self.group_by.name(groups[at])} "
                    f"and {self.group_by.name(groups[at + 1])}"
                )
        if self.apart:
            keys = self.apart.at(indices)
            for at in met_before(small_keys(units), small_keys(keys)):
                raise ValueError(
                    f"the samples with together key {self.together.name(units[at])} must share a "
                    f"batch, but two of them have the apart key {self.apart.name(keys[at])}"
                )


def as_keys(name: str, values: Any, size: int) -> Keys | None:
    """Return a user's keys, one for each of `size` samples. An integer array is not copied."""
    if values is None:
        return None
    if isinstance(values, str):
        if (name, values) == ("apart", "copies"):
            return Keys()
        raise TypeError(f"{name} must hold a key for each sample, got the string {values!r}")
    values = column_values(values)
    values = values.numpy(force=True) if hasattr(values, "detach") else values
    if not hasattr(values, "__len__") or hasattr(values, "keys") != hasattr(values, "to_numpy"):
        raise TypeError(f"{name} must be a list or an array of keys, got {type(values).__name__}")
    if len(values) != size:
        raise ValueError(
            f"{name} has {len(values)} keys, but lengths has {size} entries; "
            "give one key for each sample of the dataset"
        )
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biu":
        return Keys(values)
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    kinds = set(map(type, values))
    for kind in kinds:
        if not issubclass(kind, str | Integral | np.bool_):
            at = [type(key) for key in values].index(kind)
            raise TypeError(
                f"{name} must hold integers or strings, but {name}[{at}] is {values[at]!r}"
            )
    if not any(issubclass(kind, str) for kind in kinds) and np.asarray(values).dtype.kind in "biu":
        return Keys(np.asarray(values))  # so that a list gives the same batches as an array
    codes = {key: code for code, key in enumerate(dict.fromkeys(values))}
    return Keys(np.fromiter(map(codes.__getitem__, values), np.int64, size), tuple(codes))
