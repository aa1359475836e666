"""Reading any index stream, one epoch at a time."""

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
from omniloader._core.lazy import RangeOrder
from omniloader._core.plan import checksum
from omniloader._core.seeding import epoch_seed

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
    """The base of our own streams, which hand over an epoch as an array and not index by index."""

    epoch_requests = 0  # lets a batch sampler see a set_epoch that changed nothing

    def __init__(self, epoch: int) -> None:
        self.epoch = whole_number("epoch", epoch, 0)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next pass yields."""
        self.epoch = whole_number("epoch", epoch, 0)
        self.epoch_requests += 1

    @abstractmethod
    def order_at(self, epoch: int) -> Order: ...

    @abstractmethod
    def inputs_at(self, epoch: int) -> list[Any]:
        """Return all that `order_at` depends on."""

    def unsharded(self) -> "ArraySampler":
        """Return the stream that a sampler reads if it shares the batches among ranks itself."""
        return self

    def check_ranks(self) -> None:
        """Refuse a pass in which this process would get the wrong share of the epoch."""

    @override
    def __iter__(self) -> Iterator[int]:
        self.check_ranks()
        order = self.order_at(self.epoch)
        starts = range(0, len(order), _INDICES_AT_ONCE)
        return (i for start in starts for i in order[start : start + _INDICES_AT_ONCE].tolist())


class IndexSource:
    """A user's index stream, and the epoch that somebody has asked of it.

    Where a method takes `whole`, it says that all ranks must read the same indices.
    """

    def __init__(self, sampler: SizedSampler) -> None:
        if not isinstance(sampler, SizedSampler):
            raise TypeError(
                "sampler must yield indices and have a length, like ShuffledSampler(size) "
                f"or range(size), got {sampler!r}"
            )
        self.sampler: Any = sampler
        self.last_pass_sharded = False  # a sampler and its DistributedBatchSampler share a stream
        self._assigned: int | None = None
        self._requests = 0
        self._first_epoch = self.epoch

    @property
    def epoch(self) -> int | None:
        """The stream's own epoch, or else the one that was last set, if any."""
        epoch = getattr(self.sampler, "epoch", self._assigned)
        return None if epoch is None else int(epoch)

    @property
    def chosen_epoch(self) -> int | None:
        """`epoch`, unless nobody has ever set it. Only our own streams can tell that."""
        is_untouched = self._is_ours and not self.sampler.epoch_requests
        return None if is_untouched and self.epoch == self._first_epoch else self.epoch

    def set_epoch(self, epoch: int) -> None:
        self._assigned = whole_number("epoch", epoch, 0)
        self._requests += 1
        self._tell(self._assigned)

    @property
    def request_stamp(self) -> tuple[object, ...]:
        """A value that changes whenever somebody sets the epoch, here or on the stream itself."""
        return self._requests, getattr(self.sampler, "epoch_requests", 0), self.epoch

    @property
    def is_random(self) -> bool:
        is_known = isinstance(self.sampler, (ArraySampler, *_TORCH_RANDOM))
        return is_known or bool(getattr(self.sampler, "shuffle", False))

    def members(self) -> Order | None:
        """Return the stream's indices if they are known without a draw."""
        stream = self.sampler
        stream = stream.indices if isinstance(stream, SubsetRandomSampler) else stream
        if isinstance(stream, range):
            return RangeOrder(stream)
        if isinstance(stream, torch.Tensor):
            return stream.numpy(force=True)
        return np.asarray(stream) if isinstance(stream, Sequence | np.ndarray) else None

    def shard_count(self, whole: bool) -> int:
        """Return among how many ranks the stream shares its epoch."""
        return getattr(self._read(whole), "num_replicas", 1)

    def check_ranks(self) -> None:
        if isinstance(self.sampler, ArraySampler):
            self.sampler.check_ranks()

    def torch_seed(self, whole: bool) -> int | None:
        """Return the torch seed that the stream depends on. Ranks share no global one."""
        if not isinstance(self.sampler, _TORCH_RANDOM):
            return None
        generator = self.sampler.generator
        if generator is None or generator is torch.default_generator:
            return None if whole else torch.initial_seed()
        return int(generator.initial_seed())

    def draw(self, seed: int, epoch: int, torch_seed: int | None, whole: bool) -> Order:
        """Return the stream's indices for `epoch`, and leave the stream at the epoch it had."""
        stream = self._read(whole)
        if self._is_ours:
            return stream.order_at(epoch)
        if isinstance(stream, range):
            return RangeOrder(stream)
        if isinstance(stream, np.memmap):
            return stream
        if isinstance(stream, np.ndarray | torch.Tensor):
            return np.array(self.members())  # a copy, as its owner may shuffle it during the pass
        before = self.epoch
        if before != epoch:
            self._tell(epoch)
        try:
            if isinstance(stream, _TORCH_RANDOM):
                stream = _seeded(stream, epoch_seed(seed, epoch, f"torch {torch_seed}"))
            size, indices = len(stream), np.array(list(stream))
        finally:
            if before is not None and before != epoch:
                self._tell(before)
        if len(indices) != size:
            raise ValueError(f"sampler yielded {len(indices)} indices, but its len() is {size}")
        return indices

    def fingerprint(self, epoch: int) -> list[object]:
        """Return a value that changes with the stream's length, indices, weights or settings."""
        stream = self.sampler
        if self._is_ours:
            return list(map(_mark, stream.inputs_at(epoch)))
        attributes = getattr(stream, "__dict__", {})
        return [len(stream), _mark(stream), *(_mark(each, 3) for each in attributes.values())]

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
    """A batch sampler's `.sampler`: its stream, given a `set_epoch` whether or not it had one.

    Frameworks call `set_epoch` here and nowhere else. Other attributes are the stream's.
    """

    _source: IndexSource

    def __init__(self, source: IndexSource) -> None:
        vars(self)["_source"] = source

    @classmethod
    def source_of(cls, sampler: SizedSampler) -> IndexSource:
        """Return the stream behind a view, so that two samplers over it share one epoch."""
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
        # Accelerate assigns `generator` to keep its processes' streams alike.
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

    It looks `depth` levels into index streams and small containers, but never into a dataset.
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
