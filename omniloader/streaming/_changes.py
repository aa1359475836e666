"""Carrying a backlog over to other lanes or other data, with nothing served twice."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np

from omniloader._checks import Array
from omniloader.streaming._backlog import COUNTS, PART, Backlog, shard_starts
from omniloader.streaming._dealing import RING, Dealer, Listing, Part, deal


def level_laps(
    backlog: Backlog, lap: Callable[[int, int], Iterable[Part]], sources: Iterable[int]
) -> Backlog:
    """Give each lane its parts of the laps that others have begun, so that all are in one lap."""
    tallies, parts = backlog.tallies.copy(), backlog.parts.tolist()
    lanes = backlog.lanes
    for source in sources:
        laps = tallies["lap"][source :: len(tallies) // len(lanes)]
        reached = dict(zip(lanes, laps.tolist(), strict=True))
        for later in range(laps.min() + 1, laps.max() + 1):
            parts += [part for part in lap(source, later) if reached.get(part.lane, later) < later]
        laps[:] = laps.max()
    return Backlog.joined([Backlog(tallies, np.array(parts, PART), backlog.held)])


def carry_over(backlog: Backlog, old: Dealer, new: Dealer) -> tuple[Backlog, int]:
    """Return what is left of `old`'s `backlog` for `new`, and how many held samples are gone."""
    numbers = {listing.name: i for i, listing in enumerate(new.listings)}
    kept = {i: numbers[each.name] for i, each in enumerate(old.listings) if each.name in numbers}
    changed = {
        i for i, j in kept.items() if old.lanes != new.lanes or old.listings[i] != new.listings[j]
    }
    tallies, parts, held = level_laps(backlog, old.lap, sorted(changed))
    shards = {i: _renumbered(old.listings[i], new.listings[j]) for i, j in kept.items()}
    unchanged = {i for i, j in kept.items() if old.listings[i].shards == new.listings[j].shards}
    for table in (parts, held):  # former shards are not listed, and stay while the listed ones do
        for i, shard in table[["source", "shard"]].tolist():
            if i in unchanged:
                shards[i][shard] = shard

    by_source: dict[int, list[Part]] = defaultdict(list)
    for lane, source, shard, *rest in parts.tolist():
        if source in kept and shard in shards[source]:
            by_source[source].append(Part(lane, kept[source], shards[source][shard], *rest))
    for i in changed:
        j, lap = kept[i], int(tallies["lap"][i])
        added = set(range(len(new.listings[j].shards) if lap >= 0 else 0)) - {*shards[i].values()}
        fresh = [Part(0, j, shard) for shard in sorted(added)]
        fresh = [fresh[at] for at in new.order(j, lap, len(fresh))]
        by_source[i] = _dealt_anew(by_source[i], fresh, new.listings[j], new)
    dealt = [part for i in kept for part in by_source[i]]

    moved = _moved(held, kept, shards, dealt, new.lanes)
    result = Backlog(_summed(tallies, old, new, kept), np.array(dealt, PART), moved)
    return Backlog.joined([result]), len(held) - len(moved)


def _renumbered(old: Listing, new: Listing) -> dict[int, int]:
    numbers = {name: shard for shard, name in enumerate(new.shards)}
    return {shard: numbers[name] for shard, name in enumerate(old.shards) if name in numbers}


def _dealt_anew(
    parts: Sequence[Part], fresh: Sequence[Part], listing: Listing, new: Dealer
) -> list[Part]:
    """Deal `parts` in the order in which their lanes would have read them, with `fresh` ones."""
    turns, queue = Counter[int](), []
    for part in parts:
        turns[part.lane] += 1
        queue.append((float(turns[part.lane]), part))
    # Where shards are shuffled, new ones are spread among the others, and else they come last.
    most = max(turns.values(), default=0)
    queue += [
        (most + 1 if new.seed is None else most * (i + 1) / len(fresh), part)
        for i, part in enumerate(fresh)
    ]
    parts = [part for _, part in sorted(queue, key=lambda each: each[0])]
    # How much is left of a shard that was begun is not known, so it counts as half.
    sizes = [
        listing.size(part.shard)
        * (part.high - part.low)
        / RING
        / part.stride
        / (1 + (part.start > 0))
        for part in parts
    ]
    return deal(parts, sizes, new.lanes)


def _moved(
    held: Array,
    sources: dict[int, int],
    shards: dict[int, dict[int, int]],
    parts: Sequence[Part],
    lanes: range,
) -> Array:
    """Return `held` under the new numbers. Samples go to a lane that reads their shard anyway."""
    readers = defaultdict(list)
    for part in parts:
        if part.start:
            readers[part.source, part.shard].append(part.lane)
    held, loads = held.copy(), [0] * len(lanes)
    for start, stop in pairwise([*shard_starts(held).tolist(), len(held)]):
        rows = held[start:stop]
        source, shard = rows[["source", "shard"]][0].item()
        if shard in shards.get(source, ()):
            name = rows["source"], rows["shard"] = sources[source], shards[source][shard]
            rows["lane"] = lane = min(readers.get(name, lanes), key=loads.__getitem__)
            loads[lane] += len(rows)
        else:
            rows["lane"] = -1
    return held[held["lane"] >= 0]


def _summed(tallies: Array, old: Dealer, new: Dealer, kept: dict[int, int]) -> Array:
    """Return tallies for the new lanes and sources, whose sums over the lanes go on."""
    result = Backlog.blank(new.lanes, len(new.listings)).tallies
    before = tallies.reshape(len(old.lanes), -1)[:, list(kept)]
    after, columns = result.reshape(len(new.lanes), -1), list(kept.values())
    is_same = old.lanes == new.lanes
    after["lap"][:, columns] = before["lap"] if is_same else before["lap"][0]
    reads = tallies["read"].reshape(len(old.lanes), -1).sum(axis=1)
    after["read"][:, 0] = reads if is_same else reads.sum() / len(new.lanes)
    for name in COUNTS:
        cells = np.ix_(np.array(old.lanes) % len(new.lanes), np.array(columns, np.intp))
        np.add.at(after[name], cells, before[name])
    return result
