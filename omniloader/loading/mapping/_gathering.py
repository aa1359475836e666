"""`map` into a list on every rank."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any
from zlib import crc32

from tqdm.auto import tqdm

from omniloader._core.policies import limits_of
from omniloader._run.peers import check_agree
from omniloader._run.ranks import gather_from_ranks
from omniloader.loading.mapping._calls import Calls
from omniloader.loading.mapping._parts import Part, Source


def gathered(source: Source, calls: Calls) -> list[Any]:
    """Return all outputs. Every rank plans all parts, and the ranks take the batches in turn.

    They call `fn` in step, as a sharded model needs, and swap their outputs after each call.
    """
    feed, settings = calls.server.feed, calls.server.settings
    ranks, rank, group = world = feed.world
    check_agree(world, source.identity | limits_of(settings.policy).settings(), settings.timeout)
    planned: list[tuple[int, Any, str]] = []

    def parts() -> Iterator[Part]:
        for shard in range(len(source.sizes)):
            for part in source.parts(shard, 0, lambda _: True):
                planned.append((shard, part.positions, part.plan.digest))
                yield part

    outputs: dict[tuple[int, int], Any] = {}
    latest: dict[tuple[int, int], Any] = {}
    bar = tqdm(total=feed.size, desc="map", unit="sample", disable=rank > 0 or None)
    with bar, closing(calls.each(parts(), rank, ranks)) as own:
        while True:
            call = next((each for each in own if each.loaded.batch is not None), None)
            notes = gather_from_ranks((call is None, latest), ranks, group)
            are_idle, latest = [is_idle for is_idle, _ in notes], {}
            for _, theirs in notes:
                outputs.update(theirs)
            bar.update(len(outputs) - bar.n)
            if all(are_idle):
                break
            jobs = gather_from_ranks(call and call.job, ranks, group) if any(are_idle) else []
            if call:
                latest = {(call.part.name.shard, at): row for at, row in calls.rows(call).items()}
            else:
                calls.stand_in(next(filter(None, jobs)))
    check_agree(world, {"the batches": crc32(repr(planned).encode())}, settings.timeout)
    return [outputs.get((shard, at)) for shard, positions, _ in planned for at in positions]
