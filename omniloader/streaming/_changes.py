"""Carrying the lanes' progress over to other lanes or other data, with nothing served twice."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from omniloader._checks import Array
from omniloader._state.stream_tables import COUNTS, PART, SHARD, Progress
from omniloader.streaming._dealing import Dealer, Part, deal

_Name = tuple[int, int]  # the numbers of a source and of its shard


def carry_over(progress: Progress, old: Dealer, new: Dealer) -> Progress:
    """Return what is left of `old`'s `progress` for `new`."""
    numbers = {listing.name: j for j, listing in enumerate(new.listings)}
    kept = {i: numbers[each.name] for i, each in enumerate(old.listings) if each.name in numbers}
    shards = [{name: at for at, name in enumerate(each.shards)} for each in new.listings]
    has_same_shards = {i for i, j in kept.items() if old.listings[i][1] == new.listings[j][1]}

    def renamed(source: int, shard: int) -> _Name | None:
        if source in has_same_shards:
            return kept[source], shard
        names = old.listings[source].shards[shard : shard + 1]
        at = shards[kept[source]].get(names[0]) if names and source in kept else None
        return None if at is None else (kept[source], at)

    dealt: list[Part] = []
    for i, j in kept.items():
        is_changed = old.lanes != new.lanes or old.listings[i] != new.listings[j]
        cycle = int(progress.totals["cycle"][i :: len(old.listings)].max())
        if is_changed:
            progress = progress.caught_up(i, cycle, partial(old.cycle, i))
        rows = progress.parts[progress.parts["source"] == i].tolist()
        parts = [Part(row[0], *name, *row[3:]) for row in rows if (name := renamed(*row[1:3]))]
        if is_changed:
            added = shards[j].keys() - old.listings[i].shards if cycle >= 0 else ()
            fresh = sorted(Part(0, j, shards[j][name]) for name in added)
            parts = _dealt_anew(parts, [fresh[at] for at in new.order(j, cycle, len(fresh))], new)
        dealt += parts
    totals = _summed(progress.totals, old, new, kept)
    tables = _moved(progress, renamed, dealt, None if old.lanes == new.lanes else new.lanes)
    return Progress.joined([Progress(totals, np.array(dealt, PART), *tables)])


def _dealt_anew(parts: Sequence[Part], fresh: Sequence[Part], new: Dealer) -> list[Part]:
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
    return deal(parts, new.sizes(parts), new.lanes)


def _moved(
    progress: Progress,
    renamed: Callable[[int, int], _Name | None],
    parts: Sequence[Part],
    lanes: range | None,
) -> list[Array]:
    """Return the held samples and the checks. Among other `lanes`, a shard's reader gets them."""
    readers = defaultdict(list)
    for part in parts:
        if part.start:
            readers[part.source, part.shard].append(part.lane)
    tables, loads, moves = [progress.held.copy(), progress.checks.copy()], Counter[int](), {}
    olds = [each[SHARD].tolist() for each in tables]
    for old, size in Counter(olds[0] + olds[1]).items():
        if name := renamed(*old[1:]):
            lane = min(readers.get(name, lanes), key=loads.__getitem__) if lanes else old[0]
            loads[lane] += size
            moves[old] = lane, *name
    for each, names in zip(tables, olds, strict=True):
        each[SHARD] = [moves.get(name, (-1, 0, 0)) for name in names]
    return [each[each["lane"] >= 0] for each in tables]


def _summed(totals: Array, old: Dealer, new: Dealer, kept: dict[int, int]) -> Array:
    """Return totals for the new lanes and sources, whose sums over the lanes go on."""
    result = Progress.blank(new.lanes, len(new.listings)).totals
    before = totals.reshape(len(old.lanes), -1)[:, list(kept)]
    after, columns = result.reshape(len(new.lanes), -1), list(kept.values())
    is_same = old.lanes == new.lanes
    after["cycle"][:, columns] = before["cycle"] if is_same else before["cycle"][0]
    drawn = totals["drawn"].reshape(len(old.lanes), -1).sum(axis=1)
    after["drawn"][:, 0] = drawn if is_same else drawn.sum() / len(new.lanes)
    for name in COUNTS:
        cells = np.ix_(np.array(old.lanes) % len(new.lanes), np.array(columns, np.intp))
        np.add.at(after[name], cells, before[name])
    return result
