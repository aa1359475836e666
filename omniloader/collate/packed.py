"""The collator for packs: samples end to end in one row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniloader._checks import whole_number, whole_number_or_none
from omniloader._tensors import check_fill
from omniloader.collate._columns import (
    IGNORE_INDEX,
    Ragged,
    columns_of,
    is_sequence,
    stack_or_list,
)

__all__ = ["PackedCollator"]


class PackedCollator:
    """Join a batch into one `[1, T]` row, as a transformers causal language model takes it.

    The batch holds `key`; `labels` (the samples' own, else their tokens; -100 on each sample's
    first token and on padding); `position_ids` that restart at each sample; `cu_seq_lens_q/k` and
    `max_length_q/k`; and `use_cache=False`. It has no `attention_mask`. With one, or with the
    cache, the samples would silently see each other. Other per-token keys are joined alike,
    numbers are stacked, and the rest is listed.

    Args:
        key: The key of the tokens.
        pad_to: Pad the row to this length, with a segment of its own. A longer batch is an error.
        pad_value: The token to pad with.
        position_start: The position of each sample's first token.

    Examples:
        >>> batch = PackedCollator()([{"input_ids": [7, 8, 9]}, {"input_ids": [5, 6]}])
        >>> batch["position_ids"].tolist(), batch["labels"].tolist()
        ([[0, 1, 2, 0, 1]], [[-100, 8, 9, -100, 6]])
    """

    def __init__(
        self,
        key: str = "input_ids",
        *,
        pad_to: int | None = None,
        pad_value: float = 0,
        position_start: int = 0,
    ) -> None:
        self._key, self._pad_value = key, pad_value
        self._pad_to = whole_number_or_none("pad_to", pad_to)
        self._position_start = whole_number("position_start", position_start, 0)

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return the row of `samples`."""
        columns = columns_of(samples)
        if self._key not in columns:
            raise ValueError(f"sample 0 lacks the key {self._key!r}; its keys are {list(columns)}")
        tokens = Ragged.of(self._key, columns.pop(self._key))
        if tokens.longest == 1 and tokens.pieces[0].ndim > 1 and not tokens.dtype.is_floating_point:
            raise ValueError(f"{self._key!r} has shape (1, T); drop the tokenizer's batch axis")
        total = int(tokens.lengths.sum())
        width = self._pad_to or total
        if total > width:
            raise ValueError(
                f"the batch has {total} tokens, more than pad_to={width}; "
                "make pad_to at least the sampler's max_tokens"
            )
        segments = np.append(tokens.lengths, width - total)
        segments = segments[segments > 0]
        boundaries = np.append(0, np.cumsum(segments))

        def per_token(key: str) -> Ragged:
            rows = Ragged.of(key, columns.pop(key))
            for i in np.flatnonzero(rows.lengths != tokens.lengths):
                raise ValueError(
                    f"{key!r} has {rows.lengths[i]} entries in sample {i}, "
                    f"but {self._key!r} has {tokens.lengths[i]}"
                )
            return rows

        for mask in ("attention_mask", f"{self._key}_mask"):
            if mask in columns and not per_token(mask).joined().all():
                raise ValueError(f"a sample's {mask} holds zeros; pack samples without padding")
        batch: dict[str, Any] = {self._key: _row(tokens, width, self._pad_value)}
        labels = per_token("labels") if "labels" in columns else tokens
        labels = labels if labels.dtype.is_floating_point else labels.to(torch.int64)
        batch["labels"] = _row(labels, width, IGNORE_INDEX)
        batch["labels"][0, boundaries[:-1]] = IGNORE_INDEX  # the sample before must not predict it
        if "labels_mask" in columns:
            batch["labels"][_row(per_token("labels_mask"), width, 0) == 0] = IGNORE_INDEX
        for key, values in list(columns.items()):
            if is_sequence(values):
                batch[key] = _row(per_token(key), width, 0)
            else:
                batch[key] = stack_or_list(key, values, may_lack=False)
        positions = np.arange(width) - np.repeat(boundaries[:-1], segments) + self._position_start
        batch["position_ids"] = torch.from_numpy(positions)[None]
        for side in "qk":
            batch[f"cu_seq_lens_{side}"] = torch.from_numpy(boundaries.astype(np.int32))
            batch[f"max_length_{side}"] = int(segments.max(initial=0))
        return batch | {"use_cache": False}


def _row(rows: Ragged, width: int, fill: float) -> Tensor:
    check_fill(rows.key, fill, rows.dtype)
    first = rows.pieces[0]
    padding = first.new_full((width - int(rows.lengths.sum()), *first.shape[1:]), fill)
    return torch.cat([*rows.pieces, padding])[None]
