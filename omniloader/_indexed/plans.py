"""The planned epochs of one rank. They are a batch sampler's feed, and the core of a loader's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from omniloader._checks import Array
from omniloader._core.drawing import step_order
from omniloader._core.epochs import Bookmark, Epoch, Order, Phase, Section
from omniloader._core.grid import Share
from omniloader._core.planner import Planner
from omniloader._indexed.order import IndexSource
from omniloader._state.indexed import State
from omniloader._state.plans import resumed, saved_plan

T = TypeVar("T")


class IndexedPlace(NamedTuple):
    """A place in indexed data. A batch sampler has no use for the fields after `section`."""

    epoch: int
    torch_seed: int | None
    position: int = 0  # this rank's batches that are behind it, or with a step size the steps
    finished: bool = False
    section: Section | None = None  # that of the batch before it
    read: int = 0  # with a step size: how much of the epoch's order is behind it
    counts: Callable[[], Array] | None = None  # few places are ever asked for them
    items: Any = None  # the `Items` that are left of its epoch, if those are not the feed's own
    is_apart: bool = False  # whether the other ranks may be anywhere else


@dataclass(frozen=True, eq=False)
class Plans:
    """An index sampler's epochs under a planner, and one rank's share of them.

    Attributes:
        is_shared: Whether the ranks share the batches, so that all must draw the same indices.
        fixed_grid: Whether the user chose the grid, so that a loaded state is not regrouped.
    """

    source: IndexSource
    planner: Planner
    share: Share = field(default_factory=Share)
    is_shared: bool = False
    fixed_grid: bool = False
    _memo: list[Any] = field(default_factory=list, init=False)

    endless = False

    @property
    def shards(self) -> int:
        """The number of ranks among which the batches, or else the indices, are shared."""
        return self.share.num_replicas if self.is_shared else self.source.shard_count(whole=False)

    def first_place(self, epoch: int | None = None, before: Any = None) -> IndexedPlace:
        epoch = (self.source.epoch or 0) if epoch is None else epoch
        return IndexedPlace(epoch, self._or_own(before and before.torch_seed))

    def numbered_from(self, start: IndexedPlace, step: int) -> IndexedPlace:
        """Return the `start` of an epoch, with its first step numbered `step`."""
        section = self.draw(start).find(Bookmark((Phase(self.planner, step),)), step)
        return start._replace(position=step * self.share.per_step, section=section)

    def draw(self, place: IndexedPlace) -> Epoch:
        order = self.source.draw(self.planner.seed, place.epoch, place.torch_seed, self.is_shared)
        return Epoch(place.epoch, order)

    def section(self, place: IndexedPlace) -> Section:
        """Return the section that goes on from `place`, or the first if that is an epoch's end."""
        return place.section or self._kept(place, lambda epoch: epoch.first(self.planner))

    def step_order(self, place: IndexedPlace) -> Order:
        """Return the order from which a step size draws the steps of the epoch."""
        return self._kept(place, lambda epoch: step_order(self.planner, epoch.order))

    def sections(self, start: IndexedPlace) -> Iterator[Section]:
        return iter(()) if start.finished else self.section(start).onwards()

    def batches(self, start: IndexedPlace) -> Iterator[list[int]]:
        """Yield this rank's batches from `start` to the epoch's end."""
        return chain.from_iterable(self.batches_in(each, start) for each in self.sections(start))

    def batches_in(self, section: Section, start: IndexedPlace) -> Iterator[list[int]]:
        behind = start.position - section.step * self.share.per_step
        return self.share.of(section.plan).batches(max(behind, 0))

    def after(self, start: IndexedPlace, count: int, near: Section | None = None) -> IndexedPlace:
        """Return the place `count` batches after `start`. A section `near` it saves planning."""
        if not count:
            return start
        position = start.position + count
        section = (near or self.section(start)).reach(-(-position // self.share.per_step))
        if position == self.end_in(section):
            return IndexedPlace(start.epoch, start.torch_seed, finished=True)
        return IndexedPlace(start.epoch, start.torch_seed, position, section=section)

    def end_in(self, section: Section) -> int | None:
        """Return the position at which the epoch ends, if that is in `section`."""
        # With tail="uneven", a rank's own last batch need not be the epoch's. Rank 0's is.
        count = replace(self.share, rank=0).count(len(section.plan))
        return section.step * self.share.per_step + count if section.last else None

    def length(self, place: IndexedPlace) -> int:
        """Return the number of this rank's batches in the whole epoch."""
        section = self.section(place)
        return section.step * self.share.per_step + self.share.count(section.remaining)

    def behind(self, place: IndexedPlace) -> int:
        return self.length(place) if place.finished else place.position

    def state_of(self, place: IndexedPlace) -> State:
        if not (place.section and place.position):
            return State(place.epoch, finished=place.finished, torch_seed=place.torch_seed)
        step, within = divmod(place.position, self.share.per_step)
        per_step, plan = self.share.per_step if within else 0, saved_plan(place.section)
        return State(place.epoch, step, within, per_step, False, place.torch_seed, plan)

    def epoch_of(self, state: State) -> IndexedPlace:
        """Return the start of a state's epoch, or its end if that is finished."""
        return IndexedPlace(state.epoch, self._or_own(state.torch_seed), finished=state.finished)

    def place_of(self, state: State, replan: bool) -> IndexedPlace:
        """Return the place that `state` means. Only with `replan` may its settings be others."""
        place = self.epoch_of(state)
        if not state.is_mid_epoch:
            return place
        if state.is_drawn or state.plan.get("earlier"):
            raise ValueError("state was saved in an epoch that only a Loader can finish; use one")
        section, position = resumed(
            state, self.draw(place), self.planner, self.share, replan, self.fixed_grid
        )
        return place._replace(position=position, section=section)

    def _or_own(self, torch_seed: int | None) -> int | None:
        return self.source.torch_seed(self.is_shared) if torch_seed is None else torch_seed

    def _kept(self, place: IndexedPlace, make: Callable[[Epoch], T]) -> T:
        """Keep what is made of an epoch, so that the draw that `len` needed serves the loop too."""

        def inputs() -> list[object]:
            return [place.epoch, place.torch_seed, *self.source.fingerprint(place.epoch)]

        if self._memo[1:] != inputs():
            self._memo.clear()  # frees the old plan before the new one is made
            self._memo[:] = make(self.draw(place)), *inputs()
        return self._memo[0]
