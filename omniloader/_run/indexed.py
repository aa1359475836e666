"""The feeds of indexed data: what they share, and the one that serves a planner's batches."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from omniloader._checks import Array
from omniloader._core.epochs import Section
from omniloader._core.planner import Planner
from omniloader._core.steps import Share
from omniloader._run.feed import Job, Slot
from omniloader._run.indices import IndexSource
from omniloader._run.items import COUNTS, Items
from omniloader._run.peers import check_agree
from omniloader._run.place import IndexedPlace, Pass
from omniloader._run.plans import Plans
from omniloader._run.ranks import World
from omniloader._run.resuming import saved_form
from omniloader._run.settings import settings_of
from omniloader._run.state import State, parse_state


class CountedPlace(NamedTuple):
    """A place with its counts: a row of `COUNTS` for this rank, and one for the whole job."""

    at: IndexedPlace
    counts: Callable[[], Array]  # few places are ever asked for them
    read: int = 0  # how much of the epoch's order has gone into steps, if steps are drawn from it

    @property
    def epoch(self) -> int:
        return self.at.epoch

    @property
    def position(self) -> int:
        return self.at.position

    @property
    def finished(self) -> bool:
        return self.at.finished


class IndexedFeed(ABC):
    """A `Feed` of the `items` that `source` draws for each epoch."""

    endless = False

    def __init__(
        self, items: Items, source: IndexSource, planner: Planner, world: World, timeout: float
    ) -> None:
        self.items, self.source, self.planner, self.world = items, source, planner, world
        self.fetch, self.seed, self.uneven = (
            items.reader,
            planner.seed,
            planner.grid.tail == "uneven",
        )
        self._timeout, self._plans = timeout, Plans(source, whole=True)
        self._told: set[str] = set()

    @abstractmethod
    def steps(self, place: CountedPlace) -> Iterator[list[Slot]]:
        """Yield this rank's steps from `place` on. Return the place at the epoch's end."""

    @abstractmethod
    def length(self, place: CountedPlace) -> int: ...

    @abstractmethod
    def _saved(self, place: CountedPlace) -> State: ...

    @abstractmethod
    def _resumed(self, state: State) -> tuple[IndexedPlace, int]:
        """Return the place of a state from the middle of an epoch, and what it has `read`."""

    @abstractmethod
    def _view(self, place: CountedPlace) -> dict[str, Any]:
        """Return what the ranks must agree on, besides the data and the planner's settings."""

    def first_place(self, epoch: int | None = None, before: Any = None) -> CountedPlace:
        epoch = self.source.epoch or 0 if epoch is None else epoch
        if before is None:
            at = IndexedPlace(epoch, self.source.torch_seed(whole=True))
            return CountedPlace(at, np.zeros((2, len(COUNTS))).copy)
        return CountedPlace(IndexedPlace(epoch, before.at.torch_seed), before.counts().copy)

    def open(self, place: CountedPlace) -> "_Ready":
        self.fetch([], place.epoch)  # the loop's own copy of the dataset learns the epoch too
        return _Ready(self.steps(place), partial(self._confirm, place))

    def counts(self, place: CountedPlace) -> dict[Any, dict[str, float]]:
        own = zip(COUNTS, place.counts()[0].tolist(), strict=True)
        return {0: {name: n if n % 1 else int(n) for name, n in own}}

    def save(self, place: CountedPlace) -> dict[str, Any]:
        state = self._saved(place)
        extras = {"counts": place.counts()[1].tolist(), "run": self._run}
        return replace(state, plan=state.plan | extras).to_dict()

    def restore(self, state: Any, data_changed: bool = False) -> CountedPlace:
        if data_changed:
            raise ValueError(
                "data_changed=True is for streams; to go on with another indexed dataset, begin an "
                "epoch with set_epoch() and load no state"
            )
        saved = parse_state(state)
        theirs = saved.plan.get("run") or {}
        for name, value in self._run.items():
            if theirs.get(name, value) != value:
                raise ValueError(
                    f"state is from another run: {name} was {theirs[name]} and is now {value}; "
                    "build the loader as it was, or begin an epoch with set_epoch() instead"
                )
        if saved.torch_seed is None:
            saved = replace(saved, torch_seed=self.source.torch_seed(whole=True))
        at, read = IndexedPlace(saved.epoch, saved.torch_seed, finished=saved.finished), 0
        if saved.is_mid_epoch:
            at, read = self._resumed(saved)
        # The state is the same on every rank, so each takes an equal part of the job's counts.
        job = np.array(saved.plan.get("counts", [0] * len(COUNTS)), float)
        own, rest = np.divmod(job, self.world.num_replicas)
        return CountedPlace(at, np.stack([own + rest * (not self.world.rank), job]).copy, read)

    def spares(self) -> Iterator[Job]:
        for index in range(len(self.planner.lengths)):
            if not self.planner.skipped(np.array([index]))[0]:
                yield self.items.job(0, [index])

    def tell(self, note: str) -> None:
        if note not in self._told:
            self._told.add(note)
            warnings.warn(note, stacklevel=2)

    @property
    def _run(self) -> dict[str, Any]:
        """What no state may differ in, even at an epoch's end."""
        return {"seed": self.seed, "the data": self.items.digest} if self.items.digest else {}

    def _confirm(self, place: CountedPlace) -> None:
        if self.world.num_replicas > 1:
            data = {"lengths": self.planner.lengths_digest, "epoch": place.epoch}
            view = data | settings_of(self.planner) | self._view(place)
            check_agree(self.world, view, self._timeout)


class _Ready:
    """A `StepQueue` whose steps are always ready."""

    def __init__(self, steps: Iterator[list[Slot]], confirm: Callable[[], None]) -> None:
        self._steps, self.confirm = steps, confirm
        self._end: Any = None

    def start(self) -> None:
        pass

    def take(self) -> list[Slot] | None:
        try:
            return next(self._steps)
        except StopIteration as stop:
            self._end = self._end or stop.value
            return None

    poll = take

    def end(self) -> CountedPlace:
        return self._end

    def close(self, reason: str) -> None:
        pass


class BatchFeed(IndexedFeed):
    """The batches that a `DistributedBatchSampler` with this planner and share would give.

    Attributes:
        replan: Whether a state that was saved under other settings is accepted.
        fixed_grid: Whether the user chose the grid, so that only `replan` may change it.
    """

    def __init__(
        self,
        items: Items,
        source: IndexSource,
        planner: Planner,
        world: World,
        timeout: float,
        share: Share,
        replan: bool = True,
        fixed_grid: bool = False,
    ) -> None:
        super().__init__(items, source, planner, world, timeout)
        self.share, self.replan, self.fixed_grid = share, replan, fixed_grid

    def pass_from(self, place: CountedPlace) -> Pass:
        return Pass(place.at, self._plans.remaining(place.at, self.planner), self.share)

    @override
    def steps(self, place: CountedPlace) -> Any:
        this, share, position = self.pass_from(place), self.share, place.position
        batches = this.serve(self.tell)
        tally = _Tally(self.items, this.section, share, position, place.counts())
        while True:
            slots = []
            for batch in islice(batches, share.per_step - position % share.per_step):
                while tally.section.end < this.section.end:
                    tally = tally.following(this.section)
                step, within = divmod(position, share.per_step)
                number = (step * share.num_replicas + share.rank) * share.per_step + within
                position += 1
                at = this.place_after(this.served)
                counts = tally.total if at.finished else partial(tally.at, position)
                slots.append(Slot(self.items.job(number, batch), CountedPlace(at, counts)))
            if not slots:
                break
            yield slots
        if place.finished:
            return place
        if tally.section is not this.section:
            tally = tally.following(this.section)
        return CountedPlace(this.place_after(this.served), tally.total().copy)

    @override
    def length(self, place: CountedPlace) -> int:
        return self.pass_from(place).length

    @override
    def _saved(self, place: CountedPlace) -> State:
        return saved_form(place.at, self.share)

    @override
    def _resumed(self, state: State) -> tuple[IndexedPlace, int]:
        if not state.plan["legs"][-1]["settings"].keys().isdisjoint({"step_size", "step_tokens"}):
            raise ValueError(
                "state was saved in the middle of an epoch of steps; give the loader a step_size "
                "or step_tokens, or resume from an epoch's end"
            )
        return self._plans.restore(state, self.planner, self.share, self.replan, self.fixed_grid), 0

    @override
    def _view(self, place: CountedPlace) -> dict[str, Any]:
        view = {"the order of the samples": self.pass_from(place).remaining.digest}
        return view if self.uneven else view | {"position": (place.position, place.finished)}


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
        section = self.section
        left_out = np.append(section.left_out, section.left_over.indices[: section.last and None])
        counts = self.at(section.end * self.share.per_step)
        counts[bool(self.share.rank) :] += self.items.left_out(left_out.astype(np.int64))
        return counts

    def following(self, section: Section) -> "_Tally":
        first = section.step * self.share.per_step
        return _Tally(self.items, section, self.share, first, self.total())

    @cached_property
    def _sums(self) -> Array:
        """The counts of the section's first batches, for each number that a rank has served."""
        plan, share = self.section.plan, self.share
        steps = self.section.end - self.section.step
        rows = np.zeros((steps * share.num_replicas * share.width, len(COUNTS)))
        rows[: len(plan)] = self.items.counts(plan, self.section.planner.limits)[plan.order]
        shape = (steps, share.num_replicas, share.per_step, share.width // share.per_step)
        rows = rows.reshape(*shape, len(COUNTS)).sum(axis=3)
        both = np.stack([rows[:, share.rank], rows.sum(axis=1)], axis=2).reshape(-1, 2, len(COUNTS))
        return np.concatenate([np.zeros((1, 2, len(COUNTS))), both.cumsum(axis=0)])
