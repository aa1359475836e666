"""Inference: one output for each sample, in the dataset's order."""

import reprlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from omniloader._checks import as_lengths
from omniloader._core.plan import Plan
from omniloader._core.planner import Planner
from omniloader._core.policies import Buckets
from omniloader._indexed.feed import IndexedFeed
from omniloader._run.peers import check_agree
from omniloader._run.ranks import gather_from_ranks
from omniloader._run.serving import Server
from omniloader._run.workers import Loaded
from omniloader._samples import own_copy
from omniloader._state.plans import settings_of
from omniloader._tensors import has_axis


def map_batches(server: Server, function: Callable[[Any], Any]) -> list[Any]:
    """Return `function`'s output for each sample."""
    if not isinstance(feed := server.feed, IndexedFeed):
        raise TypeError("map needs indexed data; for a stream, loop over with_indices()")
    world, planner = feed.world, _all_at_once(feed.items.planner)
    check_one_output_each(feed)
    plan = planner.plan(np.arange(len(planner.lengths)), 0)
    view = {"lengths": planner.lengths_digest, **settings_of(planner), "the batches": plan.digest}
    check_agree(world, view, server.settings.timeout)
    costliest_first = np.argsort(-planner.costs(plan), kind="stable") if len(plan) else plan.order
    mine = plan.serving(costliest_first[world.rank :: world.num_replicas])
    outputs: dict[int, Any] = {}
    waiting = deque(mine.batches())
    bar = tqdm(total=int(mine.sizes.sum()), desc="map", unit="sample", disable=world.rank > 0)
    with bar, torch.no_grad():
        while waiting:
            jobs = (feed.items.job(batch[0], batch) for batch in list(waiting))
            with closing(server.load(jobs)) as batches:
                for loaded in batches:
                    try:
                        rows = _rows(function, loaded)
                    except torch.cuda.OutOfMemoryError:  # torch.OutOfMemoryError, since 2.5
                        if not _can_split(planner, waiting[0]):
                            raise
                        waiting = _smaller(planner, waiting)
                        break
                    outputs.update(zip(loaded.indices, rows, strict=True))
                    bar.update(len(waiting.popleft()))
    for theirs in gather_from_ranks(outputs, world.num_replicas, world.group):
        outputs.update(theirs)
    return [outputs.get(index) for index in range(len(planner.lengths))]


def check_one_output_each(feed: IndexedFeed) -> None:
    if feed.items.cut and not feed.items.cut.truncate:
        raise ValueError(
            "there is one output for each sample, but oversize='split' cuts some into several "
            "pieces; use 'truncate' or 'alone', or load a ChunkedDataset"
        )


def _all_at_once(planner: Planner) -> Planner:
    """Return the planner that sorts all samples together, and drops none."""
    policy = planner.policy
    if planner.drops_last and isinstance(policy, Buckets):
        policy = replace(policy, drop_last=False)
    lengths = as_lengths(planner.lengths)  # with a window, they have not been checked
    return Planner(lengths, policy, rules=planner.rules, shuffle=False)


def _as_plan(batch: list[int]) -> Plan:
    return Plan(np.array(batch), np.array([0, len(batch)]), np.arange(1))


def _can_split(planner: Planner, batch: list[int]) -> bool:
    return bool(planner.leads(_as_plan(batch)).sum() > 1)


def _smaller(planner: Planner, batches: deque[list[int]]) -> deque[list[int]]:
    """Halve the first batch, and then any other that costs more than those halves."""
    halves = planner.split(_as_plan(batches[0]), 1)
    most = planner.costs(halves).max()

    def parts(batch: list[int]) -> Iterator[list[int]]:
        plan = _as_plan(batch)
        if planner.costs(plan)[0] > most and _can_split(planner, batch):
            for half in planner.split(plan, 1).batches():
                yield from parts(half)
        else:
            yield batch

    later = list(batches)[1:]
    return deque([*halves.batches(), *(part for batch in later for part in parts(batch))])


def _rows(function: Callable[[Any], Any], loaded: Loaded) -> list[Any]:
    return [] if loaded.batch is None else rows_of(function(loaded.batch), len(loaded.indices))


def rows_of(output: Any, size: int) -> list[Any]:
    """Return a batch's output as a row for each sample, each with its own memory."""
    if isinstance(output, Mapping) and output:
        rows = rows_of(tuple(output.values()), size)
        return [dict(zip(output, row, strict=True)) for row in rows]
    if isinstance(output, tuple) and output:
        rows = list(zip(*(rows_of(each, size) for each in output), strict=True))
        return list(map(getattr(output, "_make", tuple), rows))
    if not has_axis(output) or len(output) != size:
        got = f"{len(output)} rows" if has_axis(output) else reprlib.repr(output)
        raise ValueError(
            f"map's function must return a row for each of the batch's {size} samples, got {got}; "
            "return a tensor, an array or a list, or a dict or tuple of those"
        )
    return list(map(own_copy, output.cpu() if isinstance(output, torch.Tensor) else output))
