"""Datasets held in memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from typing_extensions import override

from omniloader._tensors import has_axis, to_tensor

__all__ = ["DictTensorDataset", "SequenceDataset"]


class DictTensorDataset(Dataset[dict[str, Any]]):
    """A dataset of dicts, built from one column for each key.

    Args:
        tensors: For each key, a tensor whose first axis is the sample, or a list of tensors.
        metadata: Other values, such as ids. A list, tuple or array must have one entry for each
            sample. Any other value is repeated in every sample.

    Examples:
        >>> DictTensorDataset({"y": torch.tensor([4, 5])}, {"id": ["a", "b"], "source": "web"})[1]
        {'y': tensor(5), 'id': 'b', 'source': 'web'}
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor | Sequence[Tensor]],
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if not tensors:
            raise ValueError("tensors is empty; give at least one key")
        self._size = len(next(iter(tensors.values())))
        self._columns: dict[str, Any] = dict(tensors)
        for key, value in (metadata or {}).items():
            if key in tensors:
                raise ValueError(f"{key!r} is in both tensors and metadata")
            self._columns[key] = value if has_axis(value) else [value] * self._size
        sizes = {key: len(column) for key, column in self._columns.items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"every key must have the same number of samples, got {sizes}")

    def __len__(self) -> int:
        return self._size

    @override
    def __getitem__(self, index: int) -> dict[str, Any]:
        return {key: column[index] for key, column in self._columns.items()}


class SequenceDataset(Dataset[tuple[Tensor, int]]):
    """Token sequences with class labels. An item is `(int64 tensor, label)`.

    Attributes:
        lengths: The length of each sequence, as an array.
    """

    def __init__(self, sequences: Iterable[Any], labels: Iterable[int]) -> None:
        rows = [_integers(f"sequences[{i}]", row) for i, row in enumerate(sequences)]
        self._labels = _integers("labels", labels if hasattr(labels, "ndim") else list(labels))
        if len(rows) != len(self._labels):
            raise ValueError(f"got {len(rows)} sequences but {len(self._labels)} labels")
        self.lengths = np.array([row.shape[0] for row in rows], np.int64)
        # Forked workers can share one flat array, and spawned workers unpickle it quickly.
        self._tokens = np.concatenate([np.arange(0), *rows])
        self._ends = np.cumsum(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    @override
    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        end = self._ends[index]
        tokens = self._tokens[end - self.lengths[index] : end].copy()
        return torch.from_numpy(tokens), int(self._labels[index])


def _integers(what: str, values: Any) -> Any:
    tensor = to_tensor(values, what)
    if tensor.ndim != 1:
        raise ValueError(f"{what} must be a flat list of integers, got shape {tuple(tensor.shape)}")
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(
            f"{what} must hold integers, got {tensor.dtype}; for floats, use "
            "LengthBucketBatchSampler with DynamicCollator"
        )
    return tensor.long().numpy(force=True)
