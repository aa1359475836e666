"""`map` into a folder: which rank writes which part, and the check of what is there already."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import count, groupby
from typing import Any

import numpy as np
import torch.distributed as dist
from tqdm.auto import tqdm

from omniloader._checks import Array
from omniloader._core.plan import offsets_of
from omniloader._run.background import Signals
from omniloader._run.peers import check_agree, connect
from omniloader._run.ranks import World
from omniloader.loading.mapping._calls import Calls
from omniloader.loading.mapping._folder import Folder, outputs_of, table_of
from omniloader.loading.mapping._parts import Name, Part, Source

_GOLDEN = 0.6180339887498949  # its multiples cover the unit interval evenly, however few they are
_VERIFIED = 16  # samples
_ROUNDING, _MOST_ROUNDING = 0.002, 0.05  # relative to the outputs' size


def write_missing(source: Source, calls: Calls, to: str, verify: bool) -> None:
    """Write this rank's parts that the folder lacks, and wait for the other ranks."""
    world, timeout = calls.server.feed.world, calls.server.settings.timeout
    check_agree(world, source.identity, timeout)
    with _barrier(world, timeout) as wait_for_all:
        folder = Folder(to, source)
        folder.check_shards(world.rank, world.num_replicas)
        wait_for_all()  # so that no rank adds to a folder that another refuses
        if verify:
            _verify(source, folder, calls)
        bar = tqdm(desc="map", unit="sample", disable=world.rank > 0 or None)
        with bar, closing(calls.each(_missing(source, folder.finished, world))) as own:
            for part, some in groupby(own, lambda call: call.part):
                tables = []
                for rows in filter(None, map(calls.rows, some)):
                    tables.append(folder.table(part, rows))
                    bar.update(len(rows))
                folder.write(part, tables)
        wait_for_all()
        if world.rank == 0 or not world.members:  # without a group, any rank may be the last
            folder.tidy()
        wait_for_all()


def _missing(source: Source, finished: Sequence[Name], world: World) -> Iterator[Part]:
    done = {name[:2] for name in finished}
    ends = {(name.shard, name.number + 1) for name in finished if name.is_last}

    def is_wanted(shard: int, low: float, high: float, number: int) -> bool:
        return _rank_of(number, low, high) == world.rank and (shard, number) not in done

    for shard, (low, high) in enumerate(_stretches(source.sizes, world.num_replicas).tolist()):
        first = next(number for number in count() if (shard, number) not in done)
        if int(low) <= world.rank < high and (shard, first) not in ends:
            yield from source.parts(shard, first, cache(partial(is_wanted, shard, low, high)))


def _stretches(sizes: Sequence[int], ranks: int) -> Array:
    """Lay the shards end to end from 0 to `ranks`, and return where each begins and ends.

    Rank `r` writes what lies between `r` and `r + 1`. So it opens few shards but its own, a large
    one is shared, and no rank needs to ask another. The shards lie in a scattered order, so that
    what an earlier run left undone is spread over all ranks.
    """
    order = np.argsort(np.arange(len(sizes)) * _GOLDEN % 1)
    edges = offsets_of(np.maximum(sizes, 1)[order])
    return (edges / edges[-1] * ranks)[np.argsort(order)[:, None] + [0, 1]]


def _rank_of(number: int, low: float, high: float) -> int:
    """Spread a shard's parts over its stretch, without knowing how many there are."""
    ranks = math.ceil(high) - int(low)
    lap, turn = divmod(number, ranks)
    share = (turn + (0.5 + lap * _GOLDEN) % 1) / ranks
    return min(int(low + share * (high - low)), math.ceil(high) - 1)


def _verify(source: Source, folder: Folder, calls: Calls) -> None:
    """Compute the last few finished samples again, and refuse the folder if they differ."""
    for name in reversed(folder.finished):
        if old := outputs_of(folder.read(name), last=_VERIFIED):
            break
    else:
        return
    part = source.some(name, range(min(old), max(old) + 1))

    def computed(calls: Calls) -> dict[int, Any]:
        rows = {at: row for call in calls.each([part]) for at, row in calls.rows(call).items()}
        return outputs_of(table_of(part, rows)) if rows else {}

    gap, allowed = _difference(old, new := computed(calls)), _ROUNDING
    if allowed < gap <= _MOST_ROUNDING:  # in half precision, other batches alone move outputs so
        allowed = 4 * _difference(new, computed(replace(calls, most=-1)))
    if gap > allowed:
        raise ValueError(
            f"{folder.name} was made by another model, or from other data: fn now gives other "
            f"outputs for {part.where(list(old))}; choose another folder, or pass verify=False if "
            "the outputs are random"
        )


def _difference(old: dict[int, Any], new: dict[int, Any]) -> float:
    """Return the largest relative distance in a column of floats. Other values must be equal."""
    shared = old.keys() & new.keys()
    before, after = (dict(_leaves({at: rows[at] for at in shared})) for rows in (old, new))
    if not shared or before.keys() != after.keys():
        return math.inf
    columns: dict[str, list[tuple[float, float]]] = {}
    for path, value in before.items():
        if isinstance(value, float) and isinstance(after[path], float | int):
            columns.setdefault(path[1], []).append((value, after[path]))
        elif value != after[path]:
            return math.inf
    pairs = (np.nan_to_num(each, posinf=0, neginf=0).T for each in columns.values())
    return max((math.dist(a, b) / (math.hypot(*a) or 1e-30) for a, b in pairs), default=0)


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    elif value is not None:
        yield path, value


@contextmanager
def _barrier(world: World, timeout: float) -> Iterator[Callable[[], Any]]:
    """Yield a barrier that may wait for hours, as no collective can, but not for a failed rank."""
    if world.num_replicas == 1 or not (members := world.members):
        yield lambda: None
        return
    signals, everyone = Signals(), World(len(members), members.index(dist.get_rank()), world.group)
    signals.waiting.set()
    peers = connect(everyone, signals, timeout or math.inf)
    peers.agree({})
    try:
        yield lambda: peers.gather(None)
    except BaseException as error:
        peers.leave(f"{type(error).__name__}: {error}")
        raise
