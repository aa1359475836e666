"""The collator that joins samples end to end in one row."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import whole_number, whole_number_or_none
from omniloader._samples import Columns
from omniloader._tensors import LABEL_KEYS, has_axis, model_dtype
from omniloader.collate._columns import (
    for_loss,
    is_blank,
    is_sequence,
    require_key,
    stack_or_list,
    tells_kind,
)
from omniloader.collate._levels import Level, loaded
from omniloader.collate._pack import Pack
from omniloader.collate._rows import Rows
from omniloader.collate._targets import LOSS_MASKS, filled_mask, refuse_class_label, targets
from omniloader.collate.dynamic import DynamicCollator
from omniloader.collate.rules import Key, Rules, checked_rules

__all__ = ["PackedCollator"]


class PackedCollator:
    """Join samples end to end into one `[1, T]` row for a transformers model.

    Pass the whole batch to the model, as in `model(**batch)`. It is a dict with:

    - `key`: the tokens.
    - `labels`: the samples' labels, or their tokens if they have none. They are -100 on padding,
      on each sample's first token, and wherever a loss mask is 0.
    - `position_ids`: the samples' own, or positions that restart at each sample. Positions with
      several axes, `[3, T]` in a sample, are `[3, 1, T]` in the batch.
    - `cu_seq_lens_q/k` and `max_length_q/k`: the boundaries, for flash attention.
    - `pack_boundaries`, with `pad_to`: the boundaries in a fixed shape, for a compiled model. The
      last is repeated until there are `pad_to + 1`.
    - `use_cache=False`. With the cache, or a 2-D `attention_mask`, samples would see each other.

    Other sequences are joined like the tokens, numbers are stacked, and other values are listed.
    Every argument can be read back as an attribute.

    Args:
        key: The key of the tokens, or their position in a tuple.
        causal: Whether the model predicts each token from those before it. With `False`, as for
            an encoder, no labels are made, and a sample's first label is kept.
        pad_to: Pad the row to this length. The padding is a separate segment. A longer batch is
            an error.
        pad_value: The token to pad with.
        position_start: The position of each sample's first token.
        rules: A `Pad`, `Stack`, `Concat` or `Keep` for each key that does not hold one entry per
            token. They work as in `DynamicCollator`.
        skip_none: Leave out samples that are `None`. If all of them are, return `None`.
        multiple_of: Pad every sample to a multiple of this, for context parallelism. Its
            labels are -100. It is part of the sample's segment only if `causal`.
        seq_idx: Add `seq_idx`, the number of each token's segment. Convolutional and state-space
            layers need it to keep samples apart.
        block_mask: Add an additive `[1, 1, T, T]` `attention_mask`, for models that read the
            boundaries in no other way. Give the model's dtype, or `True` for float32.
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
        causal: bool = True,
        pad_to: int | None = None,
        pad_value: float = 0,
        position_start: int = 0,
        rules: Rules | None = None,
        skip_none: bool = False,
        multiple_of: int = 1,
        seq_idx: bool = False,
        block_mask: bool | torch.dtype = False,
        loss_masks: Iterable[Key] = LOSS_MASKS,
    ) -> None:
        if isinstance(loss_masks, str) or not isinstance(loss_masks, Iterable):
            raise TypeError(
                f"loss_masks must list keys, such as ['completion_mask'] or [], got {loss_masks!r}"
            )
        self.key, self.causal, self.pad_value = key, causal, pad_value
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
        pack = Pack(tokens, self.multiple_of, self.pad_to, self.causal)
        for mask in columns.keys() & {"attention_mask", f"{key}_mask"}:
            if not torch.cat(pack.per_token(mask, columns.pop(mask)).pieces).all():
                raise ValueError(f"a sample's {mask} holds zeros; pack samples without padding")
        masks = self._loss_masks(pack, level)
        _require_image_positions(level.columns)
        positions = pack.positions(self.position_start, own := columns.pop("position_ids", None))
        if own and positions.ndim == 2 and not self.block_mask:
            pack.check_restarts(positions)

        batch: dict[Any, Any] = {key: pack.row(tokens, self.pad_value)}
        labels = {"labels": batch[key]} if self.causal and "labels" not in rules else {}
        for name in LABEL_KEYS:
            if name in columns and (self.causal or has_axis(columns[name][0])):
                refuse_class_label(name, columns[name][0])
                labels[name] = pack.row(pack.per_token(name, columns.pop(name)), 0)
        for name, row in labels.items():
            real, first = pack.is_token[None], pack.offsets[None] == 0
            batch[name] = targets(name, row, masks, real, first, self.causal)
        columns.pop("labels_mask", None)
        for name, values in columns.items():
            if name in masks:
                batch[name] = masks[name]
            elif is_sequence(values) or (is_blank(values) and not pack.lengths.any()):
                batch[name] = pack.row(pack.per_token(name, values), 0)
            else:
                batch[name] = for_loss(name, stack_or_list(name, values, may_lack=False))
        batch |= {"position_ids": positions} | self._boundaries(pack)
        if rules:
            ruled = {name: values for name, values in level.columns.items() if name in rules}
            batch |= DynamicCollator(rules=rules)(Columns(ruled))
        return batch

    def _loss_masks(self, pack: Pack, level: Level) -> dict[Key, Tensor]:
        """Return the row of each loss mask. It is true throughout a sample that lacks the mask."""
        names = [level.key(name) for name in self.loss_masks]
        if set(names) - set(LOSS_MASKS) and not level.columns.keys() & names:
            raise ValueError(
                f"loss_masks names {names}, but the samples' keys are {list(level.columns)}; "
                "if a sample has no mask, set the key to None"
            )
        rows: dict[Key, Tensor] = {}
        for name in ("labels_mask", *names):
            flags = level.columns.get(name, [])
            if any(own is not None for own in flags):
                flags = filled_mask(flags, pack.lengths.tolist())
                rows[name] = pack.row(pack.per_token(name, flags), 0)
        return rows

    def _boundaries(self, pack: Pack) -> dict[str, Any]:
        marks: dict[str, Any] = {}
        for side in "qk":
            marks[f"cu_seq_lens_{side}"] = torch.from_numpy(pack.boundaries.astype(np.int32))
            marks[f"max_length_{side}"] = pack.longest
        if self.pad_to:
            fixed = np.full(self.pad_to + 1, self.pad_to, np.int32)
            fixed[: len(pack.boundaries)] = pack.boundaries
            marks["pack_boundaries"] = torch.from_numpy(fixed)
        if self.seq_idx:
            marks["seq_idx"] = pack.seq_idx()
        if self.block_mask:
            dtype = self.block_mask if isinstance(self.block_mask, torch.dtype) else torch.float32
            marks["attention_mask"] = pack.block_mask(dtype)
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
    return tokens.to(model_dtype(key, tokens.dtype))


def _require_image_positions(columns: dict[Any, list[Any]]) -> None:
    """Refuse to count through an image, where the model would have given it rows and columns."""
    for name in columns.keys() & {"image_grid_thw", "video_grid_thw"}:
        positions = columns.get("position_ids")
        for i, grid in enumerate(columns[name]):
            if tells_kind(grid) and (positions is None or positions[i] is None):
                raise ValueError(
                    f"sample {i} has {name!r}, so in a pack it needs its own position_ids, such as "
                    "those of the model's get_rope_index"
                )
