"""The feed whose steps are the next samples of the epoch's order, cut into micro-batches."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
from typing_extensions import override

from omniloader._checks import Array
from omniloader._core.balancing import cut_step
from omniloader._core.drawing import DrawnStep, StepSize, draw_steps, order_digest
from omniloader._core.epochs import Order
from omniloader._core.plan import Plan, offsets_of
from omniloader._core.planner import Planner
from omniloader._indexed.feed import IndexedFeed, Steps, counts_at, cut_of, drawn_place
from omniloader._indexed.items import Items
from omniloader._indexed.plans import IndexedPlace
from omniloader._run.feed import Slot
from omniloader._run.ranks import World
from omniloader._state.indexed import State


class StepFeed(IndexedFeed):
    """Its place is how much of the order has been served, which no policy or world size changes."""

    def __init__(self, samples: Items, world: World, timeout: float, size: StepSize) -> None:
        super().__init__(samples, world, timeout)
        self._step_size = size

    @override
    def length(self, place: IndexedPlace) -> int:
        plans, size = self.items_at(place).plans, self._step_size.samples
        order, planner = plans.step_order(place), plans.planner
        before, read = (0, 0) if place.finished else (place.position, place.read)
        if size and not planner.rules.together and planner.limits.oversize != "skip":
            whole, rest = divmod(len(order) - read, size)
            return before + whole + (rest > 0 and planner.grid.tail != "drop")
        return before + sum(1 for _ in self._drawn(planner, order, read))

    @override
    def _steps(self, place: IndexedPlace) -> Steps:
        if place.finished:
            return place
        items, counts, ranks = self.items_at(place), counts_at(place), self.world.num_replicas
        order = items.plans.step_order(place)
        for step, later in pairwise(chain(self._drawn(items.planner, order, place.read), [None])):
            assert step
            shares = cut_step(items.planner, step.indices, ranks)
            # Some shares are always the costlier ones, so the ranks take turns at them.
            share = (self.world.rank + place.position) % ranks
            mine = slice(share * len(shares[0]), (share + 1) * len(shares[0]))
            batches = list(chain.from_iterable(shares))
            left_out = step.skipped if later else np.append(step.skipped, order[step.stop :])
            counts = counts + self._counts(items, batches, mine, left_out)
            firsts = place.read + offsets_of(list(map(len, batches)))[mine]
            jobs = map(items.job, firsts.tolist(), (batch.tolist() for batch in batches[mine]))
            place = place._replace(
                position=place.position + 1, finished=not later, read=step.stop, counts=counts.copy
            )
            yield [Slot(job, place) for job in jobs]
        if not place.position and len(order):
            raise ValueError(
                f"epoch {place.epoch} has no step: its {len(order)} samples are all skipped, or "
                "are too few for a whole step and tail='drop' leaves them out"
            )
        return place._replace(finished=True)

    @override
    def _state_of(self, place: IndexedPlace) -> State:
        if place.finished or not place.position:
            return State(place.epoch, finished=place.finished, torch_seed=place.torch_seed)
        plan = {"digest": self._digest(place), "read": place.read, "legs": []}
        return State(place.epoch, place.position, torch_seed=place.torch_seed, plan=plan)

    @override
    def _place_of(self, state: State, items: Items) -> IndexedPlace | None:
        cuts = cut_of(state), items.cut
        # Truncation changes a plan, but not an order.
        is_same = cuts[0] == cuts[1] or all(cut.truncate for cut in cuts if cut)
        return drawn_place(items.plans, state) if state.is_drawn and is_same else None

    @override
    def _numbered_from(self, start: IndexedPlace, step: int) -> IndexedPlace:
        return start._replace(position=step)

    @override
    def _view(self, place: IndexedPlace) -> dict[str, Any]:
        return {
            "step_size and step_tokens": tuple(self._step_size),
            "position": (place.read, place.finished),
            "the order of the samples": self._digest(place),
        }

    def _digest(self, place: IndexedPlace) -> str:
        plans = self.items_at(place).plans
        return order_digest(plans.planner, plans.step_order(place), place.read)

    def _drawn(self, planner: Planner, order: Order, read: int) -> Iterator[DrawnStep]:
        for step in draw_steps(planner, order, read, self._step_size):
            if len(step.skipped) and planner.window:  # without one, it was said at the start
                self._warn(f"skipping samples that do not fit {planner.limits}")
            if step.is_full or planner.grid.tail != "drop":
                yield step

    def _counts(self, items: Items, batches: list[Array], mine: slice, left_out: Array) -> Array:
        sizes = np.array(list(map(len, batches)))
        filled = np.flatnonzero(sizes)
        rows = items.counts(Plan(np.concatenate(batches), offsets_of(sizes[filled]), filled))
        own = rows[(mine.start <= filled) & (filled < mine.stop)]
        counts = np.stack([own.sum(axis=0), rows.sum(axis=0)])
        if len(left_out):
            counts[bool(self.world.rank) :] += items.left_out(left_out)
        return counts
