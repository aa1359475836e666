"""Allocate batches, in shared memory when inside a DataLoader worker.

A worker sends tensors to the main process through shared memory, and copies any tensor that is not
there yet. Building a large batch in shared memory saves that copy.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from omniloader._checks import Array

_LARGE = 1 << 16  # bytes; a smaller batch costs next to nothing to copy


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return an unfilled tensor with the dtype and device of `like`."""
    size = prod(shape) * like.itemsize
    if not (_is_shared(size) and like.is_cpu):
        return like.new_empty(shape)
    # default_collate uses this private call too. The public share_memory_() would make a copy.
    storage = torch.UntypedStorage._new_shared(size)
    return like.new_empty(0).set_(storage).view(tuple(shape))


def empty_array(shape: Sequence[int], dtype: np.dtype[Any]) -> tuple[Tensor, Array]:
    """Return an unfilled tensor, and an array through which to fill it."""
    array = np.empty(shape, dtype)
    tensor = torch.from_numpy(array)
    if not _is_shared(array.nbytes):
        return tensor, array
    shared = empty(shape, tensor)
    return shared, shared.numpy()


def cat(tensors: list[Tensor], axis: int = 0) -> Tensor:
    """Return `torch.cat` of tensors that have one dtype."""
    if not _may_share(tensors):
        return torch.cat(tensors, axis)
    shape = list(tensors[0].shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return torch.cat(tensors, axis, out=empty(shape, tensors[0]))


def stack(tensors: list[Tensor]) -> Tensor:
    """Return `torch.stack` of tensors that have one dtype."""
    if not _may_share(tensors):
        return torch.stack(tensors)
    return torch.stack(tensors, out=empty((len(tensors), *tensors[0].shape), tensors[0]))


def _is_shared(size: int) -> bool:
    return size >= _LARGE and get_worker_info() is not None


def _may_share(tensors: list[Tensor]) -> bool:
    # torch refuses out= for tensors that are sparse or need gradients.
    return get_worker_info() is not None and all(
        tensor.layout == torch.strided and not tensor.requires_grad for tensor in tensors
    )
