"""Split samples into columns, level by level, and match each column with its rule."""

from collections.abc import Mapping, Sequence
from typing import Any

from omniloader._samples import Columns
from omniloader.collate._columns import columns_of, require_all, require_key
from omniloader.collate.rules import Concat, Keep, Key, Rule, Rules


def loaded(samples: Sequence[Any], skip_none: bool) -> Sequence[Any] | None:
    """Return the samples to collate, or `None` if `skip_none` leaves none."""
    if not skip_none or not len(samples):
        return samples
    return [sample for sample in samples if sample is not None] or None


def named_columns(samples: Sequence[Any]) -> dict[Any, list[Any]]:
    """Return the columns of dicts by key, of named tuples by field, and of tuples by position."""
    if isinstance(samples, Columns):  # making dicts and taking them apart again is slow
        return dict(samples.columns)
    kinds = set(map(type, samples))
    if kinds == {dict} or all(issubclass(kind, Mapping) for kind in kinds):
        return columns_of(samples)
    for i, sample in enumerate(samples):
        if sample is None:
            raise TypeError(f"sample {i} is None; to leave such samples out, pass skip_none=True")
    if not all(issubclass(kind, tuple) for kind in kinds):
        got = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"samples must be dicts, or all be tuples, got {got}")
    for i, sample in enumerate(samples):
        if len(sample) != len(samples[0]):
            raise ValueError(
                f"sample {i} has {len(sample)} items, but sample 0 has {len(samples[0])}"
            )
    names = getattr(samples[0], "_fields", range(len(samples[0])))
    return dict(zip(names, map(list, zip(*samples, strict=True)), strict=True))


class Level:
    """One level of the samples: the top one, or a nested dict or tuple that `rules` names.

    Attributes:
        columns: The values under each key.
        rules: The rule of each key that has one.
        nested: The level under each key whose rules are a mapping.
    """

    def __init__(self, samples: Sequence[Any], rules: Rules) -> None:
        self.columns = named_columns(samples)
        self.tuple_type: Any = type(samples[0]) if isinstance(samples[0], tuple) else None
        self.rules: dict[Key, Rule] = {}
        self.nested: dict[Key, Level] = {}
        for name, rule in rules.items():
            key = self.key(name)
            if isinstance(rule, Keep) and not self.tuple_type:
                self.columns.setdefault(key, [None] * len(samples))
            if self.tuple_type or not isinstance(rule, Concat):
                require_key(key, self.columns)
            if isinstance(rule, Rule):
                self.rules[key] = rule
            else:
                self.nested[key] = _nested(key, self.columns[key], rule)

    def walk(self) -> list["Level"]:
        """Return this level and all below it."""
        return [self, *(level for each in self.nested.values() for level in each.walk())]

    def without_rule(self, *keys: str | None) -> dict[str, list[Any]]:
        """Return the columns among `keys` that exist and have no rule of their own."""
        return {k: self.columns[k] for k in keys if k and k in self.columns and k not in self.rules}

    def rebuilt(self, batch: dict[Any, Any]) -> Any:
        """Return the collated columns in the samples' own kind of container."""
        if not self.tuple_type:
            return batch
        return getattr(self.tuple_type, "_make", tuple)(batch.values())

    def key(self, name: Key) -> Key:
        """Return the column for `name`. A named tuple's fields can be given by position."""
        size = len(self.columns)
        if self.tuple_type and isinstance(name, int) and -size <= name < size:
            return list(self.columns)[name]
        return name


def _nested(key: Key, values: list[Any], rules: Rules) -> Level:
    if any(isinstance(value, tuple) for value in values):
        require_all(key, values)
    try:
        return Level([{} if value is None else value for value in values], rules)
    except (TypeError, ValueError) as error:
        raise type(error)(f"under {key!r}, which has nested rules: {error}") from None
