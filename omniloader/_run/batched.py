"""The feed whose batches are planned for a whole epoch or window, as the batch samplers' are."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
from typing_extensions import override

from omniloader._checks import Array
from omniloader._core.epochs import Bookmark, Phase, Section
from omniloader._core.steps import Share
from omniloader._run.feed import Slot
from omniloader._run.indexed import CountedPlace, IndexedFeed, Steps
from omniloader._run.items import COUNTS, Items
from omniloader._run.place import IndexedPlace, Pass, Remaining
from omniloader._run.ranks import World
from omniloader._run.resuming import saved_form
from omniloader._run.state import State


class BatchFeed(IndexedFeed):
    """The batches that a `DistributedBatchSampler` with this planner and share would give.

    Attributes:
        replan: Whether a state that was saved under other settings is accepted.
        fixed_grid: Whether the user chose the grid, so that only `replan` may change it.
    """

    draws_steps = False

    def __init__(
        self,
        samples: Items,
        world: World,
        timeout: float,
        share: Share,
        replan: bool = True,
        fixed_grid: bool = False,
    ) -> None:
        super().__init__(samples, world, timeout)
        self.share, self.replan, self.fixed_grid = share, replan, fixed_grid

    def pass_from(self, place: CountedPlace) -> Pass:
        return Pass(place.at, self._plans.remaining(place.at, self.planner), self.share)

    @override
    def _steps(self, place: CountedPlace) -> Steps:
        if place.finished:
            return place
        this, share, position = self.pass_from(place), self.share, place.position
        batches = this.serve(self.tell)
        tally = _Tally(self.items, this.section, share, position, place.counts())
        while True:
            slots = []
            for batch in islice(batches, share.per_step - position % share.per_step):
                tally = tally.within(this.section)
                step, within = divmod(position, share.per_step)
                number = (step * share.num_replicas + share.rank) * share.per_step + within
                position += 1
                at = this.place_after(this.served)
                counts = tally.total if at.finished else partial(tally.at, position)
                slots.append(Slot(self.items.job(number, batch), CountedPlace(self, at, counts)))
            if not slots:
                total = tally.within(this.section).total()
                return CountedPlace(self, this.place_after(this.served), total.copy)
            yield slots

    @override
    def _length(self, place: CountedPlace) -> int:
        return self.pass_from(place).length

    @override
    def _saved(self, place: CountedPlace) -> State:
        return saved_form(place.at, self.share)

    @override
    def _resumed(self, state: State) -> tuple[IndexedPlace, int]:
        return self._plans.restore(state, self.planner, self.share, self.replan, self.fixed_grid), 0

    @override
    def _begun_at(self, at: IndexedPlace, step: int) -> IndexedPlace:
        epoch = self._plans.draw(at, self.planner)
        section = epoch.find(Bookmark((Phase(self.planner, step),)), step)
        return replace(at, position=step * self.share.per_step, remaining=Remaining(epoch, section))

    @override
    def _view(self, place: CountedPlace) -> dict[str, Any]:
        remaining = self.pass_from(place).remaining
        if self.uneven and len(remaining.section.plan) < 2 * self.planner.grid.size:
            return {}  # a rank without a second batch could not tell a look from a loop
        return {
            "the order of the samples": remaining.digest,
            "position": (place.position, place.finished),
        }


@dataclass(eq=False)
class _Tally:
    """The counts within one section, given those `before` this rank's batch number `first`."""

    items: Items
    section: Section
    share: Share
    first: int
    before: Array

    def at(self, position: int) -> Array:
        behind = self.section.step * self.share.per_step
        return self.before + self._sums[position - behind] - self._sums[self.first - behind]

    def total(self) -> Array:
        """Return the counts at the section's end. Rank 0 counts the samples that were left out."""
        section, counts = self.section, self.at(self.section.end * self.share.per_step)
        dropped = section.left_over.indices if section.last else np.arange(0)
        counts[bool(self.share.rank) :] += self.items.left_out(np.append(section.left_out, dropped))
        return counts

    def within(self, section: Section) -> "_Tally":
        """Return the tally of `section`, which is this one's or the next."""
        if section is self.section:
            return self
        first = section.step * self.share.per_step
        return _Tally(self.items, section, self.share, first, self.total())

    @cached_property
    def _sums(self) -> Array:
        """The counts of the section's first batches, for each number that a rank has served."""
        plan, share, columns = self.section.plan, self.share, len(COUNTS)
        steps = self.section.end - self.section.step
        rows = np.zeros((steps * share.num_replicas * share.width, columns))
        rows[: len(plan)] = self.items.counts(plan)[plan.order]
        joined = share.width // share.per_step
        rows = rows.reshape(steps, share.num_replicas, share.per_step, joined, columns).sum(axis=3)
        both = np.stack([rows[:, share.rank], rows.sum(axis=1)], axis=2).reshape(-1, 2, columns)
        return np.concatenate([np.zeros((1, 2, columns)), both.cumsum(axis=0)])
