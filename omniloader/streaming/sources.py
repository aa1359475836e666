"""Where a stream's samples come from."""

import dataclasses
import json
import os
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from functools import cached_property, partial
from typing import Any
from zlib import crc32

import numpy as np

from omniloader._checks import whole_number

__all__ = ["Shards"]

# Steps of a Hugging Face stream that act on all its shards together, by their class in `datasets`.
_ACROSS_SHARDS = {
    "BufferShuffledExamplesIterable": "shuffle",
    "TakeExamplesIterable": "take",
    "SkipExamplesIterable": "skip",
    "CyclingMultiSourcesExamplesIterable": "interleave_datasets",
    "RandomlyCyclingMultiSourcesExamplesIterable": "interleave_datasets",
}


class Shards:
    """A data set that comes in shards, and the function that reads one.

    Args:
        shards: Whatever `read` understands: paths, URLs, row groups. Give the same list, in the
            same order, on every rank and after every restart.
        read: `read(shard)` yields a shard's samples, the same ones in the same order each time.
        interleave: The number of shards that are open at once, and give a sample in turn.
        seek: Call `read(shard, start)`, which must leave out the first `start` samples. Without
            it, resuming reads an open shard from its beginning.

    Examples:
        >>> from omniloader import Buckets, StreamLoader
        >>> shards = Shards(["a b", "c d"], str.split)
        >>> list(StreamLoader(shards, Buckets(2), len, shuffle=False))
        [['a', 'c'], ['b', 'd']]
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read: Callable[..., Iterable[Any]],
        *,
        interleave: int = 4,
        seek: bool = False,
    ) -> None:
        if isinstance(shards, str | bytes | Set) or not isinstance(shards, Iterable):
            raise TypeError(
                "shards must be a list in a fixed order, such as sorted(folder.glob('*.jsonl')), "
                f"got {reprlib.repr(shards)}"
            )
        self.shards = tuple(shards)
        if not self.shards:
            raise ValueError("shards is empty; if it comes from a pattern, that matched no file")
        if not callable(read):
            raise TypeError(f"read must be a function of a shard, got {reprlib.repr(read)}")
        self.read, self.seek = read, bool(seek)
        self.interleave = whole_number("interleave", interleave)

    @cached_property
    def digest(self) -> str:
        """The number of shards and a checksum of their names, by which a state knows them."""
        names = json.dumps(self.shards, default=_lasting_name, skipkeys=True)
        return f"{len(self.shards)} shards, checksum {crc32(names.encode()):08x}"


def as_shards(source: Any, presharded: bool) -> Shards:
    """Return any source but a `Mix` as shards."""
    check_source(source)
    if isinstance(source, Shards):
        return source
    is_hugging_face_stream = hasattr(source, "num_shards") and hasattr(source, "shard")
    # `shard` would apply a split by node once more within each shard, so that one is read whole.
    if is_hugging_face_stream and not presharded:
        if getattr(source, "_distributed", None):  # datasets has no public way to tell
            raise ValueError(
                "the dataset is split by node already, and splitting it again would lose samples; "
                "leave split_dataset_by_node out, or pass presharded=True"
            )
        steps = sorted(_steps_across_shards(getattr(source, "_ex_iterable", None)))
        if "shuffle" in steps:
            steps.remove("shuffle")
            warnings.warn(
                "leave shuffle out of the dataset: the loader shuffles, and a shuffle that differs "
                "between ranks or restarts loses samples",
                stacklevel=4,
            )
        if steps and source.num_shards > 1:
            warnings.warn(
                f"the loader reads each of the dataset's shards alone, so {' and '.join(steps)} "
                "will choose other samples than in a loop over the dataset; hold data out by file "
                "and mix with Mix, or pass Shards([dataset], iter) to read it as one shard",
                stacklevel=4,
            )
        return Shards(range(source.num_shards), partial(_read_one_of, source))
    name = f"0 (the whole {type(source).__name__})"
    return Shards([name], partial(_read_whole, source), interleave=1)


def _steps_across_shards(step: Any) -> set[str]:
    """Return which of `_ACROSS_SHARDS` are among a Hugging Face stream's step and its inputs."""
    if step is None:
        return set()
    inputs = getattr(step, "ex_iterables", [getattr(step, "ex_iterable", None)])
    own = {name for kind, name in _ACROSS_SHARDS.items() if kind == type(step).__name__}
    return own.union(*map(_steps_across_shards, inputs))


def check_source(source: Any) -> None:
    if isinstance(source, Iterator):
        raise TypeError(
            f"source is a one-shot iterator ({type(source).__name__}), but epochs and resuming "
            "read it again; pass the function that makes it, as Shards([argument], function)"
        )
    can_be_read = isinstance(source, Shards | Iterable) or hasattr(source, "__getitem__")
    if not can_be_read or isinstance(source, str | bytes | Mapping | Set):
        raise TypeError(
            "source must be Shards, a Mix, or an iterable of samples in a fixed order, "
            f"got a {type(source).__name__}; for files pass Shards(paths, read), and of a dict of "
            "splits pass one, such as dataset['train']"
        )


def _read_one_of(dataset: Any, index: int) -> Iterable[Any]:
    return dataset.shard(dataset.num_shards, index)


def _read_whole(source: Any, _: str) -> Iterable[Any]:
    if hasattr(source, "__len__") and not hasattr(source, "__iter__"):
        # A loop would index it until an IndexError, which a torch Dataset need not raise.
        return map(source.__getitem__, range(len(source)))
    return source


def _lasting_name(shard: Any) -> Any:
    """Describe what JSON cannot. Any other object's repr may hold its address, so is not used."""
    if isinstance(shard, os.PathLike):
        return os.fsdecode(shard)
    if isinstance(shard, np.ndarray | np.generic):
        return shard.tolist()
    if dataclasses.is_dataclass(shard):
        return [getattr(shard, field.name) for field in dataclasses.fields(shard)]
    return repr(shard) if isinstance(shard, bytes | range | slice) else type(shard).__name__
