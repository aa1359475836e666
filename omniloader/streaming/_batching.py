"""From a lane's window to batches, and from those to the jobs of a round."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from omniloader._checks import Array
from omniloader._core.buckets import in_whole_batches
from omniloader._core.cutting import cut_samples
from omniloader._core.plan import NO_BATCHES, Plan, field_sum
from omniloader._core.policies import Buckets
from omniloader._core.seeding import permutation
from omniloader._core.sorting import runs_of
from omniloader._core.splitting import split_costliest
from omniloader._run.feed import Job
from omniloader._state.stream_tables import PUT_BACK, repeats
from omniloader.streaming._place import PIECE, held_of
from omniloader.streaming._setup import Setup
from omniloader.streaming._sharing import Offer, Sizes
from omniloader.streaming._windows import NAME, Pieces, Window, pieces_of

MOST_LANES = 2**20  # a job's number is its step times this, plus its lane
_PATIENCE = 2  # the rounds that a sample may wait for a fuller batch


class Batches:
    """A window cut into batches. Call `split` and `take` as the lanes decide, and then `serve`.

    Attributes:
        plans: The batches that have not been taken. With `same_group` there is a plan for each key.
        scheduled: For some that were: the lane that serves them, their plan and their steps.
    """

    def __init__(self, window: Window, setup: Setup, seed: int | None, is_last: bool) -> None:
        by_name = np.lexsort([window.rows[name] for name in reversed(NAME)])
        self._window, self._setup, self._is_last = window[by_name], setup, is_last
        self.pieces = pieces_of(self._window, setup)
        pool = np.argsort(by_name[self.pieces.of], kind="stable")
        self.plans = _plans(self._window, self.pieces, pool, setup, seed, is_last)
        self.scheduled: list[tuple[int, Plan, Array]] = []

    def offer(self) -> Offer:
        sizes, splits = {}, self._setup.limits.oversize == "split"
        for key, plan in self.plans.items():
            lengths = self.pieces.lengths[plan.joined().indices]
            finest = lengths.clip(1).sum() if splits and lengths.dtype.kind == "i" else len(lengths)
            sizes[key] = Sizes(len(plan), len(lengths), int(finest))
        return Offer(sizes, self._is_last)

    def split(self, key: Any, extra: int) -> None:
        """Put the pieces of `key` into `extra` more batches."""
        plan, pricing = self.plans[key].joined(), self._setup.limits.pricing
        while len(plan.indices) < len(plan) + extra:
            at = self.pieces.lengths[plan.indices].argmax()
            indices = np.insert(plan.indices, at + 1, len(self.pieces.of))
            self.pieces = self.pieces.halved(plan.indices[at])
            plan = Plan(indices, plan.offsets + (plan.offsets > at), plan.order)
        offsets = split_costliest(self._room(plan), plan.offsets, extra, pricing)
        self.plans[key] = Plan(plan.indices, offsets, np.arange(len(offsets) - 1))

    def take(self, key: Any, count: int) -> Plan:
        """Remove and return the first `count` batches of `key`."""
        plan = self.plans.get(key, NO_BATCHES)
        self.plans[key] = plan.serving(plan.order[count:])
        return plan.serving(plan.order[:count]).joined()

    def costs(self, plan: Plan) -> Array:
        return self._setup.limits.pricing.of_batches(self._room(plan), plan.offsets)

    def serve(self, lane: int, first: int, steps: int) -> tuple[list[Job], Array, Window]:
        """Return the scheduled jobs, a row for every piece, and a window of what is unserved."""
        window, rows = self._window, np.zeros(len(self.pieces.of), PIECE)
        rows["lane"], rows["taker"], rows["step"] = lane, lane, steps
        for taker, plan, at in self.scheduled:
            rows["step"][plan.indices] = np.repeat(at, plan.sizes)
            rows["taker"][plan.indices] = taker
            rows["padding"][plan.indices] = self._padding(plan)
        pieces = self.pieces = self.pieces.in_order(rows["step"], self._setup.longest)
        for name in (*NAME, "age"):
            rows[name] = window.rows[name][pieces.of]
        tokens = field_sum(pieces.lengths)
        rows["start"], rows["samples"] = pieces.starts, pieces.starts == 0
        rows["tokens"], rows["skipped"] = tokens, pieces.cropped
        ends = pieces.starts + tokens + pieces.cropped
        rows["after"] = field_sum(window.wholes)[pieces.of] - ends
        order = np.lexsort((pieces.starts, pieces.of))
        rest = order[rows["step"][order] == steps]
        held, firsts = held_of(rows.take(rest))
        jobs = [
            job
            for taker, plan, at in self.scheduled
            for job in self._jobs(plan, (first + at) * MOST_LANES + taker)
        ]
        return jobs, rows.take(order), replace(window[pieces.of[rest[firsts]]], rows=held)

    def _room(self, plan: Plan) -> Array:
        return self._setup.limits.room(self.pieces.lengths[plan.indices])

    def _padding(self, plan: Plan) -> Array:
        room = self._room(plan)
        if not self._setup.limits.pricing.packed:
            room = np.repeat(np.maximum.reduceat(room, plan.offsets[:-1]), plan.sizes, axis=0)
        return field_sum(np.maximum(room - self.pieces.lengths[plan.indices], 0))

    def _jobs(self, plan: Plan, numbers: Array) -> list[Job]:
        indices = self._window.indices(self.pieces.of[plan.indices], self._setup)
        samples = self.pieces.contents(self._window, plan.indices, self._setup)
        tokens = np.add.reduceat(field_sum(self.pieces.lengths[plan.indices]), plan.offsets[:-1])
        return [
            Job(number, indices[start:stop], samples[start:stop], size)
            for number, (start, stop), size in zip(
                numbers.tolist(), pairwise(plan.offsets.tolist()), tokens.tolist(), strict=True
            )
        ]


def _plans(
    window: Window, pieces: Pieces, pool: Array, setup: Setup, seed: int | None, is_last: bool
) -> dict[Any, Plan]:
    """Return batches of `pieces`, oldest first.

    `window` is sorted by name, and `pool` orders the pieces as they were read. A piece that is in
    no batch waits for the next window, or is dropped after the last.
    """
    ages, policy = window.rows["age"][pieces.of], setup.policy
    pool = pool if seed is None else permutation(len(pool), seed)
    pool = pool[ages[pool] != PUT_BACK]
    groups = _numbered(window.keys)[pieces.of]
    if isinstance(policy, Buckets) and (policy.drop_last or not is_last):
        pool = pool[np.argsort(-ages[pool], kind="stable")]
        stays = in_whole_batches(groups[pool], policy.batch_size)
        if not is_last:  # a rare key gets a short batch, rather than wait for ever
            is_rare = np.bincount(groups, ages != PUT_BACK)[groups] < policy.batch_size
            stays |= np.isin(groups[pool], groups[is_rare & (ages >= _PATIENCE)])
        pool = pool[stays]
    if not len(pool):
        return {}

    plan = _cut(window, pieces, pool, groups, setup)
    starts = plan.offsets[:-1]
    oldest, group_of = np.maximum.reduceat(ages[plan.indices], starts), groups[plan.indices[starts]]
    order = plan.order if seed is None else permutation(len(plan), seed + 1)
    if not (is_last or isinstance(policy, Buckets)):
        limits = setup.limits
        fullness = limits.fullness(limits.room(pieces.lengths[plan.indices]), plan.offsets)
        rising = np.argsort(fullness, kind="stable")
        emptiest = rising[np.unique(group_of[rising], return_index=True)[1]]
        waiting = emptiest[(fullness[emptiest] < 1) & (oldest[emptiest] < _PATIENCE)]
        order = order[~np.isin(order, waiting)]
    order = order[np.argsort(-oldest[order], kind="stable")]
    if not setup.same_group:
        return {None: plan.serving(order)}
    members, offsets = runs_of(group_of[order])
    keys = window.keys[pieces.of[plan.indices[starts[order[members[offsets[:-1]]]]]]]
    return dict(zip(keys, map(plan.serving, np.split(order[members], offsets[1:-1])), strict=False))


def _cut(window: Window, pieces: Pieces, pool: Array, groups: Array, setup: Setup) -> Plan:
    lengths, group_by = pieces.lengths[pool], groups[pool] if groups.any() else None
    # Nothing is left to skip, but this also refuses a falling cost and a length without a tier.
    setup.limits.skipped(lengths, window.rows["position"][pieces.of[pool]])
    order, offsets = cut_samples(setup.policy, lengths, group_by=group_by)
    # A small source comes round several times in a window, and equal lengths sort together.
    if setup.mix and (copies := _copies(window, pieces.of[pool], len(offsets) - 1)) is not None:
        order, offsets = cut_samples(setup.policy, lengths, group_by=group_by, apart=copies)
    return Plan(pool[order], offsets, np.arange(len(offsets) - 1))


def _copies(window: Window, of: Array, batches: int) -> Array | None:
    """Return keys that keep the pieces of a sample's copies apart, if any need to be."""
    is_new = ~repeats(window.rows, *NAME)
    keys = is_new.cumsum()[of]
    # More copies than this would meet in more batches by chance than they fill when side by side.
    most = batches * min(3 * batches / len(of), 1 / 2)
    has_copies = np.bincount(is_new.cumsum())[keys] > 1
    is_kept_apart = has_copies & (np.bincount(keys)[keys] <= most)
    return np.where(is_kept_apart, -keys, np.arange(len(of))) if is_kept_apart.any() else None


def _numbered(keys: Array) -> Array:
    """Return a number for each key, counting up in the order in which they first appear."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.tolist()))}
    if len(numbers) < 2:
        return np.zeros(len(keys), np.int64)
    return np.array([numbers[key] for key in keys.tolist()])
