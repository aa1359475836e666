"""One lane: the samples that it holds, and what it makes of them in a round."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import NO_BATCHES, Plan, field_sum
from omniloader._core.splitting import split_costliest
from omniloader._run.feed import Job
from omniloader._state.stream_tables import LENGTHS, PART, PUT_BACK, Progress, repeats, stacked
from omniloader.data.lengths import as_array
from omniloader.streaming._checking import sample_checks, still_needed, verify
from omniloader.streaming._mixing import Mixer
from omniloader.streaming._place import PIECE, Report, held_of
from omniloader.streaming._setup import Setup
from omniloader.streaming._sharing import Offer, Sizes
from omniloader.streaming._windows import NAME, Window, cut_window, pieces_of

MOST_LANES = 2**20
_MOST_LEFT_OUT = 1_000_000  # samples in a row; an endless source of them would never give a batch


class Scheduled(NamedTuple):
    """Some of a lane's batches, which the lane `taker` serves at `steps` of the round."""

    taker: int
    plan: Plan
    steps: Array


class Lane:
    """Each round, call `read`, `cut` and `take` as the lanes decide, and then `serve`.

    Attributes:
        totals: The lane's rows of the rank's table.
        notices: What the user should hear of the samples that were left out, by their kind.
    """

    def __init__(self, setup: Setup, mixer: Mixer, progress: Progress) -> None:
        self.number, self.mixer, self.totals = (
            int(progress.totals["lane"][0]),
            mixer,
            progress.totals,
        )
        self.notices: dict[str, str] = {}
        self._setup, self._plans, self._left_out_in_a_row = setup, dict[Any, Plan](), 0
        self._checks = still_needed(progress.checks, progress.held, progress.parts)
        self._window = self._fitting(self._read_again(progress))

    def __len__(self) -> int:
        return int(np.count_nonzero(self._window.rows["age"] != PUT_BACK))

    @property
    def served(self) -> float:
        """The tokens that the lane has drawn from a `Mix` and no longer holds."""
        tokens, ages = self._window.tokens(self._setup), self._window.rows["age"]
        return self.mixer.drawn - float(tokens[ages != PUT_BACK].sum())

    def put_back(self, served: float) -> None:
        """Take all samples out of the window, and draw anew as if `served` tokens had been."""
        self.mixer.drawn, self._window.rows["age"] = served, PUT_BACK

    def read(self, most: int, least: int = 0) -> None:
        """Add samples to the window. After `least`, stop where a schedule has moved on."""
        chunk = self.mixer.take(max(most, 0), least, self.served, self._to_draw_again())
        if None in chunk.lengths:
            names = zip(*chunk[:3], chunk.lengths, strict=True)
            self._count_unreadable([name for *name, length in names if length is None])
        new = Window.of(chunk)
        if callable(self._setup.length) and not self.totals["samples"].any():
            as_array(chunk.lengths)  # which refuses short lists that may be meant as fields
        self._checks = stacked([self._checks, sample_checks(new, self.number, self._setup)])
        self._window += (new := self._fitting(new))
        self._left_out_in_a_row = 0 if new else self._left_out_in_a_row + len(chunk.samples)
        if self._left_out_in_a_row > _MOST_LEFT_OUT:
            cause = " ".join(self.notices.values())
            raise ValueError(f"over {_MOST_LEFT_OUT:,} samples in a row were left out: {cause}")

    def cut(self, seed: int | None) -> Offer:
        """Cut the window into batches."""
        rows, setup, is_last = self._window.rows, self._setup, self.mixer.is_exhausted
        by_name = np.lexsort((rows["position"], rows["shard"], rows["source"]))
        self._sorted = self._window[by_name]
        self._pieces = pieces_of(self._sorted, setup)
        self._note_skipped(self._pieces.cropped.sum())
        pool = np.argsort(by_name[self._pieces.of], kind="stable")
        self._plans = cut_window(self._sorted, self._pieces, pool, setup, seed, is_last)
        return Offer({key: self._sizes(plan) for key, plan in self._plans.items()}, is_last)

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
        if self.mixer.is_exhausted:
            return sum(int(plan.sizes.sum()) for plan in self._plans.values())
        return len(self) + len(self.mixer.take(1, 1, 0, {}).samples)

    def serve(
        self, batches: Sequence[Scheduled], first: int, steps: int, is_last: bool
    ) -> tuple[Report, list[Job]]:
        """Return the lane's report on the round, and the jobs of its `batches`. Hold the rest."""
        window, setup, served = self._sorted, self._setup, self.served
        rows = np.zeros(len(self._pieces.of), PIECE)
        rows["lane"], rows["taker"], rows["step"] = self.number, self.number, steps
        for taker, plan, at in batches:
            rows["step"][plan.indices] = np.repeat(at, plan.sizes)
            rows["taker"][plan.indices] = taker
            rows["padding"][plan.indices] = self._padding(plan)
        pieces = self._pieces = self._pieces.in_order(rows["step"], setup.longest)
        for name in (*NAME, "age"):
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
            rest = rest[rows["age"][rest] != PUT_BACK]
            rows["skipped"][rest] += rows["tokens"][rest]
            rows["step"][rest], rows["tokens"][rest], rows["samples"][rest] = steps - 1, 0, 0
        elif self.mixer.has_moved(served, self.served) and not self.mixer.is_exhausted:
            self.put_back(self.served)  # or the rest would be shuffled into all the next window
            rows["age"][rest] = PUT_BACK
        jobs = [job for each in batches for job in self._jobs(each, first)]
        del self._sorted, self._pieces  # so that each sample is freed once it is served
        parts = np.array(self.mixer.write(self.totals), PART)
        self._checks = still_needed(self._checks, window.rows, parts)
        return Report(self.totals.copy(), parts, rows, self._checks), jobs

    def _sizes(self, plan: Plan) -> Sizes:
        lengths = self._pieces.lengths[plan.joined().indices]
        may_halve = self._setup.limits.oversize == "split" and lengths.dtype.kind == "i"
        finest = int(lengths.clip(1).sum()) if may_halve else len(lengths)
        return Sizes(len(plan), len(lengths), finest)

    def _to_draw_again(self) -> dict[int, Iterator[float]]:
        """Return the tokens of each source's samples that were put back. Each is drawn by asking.

        What was begun is drawn first, and a sample's second copy only after all first ones.
        """
        rows, tokens = self._window.rows, self._window.tokens(self._setup)

        def drawn(own: Array) -> Iterator[float]:
            some, each = rows[own], np.arange(len(own))
            copies = each - np.maximum.accumulate(each * ~repeats(some, *NAME))
            for at in own[np.lexsort((some["position"], copies, some["start"] == 0))].tolist():
                rows["age"][at] = 0
                yield tokens[at].item()

        back = np.flatnonzero(rows["age"] == PUT_BACK)
        sources = rows["source"][back]
        return {source: drawn(back[sources == source]) for source in set(sources.tolist())}

    def _read_again(self, progress: Progress) -> Window:
        """Return the held samples, but for those that a change which was accepted has removed."""
        held, checked = progress.held, self._checks[NAME].tolist()
        names = held[NAME].tolist()
        read = Window.of(self.mixer.read_again(names + checked))
        rows = {name: at for at, name in enumerate(read.rows[NAME].tolist())}
        at = np.array([rows.get(name, -1) for name in names], np.int64)
        wholes = np.append(field_sum(read.wholes), -1)[at]
        exists = wholes >= np.maximum(held["start"] + (held["start"] > 0), held["stop"])
        window = replace(read[at[exists]], rows=held[exists])
        checks = stacked([self._checks, progress.checks[progress.checks["position"] == LENGTHS]])
        others = read[np.array([rows[name] for name in checked if name in rows], np.int64)]
        verify(checks, window, others, self._setup)
        self._count_unreadable(held[~exists][NAME].tolist())
        return window

    def _fitting(self, window: Window) -> Window:
        if not (window and (too_long := window.too_long(self._setup)).any()):
            return window
        tokens = field_sum(window.lengths[too_long])
        np.add.at(self.totals["skipped"], window.rows["source"][too_long], tokens)
        self._note_skipped(tokens.sum())
        return window[np.flatnonzero(~too_long)]

    def _note_skipped(self, tokens: float) -> None:
        if tokens:
            limits = self._setup.limits
            self.notices["skipped"] = (
                f"oversize={limits.oversize!r} has left out {tokens:g} tokens of samples over "
                f"{limits}; loader.counts has the total so far as 'skipped'."
            )

    def _count_unreadable(self, names: Sequence[Sequence[int]]) -> None:
        np.add.at(self.totals["unreadable"], [name[0] for name in names], 1)
        if names and "unreadable" not in self.notices:
            self.notices["unreadable"] = (
                f"the sample at {self._setup.where(*names[0])} is None, or has no length; such "
                "samples are left out, and loader.counts has their number."
            )

    def _padding(self, plan: Plan) -> Array:
        lengths, limits = self._pieces.lengths[plan.indices], self._setup.limits
        room = limits.room(lengths)
        if not limits.pricing.packed:
            room = np.repeat(np.maximum.reduceat(room, plan.offsets[:-1]), plan.sizes, axis=0)
        return field_sum(np.maximum(room - lengths, 0))

    def _jobs(self, batches: Scheduled, first: int) -> list[Job]:
        pieces, (taker, plan, steps) = self._pieces, batches
        indices = self._sorted.indices(pieces.of[plan.indices], self._setup)
        samples = pieces.contents(self._sorted, plan.indices, self._setup)
        tokens = np.add.reduceat(field_sum(pieces.lengths[plan.indices]), plan.offsets[:-1])
        numbers = (first + steps) * MOST_LANES + taker
        return [
            Job(number, indices[start:stop], samples[start:stop], size)
            for number, (start, stop), size in zip(
                numbers.tolist(), pairwise(plan.offsets.tolist()), tokens.tolist(), strict=True
            )
        ]
