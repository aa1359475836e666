"""Collate functions for two common forms of sample. They take no options."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from omniloader._tensors import is_array
from omniloader.collate._columns import columns_of, exemplar, for_loss, stack, stack_or_list
from omniloader.collate._rows import Rows

__all__ = ["pad_collate", "unified_collate"]


def unified_collate(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Collate dicts whose shapes are equal already: stack tensors and arrays, and list the rest.

    Examples:
        >>> unified_collate([{"x": torch.tensor(1), "id": "a"}, {"x": torch.tensor(2)}])
        {'x': tensor([1, 2]), 'id': ['a', None]}
    """
    return {
        key: stack(key, values) if is_array(exemplar(values)) else values
        for key, values in columns_of(samples).items()
    }


def pad_collate(samples: Sequence[tuple[Any, int]]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Collate `(sequence, label)` pairs into `(padded, lengths, mask, labels)`.

    Sequences are padded with 0 to the longest, and the mask is true on real tokens.

    Examples:
        >>> [part.tolist() for part in pad_collate([([4, 0], 1), ([9], 0)])]
        [[[4, 0], [9, 0]], [2, 1], [[True, True], [True, False]], [1, 0]]
    """
    columns = columns_of([{"sequence": sequence, "label": label} for sequence, label in samples])
    rows = Rows.of("sequence", columns["sequence"])
    mask = rows.mask(rows.longest)
    labels = for_loss("labels", stack_or_list("label", columns["label"], may_lack=False))
    return rows.padded(mask, 0), torch.from_numpy(rows.lengths), torch.from_numpy(mask), labels
