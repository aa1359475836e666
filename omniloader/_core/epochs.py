"""An epoch as a chain of stretches: the steps that are planned at once.

An epoch in memory is one stretch. With windows, a stretch is one window's batches together with
those that the stretch before had left over. A change of settings ends a stretch early, and its
unserved batches begin the next.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from omniloader._checks import Array, as_indices
from omniloader._core.notes import notes_on_batches, notes_on_tail
from omniloader._core.plan import NO_BATCHES, Plan, chained, checksum
from omniloader._core.planner import Planner
from omniloader._core.seeding import epoch_seed
from omniloader._core.steps import form_steps, queues


class Order(Protocol):
    """An epoch's indices: an array, or anything that is sliced like one."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Array: ...


@dataclass(frozen=True)
class Leg:
    """From `step` on, `planner` rules. It took over the unserved batches, or cut them anew."""

    planner: Planner
    step: int = 0
    replanned: bool = False


@dataclass(frozen=True)
class Route:
    """How to find a stretch again without planning the windows before it.

    At the first leg's step, `read` positions of the stream had been planned, and of the window
    before them the last `held` batches of each queue were left over.
    """

    legs: tuple[Leg, ...]
    read: int = 0
    held: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, eq=False)
class Stretch:
    route: Route
    step: int  # the number of its first step in the epoch
    plan: Plan  # its batches, step by step
    left_over: Plan
    left_out: Array  # the indices that its policy skipped or dropped, which another may serve
    read: int  # the stream positions that have been planned, its own included
    last: bool
    shortcut: bool  # whether the newest window alone gives `left_over`
    notes: tuple[str, ...]  # what to warn of when it is served

    @property
    def planner(self) -> Planner:
        return self.route.legs[-1].planner

    @property
    def end(self) -> int:
        """The number of the step after its last."""
        return self.step + -(-len(self.plan) // self.planner.grid.size)

    @cached_property
    def digest(self) -> str:
        if not self.planner.window:
            return self.plan.digest
        lengths = self.planner.lengths[self.plan.indices]
        return self.plan.digest + self.left_over.digest + checksum("<f8", lengths)


@dataclass(frozen=True, eq=False)
class Epoch:
    """One epoch's draw of the stream. What it holds besides only saves planning twice."""

    number: int
    order: Order
    _extras: dict[Planner, dict[int, int]] = field(default_factory=dict)

    def first(self, planner: Planner) -> Stretch:
        return self._open(Route((Leg(planner),)), 0, NO_BATCHES, 0)

    def following(self, stretch: Stretch) -> Stretch:
        route = stretch.route
        if stretch.shortcut:
            held = queues(stretch.planner, stretch.left_over).items()
            counts = tuple((key, len(queue)) for key, queue in held if len(queue))
            route = Route((Leg(stretch.planner, stretch.end),), stretch.read, counts)
        return self._open(route, stretch.end, stretch.left_over, stretch.read)

    def onwards(self, stretch: Stretch) -> Iterator[Stretch]:
        yield stretch
        while not stretch.last:
            yield (stretch := self.following(stretch))

    def find(self, route: Route, step: int) -> Stretch:
        """Return the stretch that holds `step`, or the last one."""
        start, *changes = route.legs
        waiting = NO_BATCHES
        if route.held and start.planner.window:
            window = self._window(start.planner, route.read - start.planner.window)[0]
            queue = queues(start.planner, window)
            held = [queue.get(key, np.arange(0))[-count:] for key, count in route.held]
            waiting = window.serving(np.concatenate(held)).joined()
        stretch = self._open(replace(route, legs=(start,)), start.step, waiting, route.read)
        for leg in changes:
            stretch = self.changed(self.reach(stretch, leg.step), leg)
        return self.reach(stretch, step)

    def reach(self, stretch: Stretch, step: int) -> Stretch:
        """Return the first stretch from this one on that has not ended before `step`."""
        return next(each for each in self.onwards(stretch) if each.end >= step or each.last)

    def changed(self, stretch: Stretch, leg: Leg) -> Stretch:
        """Return what `stretch` has not served before `leg.step`, under the leg's planner."""
        served = (leg.step - stretch.step) * stretch.planner.grid.size
        unserved = stretch.plan.serving(stretch.plan.order[served:]).joined()
        waiting, read, notes = chained([unserved, stretch.left_over]), stretch.read, list[str]()
        left_out = stretch.left_out
        if leg.replanned:
            # Reading on to whole batches keeps the short one for the epoch's end.
            planner, indices = leg.planner, np.append(waiting.indices, left_out)
            more = -len(indices) % (planner.full_size or 1) if planner.window else len(self.order)
            indices = np.append(indices, self._indices(planner, read, more))
            read = min(read + more, len(self.order))
            seed = self._seed(planner, "replan", leg.step)
            waiting = planner.plan(indices, seed, last=read == len(self.order))
            left_out = _without(indices, waiting.indices)
            notes = notes_on_batches(planner, waiting, left_out)
        route = replace(stretch.route, legs=(*stretch.route.legs, leg))
        return self._open(route, leg.step, waiting, read, left_out, notes)

    def count(self, stretch: Stretch) -> int:
        """Return how many batches all ranks take from the start of `stretch` to the epoch's end."""
        planner, size = stretch.planner, stretch.planner.full_size
        unread, grid = len(self.order) - stretch.read, planner.grid
        if stretch.last or not size or size == 1:  # batches of one cannot be split
            return sum(len(each.plan) for each in self.onwards(stretch))
        count = len(stretch.plan) + len(stretch.left_over)
        count += unread // size if planner.drops_last else -(-unread // size)
        return count + {"split": -count % grid.size, "drop": -(count % grid.size)}.get(grid.tail, 0)

    def _open(
        self,
        route: Route,
        step: int,
        waiting: Plan,
        read: int,
        left_out: Array = NO_BATCHES.indices,
        notes: list[str] | None = None,
    ) -> Stretch:
        """Plan windows after the `waiting` batches until there is a step, and form the steps."""
        planner, size, notes = route.legs[-1].planner, len(self.order), notes or []
        grid, window = planner.grid, planner.window or size
        newest = NO_BATCHES
        # A small last window joins this stretch, so that there are batches to split for the tail.
        while read < size and (
            size - read < max(window // 2, 2 * grid.size)
            or not planner.window
            or all(len(queue) < grid.size for queue in queues(planner, waiting).values())
        ):
            newest, missing = self._window(planner, read)
            waiting, left_out = chained([waiting, newest]), np.append(left_out, missing)
            read, notes = (
                min(read + window, size),
                notes + notes_on_batches(planner, newest, missing),
            )
        last, whole_epoch, changed = read == size, read == size and not step, len(route.legs) > 1
        plan, left_over = form_steps(
            planner,
            waiting,
            lambda purpose: self._seed(planner, purpose, step),
            last=last,
            strict=whole_epoch and not changed,
        )
        if last:
            notes += notes_on_tail(planner, waiting, plan, left_over, whole_epoch, changed)
        if whole_epoch and size and not len(waiting):
            cause = "drop_last=True" if planner.drops_last else "oversize='skip'"
            notes.append(f"the epoch is empty, because {cause} leaves out all {size} samples")
        in_newest = queues(planner, newest)
        held = queues(planner, left_over).items()
        shortcut = all(len(queue) <= len(in_newest.get(key, ())) for key, queue in held)
        return Stretch(route, step, plan, left_over, left_out, read, last, shortcut, tuple(notes))

    def _window(self, planner: Planner, start: int) -> tuple[Plan, Array]:
        """Return the batches of the window at `start`, and the indices that they leave out."""
        seed = self._seed(planner, "batches", start)
        indices, plan = self._planned(planner, start, seed)
        if planner.num_batches:
            plan = planner.split(plan, self._extra(planner, start, plan))
            plan = planner.ordered(plan.indices, plan.offsets, seed)
        return plan, _without(indices, plan.indices)

    def _planned(self, planner: Planner, start: int, seed: int) -> tuple[Array, Plan]:
        indices = self._indices(planner, start, planner.window or len(self.order))
        return indices, planner.plan(indices, seed, last=start + len(indices) == len(self.order))

    def _extra(self, planner: Planner, start: int, plan: Plan) -> int:
        """Return how many batches the window at `start` adds, for `num_batches` in the epoch."""
        if planner not in self._extras:
            window = planner.window or len(self.order)
            starts, counts, units = range(0, len(self.order), window), [], []
            for at in starts:
                each = plan if at == start else self._planned(planner, at, 0)[1]
                counts.append(len(each))
                units.append(int(planner.leads(each).sum()))
            extras = _share_splits(planner.num_batches or 0, np.array(counts), np.array(units))
            self._extras[planner] = dict(zip(starts, extras.tolist(), strict=True))
        return self._extras[planner].get(start, 0)

    def _indices(self, planner: Planner, start: int, count: int) -> Array:
        return as_indices("sampler", self.order[start : start + count], len(planner.lengths))

    def _seed(self, planner: Planner, purpose: str, place: int) -> int:
        return epoch_seed(planner.seed, self.number, f"{purpose} {place}" if place else purpose)


def _share_splits(wanted: int, counts: Array, units: Array) -> Array:
    """Return how often to split in each window, in proportion to how often it can be."""
    if wanted > units.sum():
        raise ValueError(f"num_batches={wanted}, but the epoch has only {units.sum()} samples")
    if wanted < counts.sum():
        raise ValueError(
            f"num_batches={wanted}, but this epoch needs {counts.sum()} batches; "
            "raise num_batches or the limit on a batch"
        )
    spare = np.cumsum(units - counts).astype(object)  # the products may not fit 64 bits
    return np.diff(spare * int(wanted - counts.sum()) // max(spare[-1], 1), prepend=0)


def _without(indices: Array, kept: Array) -> Array:
    """Return what is left of `indices` when each of `kept` is taken out once."""
    if len(indices) == len(kept):
        return indices[:0].copy()
    values, counts = np.unique(indices, return_counts=True)
    return np.repeat(
        values, counts - np.bincount(np.searchsorted(values, np.sort(kept)), minlength=len(values))
    )
