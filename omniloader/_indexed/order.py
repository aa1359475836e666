"""The order of an epoch, from any index sampler."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch.utils.data import RandomSampler, Sampler, SubsetRandomSampler, WeightedRandomSampler
from typing_extensions import override

from omniloader._checks import Array, whole_number
from omniloader._core.epochs import Order
from omniloader._core.lazy import LazyOrder, RangeOrder
from omniloader._core.plan import checksum
from omniloader._core.seeding import epoch_seed, permutation

_TORCH_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_INDICES_AT_ONCE = 1 << 16
_FEW_ITEMS = 1000


@runtime_checkable
class SizedSampler(Protocol):
    """Anything that yields dataset indices and has a length: a torch sampler, a list, a `range`.

    It may repeat indices or cover only part of the dataset. If it has an `epoch` attribute, a batch
    sampler takes its epoch from there.
    """

    def __iter__(self) -> Iterator[int]: ...

    def __len__(self) -> int: ...


class ArraySampler(Sampler[int], ABC):
    """The base of our own index samplers, which hand over an epoch as an array."""

    epoch_requests = 0  # lets a batch sampler see a set_epoch that changed nothing

    def __init__(self, epoch: int) -> None:
        self.epoch = whole_number("epoch", epoch, 0)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next loop yields."""
        self.epoch = whole_number("epoch", epoch, 0)
        self.epoch_requests += 1

    @abstractmethod
    def order_at(self, epoch: int) -> Order: ...

    @abstractmethod
    def inputs_at(self, epoch: int) -> list[Any]:
        """Return all that `order_at` depends on."""

    def unsharded(self) -> "ArraySampler":
        """Return what a batch sampler reads if it shares the batches among ranks itself."""
        return self

    def check_ranks(self) -> None:
        """Refuse a loop in which this process would get the wrong share of the epoch."""

    @override
    def __iter__(self) -> Iterator[int]:
        self.check_ranks()
        order = self.order_at(self.epoch)
        starts = range(0, len(order), _INDICES_AT_ONCE)
        return (i for start in starts for i in order[start : start + _INDICES_AT_ONCE].tolist())


class ShuffledSampler(ArraySampler):
    """Yield `range(size)` in a new random order for each epoch. Every rank gets all indices.

    Args:
        size: The number of samples.
        seed: The seed of the order. The epoch is mixed into it.
        lazy: Compute the order piece by piece, instead of holding it in memory. The order differs
            from that of `lazy=False`. Use it with a batch sampler's `window` for a huge dataset.

    Examples:
        >>> sampler = ShuffledSampler(5)
        >>> sampler.set_epoch(3)
        >>> sorted(sampler)
        [0, 1, 2, 3, 4]
    """

    def __init__(self, size: int, seed: int = 0, *, lazy: bool = False) -> None:
        super().__init__(0)
        self.size = whole_number("size", size, 0)
        self.seed = whole_number("seed", seed, 0)
        self.lazy = bool(lazy)

    def __len__(self) -> int:
        return self.size

    @override
    def order_at(self, epoch: int) -> Order:
        seed = epoch_seed(self.seed, epoch, "shuffle")
        return LazyOrder(self.size, seed) if self.lazy else permutation(self.size, seed)

    @override
    def inputs_at(self, epoch: int) -> list[Any]:
        return [self.size, self.seed, self.lazy]


class IndexSource:
    """A user's index sampler, and the epoch that somebody has asked of it.

    Where a method takes `whole`, it says that all ranks must read the same indices.
    """

    def __init__(self, sampler: SizedSampler) -> None:
        if not isinstance(sampler, SizedSampler):
            raise TypeError(
                "sampler must yield indices and have a length, like ShuffledSampler(size) "
                f"or range(size), got {sampler!r}"
            )
        self.sampler: Any = sampler
        self.last_loop_sharded = False  # a batch sampler and its DistributedBatchSampler share it
        self._assigned: int | None = None
        self._requests = 0
        self._first_epoch = self.epoch

    @property
    def epoch(self) -> int | None:
        """The sampler's own epoch, or else the one that was last set, if any."""
        epoch = getattr(self.sampler, "epoch", self._assigned)
        return None if epoch is None else int(epoch)

    @property
    def chosen_epoch(self) -> int | None:
        """`epoch`, unless nobody has ever set it. Only our own index samplers can tell that."""
        is_untouched = self._is_ours and not self.sampler.epoch_requests
        return None if is_untouched and self.epoch == self._first_epoch else self.epoch

    def set_epoch(self, epoch: int) -> None:
        self._assigned = whole_number("epoch", epoch, 0)
        self._requests += 1
        self._tell(self._assigned)

    @property
    def request_stamp(self) -> tuple[object, ...]:
        """A value that changes whenever somebody sets the epoch, here or on the sampler itself."""
        return self._requests, getattr(self.sampler, "epoch_requests", 0), self.epoch

    @property
    def is_random(self) -> bool:
        is_known = isinstance(self.sampler, (ArraySampler, *_TORCH_RANDOM))
        return is_known or bool(getattr(self.sampler, "shuffle", False))

    def members(self) -> Order | None:
        """Return the sampler's indices if they are known without a draw."""
        sampler = self.sampler
        sampler = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
        if isinstance(sampler, range):
            return RangeOrder(sampler)
        if isinstance(sampler, torch.Tensor):
            return sampler.numpy(force=True)
        return np.asarray(sampler) if isinstance(sampler, Sequence | np.ndarray) else None

    def shard_count(self, whole: bool) -> int:
        """Return among how many ranks the sampler shares its epoch."""
        return getattr(self._read(whole), "num_replicas", 1)

    def check_ranks(self) -> None:
        if isinstance(self.sampler, ArraySampler):
            self.sampler.check_ranks()

    def torch_seed(self, whole: bool) -> int | None:
        """Return the torch seed that the sampler depends on. Ranks share no global one."""
        if not isinstance(self.sampler, _TORCH_RANDOM):
            return None
        generator = self.sampler.generator
        if generator is None or generator is torch.default_generator:
            return None if whole else torch.initial_seed()
        return int(generator.initial_seed())

    def draw(self, seed: int, epoch: int, torch_seed: int | None, whole: bool) -> Order:
        """Return the sampler's indices for `epoch`, and leave the sampler at the epoch it had."""
        sampler = self._read(whole)
        if self._is_ours:
            return sampler.order_at(epoch)
        if isinstance(sampler, range):
            return RangeOrder(sampler)
        if isinstance(sampler, np.memmap):
            return sampler
        if isinstance(sampler, np.ndarray | torch.Tensor):
            return np.array(self.members())  # a copy, as its owner may shuffle it during the loop
        before = self.epoch
        if before != epoch:
            self._tell(epoch)
        try:
            if isinstance(sampler, _TORCH_RANDOM):
                sampler = _seeded(sampler, epoch_seed(seed, epoch, f"torch {torch_seed}"))
            size, indices = len(sampler), np.array(list(sampler))
        finally:
            if before is not None and before != epoch:
                self._tell(before)
        if len(indices) != size:
            raise ValueError(f"sampler yielded {len(indices)} indices, but its len() is {size}")
        return indices

    def fingerprint(self, epoch: int) -> list[object]:
        """Return a value that changes with the sampler's length, indices, weights or settings."""
        sampler = self.sampler
        if self._is_ours:
            return list(map(_mark, sampler.inputs_at(epoch)))
        attributes = getattr(sampler, "__dict__", {})
        return [len(sampler), _mark(sampler), *(_mark(each, 3) for each in attributes.values())]

    @property
    def _is_ours(self) -> bool:
        return type(self.sampler).__iter__ is ArraySampler.__iter__

    def _read(self, whole: bool) -> Any:
        can_unshard = whole and isinstance(self.sampler, ArraySampler)
        return self.sampler.unsharded() if can_unshard else self.sampler

    def _tell(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        elif hasattr(self.sampler, "epoch"):
            self.sampler.epoch = epoch


class SamplerView:
    """A batch sampler's `.sampler`: its index sampler, with a `set_epoch` even if it had none.

    Frameworks call `set_epoch` here and nowhere else. Other attributes are its own.
    """

    _source: IndexSource

    def __init__(self, source: IndexSource) -> None:
        vars(self)["_source"] = source

    @classmethod
    def source_of(cls, sampler: SizedSampler) -> IndexSource:
        """Return what is behind a view, so that two batch samplers over it share one epoch."""
        return sampler._source if isinstance(sampler, cls) else IndexSource(sampler)

    def set_epoch(self, epoch: int) -> None:
        self._source.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        return iter(self._source.sampler)

    def __len__(self) -> int:
        return len(self._source.sampler)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # unpickling asks before `_source` exists
            raise AttributeError(name)
        return getattr(self._source.sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Accelerate assigns `generator` to keep its processes' orders alike.
        setattr(self._source.sampler, name, value)


def _seeded(sampler: Any, seed: int) -> Any:
    """Return a copy of one of torch's random samplers that draws from `seed` alone."""
    sampler = copy.copy(sampler)
    sampler.generator = torch.Generator().manual_seed(seed)
    if isinstance(getattr(sampler, "indices", None), torch.Tensor):
        sampler.indices = sampler.indices.tolist()  # reading a tensor item by item is slow
    return sampler


def _mark(value: Any, depth: int = 0) -> object:
    """Return what to know `value` by: its contents if it is numbers, and else its identity.

    It looks `depth` levels into index samplers and small containers, but never into a dataset.
    """
    if isinstance(value, torch.Tensor) and _may_be_settings(value):
        value = value.double().numpy(force=True)
    if type(value) is np.ndarray and _may_be_settings(value) and value.dtype.kind in "biuf":
        numbers: Array = value.ravel()
        return checksum("<f8", numbers)
    if isinstance(value, dict | list | tuple | set):
        items = tuple(value.values() if isinstance(value, dict) else value)
        if all(issubclass(kind, Number) for kind in {*map(type, items)}):
            return hash(items)
        is_small = depth and len(items) <= _FEW_ITEMS
        return [_mark(item, depth - 1) for item in items] if is_small else len(items)
    if depth and isinstance(value, SizedSampler) and not hasattr(value, "__getitem__"):
        return [
            id(value),
            *(_mark(each, depth - 1) for each in getattr(value, "__dict__", {}).values()),
        ]
    return value if isinstance(value, Number | str) else id(value)


def _may_be_settings(array: Any) -> bool:
    """A large array of several axes is taken for a dataset, which is too slow to read."""
    return bool(array.ndim <= 1 or np.prod(array.shape) <= 1 << 22)
