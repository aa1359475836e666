"""The collator that pads each batch only as far as that batch needs."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, Literal

import torch

from omniloader._checks import one_of
from omniloader._core.regimes import FixedLength, NativeLength, Regime
from omniloader._tensors import IGNORE_INDEX, is_label, model_dtype
from omniloader.collate._columns import concat, for_loss, require_key, stack, stack_or_list
from omniloader.collate._levels import Level, loaded
from omniloader.collate._masks import (
    Masked,
    checked_lengths,
    hides_all,
    positions,
    put,
    supplied_mask,
)
from omniloader.collate._sequences import column_of, pad_rules
from omniloader.collate.rules import Concat, Keep, Key, Pad, Padded, Rules, Stack, checked_rules
from omniloader.data.schema import DatasetSchema, TensorSpec, UnifiedSchema

__all__ = ["DynamicCollator"]

_NATIVE = NativeLength()


class DynamicCollator:
    """Collate dicts or tuples of tensors, arrays or lists, and pad their sequences.

    By default, sequences are padded along their first axis, numbers are stacked, and other values
    are listed. `rules` changes that for the keys it names. The batch has the same structure as a
    sample. In a dict, masks and lengths are extra keys. In a tuple, a padded item becomes a
    `Padded`. Masks are made from lengths, so a real token may equal the pad value.

    Every argument can be read back as an attribute. Arguments that name keys, other than `rules`,
    apply at every level of a nested sample.

    Args:
        schema: Says which keys are sequences, and gives their dtypes, pad values and `time_dim`.
        keys: The keys to pad. By default these are the schema's sequences. Without a schema, every
            numeric value that has an axis is padded.
        regime: The length to pad to: one regime, or a mapping from key to regime. A single regime
            applies to every padded key, except class vectors under `label` or `labels` and images
            under `image` or `pixel_values`. Give other such keys the rule `Stack()`.
        pad_values: The value to pad each key with. The default is the spec's placeholder if there
            is a spec, -100 for integer `labels` and `shift_labels`, and otherwise 0.
        side: Which side to pad on.
        masks: `True` adds a bool `<key>_mask` for every sequence. A mapping from key to mask name
            adds only those masks. If a sample has its own mask under either name, the steps that
            it masks out stay masked out.
        lengths: Add `<key>_lengths`, the length of each sample up to its last unmasked step.
        rules: A `Pad`, `Stack`, `Concat` or `Keep` for each key or tuple position that needs one,
            nested like the sample. A rule overrides the arguments above.
        skip_none: Leave out samples that are `None`. If all of them are, return `None`.
        position_ids: Add `position_ids` that count the real tokens of `input_ids` from 0. Samples
            that have their own `position_ids` keep them.

    Examples:
        >>> collate = DynamicCollator(masks={"input_ids": "attention_mask"})
        >>> batch = collate([{"input_ids": [7, 8, 9]}, {"input_ids": [5]}])
        >>> batch["input_ids"].tolist(), batch["attention_mask"].tolist()
        ([[7, 8, 9], [5, 0, 0]], [[True, True, True], [True, False, False]])
    """

    def __init__(
        self,
        schema: DatasetSchema | UnifiedSchema | None = None,
        keys: Iterable[Key] | None = None,
        *,
        regime: Regime | Mapping[Any, Regime] = NativeLength(),
        pad_values: Mapping[Any, float] | None = None,
        side: Literal["right", "left"] = "right",
        masks: bool | Mapping[str, str] = True,
        lengths: bool = False,
        rules: Rules | None = None,
        skip_none: bool = False,
        position_ids: bool = False,
    ) -> None:
        if not isinstance(schema, DatasetSchema | UnifiedSchema | None):
            raise TypeError(f"schema must be a schema or None, got {schema!r}; name keys by keys=")
        if isinstance(keys, str):
            raise TypeError(f"keys must be a list of keys, such as [{keys!r}]")
        if not isinstance(masks, bool | Mapping):
            raise TypeError(f"masks must be a bool or a mapping of key to name, got {masks!r}")
        if not isinstance(pad_values, Mapping | None):
            raise TypeError(f"pad_values must map keys to fills, got {pad_values!r}")
        regimes = regime.values() if isinstance(regime, Mapping) else [regime]
        if not all(isinstance(each, Regime) for each in regimes):
            raise TypeError(f"regime must be a Regime such as NativeLength(), got {regime!r}")
        self.schema, self.keys = schema, None if keys is None else list(keys)
        self.regime = dict(regime) if isinstance(regime, Mapping) else regime
        self.pad_values = dict(pad_values or {})
        self.side = one_of("side", side, ("right", "left"))
        self.masks = dict(masks) if isinstance(masks, Mapping) else masks
        self.rules = checked_rules(rules)
        self.lengths, self.skip_none, self.position_ids = lengths, skip_none, position_ids
        specs = () if schema is None else schema.specs
        self._specs: dict[Key, TensorSpec] = {spec.name: spec for spec in specs}
        self._mask_names: dict[Any, str] = self.masks if isinstance(self.masks, dict) else {}
        self._named = [key for option in self._options().values() for key in option]
        for key, name in self._mask_names.items():
            if name in self._mask_names:
                raise ValueError(
                    f"masks names the mask of {key!r} {name!r}, which is a sequence; "
                    "choose another name"
                )
        if (declared := self._declared()) is not None and not self.rules:
            self._check_options(declared)
            for key in declared:
                self._width(key, None, 0)

    def __call__(self, samples: Sequence[Any]) -> Any:
        """Return the batch of `samples`."""
        if (kept := loaded(samples, self.skip_none)) is None:
            return None
        root, declared = Level(kept, self.rules), self._declared()
        rounds = not isinstance(self.regime, dict) and self.regime != _NATIVE
        pads = {level: pad_rules(level, declared, self._named, rounds) for level in root.walk()}
        if declared or self._named or self.position_ids:
            self._check_samples(pads, declared or [])
        return self._collate(root, pads)

    def _declared(self) -> list[Key] | None:
        """Return the keys that `keys` or the schema calls sequences, if either is given."""
        if self.keys is not None or self.schema is None:
            return self.keys
        return [key for key, spec in self._specs.items() if spec.is_sequence]

    def _options(self) -> dict[str, Iterable[Key]]:
        regimes = self.regime if isinstance(self.regime, dict) else {}
        return {"regime": regimes, "pad_values": self.pad_values, "masks": self._mask_names}

    def _check_options(self, keys: list[Key]) -> None:
        for name, option in self._options().items():
            for key in option:
                if key not in keys:
                    raise ValueError(f"{name} names {key!r}, but the sequence keys are {keys}")

    def _check_samples(self, pads: dict[Level, dict[Key, Pad]], declared: list[Key]) -> None:
        """Refuse arguments that name keys which these samples do not have."""
        present = dict.fromkeys(key for level in pads for key in (*level.columns, *level.rules))
        for key in declared:
            require_key(key, present)
        self._check_options([key for level in pads for key in pads[level]])
        in_dicts = [key for level in pads if not level.tuple_type for key in pads[level]]
        if self.position_ids and "input_ids" not in in_dicts:
            raise ValueError("position_ids=True needs dict samples with the sequence 'input_ids'")
        for key in self._mask_names.keys() - in_dicts:
            raise ValueError(
                f"masks names {key!r}, which is an item of a tuple; leave it out, and read the "
                "item's mask from its Padded.mask"
            )

    def _collate(self, level: Level, pads: dict[Level, dict[Key, Pad]]) -> Any:
        # Find the samples' own masks and lengths first, so that they are not collated as values.
        supplied: dict[Key, dict[str, list[Any]]] = {key: {} for key in pads[level]}
        taken: set[Key] = set()
        for key in () if level.tuple_type else pads[level]:
            supplied[key] = level.without_rule(f"{key}_mask", self._mask_names.get(key))
            taken.update(supplied[key])
            if self.lengths:
                taken.update(level.without_rule(self._lengths_name(key)))
        batch: dict[Any, Any] = {}
        padded: dict[Key, Masked] = {}
        for key, values in level.columns.items():
            if key in taken:
                continue
            if key in level.nested:
                try:
                    put(batch, key, self._collate(level.nested[key], pads))
                except ValueError as error:
                    raise ValueError(f"under {key!r}: {error}") from None
            elif key not in supplied:
                put(batch, key, self._join(key, values, level))
            elif level.tuple_type:
                item = self._pad(key, values, pads[level][key], {})
                batch[key] = Padded(item.values, item.mask(), item.lengths())
            else:
                item = padded[key] = self._pad(key, values, pads[level][key], supplied[key])
                put(batch, key, item.values)
                if name := self._mask_name(key, is_supplied=bool(supplied[key])):
                    put(batch, name, item.mask())
                if name := self._lengths_name(key):
                    put(batch, name, checked_lengths(name, level.columns.get(name, []), item))
        if self.position_ids and "input_ids" in padded and "position_ids" not in batch:
            batch["position_ids"] = positions(padded["input_ids"], batch.get("attention_mask"))
        return level.rebuilt(batch)

    def _mask_name(self, key: Key, is_supplied: bool) -> str | None:
        # A key such as special_tokens_mask is padded like any other, but needs no mask of its own.
        is_wanted = is_supplied or (self.masks is True and not str(key).endswith("_mask"))
        return self._mask_names.get(key, f"{key}_mask" if is_wanted else None)

    def _lengths_name(self, key: Key) -> str | None:
        return f"{key}_lengths" if self.lengths and not str(key).endswith("_mask") else None

    def _join(self, key: Key, values: list[Any], level: Level) -> Any:
        rule, spec = level.rules.get(key), self._specs.get(key)
        dtype = spec.dtype if spec else None
        if isinstance(rule, Keep):
            return values
        if isinstance(rule, Concat):
            joined = concat(key, values, rule.axis, dtype)
        elif isinstance(rule, Stack) or spec:
            joined = stack(key, values, dtype)
        else:
            joined = stack_or_list(key, values, may_lack=bool(self._specs))
        return joined if spec else for_loss(key, joined)

    def _pad(
        self, key: Key, values: list[Any], rule: Pad, supplied: dict[str, list[Any]]
    ) -> Masked:
        spec = self._specs.get(key)
        column = column_of(key, values, rule, spec)
        fill = self._fill(key, rule, column.dtype)
        is_unsigned = fill == IGNORE_INDEX and not column.dtype.is_signed
        if spec is None:
            column = column.to(torch.int64 if is_unsigned else model_dtype(key, column.dtype))
        regimes = rule.regime if isinstance(rule.regime, tuple) else [rule.regime] * len(rule.axes)
        widths = list(map(self._width, repeat(key), regimes, column.longest))
        if column.longest == [1] and any(map(hides_all, supplied.values())):
            # Every sample lacks this key and holds OmniLoader's one masked step. Samplers count
            # that as length 0, so rounding it up would exceed their budget.
            widths = [max(1, self._width(key, regimes[0], 0))]
        left = (rule.side or self.side) == "left"
        real = own = column.mask(widths, left)
        for name, flags in supplied.items():
            real = real & supplied_mask(name, flags, column, own, left)
        return Masked(column.padded(own, fill, left), own, real, column.lengths)

    def _width(self, key: Key, regime: Regime | None, longest: int) -> int:
        if regime is None:
            regime = self.regime.get(key, _NATIVE) if isinstance(self.regime, dict) else self.regime
        if key in self._specs and regime == FixedLength():
            regime = FixedLength(self._specs[key].time_dim)
        try:
            width = regime.padded_length(longest)
        except ValueError as error:
            raise ValueError(f"cannot pad {key!r}: {error}") from None
        if width % 1:
            raise ValueError(f"cannot pad {key!r} to {width}; the regime must give a whole number")
        return int(width)

    def _fill(self, key: Key, rule: Pad, dtype: torch.dtype) -> float:
        if rule.value is not None:
            return rule.value
        if key in self.pad_values:
            return self.pad_values[key]
        if key in self._specs:
            return self._specs[key].placeholder
        return IGNORE_INDEX if is_label(key, dtype) else 0
