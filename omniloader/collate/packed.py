"""The collator that joins samples end to end in one row."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import whole_number, whole_number_or_none
from omniloader._tensors import IGNORE_INDEX, LABEL_KEYS, has_axis
from omniloader.collate._columns import is_blank, is_sequence, require_key, stack_or_list
from omniloader.collate._levels import Level, loaded
from omniloader.collate._pack import Pack
from omniloader.collate._rows import Rows
from omniloader.collate.dynamic import DynamicCollator
from omniloader.collate.rules import Key, Rules, checked_rules

__all__ = ["PackedCollator"]

_LOSS_MASKS = ("completion_mask", "assistant_masks")


class PackedCollator:
    """Join samples end to end into one `[1, T]` row for a transformers causal language model.

    Pass the whole batch to the model, as in `model(**batch)`. It is a dict with:

    - `key`: the tokens.
    - `labels`: the samples' labels, or their tokens if they have none. They are -100 on padding,
      on each sample's first token, and wherever a loss mask is 0.
    - `position_ids`: the samples' own, or positions that restart at each sample.
    - `cu_seq_lens_q/k` and `max_length_q/k`: the boundaries, for flash attention.
    - `use_cache=False`. With the cache, or a 2-D `attention_mask`, samples would see each other.

    Other sequences are joined like the tokens, numbers are stacked, and other values are listed.
    Every argument can be read back as an attribute.

    Args:
        key: The key of the tokens, or their position in a tuple.
        pad_to: Pad the row to this length. The padding is a separate segment. A longer batch is
            an error.
        pad_value: The token to pad with.
        position_start: The position of each sample's first token.
        rules: A `Pad`, `Stack`, `Concat` or `Keep` for each key that does not hold one entry per
            token. They work as in `DynamicCollator`.
        skip_none: Leave out samples that are `None`. If all of them are, return `None`.
        multiple_of: Pad every sample to a multiple of this, for context parallelism. The
            boundaries include that padding, and its labels are -100.
        seq_idx: Add `seq_idx`, the number of each token's segment. Convolutional and state-space
            layers need it to keep samples apart.
        block_mask: Add a causal, additive `[1, 1, T, T]` `attention_mask`, for models that do not
            read the boundaries from `position_ids`.
        loss_masks: The keys that are 0 on tokens that should not be trained on. They apply to
            `labels` and `shift_labels`, and so does `labels_mask`. A sample without them is
            trained on in full.

    Examples:
        >>> batch = PackedCollator()([{"input_ids": [7, 8, 9]}, {"input_ids": [5, 6]}])
        >>> batch["position_ids"].tolist(), batch["labels"].tolist()
        ([[0, 1, 2, 0, 1]], [[-100, 8, 9, -100, 6]])
    """

    def __init__(
        self,
        key: Key = "input_ids",
        *,
        pad_to: int | None = None,
        pad_value: float = 0,
        position_start: int = 0,
        rules: Rules | None = None,
        skip_none: bool = False,
        multiple_of: int = 1,
        seq_idx: bool = False,
        block_mask: bool = False,
        loss_masks: Iterable[Key] = _LOSS_MASKS,
    ) -> None:
        if isinstance(loss_masks, str) or not isinstance(loss_masks, Iterable):
            raise TypeError(
                f"loss_masks must list keys, such as ['completion_mask'] or [], got {loss_masks!r}"
            )
        self.key, self.pad_value = key, pad_value
        self.pad_to = whole_number_or_none("pad_to", pad_to)
        self.position_start = whole_number("position_start", position_start, 0)
        self.rules = checked_rules(rules)
        self.multiple_of = whole_number("multiple_of", multiple_of)
        self.skip_none, self.seq_idx, self.block_mask = skip_none, seq_idx, block_mask
        self.loss_masks = tuple(loss_masks)
        if (self.pad_to or 0) % self.multiple_of:
            raise ValueError(f"pad_to={pad_to} must be a multiple of multiple_of={multiple_of}")
        for name in self.rules.keys() & {key, "attention_mask"}:
            raise ValueError(f"PackedCollator handles {name!r} itself; leave it out of rules")

    def __call__(self, samples: Sequence[Any]) -> Any:
        """Return the row of `samples`."""
        if (kept := loaded(samples, self.skip_none)) is None:
            return None
        level = Level(kept, self.rules)
        rules = {level.key(name): rule for name, rule in self.rules.items()}
        columns = {key: values for key, values in level.columns.items() if key not in rules}
        key = level.key(self.key)
        require_key(key, columns)
        tokens = _tokens(key, columns.pop(key))
        pack = Pack(tokens, self.multiple_of, self.pad_to)
        for mask in columns.keys() & {"attention_mask", f"{key}_mask"}:
            if not torch.cat(pack.per_token(mask, columns.pop(mask)).pieces).all():
                raise ValueError(f"a sample's {mask} holds zeros; pack samples without padding")
        masks = self._loss_masks(pack, level)
        positions = pack.positions(self.position_start, columns.pop("position_ids", None))

        batch: dict[Any, Any] = {key: pack.row(tokens, self.pad_value)}
        for name in LABEL_KEYS:
            if name in columns or (name == "labels" and name not in rules):
                rows = pack.per_token(name, columns.pop(name)) if name in columns else tokens
                batch[name] = _targets(pack, rows, masks.values(), shift=name == "shift_labels")
        columns.pop("labels_mask", None)
        for name, values in columns.items():
            if name in masks:
                batch[name] = masks[name]
            elif is_sequence(values) or (is_blank(values) and not pack.lengths.any()):
                batch[name] = pack.row(pack.per_token(name, values), 0)
            else:
                batch[name] = stack_or_list(name, values, may_lack=False)
        batch |= {"position_ids": positions} | self._boundaries(pack)
        return batch | _by_rule(level, rules, len(kept)) if rules else batch

    def _loss_masks(self, pack: Pack, level: Level) -> dict[Key, Tensor]:
        """Return the row of each loss mask. It is true throughout a sample that lacks the mask."""
        names = [level.key(name) for name in self.loss_masks]
        if set(names) - set(_LOSS_MASKS) and not level.columns.keys() & names:
            raise ValueError(
                f"loss_masks names {names}, but the samples' keys are {list(level.columns)}; "
                "if a sample has no mask, set the key to None"
            )
        rows: dict[Key, Tensor] = {}
        for name in ("labels_mask", *names):
            flags = level.columns.get(name, [])
            if any(own is not None for own in flags):
                pairs = zip(flags, pack.lengths.tolist(), strict=True)
                flags = [[True] * length if own is None else own for own, length in pairs]
                rows[name] = pack.row(pack.per_token(name, flags), 0)
        return rows

    def _boundaries(self, pack: Pack) -> dict[str, Any]:
        marks: dict[str, Any] = {}
        for side in "qk":
            marks[f"cu_seq_lens_{side}"] = torch.from_numpy(pack.boundaries.astype(np.int32))
            marks[f"max_length_{side}"] = pack.longest
        if self.seq_idx:
            marks["seq_idx"] = pack.seq_idx()
        if self.block_mask:
            marks["attention_mask"] = pack.block_mask()
        return marks | {"use_cache": False}


def _tokens(key: Key, values: list[Any]) -> Rows:
    try:
        tokens = Rows.of(key, values)
    except ValueError as error:
        if all(has_axis(value) and len(value) == 1 for value in values):
            raise ValueError(f"{key!r} has shape (1, T); drop the batch axis") from error
        raise
    if tokens.longest == [1] and tokens.pieces[0].ndim > 1 and not tokens.dtype.is_floating_point:
        raise ValueError(f"{key!r} has shape (1, T); drop the tokenizer's batch axis")
    return tokens


def _targets(pack: Pack, rows: Rows, masks: Iterable[Tensor], shift: bool) -> Tensor:
    """Return a row of labels. With `shift`, each cell is the label of the token after it."""
    targets = pack.row(rows if rows.dtype.is_floating_point else rows.to(torch.int64), IGNORE_INDEX)
    if not shift:
        starts = torch.from_numpy(pack.boundaries[:-1]).to(targets.device)
        targets.index_fill_(1, starts, IGNORE_INDEX)  # no sample predicts the next one's start
    for mask in masks:
        hidden = mask == 0
        if shift:
            hidden[0, ~pack.is_token | (pack.offsets == 0)] = False
            hidden = hidden.roll(-1, 1)
        targets[hidden] = IGNORE_INDEX
    return targets


def _by_rule(level: Level, rules: Rules, size: int) -> dict[Any, Any]:
    columns = {key: values for key, values in level.columns.items() if key in rules}
    samples = [{key: values[i] for key, values in columns.items()} for i in range(size)]
    return DynamicCollator(rules=rules)(samples)
