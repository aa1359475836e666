"""Optimizer steps: micro-batches with the weights that make their losses the step's mean."""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from omniloader._checks import one_of
from omniloader._run.loop import FeedLoader, Loop
from omniloader._run.ranks import World, gather_from_ranks
from omniloader._run.workers import Loaded
from omniloader._tensors import IGNORE_INDEX
from omniloader.attention import check_model

MeanOver: TypeAlias = str | Callable[[Any], Any]


@dataclass(eq=False)  # Lightning moves a dataclass to the device, unless it is frozen
class Step:
    """This rank's part of one optimizer step. Loop over it for `(batch, weight)` pairs.

    Multiply each batch's mean loss by its weight. Summed over the step, and averaged over the
    ranks, that is the mean loss of the whole step. `len` is the number of micro-batches.

    Attributes:
        indices: This rank's samples in the step, as `with_indices` names them.
        targets: How many things the step's loss is a mean over, on all ranks together.
    """

    indices: list[Any]
    targets: float
    _pairs: list[tuple[Any, float]] = field(repr=False)
    _unsynced: Callable[[], AbstractContextManager[Any]] = field(repr=False)
    _on_last: Callable[[], None] = field(repr=False)

    def __len__(self) -> int:
        return len(self._pairs)

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        for pair in self._pairs[:-1]:
            with self._unsynced():
                yield pair
        self._on_last()
        yield self._pairs[-1]

    def map(self, function: Callable[[Any], Any]) -> "Step":
        """Return the same step with `function` applied to each batch, as to move it to a device."""
        return replace(self, _pairs=[(function(batch), weight) for batch, weight in self._pairs])

    def within(self, context: Callable[[], AbstractContextManager[Any]]) -> "Step":
        """Return the same step, with `context()` around every micro-batch but the last."""
        return replace(self, _unsynced=partial(_both, self._unsynced, context))


@contextmanager
def _both(outer: Callable[[], Any], inner: Callable[[], Any]) -> Iterator[None]:
    with outer(), inner():
        yield


def steps_of(loader: FeedLoader, mean_over: MeanOver, model: Any) -> Generator[Step, None, None]:
    """Run one loop over `loader`, a whole step at a time."""
    if not callable(mean_over):
        one_of("mean_over", mean_over, ("samples", "labels", "next_tokens"))
    feed = loader.checked_feed()
    size, processes = feed.world.num_replicas, len(feed.world.members)
    if size > 1 and feed.uneven:
        raise ValueError("steps needs every rank in each step, so it cannot take tail='uneven'")
    if size > 1 and (not processes or processes % size):
        has = f"has {processes} processes" if processes else "is missing"
        raise RuntimeError(
            f"steps counts the targets of all {size} ranks, but the process group {has}; call "
            "torch.distributed.init_process_group(), or pass the data-parallel ranks as group="
        )
    if model is not None and loader.collate_fn:
        check_model(model, loader.collate_fn)
    inner = getattr(model, "_orig_mod", model)  # under torch.compile
    unsynced = inner.no_sync if isinstance(inner, DistributedDataParallel) else nullcontext
    return loader.serve(_Weigher(mean_over, unsynced), whole_steps=True)


@dataclass
class _Weigher:
    """Makes a `Step` of loaded batches. It keeps the smallest with targets, as a stand-in."""

    mean_over: MeanOver
    unsynced: Callable[[], AbstractContextManager[Any]]
    stand_in: Loaded | None = None

    def __call__(self, loop: Loop, loaded: list[Loaded], on_last: Callable[[], None]) -> Any:
        world, counts = loop.feed.world, [self._count(each) for each in loaded]
        pairs = [(each, count) for each, count in zip(loaded, counts, strict=True) if count]
        total, missing = sum(counts), 0
        if world.num_replicas > 1:  # a lone rank can leave a slot empty, since none waits for it
            missing = len(loaded) - len(pairs)
            self._remember([each for each, _ in pairs])
            loop.confirm()
            total, lacking = _sums_over_ranks([total, missing and not self.stand_in], world)
            if total and lacking:
                offers = gather_from_ranks(self.stand_in, world.num_replicas, world.group)
                self._remember(list(filter(None, offers)))
        indices = [index for each in loaded for index in each.indices]
        if not total:
            loop.count("empty_steps", indices[0] if indices else None)
            return None
        weighted = [(each.batch, count * world.num_replicas / total) for each, count in pairs]
        if missing and self.stand_in:
            weighted += [(copy.copy(self.stand_in.batch), 0.0) for _ in range(missing)]
        return Step(indices, total, weighted, self.unsynced, on_last)

    def _remember(self, batches: list[Loaded]) -> None:
        smallest = min(batches, key=lambda each: each.tokens, default=None)
        if smallest and not (self.stand_in and self.stand_in.tokens <= smallest.tokens):
            self.stand_in = smallest._replace(batch=copy.copy(smallest.batch))

    def _count(self, loaded: Loaded) -> float:
        if loaded.batch is None or self.mean_over == "samples":
            return len(loaded.indices) * (loaded.batch is not None)
        if not callable(self.mean_over):
            return count_labels(loaded.batch, self.mean_over)
        count = float(self.mean_over(loaded.batch))
        if not 0 <= count < float("inf"):
            raise ValueError(f"mean_over must return a batch's count of targets, got {count}")
        return count


def count_labels(batch: Any, mean_over: str) -> int:
    """Return how many of a batch's labels are not -100. `"next_tokens"` omits each row's first."""
    keys = batch.keys() if isinstance(batch, Mapping) else ()
    if mean_over == "next_tokens" and "shift_labels" in keys:
        labels = batch["shift_labels"]
    elif "labels" not in keys:
        has = f"the keys {list(keys)}" if keys else f"the type {type(batch).__name__}"
        raise ValueError(
            f"mean_over={mean_over!r} counts a batch's 'labels', but this batch has {has}; give "
            "the samples labels, pass causal=True, or make mean_over a function of a batch"
        )
    elif mean_over == "labels":
        labels = batch["labels"]
    elif batch["labels"].ndim < 2:
        raise ValueError(
            "mean_over='next_tokens' needs a label for each token, but there is one for each "
            "sample; use mean_over='samples'"
        )
    else:
        labels = batch["labels"][:, 1:]
    return int((labels != IGNORE_INDEX).sum())


def _sums_over_ranks(numbers: list[float], world: World) -> list[float]:
    # The configuration reads as "cpu:gloo,cuda:nccl". A sum on the CPU does not wait for a GPU.
    devices = [each.split(":")[0] for each in dist.get_backend_config(world.group).split(",")]
    sums = torch.tensor(
        numbers, dtype=torch.float64, device="cpu" if "cpu" in devices else devices[0]
    )
    dist.all_reduce(sums, group=world.group)
    # Processes that share a model have the same batches, and must count as one rank.
    return (sums * world.num_replicas / dist.get_world_size(world.group)).tolist()
