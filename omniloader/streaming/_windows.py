"""From the samples that a lane holds to pieces that fit, and from pieces to batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader._core.buckets import in_whole_batches
from omniloader._core.cutting import cut_samples
from omniloader._core.dealing import met_before
from omniloader._core.plan import Plan, field_sum, ranges, run_numbers
from omniloader._core.policies import Buckets
from omniloader._core.seeding import permutation
from omniloader._core.sorting import runs_of
from omniloader._pieces import cut_piece
from omniloader.streaming._bookmarks import HELD, stacked
from omniloader.streaming._reading import Record, as_array, unequal_fields
from omniloader.streaming._setup import Setup

_PATIENCE = 2  # the rounds that a sample may wait for a fuller batch


@dataclass(frozen=True, eq=False)
class Window:
    """The samples that a lane holds: their `HELD` rows, whole lengths, keys and contents."""

    rows: Array
    wholes: Array
    keys: Array
    samples: Array

    @staticmethod
    def of(records: Sequence[Record]) -> "Window":
        *names, lengths, _, keys, samples = zip(*records, strict=True) if records else [()] * 7
        rows = np.zeros(len(records), HELD)
        rows["source"], rows["shard"], rows["position"] = names
        objects = (np.fromiter(each, object, len(records)) for each in (keys, samples))
        return Window(rows, as_array(lengths), *objects)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Array) -> "Window":
        columns = self.rows, self.wholes, self.keys, self.samples
        return Window(*(column.take(which, axis=0) for column in columns))

    def __add__(self, other: "Window") -> "Window":
        if not (self and other):
            return self or other
        if self.wholes.shape[1:] != other.wholes.shape[1:]:
            raise unequal_fields()
        pairs = (self.wholes, other.wholes), (self.keys, other.keys), (self.samples, other.samples)
        return Window(stacked([self.rows, other.rows]), *map(np.concatenate, pairs))

    @cached_property
    def lengths(self) -> Array:
        """The length of what is unserved of each sample, as integers if all are whole."""
        lengths = self.wholes
        if lengths.ndim == 1:
            lengths = np.where(self.rows["stop"], self.rows["stop"], lengths) - self.rows["start"]
        return lengths if (lengths % 1).any() else lengths.astype(np.int64)

    def name(self, at: int) -> tuple[int, int, int]:
        return self.rows[["source", "shard", "position"]][at].item()

    def too_long(self, setup: Setup) -> Array:
        """Return which samples to skip. Refuse one that can be neither served nor skipped."""
        limits, lengths = setup.limits, self.lengths
        if setup.longest is not None:
            over = (lengths > setup.longest) & (lengths % 1 > 0)
            fault = "cannot be cut, because it is not a whole number"
        else:
            over = limits.too_long(limits.room(lengths)) & (limits.oversize != "alone")
            fault = (
                f"does not fit in a batch of {limits}; raise the limit, or set the policy's "
                "oversize to 'split', 'truncate' or 'skip'"
            )
        if over.any() and limits.oversize != "skip":
            at = int(over.argmax())
            place, length = setup.where(*self.name(at)), lengths[at].tolist()
            raise ValueError(f"{place} has length {length}, which {fault}")
        return over


class Pieces(NamedTuple):
    """What batches hold: each is `lengths` tokens from `starts` on of the window's sample `of`."""

    of: Array
    starts: Array
    lengths: Array
    cropped: Array  # the tokens after it that truncating leaves out

    def in_order(self, steps: Array, longest: int | None) -> "Pieces":
        """Renumber each sample's full pieces, which are interchangeable, to be served in order.

        Then what is unserved of a sample is one run of tokens, which can be cut anew.
        """
        full = np.flatnonzero(self.lengths == longest) if longest else np.arange(0)
        starts = self.starts.copy()
        starts[full[np.lexsort((steps[full], self.of[full]))]] = self.starts[full]
        return self._replace(starts=starts)

    def contents(self, window: Window, which: Array, setup: Setup) -> list[Any]:
        """Return the samples of some pieces, cut where they are not whole."""
        of, starts, lengths = self.of[which], self.starts[which], self.lengths[which]
        samples, wholes = window.samples[of].tolist(), window.wholes[of]
        key = None if callable(setup.length) else setup.length
        for at in np.flatnonzero(field_sum(lengths != wholes)).tolist():
            start = int(starts[at])
            try:
                samples[at] = cut_piece(
                    samples[at], int(wholes[at]), start, start + int(lengths[at]), key
                )
            except ValueError as error:
                raise ValueError(f"at {setup.where(*window.name(of[at]))}, {error}") from None
        return samples


def pieces_of(window: Window, setup: Setup) -> Pieces:
    """Return the window's pieces, sample by sample."""
    lengths, starts, longest = window.lengths, window.rows["start"], setup.longest
    if longest is None:
        return Pieces(np.arange(len(window)), starts, lengths, np.zeros(len(window)))
    truncates = setup.limits.oversize == "truncate"
    counts = np.ceil(lengths / longest).astype(np.int64).clip(1, 1 if truncates else None)
    of = np.repeat(np.arange(len(window)), counts)
    before = ranges(np.zeros_like(counts), counts) * longest
    rest = lengths[of] - before
    kept = np.minimum(rest, longest)
    return Pieces(of, starts[of] + before, kept, (rest - kept) * truncates)


def cut_window(
    window: Window, pieces: Pieces, pool: Array, setup: Setup, seed: int | None, is_last: bool
) -> dict[Any, Plan]:
    """Return batches of `pieces`, oldest first. With `same_group` there is a plan for each key.

    `window` is sorted by name, and `pool` orders the pieces as they were read. A piece that is in
    no batch waits for the next window, or is dropped after the last.
    """
    ages, policy = window.rows["age"][pieces.of], setup.policy
    pool = pool if seed is None else permutation(len(pool), seed)
    groups = _numbered(window.keys)[pieces.of]
    if isinstance(policy, Buckets) and (policy.drop_last or not is_last):
        pool = pool[np.argsort(-ages[pool], kind="stable")]
        stays = in_whole_batches(groups[pool], policy.batch_size)
        if not is_last:  # a rare key gets a short batch, rather than wait for ever
            is_rare = np.bincount(groups)[groups] < policy.batch_size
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
    if setup.mix and (copies := _copies(window)) is not None:
        # A small source comes round several times in a window, and equal lengths sort together.
        copies = copies[pieces.of[pool]]
        if len(met_before(run_numbers(offsets), copies[order])):
            apart = _in_sets(copies, max(1, (len(offsets) - 1) // 2))
            order, offsets = cut_samples(setup.policy, lengths, group_by=group_by, apart=apart)
    return Plan(pool[order], offsets, np.arange(len(offsets) - 1))


def _copies(window: Window) -> Array | None:
    """Return a number for each sample that only its copies share, if any sample has a copy."""
    is_new = np.zeros(len(window) - 1, bool)
    for name in ("source", "shard", "position"):
        is_new |= np.diff(window.rows[name]) != 0
    return None if is_new.all() else np.append(0, is_new.cumsum())


def _in_sets(keys: Array, most: int) -> Array:
    """Return keys of which none has over `most` samples: more would meet by chance anyway."""
    members, offsets = runs_of(keys)
    turns = ranges(np.zeros(len(offsets) - 1, np.int64), np.diff(offsets))
    sets = np.empty_like(keys)
    sets[members] = np.cumsum(turns % most == 0)
    return sets


def _numbered(keys: Array) -> Array:
    """Return a number for each key, counting up in the order in which they first appear."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.tolist()))}
    if len(numbers) < 2:
        return np.zeros(len(keys), np.int64)
    return np.array([numbers[key] for key in keys.tolist()])
