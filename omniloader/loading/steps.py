"""Optimizer steps: micro-batches with the weights that make their losses the step's mean."""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from omniloader._checks import one_of
from omniloader._run.feed import Event, Place, event_at
from omniloader._run.loader import BaseLoader, server_of
from omniloader._run.ranks import World, gather_from_ranks, sum_over_ranks
from omniloader._run.serving import MOST_IN_VAIN, Item, Server
from omniloader._run.workers import Loaded
from omniloader._tensors import IGNORE_INDEX
from omniloader.attention import check_model
from omniloader.loading._syncing import Switch, around, refuse_data_parallel, sync_switches, syncing

MeanOver: TypeAlias = str | Callable[[Any], Any]
_Result: TypeAlias = tuple[list[Loaded], Place, list[Event]]

_NO_TARGET = (
    "all labels are -100, or all samples are None. Check the samples' assistant_masks or "
    "completion_mask, which are all zeros if a chat template has no {% generation %} tags, and "
    "what `load` returns"
)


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
    # These hold the model only inside functions, or Lightning would move it with the batches.
    _switches: tuple[Switch, ...] = field(repr=False)
    _on_last: Callable[[], None] = field(default=lambda: None, repr=False)

    def __len__(self) -> int:
        return len(self._pairs)

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        with ExitStack() as stack:
            switches = [stack.enter_context(switch()) for switch in self._switches]
            for number, pair in enumerate(self._pairs, 1):
                for before in switches:
                    before(number == len(self))
                if number == len(self):
                    self._on_last()
                yield pair

    def map(self, function: Callable[[Any], Any]) -> "Step":
        """Return the same step with `function` applied to each batch, as to move it to a device."""
        return replace(self, _pairs=[(function(batch), weight) for batch, weight in self._pairs])

    def within(self, context: Callable[[], AbstractContextManager[Any]]) -> "Step":
        """Return the same step, with `context()` around every micro-batch but the last.

        For DDP's `no_sync`, pass `model=` to `steps` instead: that also holds for zipped steps.
        """
        return replace(self, _switches=(*self._switches, partial(around, context)))


def synced_by(step: Step, owner: Any, set_sync: Callable[[bool], None]) -> Step:
    """Return `step`, which tells a framework's `owner` before each micro-batch whether to sync."""
    return replace(step, _switches=(*step._switches, partial(syncing, owner, set_sync)))


def loop_steps(loader: BaseLoader, mean_over: MeanOver, model: Any) -> Generator[Step, None, None]:
    """Run a user's loop over the steps of `loader`."""
    server = server_of(loader)
    _check(server, mean_over, model)
    if model is not None and server.collate_fn:
        check_model(model, server.collate_fn)
    items = loader._loop(partial(_steps, server, mean_over, model, None), at_steps=True)
    return (replace(item.value, _on_last=partial(loop.reach, item.place)) for loop, item in items)


def steps_from(
    server: Server, start: Place, mean_over: MeanOver, model: Any, batches: int | None = None
) -> Generator[Item, None, None]:
    """Yield the steps from `start` to the epoch's end. Every rank must do so.

    With `batches`, a step is so many of a rank's batches, whatever the feed's steps are. The
    caller checks that a model that gets packs keeps their samples apart.
    """
    _check(server, mean_over, model)
    return _steps(server, mean_over, model, batches, start)


def _check(server: Server, mean_over: MeanOver, model: Any) -> None:
    if not callable(mean_over):
        one_of("mean_over", mean_over, ("samples", "labels", "next_tokens"))
    size, processes = server.feed.world.num_replicas, len(server.feed.world.members)
    if size > 1 and server.feed.uneven:
        raise ValueError("steps needs every rank in each step, so it cannot take tail='uneven'")
    if size > 1 and (not processes or processes % size):
        has = f"has {processes} processes" if processes else "is missing"
        raise RuntimeError(
            f"steps counts the targets of all {size} ranks, but the process group {has}; call "
            "torch.distributed.init_process_group(), or pass the data-parallel ranks as group="
        )
    refuse_data_parallel(model)


def _steps(
    server: Server, mean_over: MeanOver, model: Any, batches: int | None, start: Place
) -> Generator[Item, None, None]:
    weigher = _Weigher(mean_over, server.feed.world)
    switches, in_vain, has_served = sync_switches(model), 0, False
    with closing(server.loaded(start, whole_steps=not batches)) as results:
        for loaded, place, events in _joined(results, batches or 1):
            if not loaded:  # the epoch's end
                if in_vain and not (has_served or start.position):
                    raise ValueError(f"no step of epoch {start.epoch} has a target: {_NO_TARGET}")
                yield Item(None, [], place, events)
                return
            indices = [index for each in loaded if not each.is_repeat for index in each.indices]
            targets, pairs = weigher.weigh(loaded)
            in_vain = 0 if targets else in_vain + 1
            if in_vain == MOST_IN_VAIN:
                raise ValueError(f"{in_vain} steps in a row have no target: {_NO_TARGET}")
            if targets:
                has_served, step = True, Step(indices, targets, pairs, switches)
                yield Item(step.map(server.on_device), indices, place, events)
                continue
            server.warn(
                "a step has no target, so it is passed over; loader.counts has their number as "
                "'empty_steps'"
            )
            empty = event_at(indices[0] if indices else None, "empty_steps")
            yield Item(None, indices, place, [*events, empty])


def _joined(results: Iterator[_Result], count: int) -> Iterator[_Result]:
    """Make one of every `count` results, or of fewer before the epoch's end."""
    some: list[_Result] = []
    for result in results:
        loaded, place, _ = result
        some += [result] if loaded else []
        if some and (len(some) == count or place.finished):
            yield [x for each in some for x in each[0]], place, [x for e in some for x in e[2]]
            some = []
        if not loaded:
            yield result


@dataclass
class _Weigher:
    """Weighs a step's batches. It keeps the smallest that has targets, as a stand-in."""

    mean_over: MeanOver
    world: World
    stand_in: Loaded | None = None

    def weigh(self, loaded: list[Loaded]) -> tuple[float, list[tuple[Any, float]]]:
        """Return the targets of all ranks, and this rank's batches with their weights."""
        world, counts = self.world, [self._count(each) for each in loaded]
        pairs = [(each, count) for each, count in zip(loaded, counts, strict=True) if count]
        total, missing = sum(counts), 0
        if world.num_replicas > 1:  # a lone rank can leave a slot empty, since none waits for it
            missing = len(loaded) - len(pairs)
            self._remember([each for each, _ in pairs])
            total, lacking = sum_over_ranks([total, missing and not self.stand_in], world)
            if total and lacking:
                offers = gather_from_ranks(self.stand_in, world.num_replicas, world.group)
                self._remember(list(filter(None, offers)))
        weighted = [(each.batch, count * world.num_replicas / total) for each, count in pairs]
        if self.stand_in:
            weighted += [(copy.copy(self.stand_in.batch), 0.0) for _ in range(missing)]
        return total, weighted

    def _remember(self, batches: list[Loaded]) -> None:
        smallest = min(batches, key=lambda each: each.tokens, default=None)
        if smallest and not (self.stand_in and self.stand_in.tokens <= smallest.tokens):
            self.stand_in = smallest._replace(batch=copy.copy(smallest.batch))

    def _count(self, loaded: Loaded) -> float:
        if loaded.batch is None or loaded.is_repeat:
            return 0
        if self.mean_over == "samples":
            return len(loaded.indices)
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
