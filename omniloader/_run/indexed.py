"""What the two feeds of indexed data share: places, counts and states."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from omniloader._checks import Array
from omniloader._core.drawing import order_digest, step_order
from omniloader._core.planner import Grid
from omniloader._core.steps import Share
from omniloader._run.feed import Job, Slot
from omniloader._run.items import COUNTS, Cut, Items
from omniloader._run.peers import check_agree
from omniloader._run.place import IndexedPlace, Pass
from omniloader._run.plans import Plans
from omniloader._run.ranks import World
from omniloader._run.settings import settings_of
from omniloader._run.state import State, parse_state


class CountedPlace(NamedTuple):
    """A place with its counts: a row of `COUNTS` for this rank, and one for the whole job."""

    feed: "IndexedFeed"  # the one that serves the rest of its epoch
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


# Yields a rank's steps, and returns the place at the epoch's end.
Steps: TypeAlias = Generator[list[Slot], None, CountedPlace]


class IndexedFeed(ABC):
    """A `Feed` of indexed data.

    A state names the items that were served by their place in a plan. That fails if the items have
    changed, because long samples are now cut otherwise, or if steps are now drawn and were planned,
    or the reverse. Then a twin of this feed serves what is left of the epoch, as if that were all
    the data, and its states also hold the `earlier` ones that say what is left.
    """

    endless = False
    draws_steps: ClassVar[bool]

    def __init__(self, samples: Items, world: World, timeout: float) -> None:
        self._samples, self.world, self._timeout = samples, world, timeout
        self.fetch, self.seed = samples.reader, samples.planner.seed
        self.uneven = samples.planner.grid.tail == "uneven"
        self._told: set[str] = set()
        self._is_trusted = False
        self._serve(samples.pieces(samples.needed_cut()), [])

    @abstractmethod
    def _steps(self, place: CountedPlace) -> Steps: ...

    @abstractmethod
    def _length(self, place: CountedPlace) -> int: ...

    @abstractmethod
    def _saved(self, place: CountedPlace) -> State: ...

    @abstractmethod
    def _resumed(self, state: State) -> tuple[IndexedPlace, int]:
        """Return the place of a state from the middle of an epoch, and what it has `read`."""

    @abstractmethod
    def _begun_at(self, at: IndexedPlace, step: int) -> IndexedPlace:
        """Return the start of the epoch `at`, with its first step numbered `step`."""

    @abstractmethod
    def _view(self, place: CountedPlace) -> dict[str, Any]:
        """Return what the ranks must agree on, besides data and settings, or {} for no check."""

    def first_place(self, epoch: int | None = None, before: Any = None) -> CountedPlace:
        source = self._samples.source
        epoch = (source.epoch or 0) if epoch is None else epoch
        torch_seed = before.at.torch_seed if before else source.torch_seed(whole=True)
        counts = before.counts() if before else np.zeros((2, len(COUNTS)))
        return CountedPlace(self, IndexedPlace(epoch, torch_seed), counts.copy)

    def open(self, place: CountedPlace) -> "ReadySteps":
        self.fetch([], place.epoch)  # the loop's own copy of the dataset learns the epoch too
        return ReadySteps(place.feed._steps(place), partial(self._confirm, place))

    def length(self, place: CountedPlace) -> int:
        return place.feed._length(place)

    def counts(self, place: CountedPlace) -> dict[Any, dict[str, float]]:
        own = zip(COUNTS, place.counts()[0].tolist(), strict=True)
        return {0: {name: n if n % 1 else int(n) for name, n in own}}

    def save(self, place: CountedPlace) -> dict[str, Any]:
        feed, state = place.feed, place.feed._saved(place)
        extras = {"counts": place.counts()[1].tolist(), "run": self._run, "cut": feed.items.cut}
        extras["earlier"] = [] if place.finished else list(map(vars, feed._earlier))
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
            saved = replace(saved, torch_seed=self._samples.source.torch_seed(whole=True))
        feed = self._after([State(**each) for each in saved.plan.get("earlier", [])])
        at, read = IndexedPlace(saved.epoch, saved.torch_seed, finished=saved.finished), 0
        saved = replace(saved, plan=saved.plan | {"earlier": []})
        if saved.is_mid_epoch:
            if feed._has_items_of(saved):
                at, read = feed._resumed(saved)
            else:
                feed = self._after([*feed._earlier, saved])
                at = feed._begun_at(at, saved.step + bool(saved.within_step))
        # Ranks that take uneven steps may now be anywhere, so they cannot wait for each other.
        self._is_trusted = self.uneven
        # The state is the same on every rank, so each takes an equal part of the job's counts.
        job = np.array(saved.plan.get("counts", [0] * len(COUNTS)), float)
        own, rest = np.divmod(job, self.world.num_replicas)
        return CountedPlace(
            feed, at, np.stack([own + rest * (not self.world.rank), job]).copy, read
        )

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
        digest = self._samples.digest
        return {"seed": self.seed, "the data": digest} if digest else {}

    def _serve(self, items: Items, earlier: list[State]) -> None:
        self.items, self.planner, self._earlier = items, items.planner, earlier
        self._plans = Plans(items.source, whole=True)

    def _after(self, earlier: list[State]) -> "IndexedFeed":
        """Return the feed of what the `earlier` states of an epoch have left."""
        if not earlier:
            return self
        items, twin = self._samples, copy.copy(self)
        for state in earlier:
            items = items.pieces(_cut_of(state))
            items = items.only(
                _unserved(items, state), self.planner.shuffle and not _is_drawn(state)
            )
        twin._serve(items.pieces(items.needed_cut()), earlier)
        return twin

    def _has_items_of(self, state: State) -> bool:
        cuts = _cut_of(state), self.items.cut
        if _is_drawn(state) != self.draws_steps:
            return False
        # Truncation changes a plan, but not an order.
        return cuts[0] == cuts[1] or (self.draws_steps and all(c.truncate for c in cuts if c))

    def _confirm(self, place: CountedPlace) -> None:
        feed = place.feed
        if self.world.num_replicas == 1 or self._is_trusted or not (view := feed._view(place)):
            return
        data = {
            "lengths": self._samples.digest or feed.planner.lengths_digest,
            "epoch": place.epoch,
        }
        settings = settings_of(feed.planner) | feed.items.fingerprint()
        check_agree(self.world, data | settings | view, self._timeout)


def _cut_of(state: State) -> Cut | None:
    return Cut(*cut) if (cut := state.plan.get("cut")) else None


def _is_drawn(state: State) -> bool:
    return not state.plan["legs"]


def check_order(state: State, digest: str) -> None:
    """Refuse a state of drawn steps, unless the order has the `digest` that it was saved with."""
    if digest != state.plan["digest"]:
        raise ValueError(
            "state does not match this loader: the samples come in another order, because "
            "sampler, shuffle, window or together has changed; build the loader as it was"
        )


def _unserved(items: Items, state: State) -> Array:
    """Return the items that `state` had not served. The present settings make no difference."""
    policy: Any = items.planner.policy
    if items.planner.drops_last:
        policy = replace(policy, drop_last=False)
    elif items.planner.limits.bound_lengths:
        policy = replace(policy, oversize="alone")
    plans = Plans(items.source, whole=True)
    planner = replace(items.planner, policy=policy, grid=Grid())
    if _is_drawn(state):
        drawn = plans.draw(IndexedPlace(state.epoch, state.torch_seed), planner)
        order, read = step_order(planner, drawn.order), state.plan["read"]
        check_order(state, order_digest(planner, order, read))
        return order[read:]
    at = plans.restore(state, planner, Share(), replan=True, fixed_grid=False)
    batches = Pass(at, plans.remaining(at, planner), Share()).serve()
    return np.sort(np.fromiter(chain.from_iterable(batches), np.int64))


class ReadySteps:
    """A `StepQueue` whose steps are always ready."""

    def __init__(
        self, steps: Iterator[list[Slot]], confirm: Callable[[], None] = lambda: None
    ) -> None:
        self._steps, self._confirm = steps, confirm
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

    def confirm(self) -> None:
        self._confirm()

    def end(self) -> CountedPlace:
        return self._end

    def close(self, reason: str) -> None:
        pass
