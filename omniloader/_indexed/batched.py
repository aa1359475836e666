"""The feed whose batches are planned for a whole epoch or window, as the batch samplers' are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from typing_extensions import override

from omniloader._checks import Array
from omniloader._core.epochs import Section
from omniloader._indexed.feed import IndexedFeed, Steps, counts_at, cut_of
from omniloader._indexed.items import COUNTS, Items
from omniloader._indexed.plans import IndexedPlace
from omniloader._run.feed import Slot
from omniloader._run.ranks import World
from omniloader._state.indexed import State


class BatchFeed(IndexedFeed):
    """This rank's share of the plans. Only with `replan` may a state have other settings."""

    def __init__(self, samples: Items, world: World, timeout: float, replan: bool = True) -> None:
        super().__init__(samples, world, timeout)
        self._replan, self.has_fixed_length = replan, samples.planner.has_known_count

    @override
    def length(self, place: IndexedPlace) -> int:
        return self.items_at(place).plans.length(place)

    @override
    def _steps(self, start: IndexedPlace) -> Steps:
        items, counts = self.items_at(start), counts_at(start)
        plans, share = items.plans, items.plans.share
        for section in plans.sections(start):
            for note in section.notes:
                self._warn(note)
            first, end = max(start.position, section.step * share.per_step), plans.end_in(section)
            tally, slots = _Tally(items, section, first, counts), []
            repeats = {section.step * section.planner.grid.size + at for at in section.repeats}
            for position, batch in enumerate(plans.batches_in(section, start), first):
                step, within = divmod(position, share.per_step)
                number = (step * share.num_replicas + share.rank) * share.per_step + within
                if position + 1 == end:
                    place = _finished(start, tally.total)
                else:
                    so_far = partial(tally.at, position + 1)
                    place = start._replace(position=position + 1, section=section, counts=so_far)
                is_repeat = number in repeats and not share.concatenate
                slots.append(Slot(items.job(number, batch, is_repeat), place))
                if within + 1 == share.per_step:
                    yield slots
                    slots = []
            if slots:
                yield slots
            counts = tally.total()
        return _finished(start, counts.copy)

    @override
    def _state_of(self, place: IndexedPlace) -> State:
        return self.items_at(place).plans.state_of(place)

    @override
    def _place_of(self, state: State, items: Items) -> IndexedPlace | None:
        is_same = not state.is_drawn and cut_of(state) == items.cut
        return items.plans.place_of(state, self._replan) if is_same else None

    @override
    def _numbered_from(self, start: IndexedPlace, step: int) -> IndexedPlace:
        return self.items_at(start).plans.numbered_from(start, step)

    @override
    def _view(self, place: IndexedPlace) -> dict[str, Any]:
        section = self.items_at(place).plans.section(place)
        if self.uneven and len(section.plan) < 2 * section.planner.grid.size:
            return {}  # a rank without a second batch could not tell a look from a loop
        return {
            "the order of the samples": section.digest,
            "position": (place.position, place.finished),
        }


def _finished(start: IndexedPlace, counts: Callable[[], Array]) -> IndexedPlace:
    return start._replace(position=0, finished=True, section=None, counts=counts)


@dataclass(eq=False)
class _Tally:
    """The counts within one section, given those `before` this rank's batch number `first`."""

    items: Items
    section: Section
    first: int
    before: Array

    def at(self, position: int) -> Array:
        behind = self.section.step * self.items.plans.share.per_step
        return self.before + self._sums[position - behind] - self._sums[self.first - behind]

    def total(self) -> Array:
        """Return the counts at the section's end. Rank 0 counts the samples that were left out."""
        section, share = self.section, self.items.plans.share
        counts = self.at(section.end * share.per_step)
        dropped = section.unserved.indices if section.last else np.arange(0)
        counts[bool(share.rank) :] += self.items.left_out(np.append(section.left_out, dropped))
        return counts

    @cached_property
    def _sums(self) -> Array:
        """The counts of the section's first batches, for each number that a rank has served."""
        plan, share, columns = self.section.plan, self.items.plans.share, len(COUNTS)
        steps = self.section.end - self.section.step
        rows = np.zeros((steps * share.num_replicas * share.width, columns))
        rows[: len(plan)] = self.items.counts(plan)[plan.order]
        rows[self.section.repeats] = 0
        joined = share.width // share.per_step
        rows = rows.reshape(steps, share.num_replicas, share.per_step, joined, columns).sum(axis=3)
        both = np.stack([rows[:, share.rank], rows.sum(axis=1)], axis=2).reshape(-1, 2, columns)
        return np.concatenate([np.zeros((1, 2, columns)), both.cumsum(axis=0)])
