"""The parts in which `map` works: runs of consecutive samples, each batched on its own."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from omniloader._checks import Array, WarnOnce, as_lengths
from omniloader._core.plan import NO_BATCHES, Plan, checksum, even_offsets
from omniloader._core.planner import Planner
from omniloader._core.policies import Buckets, Policy, limits_of
from omniloader._core.rules import Keys, Rules
from omniloader._pieces import cut_piece
from omniloader._run.feed import Job
from omniloader._run.settings import Settings
from omniloader._samples import default_key, look_up, plain_key
from omniloader.data.lengths import as_array, measure
from omniloader.loading.mapping._sources import content_tag, shards_of

Wanted = Callable[[int], bool]  # of a part's number in its shard

_LARGEST, _SMALLEST = 10_000, 512  # samples in a part, unless `window` says otherwise
_SEVERAL_PIECES = (
    "there is one output for each sample, but oversize='split' cuts some into several pieces; use "
    "'truncate' or 'alone', or load a ChunkedDataset"
)


class Name(NamedTuple):
    """Which part of which shard. Indexed data is one shard."""

    shard: int
    number: int
    is_last: bool = False


@dataclass(frozen=True, eq=False)
class Part:
    """The samples at some `positions` of a shard. The planner counts positions from `base`."""

    name: Name
    shard_name: str | None
    positions: Sequence[int]
    base: int
    planner: Planner
    plan: Plan
    job: Callable[[list[int]], Job]

    def batches(self) -> Iterator[list[int]]:
        """Yield the costliest batch first, so that a lack of memory shows at once."""
        if not len(self.plan):
            return iter([[]])  # a part without a batch still has its null rows
        costs = self.planner.costs(self.plan)
        return self.plan.serving(np.argsort(-costs, kind="stable")).batches()

    def where(self, positions: Any) -> str:
        if self.shard_name is None:
            return f"the samples at indices {positions}"
        return f"the samples at positions {positions} of shard {self.shard_name}"


class IndexedParts:
    """Indexed data, in parts that keep every `together` group whole."""

    def __init__(self, feed: Any, window: int | None, at_once: bool) -> None:
        self._items, own = feed.items, feed.items.planner
        check_one_output_each(feed)
        self._planner = _planner(own.lengths, own.policy, own.rules)
        total = len(own.lengths)
        # Small data gets small parts, so that many ranks can share it and a restart loses little.
        size = window or min(max(total // 64, _SMALLEST), _LARGEST)
        self._bounds = even_offsets(total, None if at_once else size)
        if own.rules.together and total and not at_once:
            self._bounds = _between_groups(self._bounds, own.rules.together.at(np.arange(total)))
        self.sizes: Sequence[int] = [1]
        self.identity = {
            "truncation": self._items.cut.longest if self._items.cut else 0,
            "data": f"{total} samples with checksum {checksum('<f8', own.lengths)}",
            "window": size,
            "together": checksum("<i8", self._bounds),
        }

    def parts(self, shard: int, first: int, wanted: Wanted) -> Iterator[Part]:
        numbers, bounds = range(len(self._bounds) - 1), self._bounds.tolist()
        for n in filter(wanted, numbers[first:]):
            yield self._part(Name(0, n, n == numbers[-1]), range(bounds[n], bounds[n + 1]))

    def some(self, name: Name, positions: range) -> Part:
        """Return a few samples of a part, with the rest of their groups."""
        if not (together := self._planner.rules.together):
            return self._part(name, positions)
        whole = np.arange(*self._bounds[name.number : name.number + 2])
        is_kept = np.isin(together.at(whole), together.at(np.array(positions)))
        return self._part(name, whole[is_kept].tolist())

    def tag(self, shard: int) -> None:
        """Indexed data is known by its lengths alone."""

    def _part(self, name: Name, positions: Sequence[int]) -> Part:
        plan = self._planner.plan(np.array(positions, np.int64), 0)
        return Part(name, None, positions, 0, self._planner, plan, self._job)

    def _job(self, batch: list[int]) -> Job:
        return self._items.job(batch[0], batch)


class StreamParts:
    """A stream, in parts of `window` samples. No part spans two shards."""

    def __init__(self, settings: Settings, warn: WarnOnce) -> None:
        settings.refuse(["presharded"], "with map, which gives each rank its share of the stream")
        settings.refuse(["num_readers"], "with map, where each rank reads ahead in a thread")
        self._settings, self._shards, self._warn = settings, shards_of(settings), warn
        self._size, self._limits = settings.window or _LARGEST, limits_of(settings.policy)
        cuts = self._limits.oversize in ("split", "truncate")
        self._longest = self._limits.longest_piece() if cuts else 0
        names, sizes = self._shards.names, self._shards.sizes
        self.sizes: Sequence[int] = sizes or [1] * len(names)
        digest = crc32(repr((names, sizes)).encode())
        self.identity = {
            "data": f"{len(names)} shards whose names and sizes have checksum {digest:08x}",
            "window": self._size,
            "truncation": self._longest if self._limits.oversize == "truncate" else 0,
        }

    def parts(self, shard: int, first: int, wanted: Wanted) -> Iterator[Part]:
        size = self._size
        samples = self._shards.whole(shard, first * size, lambda position: wanted(position // size))
        ahead = list(islice(samples, 1))
        for number in count(first):
            if not ahead:
                return
            some, ahead = [*ahead, *islice(samples, size - 1)], list(islice(samples, 1))
            if wanted(number):
                yield self._part(Name(shard, number, not ahead), number * size, some)

    def some(self, name: Name, positions: range) -> Part:
        """Return a few samples of a part. No others are tokenized."""
        samples = self._shards.whole(name.shard, positions.start, positions.__contains__)
        return self._part(name, positions.start, list(islice(samples, len(positions))))

    def tag(self, shard: int) -> str | None:
        """Return what tells a shard from an edited one of its size, if it is a file."""
        return content_tag(os.fspath(self._shards.shards[shard])) if self._shards.sizes else None

    def _part(self, name: Name, start: int, samples: list[Any]) -> Part:
        shard, positions = self._shards.names[name.shard], range(start, start + len(samples))

        def job(batch: list[int]) -> Job:
            indices = [(0, shard, start + at) for at in batch]
            return Job(crc32(repr(indices[0]).encode()), indices, [samples[at] for at in batch], 0)

        try:
            planner = self._measured(samples)
            readable = np.flatnonzero([each is not None for each in samples])
            plan = planner.plan(readable, 0) if len(readable) else NO_BATCHES
        except (TypeError, ValueError) as error:
            where = f"in shard {shard}, where index 0 is position {start}"
            raise ValueError(f"{where}: {error}") from error
        for at in np.setdiff1d(np.arange(len(samples)), plan.indices)[:1]:
            self._warn(
                f"the sample at position {start + at} of shard {shard} is None, or is skipped as "
                "too long; such samples have no output",
                topic="unreadable",
            )
        return Part(name, shard, positions, start, planner, plan, job)

    def _measured(self, samples: list[Any]) -> Planner:
        """Return the planner of `samples`, and truncate them or make them `None` in place."""
        key, group_by, longest = self._settings.length, self._settings.group_by, self._longest
        if key is None:
            key = default_key(next((each for each in samples if each is not None), []))
        found = [measure(key, 0, each, at) for at, each in enumerate(samples)]
        samples[:] = (None if n is None else each for n, each in zip(found, samples, strict=True))
        # As plain numbers, a few equal lengths in a small part are not taken for fields.
        lengths = as_array([int(n) if isinstance(n, int) else n for n in found])
        for at in np.flatnonzero(lengths > longest) if longest else ():
            if self._limits.oversize == "split":
                raise ValueError(_SEVERAL_PIECES)
            own_key = None if callable(key) else key
            samples[at] = cut_piece(samples[at], lengths[at], 0, longest, own_key)
            lengths[at] = longest
        rules = Rules()
        if group_by is not None:
            keys = (
                each if each is None else plain_key(look_up(group_by, each)) for each in samples
            )
            codes: dict[Any, int] = {}
            rules = Rules(Keys(np.array([codes.setdefault(each, len(codes)) for each in keys])))
        return _planner(lengths, self._settings.policy, rules)


Source = IndexedParts | StreamParts


def check_one_output_each(feed: Any) -> None:
    if feed.items.cut and not feed.items.cut.truncate:
        raise ValueError(_SEVERAL_PIECES)


def _planner(lengths: Array, policy: Policy, rules: Rules) -> Planner:
    """Return the planner that pads least, and drops no sample."""
    if isinstance(policy, Buckets):
        policy = replace(policy, remainder="spread", drop_last=False)
    return Planner(as_lengths(lengths), policy, rules=rules, shuffle=False)


def _between_groups(bounds: Array, keys: Array) -> Array:
    """Move each bound on to the next place that no group spans."""
    codes, indices = np.unique(keys, return_inverse=True)[1], np.arange(len(keys))
    last = np.zeros(len(keys), np.int64)
    np.maximum.at(last, codes, indices)
    free = np.append(0, np.flatnonzero(np.maximum.accumulate(last[codes]) == indices) + 1)
    if (span := np.diff(free).max()) > 10 * _LARGEST:
        raise ValueError(
            f"the together groups overlap across {span} samples, which map would have to hold at "
            "once; sort the data so that each group's samples are neighbours"
        )
    return np.unique(free[np.searchsorted(free, bounds)])
