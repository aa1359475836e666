"""One lane: the samples that it holds, and what it makes of them in a round."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import NO_BATCHES, Plan, field_sum
from omniloader._core.splitting import split_costliest
from omniloader._run.feed import Job
from omniloader.streaming._backlog import (
    CHECKS,
    PART,
    PIECE,
    Note,
    checks_of,
    held_of,
    shard_starts,
)
from omniloader.streaming._intake import Intake
from omniloader.streaming._reading import CHANGED
from omniloader.streaming._setup import Setup
from omniloader.streaming._steps import Stock, Supply
from omniloader.streaming._windows import Window, cut_window, pieces_of

MOST_LANES = 2**20


class Lot(NamedTuple):
    """Some of a lane's batches, which the lane `taker` serves at `steps` of the round."""

    taker: int
    plan: Plan
    steps: Array


class Lane:
    """Each round, call `read`, `cut` and `take` as the lanes decide, and then `serve`.

    Attributes:
        tallies: The lane's rows of the rank's table.
        first_unreadable: Where the first sample that was `None` is.
    """

    def __init__(self, setup: Setup, intake: Intake, tallies: Array, held: Array) -> None:
        self.number, self.intake, self.tallies = int(tallies["lane"][0]), intake, tallies
        self.first_unreadable: str | None = None
        self._setup, self._window = setup, Window.of([])[0]
        self._plans: dict[Any, Plan] = {}
        if len(held):
            self._admit(self._read_again(held))

    def __len__(self) -> int:
        return len(self._window)

    def read(self, count: int) -> None:
        window, missing = Window.of(self.intake.take(max(count, 0)))
        for name in missing:
            self.tallies["unreadable"][name[0]] += 1
            self.first_unreadable = self.first_unreadable or self._setup.where(*name)
        self._admit(window)

    def cut(self, seed: int | None) -> Supply:
        """Cut all that the lane holds into batches."""
        rows, setup, is_last = self._window.rows, self._setup, self.intake.is_exhausted
        by_name = np.lexsort((rows["position"], rows["shard"], rows["source"]))
        self._sorted = self._window[by_name]
        self._pieces = pieces_of(self._sorted, setup)
        pool = np.argsort(by_name[self._pieces.of], kind="stable")
        self._plans = cut_window(self._sorted, self._pieces, pool, setup, seed, is_last)
        return Supply({key: self._stock(plan) for key, plan in self._plans.items()}, is_last)

    def split(self, key: Any, extra: int) -> None:
        """Put the pieces of `key` into `extra` more batches."""
        plan, limits = self._plans[key].joined(), self._setup.limits
        while len(plan.indices) < len(plan) + extra:
            at = self._pieces.lengths[plan.indices].argmax()
            indices = np.insert(plan.indices, at + 1, len(self._pieces.of))
            self._pieces = self._pieces.halved(plan.indices[at])
            plan = Plan(indices, plan.offsets + (plan.offsets > at), plan.order)
        room = limits.room(self._pieces.lengths[plan.indices])
        offsets, _ = split_costliest(room, plan.offsets, self.costs(plan), extra, limits.pricing)
        self._plans[key] = Plan(plan.indices, offsets, np.arange(len(offsets) - 1))

    def take(self, key: Any, count: int) -> Plan:
        """Remove and return the first `count` batches of `key`."""
        plan = self._plans.get(key, NO_BATCHES)
        self._plans[key] = plan.serving(plan.order[count:])
        return plan.serving(plan.order[:count]).joined()

    def costs(self, plan: Plan) -> Array:
        limits = self._setup.limits
        room = limits.room(self._pieces.lengths[plan.indices])
        return limits.pricing.of_batches(room, plan.offsets)

    def left_out(self) -> int:
        """Return at least how many samples go unserved if the epoch ends with this round."""
        untaken = sum(int(plan.sizes.sum()) for plan in self._plans.values())
        return untaken if self.intake.is_exhausted else len(self) + len([*self.intake.take(1)])

    def serve(
        self, lots: Sequence[Lot], first: int, steps: int, is_last: bool
    ) -> tuple[Note, list[Job]]:
        """Return the lane's note on the round, and the jobs of its `lots`. Hold on to the rest."""
        window, setup = self._sorted, self._setup
        rows = np.zeros(len(self._pieces.of), PIECE)
        rows["lane"], rows["taker"], rows["step"] = self.number, self.number, steps
        for taker, plan, at in lots:
            rows["step"][plan.indices] = np.repeat(at, plan.sizes)
            rows["taker"][plan.indices] = taker
            rows["padding"][plan.indices] = self._padding(plan)
        pieces = self._pieces = self._pieces.in_order(rows["step"], setup.longest)
        for name in ("source", "shard", "position", "age"):
            rows[name] = window.rows[name][pieces.of]
        tokens = field_sum(pieces.lengths)
        rows["start"], rows["samples"] = pieces.starts, pieces.starts == 0
        rows["tokens"], rows["skipped"] = tokens, pieces.cropped
        ends = pieces.starts + tokens + pieces.cropped
        rows["after"] = field_sum(window.wholes)[pieces.of] - ends
        order = np.lexsort((pieces.starts, pieces.of))
        rows = rows.take(order)

        rest = np.flatnonzero(rows["step"] == steps)
        held, firsts = held_of(rows.take(rest))
        self._window = replace(window[pieces.of[order[rest[firsts]]]], rows=held)
        if is_last:  # the rest is dropped, and counts as skipped with the last step
            rows["skipped"][rest] += rows["tokens"][rest]
            rows["step"][rest], rows["tokens"][rest], rows["samples"][rest] = steps - 1, 0, 0
        jobs = [job for lot in lots for job in self._jobs(lot, first)]
        del self._sorted, self._pieces  # so that each sample is freed once it is served
        parts = np.array(self.intake.write(self.tallies), PART)
        return Note(self.tallies.copy(), parts, rows), jobs

    def _stock(self, plan: Plan) -> Stock:
        lengths = self._pieces.lengths[plan.joined().indices]
        may_halve = self._setup.limits.oversize == "split" and lengths.dtype.kind == "i"
        return Stock(
            len(plan), len(lengths), int(lengths.clip(1).sum()) if may_halve else len(lengths)
        )

    def _admit(self, new: Window) -> None:
        if new and (too_long := new.too_long(self._setup)).any():
            tokens = field_sum(new.lengths[too_long])
            np.add.at(self.tallies["skipped"], new.rows["source"][too_long], tokens)
            new = new[np.flatnonzero(~too_long)]
        self._window += new

    def _read_again(self, held: Array) -> Window:
        window, missing = Window.of(self.intake.read_again(held))
        for name in missing:
            raise ValueError(f"the sample at {self._setup.where(*name)} is now None; {CHANGED}")
        window, shards = replace(window, rows=held), shard_starts(held)
        errors = checks_of(held["position"], field_sum(window.wholes)) - held["check"]
        for at in shards[np.add.reduceat(errors, shards) % CHECKS > 0]:
            place = self._setup.where(*window.name(at)[:2])
            raise ValueError(f"samples of {place} have other lengths than before; {CHANGED}")
        return window

    def _padding(self, plan: Plan) -> Array:
        lengths, limits = self._pieces.lengths[plan.indices], self._setup.limits
        room = limits.room(lengths)
        if not limits.pricing.packed:
            room = np.repeat(np.maximum.reduceat(room, plan.offsets[:-1]), plan.sizes, axis=0)
        return field_sum(np.maximum(room - lengths, 0))

    def _jobs(self, lot: Lot, first: int) -> list[Job]:
        setup, pieces, (taker, plan, steps) = self._setup, self._pieces, lot
        rows = self._sorted.rows.take(pieces.of[plan.indices])
        sources, shards, positions = (
            rows[name].tolist() for name in ("source", "shard", "position")
        )
        names, shard_names = setup.names, setup.shard_names
        indices = [
            (names[source], shard_names[source][shard], position)
            for source, shard, position in zip(sources, shards, positions, strict=True)
        ]
        samples = pieces.contents(self._sorted, plan.indices, setup)
        tokens = np.add.reduceat(field_sum(pieces.lengths[plan.indices]), plan.offsets[:-1])
        numbers = (first + steps) * MOST_LANES + taker
        return [
            Job(number, indices[start:stop], samples[start:stop], size)
            for number, (start, stop), size in zip(
                numbers.tolist(), pairwise(plan.offsets.tolist()), tokens.tolist(), strict=True
            )
        ]
