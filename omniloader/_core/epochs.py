"""An epoch as a chain of sections: the steps that are planned at once.

An epoch in memory is one section. With windows, a section is one window's batches together with
those that the section before had left over. A change of settings ends a section early, and its
unserved batches begin the next.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from omniloader._checks import Array, as_indices
from omniloader._core.grid import filled_steps, form_steps, queue_sizes, queues
from omniloader._core.notes import notes_on_batches, notes_on_tail
from omniloader._core.plan import NO_BATCHES, Plan, chained, checksum
from omniloader._core.planner import Planner
from omniloader._core.seeding import epoch_seed


class Order(Protocol):
    """An epoch's indices: an array, or anything that is sliced like one."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Array: ...


@dataclass(frozen=True)
class Phase:
    """From `step` on, `planner` rules. It took over the unserved batches, or cut them anew.

    If the step before it was left unfinished, `partial` says how many batches each rank had served
    of that step, and how many it had.
    """

    planner: Planner
    step: int = 0
    replanned: bool = False
    partial: tuple[int, ...] = (1, 1)


@dataclass(frozen=True)
class Bookmark:
    """How to find a section again without planning the windows before it.

    At the first phase's step, `read` positions of the order had been planned, and of the window
    before them the last `held` batches of each queue were left over.
    """

    phases: tuple[Phase, ...]
    read: int = 0
    held: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, eq=False)
class Section:
    epoch: "Epoch"
    bookmark: Bookmark
    step: int  # the number of its first step in the epoch
    whole_steps: Plan
    left_over: Plan  # the batches that make no whole step
    left_out: Array  # the indices that its policy skipped or dropped, which another may serve
    read: int  # the positions of the order that have been planned, its own included
    last: bool
    shortcut: bool  # whether the newest window alone gives `left_over`
    notes: tuple[str, ...]  # what to warn of when it is served

    @property
    def planner(self) -> Planner:
        return self.bookmark.phases[-1].planner

    @cached_property
    def plan(self) -> Plan:
        """Its batches, step by step. To lose none, an epoch's last steps may repeat some."""
        if not self._serves_all:
            return self.whole_steps
        return chained([self.whole_steps, filled_steps(self.planner, self.left_over)])

    @cached_property
    def repeats(self) -> list[int]:
        """The places in `plan` of the batches that only fill a step."""
        first = len(self.whole_steps)
        served = np.unique(self.plan.order[first:], return_index=True)[1]
        return np.delete(np.arange(first, len(self.plan)), served).tolist()

    @property
    def unserved(self) -> Plan:
        """The batches that are not in `plan`: they wait for the next section, or are dropped."""
        return NO_BATCHES if self._serves_all else self.left_over

    @property
    def end(self) -> int:
        """The number of the step after its last."""
        return self.step + -(-len(self.plan) // self.planner.grid.size)

    @cached_property
    def digest(self) -> str:
        """What a state knows the plan by."""
        digest = self.whole_steps.digest
        if not self.planner.window:
            return digest
        lengths = checksum("<f8", self.planner.lengths[self.whole_steps.indices])
        return f"{digest}{self.left_over.digest}{lengths} of {len(self.epoch.order)}"

    @cached_property
    def remaining(self) -> int:
        """How many batches all ranks take from its start to the epoch's end."""
        planner, size = self.planner, self.planner.full_size
        unread, grid = len(self.epoch.order) - self.read, planner.grid
        if self.last or not size:
            return sum(len(each.plan) for each in self.onwards())
        count = len(self.plan) + len(self.left_over)
        count += unread // size if planner.drops_last else -(-unread // size)
        return count + {"split": -count % grid.size, "drop": -(count % grid.size)}.get(grid.tail, 0)

    def onwards(self) -> Iterator["Section"]:
        """Yield this section and the later ones, each planned when it is asked for."""
        yield (section := self)
        while not section.last:
            yield (section := self.epoch.following(section))

    def reach(self, step: int) -> "Section":
        """Return the first section from this one on that has not ended before `step`."""
        return next(each for each in self.onwards() if each.end >= step or each.last)

    @property
    def _serves_all(self) -> bool:
        return self.last and self.planner.grid.tail == "split" and len(self.left_over) > 0


@dataclass(frozen=True, eq=False)
class Epoch:
    """One epoch's order of indices. What it holds besides only saves planning twice."""

    number: int
    order: Order
    _extras: dict[Planner, dict[int, int]] = field(default_factory=dict)

    def first(self, planner: Planner) -> Section:
        return self._open(Bookmark((Phase(planner),)), 0, NO_BATCHES, 0)

    def following(self, section: Section) -> Section:
        bookmark = section.bookmark
        if section.shortcut:
            keys, counts = queue_sizes(section.planner, section.left_over)
            held = tuple(zip(keys.tolist(), counts.tolist(), strict=True))
            bookmark = Bookmark((Phase(section.planner, section.end),), section.read, held)
        return self._open(bookmark, section.end, section.left_over, section.read)

    def find(self, bookmark: Bookmark, step: int) -> Section:
        """Return the section that holds `step`, or the last one."""
        start, *changes = bookmark.phases
        waiting = NO_BATCHES
        if bookmark.held and start.planner.window:
            window = self._window(start.planner, bookmark.read - start.planner.window)[0]
            queue = queues(start.planner, window)
            held = [queue.get(key, np.arange(0))[-count:] for key, count in bookmark.held]
            waiting = window.serving(np.concatenate(held)).joined()
        section = self._open(replace(bookmark, phases=(start,)), start.step, waiting, bookmark.read)
        for phase in changes:
            section = self.changed(section.reach(phase.step), phase)
        return section.reach(step)

    def changed(self, section: Section, phase: Phase) -> Section:
        """Return what `section` has not served before `phase.step`, under the phase's planner."""
        size, (done, width) = section.planner.grid.size, phase.partial
        slots = np.arange(len(section.plan)) - (phase.step - section.step) * size
        is_unserved = (slots >= 0) | ((slots >= -size) & (slots % width >= done))
        is_unserved[section.repeats] = False
        unserved = section.plan.serving(section.plan.order[is_unserved]).joined()
        waiting, read, notes = chained([unserved, section.unserved]), section.read, list[str]()
        left_out = section.left_out
        if phase.replanned:
            # Reading on to whole batches keeps the short one for the epoch's end.
            planner, indices = phase.planner, np.append(waiting.indices, left_out)
            more = -len(indices) % (planner.full_size or 1) if planner.window else len(self.order)
            indices = np.append(indices, self._indices(planner, read, more))
            read = min(read + more, len(self.order))
            seed = self._seed(planner, "replan", phase.step)
            waiting = planner.plan(indices, seed, last=read == len(self.order))
            left_out = _without(indices, waiting.indices)
            notes = notes_on_batches(planner, waiting, left_out)
        bookmark = replace(section.bookmark, phases=(*section.bookmark.phases, phase))
        return self._open(bookmark, phase.step, waiting, read, left_out, notes)

    def _open(
        self,
        bookmark: Bookmark,
        step: int,
        waiting: Plan,
        read: int,
        left_out: Array = NO_BATCHES.indices,
        notes: list[str] | None = None,
    ) -> Section:
        """Plan windows after the `waiting` batches until there is a step, and form the steps."""
        planner, size, notes = bookmark.phases[-1].planner, len(self.order), notes or []
        grid, window = planner.grid, planner.window or size
        newest = NO_BATCHES
        # A small last window joins this section, so that there are batches to split for the tail.
        while read < size and (
            size - read < max(window // 2, 2 * grid.size)
            or not planner.window
            or queue_sizes(planner, waiting)[1].max(initial=0) < grid.size
        ):
            newest, missing = self._window(planner, read)
            waiting, left_out = chained([waiting, newest]), np.append(left_out, missing)
            notes = notes + notes_on_batches(planner, newest, missing)
            read = min(read + window, size)
        last = read >= size  # a state of a longer order has read more, and fails its digest
        whole_epoch, changed = last and not step, len(bookmark.phases) > 1
        seeds = partial(self._seed, planner, place=step)
        plan, left_over = form_steps(planner, waiting, seeds, last=last)
        if last:
            notes += notes_on_tail(planner, waiting, plan, left_over, whole_epoch, changed)
        if whole_epoch and size and not len(waiting):
            cause = "drop_last=True" if planner.drops_last else "oversize='skip'"
            notes.append(f"the epoch is empty, because {cause} leaves out all {size} samples")
        shortcut = not last and _covers(planner, newest, left_over)
        return Section(
            self, bookmark, step, plan, left_over, left_out, read, last, shortcut, tuple(notes)
        )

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


def _covers(planner: Planner, plan: Plan, other: Plan) -> bool:
    """Say whether each queue of `plan` is at least as long as that of `other`."""
    keys, sizes = queue_sizes(planner, plan)
    other_keys, other_sizes = queue_sizes(planner, other)
    shared = np.isin(keys, other_keys)
    return shared.sum() == len(other_keys) and bool((sizes[shared] >= other_sizes).all())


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
