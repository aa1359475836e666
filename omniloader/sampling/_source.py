"""Reading any index stream, one epoch at a time."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from omniloader._checks import Array, whole_number
from omniloader.sampling.seeding import epoch_seed
from omniloader.sampling.streams import OmniSampler, SizedSampler, _ArrayStream

_TORCH_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class Source:
    """A batch sampler's `.sampler`: its stream, given a `set_epoch` whether or not it had one.

    Frameworks call `set_epoch` here and nowhere else. Other attributes are the stream's.
    """

    def __init__(self, stream: SizedSampler) -> None:
        if not isinstance(stream, SizedSampler):
            raise TypeError(
                "sampler must yield indices and have a length, like ShuffledSampler(size) "
                f"or range(size), got {stream!r}"
            )
        self._stream: Any = stream
        self._assigned: int | None = None
        self._requests = 0

    def __iter__(self) -> Iterator[int]:
        return iter(self._stream)

    def __len__(self) -> int:
        return len(self._stream)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # unpickling asks before `_stream` exists
            raise AttributeError(name)
        return getattr(self._stream, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Accelerate assigns `generator` to keep its processes' streams alike.
        object.__setattr__(self if name.startswith("_") else self._stream, name, value)

    def set_epoch(self, epoch: int) -> None:
        self._assigned = whole_number("epoch", epoch, 0)
        self._requests += 1
        self._tell_stream(self._assigned)

    def _tell_stream(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)
        elif hasattr(self._stream, "epoch"):
            self._stream.epoch = epoch


def assigned_epoch(source: Source) -> int | None:
    """Return the stream's own epoch, else the one last set, else None: nobody has said."""
    epoch = getattr(source._stream, "epoch", source._assigned)
    return None if epoch is None else int(epoch)


def request_stamp(source: Source) -> tuple[object, ...]:
    """Return a value that changes whenever somebody sets the epoch, by any route."""
    return source._requests, getattr(source._stream, "_requests", 0), assigned_epoch(source)


def is_random(source: Source) -> bool:
    stream = source._stream
    return isinstance(stream, (_ArrayStream, *_TORCH_RANDOM)) or getattr(stream, "shuffle", False)


def shard_count(source: Source, whole: bool) -> int:
    """Return among how many ranks the stream shares its epoch, when read as `draw` reads it."""
    return 1 if _reads_strategy(source, whole) else getattr(source._stream, "num_replicas", 1)


def fixed_members(source: Source) -> Any:
    """Return the stream's indices where they are known without a draw, else None."""
    stream = source._stream
    if isinstance(stream, SubsetRandomSampler):
        stream = stream.indices
    if isinstance(stream, range):
        return np.arange(stream.start, stream.stop, stream.step)
    return stream if isinstance(stream, Sequence | np.ndarray | torch.Tensor) else None


def initial_seed(source: Source, whole: bool) -> int | None:
    """Return the torch seed that the stream depends on. Ranks (`whole`) share no global one."""
    if not isinstance(source._stream, _TORCH_RANDOM):
        return None
    generator = source._stream.generator
    if generator is None or generator is torch.default_generator:
        return None if whole else torch.initial_seed()
    return int(generator.initial_seed())


def draw(source: Source, seed: int, epoch: int, torch_seed: int | None, whole: bool) -> Array:
    """Return the stream's indices for `epoch`, and leave the stream at the epoch it had."""
    stream = source._stream
    if _reads_strategy(source, whole):
        return stream.strategy._indices(epoch)
    if type(stream).__iter__ is _ArrayStream.__iter__:
        return stream._indices(epoch)
    if isinstance(stream, np.ndarray):
        return stream
    before = assigned_epoch(source)
    if before != epoch:
        source._tell_stream(epoch)
    try:
        if isinstance(stream, _TORCH_RANDOM):
            stream = copy.copy(stream)
            stream_seed = epoch_seed(seed, epoch, f"torch {torch_seed}")
            stream.generator = torch.Generator().manual_seed(stream_seed)
        size, indices = len(stream), np.array(list(stream))
    finally:
        if before is not None and before != epoch:
            source._tell_stream(before)
    if len(indices) != size:
        raise ValueError(f"sampler yielded {len(indices)} indices, but its len() is {size}")
    return indices


def _reads_strategy(source: Source, whole: bool) -> bool:
    return whole and isinstance(source._stream, OmniSampler) and source._stream._rank_inferred
