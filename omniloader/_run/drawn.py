"""The feed whose steps are the next samples of the epoch's order, cut into micro-batches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
from typing_extensions import override

from omniloader._checks import Array
from omniloader._core.balancing import cut_step
from omniloader._core.drawing import DrawnStep, StepSize, draw_steps, order_digest, step_order
from omniloader._core.epochs import Order
from omniloader._core.plan import Plan, offsets_of
from omniloader._run.feed import Slot
from omniloader._run.indexed import CountedPlace, IndexedFeed, Steps, check_order
from omniloader._run.items import Items
from omniloader._run.place import IndexedPlace
from omniloader._run.ranks import World
from omniloader._run.state import State


class StepFeed(IndexedFeed):
    """Its place is how much of the order has been served, which no policy or world size changes."""

    draws_steps = True

    def __init__(self, samples: Items, world: World, timeout: float, size: StepSize) -> None:
        super().__init__(samples, world, timeout)
        self.size = size
        self._latest: tuple[list[object], Order] | None = None

    @override
    def _steps(self, place: CountedPlace) -> Steps:
        if place.finished:
            return place
        at, counts, order = place.at, place.counts(), self._order(place.at)
        number, read, ranks = at.position, place.read, self.world.num_replicas
        for step, following in pairwise(chain(self._drawn(order, read), [None])):
            assert step
            shares = cut_step(self.planner, step.indices, ranks)
            # Some shares are always the costlier ones, so the ranks take turns at them.
            share = (self.world.rank + number) % ranks
            mine = slice(share * len(shares[0]), (share + 1) * len(shares[0]))
            batches = list(chain.from_iterable(shares))
            left_out = step.skipped if following else np.append(step.skipped, order[step.stop :])
            counts, number = counts + self._counts(batches, mine, left_out), number + 1
            now = IndexedPlace(at.epoch, at.torch_seed, number, finished=not following)
            after = CountedPlace(self, now, counts.copy, step.stop)
            firsts = read + offsets_of(list(map(len, batches)))[mine]
            jobs = map(self.items.job, firsts.tolist(), (batch.tolist() for batch in batches[mine]))
            yield [Slot(job, after) for job in jobs]
            read = step.stop
        if not number and len(order):
            raise ValueError(
                f"epoch {at.epoch} has no step: its {len(order)} samples are all skipped, or are "
                "too few for a whole step and tail='drop' leaves them out"
            )
        end = IndexedPlace(at.epoch, at.torch_seed, number, finished=True)
        return CountedPlace(self, end, counts.copy, read)

    @override
    def _length(self, place: CountedPlace) -> int:
        order, planner, size = self._order(place.at), self.planner, self.size.samples
        before, read = (0, 0) if place.finished else (place.position, place.read)
        if size and not planner.rules.together and planner.limits.oversize != "skip":
            whole, rest = divmod(len(order) - read, size)
            return before + whole + (rest > 0 and planner.grid.tail != "drop")
        return before + sum(1 for _ in self._drawn(order, read))

    @override
    def _saved(self, place: CountedPlace) -> State:
        at = place.at
        if at.finished or not at.position:
            return State(at.epoch, finished=at.finished, torch_seed=at.torch_seed)
        plan = {"digest": self._digest(at, place.read), "read": place.read, "legs": []}
        return State(at.epoch, at.position, torch_seed=at.torch_seed, plan=plan)

    @override
    def _resumed(self, state: State) -> tuple[IndexedPlace, int]:
        at, read = IndexedPlace(state.epoch, state.torch_seed, state.step), state.plan["read"]
        check_order(state, self._digest(at, read))
        return at, read

    @override
    def _begun_at(self, at: IndexedPlace, step: int) -> IndexedPlace:
        return replace(at, position=step)

    @override
    def _view(self, place: CountedPlace) -> dict[str, Any]:
        return {
            "step_size and step_tokens": tuple(self.size),
            "position": (place.read, place.finished),
            "the order of the samples": self._digest(place.at, place.read),
        }

    def _order(self, at: IndexedPlace) -> Order:
        source = self.items.source
        inputs = [source, at.epoch, at.torch_seed, *source.fingerprint(at.epoch)]
        if not self._latest or self._latest[0] != inputs:
            self._latest = (
                inputs,
                step_order(self.planner, self._plans.draw(at, self.planner).order),
            )
        return self._latest[1]

    def _digest(self, at: IndexedPlace, read: int) -> str:
        return order_digest(self.planner, self._order(at), read)

    def _drawn(self, order: Order, read: int) -> Iterator[DrawnStep]:
        for step in draw_steps(self.planner, order, read, self.size):
            if len(step.skipped) and self.planner.window:  # without one, it was said at the start
                self.tell(f"skipping samples that do not fit {self.planner.limits}")
            if step.is_full or self.planner.grid.tail != "drop":
                yield step

    def _counts(self, batches: list[Array], mine: slice, left_out: Array) -> Array:
        sizes = np.array(list(map(len, batches)))
        filled = np.flatnonzero(sizes)
        rows = self.items.counts(Plan(np.concatenate(batches), offsets_of(sizes[filled]), filled))
        own = rows[(mine.start <= filled) & (filled < mine.stop)]
        counts = np.stack([own.sum(axis=0), rows.sum(axis=0)])
        if len(left_out):
            counts[bool(self.world.rank) :] += self.items.left_out(left_out)
        return counts
