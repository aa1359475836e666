"""Hugging Face streams as shards.

`datasets` has no public way to tell what a stream does, so this reads its private chain of steps.
A step that is not known here counts as one that spans shards, which is slower and never wrong.
"""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

# Steps that give the same samples from each shard alone as from all in a row, by class name.
_SHARD_BY_SHARD = {
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "ShuffledDataSourcesExamplesIterable",
    "ShuffledDataSourcesArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "FormattedExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "BufferShuffledExamplesIterable",
}


def is_stream(source: Any) -> bool:
    return hasattr(source, "_ex_iterable") and hasattr(type(source), "num_shards")


class StreamParts:
    """A stream's shards if they are independent, and else the whole stream as one."""

    def __init__(self, dataset: Any) -> None:
        if dataset._distributed:
            raise ValueError(
                "the dataset is split by node already, and splitting it again would lose samples; "
                "leave split_dataset_by_node out, or pass presharded=True"
            )
        steps = list(_steps(dataset._ex_iterable))
        self._dataset = dataset
        self.count = dataset.num_shards if all(map(_keeps_to_its_shard, steps)) else 1
        if self.count > 1 and any(getattr(step, "batched", False) for step in steps):
            warnings.warn(
                "the stream has a batched map or filter, whose batches span its shards, so every "
                "rank reads all of it in order. If the function treats each row alone, pass "
                f"Shards(range({self.count}), functools.partial(dataset.shard, {self.count}))",
                stacklevel=5,
            )
            self.count = 1
        # Without a seed, each process has its own order. These names let ranks and states notice.
        states = [
            step.generator.bit_generator.state for step in steps if hasattr(step, "generator")
        ]
        drawn = f" (shuffled by seed {crc32(repr(states).encode()):08x})" if states else ""
        self.names = tuple(f"{i} of {self.count}{drawn}" for i in range(self.count))

    def __call__(self, index: int) -> Iterable[Any]:
        return self._dataset.shard(self.count, index) if self.count > 1 else self._dataset


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for source in getattr(step, "ex_iterables", [getattr(step, "ex_iterable", None)]):
        if source is not None:
            yield from _steps(source)


def _keeps_to_its_shard(step: Any) -> bool:
    counts = getattr(step, "with_indices", False) or getattr(step, "drop_last_batch", False)
    return type(step).__name__ in _SHARD_BY_SHARD and not counts
