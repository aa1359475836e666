"""What the two feeds of indexed data share: places, counts and states."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from omniloader._checks import Array, WarnOnce
from omniloader._core.drawing import order_digest
from omniloader._core.planner import Grid
from omniloader._indexed.items import COUNTS, Cut, Items
from omniloader._indexed.plans import IndexedPlace, Plans
from omniloader._run.feed import Job, ReadySteps, Slot
from omniloader._run.peers import check_agree
from omniloader._run.ranks import World
from omniloader._state.indexed import State, parse_state
from omniloader._state.plans import settings_of

# Yields a rank's steps, and returns the place at the epoch's end.
Steps: TypeAlias = Generator[list[Slot], None, IndexedPlace]

_SPARES = 1000


class IndexedFeed(ABC):
    """A `Feed` of indexed data.

    A state names the items that were served by their place in a plan. That fails if the items have
    changed, because long samples are now cut otherwise, or if steps are now drawn and were planned,
    or the reverse. Then what is left of the epoch is served as if it were all the data. Its places
    hold those items, and its states the `earlier` states that say what is left.
    """

    endless = has_fixed_length = False

    def __init__(self, samples: Items, world: World, timeout: float) -> None:
        self._samples, self.world, self._timeout = samples, world, timeout
        self.items, self.fetch = samples.pieces(samples.needed_cut()), samples.reader
        self.seed, self.size = samples.planner.seed, len(samples.planner.lengths)
        self.per_step = samples.plans.share.per_step
        self.uneven = samples.planner.grid.tail == "uneven"
        self._warn = WarnOnce()

    @abstractmethod
    def length(self, place: IndexedPlace) -> int: ...

    @abstractmethod
    def _steps(self, start: IndexedPlace) -> Steps: ...

    @abstractmethod
    def _state_of(self, place: IndexedPlace) -> State: ...

    @abstractmethod
    def _place_of(self, state: State, items: Items) -> IndexedPlace | None:
        """Return the place of a state from the middle of an epoch, unless it had other items."""

    @abstractmethod
    def _numbered_from(self, start: IndexedPlace, step: int) -> IndexedPlace:
        """Return the `start` of an epoch, with its first step numbered `step`."""

    @abstractmethod
    def _view(self, place: IndexedPlace) -> dict[str, Any]:
        """Return what the ranks must agree on, besides data and settings, or {} for no check."""

    def first_place(self, epoch: int | None = None, before: Any = None) -> IndexedPlace:
        place = self.items.plans.first_place(epoch, before)
        if before is None:
            return place
        return place._replace(counts=counts_at(before).copy, is_apart=before.is_apart)

    def open(self, place: IndexedPlace) -> ReadySteps:
        self.fetch.set_epoch(place.epoch)  # the loop's own copy of the dataset learns it too
        return ReadySteps(self._steps(place))

    def confirm(self, place: IndexedPlace) -> None:
        if self.world.num_replicas == 1 or place.is_apart or not (view := self._view(place)):
            return
        items = self.items_at(place)
        data = {"lengths": items.digest or items.planner.lengths_digest, "epoch": place.epoch}
        settings = settings_of(items.planner) | items.fingerprint()
        check_agree(self.world, data | settings | view, self._timeout)

    def counts(self, place: IndexedPlace) -> dict[Any, dict[str, float]]:
        own = zip(COUNTS, counts_at(place)[0].tolist(), strict=True)
        return {0: {name: n if n % 1 else int(n) for name, n in own}}

    def save(self, place: IndexedPlace) -> dict[str, Any]:
        items, state = self.items_at(place), self._state_of(place)
        extras = {"counts": counts_at(place)[1].tolist(), "run": self._run, "cut": items.cut}
        extras["earlier"] = [] if place.finished else list(map(vars, items.earlier))
        return replace(state, plan=state.plan | extras).to_dict()

    def restore(self, state: Any, data_changed: bool = False) -> IndexedPlace:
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
        earlier = [State(**each) for each in saved.plan.get("earlier", [])]
        items, place = self._left_by(earlier), self.items.plans.epoch_of(saved)
        saved = replace(saved, torch_seed=place.torch_seed, plan=saved.plan | {"earlier": []})
        if saved.is_mid_epoch and (found := self._place_of(saved, items)):
            place = found
        elif saved.is_mid_epoch:
            items, steps = self._left_by([*earlier, saved]), saved.step + bool(saved.within_step)
            place = self._numbered_from(place._replace(items=items), steps)
        # The state is the same on every rank, so each takes an equal part of the job's counts.
        job = np.array(saved.plan.get("counts", [0] * len(COUNTS)), float)
        own, rest = np.divmod(job, self.world.num_replicas)
        counts = np.stack([own + rest * (not self.world.rank), job])
        return place._replace(counts=counts.copy, items=items, is_apart=self.uneven)

    def spares(self) -> Iterator[Job]:
        planner, together = self.items.planner, self.items.planner.rules.together
        keys = together.at(np.arange(len(planner.lengths))) if together else None
        # Only what the sampler draws may be trained on.
        for index in self.items.plans.draw(self.first_place()).order[:_SPARES].tolist():
            group = np.array([index]) if keys is None else np.flatnonzero(keys == keys[index])
            if not planner.skipped(group).any():
                yield self.items.job(0, group.tolist())

    def items_at(self, place: IndexedPlace) -> Items:
        return place.items or self.items

    @property
    def _run(self) -> dict[str, Any]:
        """What no state may differ in, even at an epoch's end."""
        digest = self._samples.digest
        return {"seed": self.seed, "the data": digest} if digest else {}

    def _left_by(self, earlier: list[State]) -> Items:
        """Return the items that the `earlier` states of an epoch have left."""
        if not earlier:
            return self.items
        items, shuffle = self._samples, self._samples.planner.shuffle
        for state in earlier:
            items = items.pieces(cut_of(state))
            items = items.only(_unserved(items, state), shuffle and not state.is_drawn)
        return replace(items.pieces(items.needed_cut()), earlier=tuple(earlier))


def counts_at(place: IndexedPlace) -> Array:
    """Return a row of `COUNTS` for this rank, and one for the whole job."""
    return place.counts() if place.counts else np.zeros((2, len(COUNTS)))


def cut_of(state: State) -> Cut | None:
    return Cut(*cut) if (cut := state.plan.get("cut")) else None


def drawn_place(plans: Plans, state: State) -> IndexedPlace:
    """Return the place of a state of drawn steps, unless the order has changed."""
    place = plans.epoch_of(state)._replace(position=state.step, read=state.plan["read"])
    if order_digest(plans.planner, plans.step_order(place), place.read) != state.plan["digest"]:
        raise ValueError(
            "state does not match this loader: the samples come in another order, because "
            "sampler, shuffle, window or together has changed; build the loader as it was"
        )
    return place


def _unserved(items: Items, state: State) -> Array:
    """Return the items that `state` had not served. The present settings make no difference."""
    policy: Any = items.planner.policy
    if items.planner.drops_last:
        policy = replace(policy, drop_last=False)
    elif items.planner.limits.bound_lengths:  # only "skip" takes a group that is over the limit
        may_skip = state.is_drawn or (items.planner.rules.together and policy.oversize == "skip")
        policy = replace(policy, oversize="skip" if may_skip else "alone")
    planner = replace(items.planner, policy=policy, grid=Grid())
    plans = Plans(items.plans.source, planner, is_shared=True)
    if state.is_drawn:
        place = drawn_place(plans, state)
        return plans.step_order(place)[place.read :]
    batches = plans.batches(plans.place_of(state, replan=True))
    return np.sort(np.fromiter(chain.from_iterable(batches), np.int64))
