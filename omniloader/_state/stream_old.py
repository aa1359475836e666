"""Streams' states of formats 1 and 2.

In format 1 each rank was a lane with a state of its own. Shards were known by a checksum and dealt
by number, and a Hugging Face stream was always read shard by shard. Format 2 had no checksums of
samples, and the name of a shard for the user's own `read` depended on its URL's query.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from omniloader._core.seeding import epoch_seed, permutation
from omniloader._state.stream_tables import (
    CHECK,
    COUNTS,
    HELD,
    LENGTHS,
    PART,
    RING,
    SHARD,
    TOTAL,
    Listing,
    Progress,
    Saved,
    as_json,
    length_checks,
    table,
    unpack,
)

_URL = re.compile(r'(.*?https?://.*?)(\?|\.\.\. \(|[" ]|$)')  # all up to a query, and what ends it


class Source(NamedTuple):
    """A source of the loader that loads a state: as it was `given`, as `Shards`, and as listed."""

    given: Any
    shards: Any
    listing: Listing

    @property
    def old_count(self) -> int:
        """The number of shards that format 1 read a Hugging Face stream in, or else 0."""
        with suppress(NotImplementedError):  # datasets 3.6 cannot count the shards of a `repeat`
            if hasattr(self.given, "_ex_iterable") and self.listing.shards:
                return self.given.num_shards
        return 0

    def readable(self) -> Any:
        """Return the shards, followed by those of format 1, which no listing has."""
        if not self.old_count:
            return self.shards
        both = copy.copy(self.shards)
        both.names, both.samples = _Names(both.names), self._samples
        return both

    def numbers(self, saved: Sequence[str]) -> range | None:
        """Return today's numbers of the shards that format 1 `saved`, unless they are others."""
        count, old = len(self.shards.shards), range(self.old_count)
        for shards, first in ((self.shards.shards, 0), (old, count)):
            digest = f"{len(shards)} shards, checksum {crc32(as_json(list(shards)).encode()):08x}"
            if saved == [self.listing.name, digest]:
                return range(first, first + len(shards))
        return None

    def _samples(self, shard: int, start: int = 0, wanted: Any = None) -> Iterator[Any]:
        if (old := shard - len(self.shards.names)) < 0:
            return self.shards.samples(shard, start, wanted)
        return islice(self.given.shard(self.old_count, old), start, None)


class _Names(tuple[str, ...]):
    def __getitem__(self, at: Any) -> Any:
        return super().__getitem__(at) if at < len(self) else str(at - len(self))


def from_format_1(
    head: list[Any], place: Mapping[str, Any], sources: Sequence[Source], rank: int
) -> Saved:
    epoch, step, finished, lane, ranks, groups = head
    settings = {**groups["data"], **groups["order"], **groups["batching"]}
    settings |= {"ranks": ranks, "total_tokens": None}
    if settings["presharded"] and lane != rank:  # another rank's shards are not known here
        numbers = [range(int(digest.split()[0])) for _, digest in settings["shards"]]
    else:
        numbers = _numbers(settings, sources)
    cursors, owed, tokens = place["progress"]
    totals = Progress.blank([lane], len(cursors)).totals
    totals["cycle"], totals["owed"] = [cycle for cycle, _, _ in cursors], owed
    totals["drawn"][0] = tokens / ranks
    for name, column in zip(COUNTS[:3], np.transpose(place["counts"]), strict=True):
        totals[name] = column

    # A span is a source, shard, position, the sample's length, a start and its own length.
    tables = place["due"][-1], place["surplus"][-1], place["waiting"]
    spans = [span for columns in tables for span in zip(*columns, strict=True)]
    parts = []
    for source, (cycle, unread, begun) in enumerate(cursors):
        for shard, some, start, stride in begun:
            spans += [(source, shard, *span) for span in some]
            if start is not None:
                parts.append((lane, source, numbers[source][shard], start, stride, 0, RING))
        order = _order(settings, source, cycle, numbers[source])
        own = order[unread :: 1 if settings["presharded"] else ranks]
        parts += [(lane, source, shard, 0, 1, 0, RING) for shard in own]

    rows: list[tuple[Any, ...]] = []
    wholes: list[float] = []
    for source, shard, position, whole, start, length in sorted(spans):
        sample, stop = (lane, source, numbers[source][shard], position), start + np.sum(length)
        if start and rows and rows[-1][:4] == sample and rows[-1][5] == start:
            start, _ = rows.pop()[4], wholes.pop()
        wholes.append(np.sum(whole))
        rows.append((*sample, start, stop if stop < wholes[-1] else 0, 1))
    held = np.array(rows, HELD)
    progress = Progress(totals, np.array(parts, PART), held, length_checks(held, np.array(wholes)))
    listings = [each.listing for each in sources]
    return Saved(epoch, step, finished, lane, ranks, settings, ranks, listings, progress)


def in_one_cycle(every: list[Saved], sources: Sequence[Source]) -> list[Saved]:
    """Deal the cycles that only some ranks had begun as format 1 did, since later ones differ."""
    settings, ranks = every[0].settings, every[0].num_replicas

    def deal(source: int, numbers: range, cycle: int) -> Iterator[tuple[int, ...]]:
        order = _order(settings, source, cycle, numbers)
        for turn in range(max(len(order), ranks)):  # with few shards, ranks took samples in turn
            start, at = divmod(turn, len(order))
            stride = max(1, len(range(at, ranks, len(order))))
            yield (turn - cycle) % ranks, source, order[at], start, stride, 0, RING

    if settings["endless"] and not settings["presharded"]:
        for source, numbers in enumerate(_numbers(settings, sources)):
            last = max(int(saved.progress.totals["cycle"][source]) for saved in every)
            how = source, last, partial(deal, source, numbers)
            every = [saved._replace(progress=saved.progress.caught_up(*how)) for saved in every]
    return every


def progress_of_format_2(data: bytes) -> Progress:
    """A part also had its last sample's length, and a shard's first held row had its check."""
    columns = list(PART.names or ()), list(HELD.names or ())
    kinds = TOTAL, table(columns[0], ["length"]), table([*columns[1], "check"])
    totals, parts, held = unpack(data, kinds)
    firsts = held[held["check"] > 0]
    checks = np.full(len(firsts), LENGTHS, CHECK)
    checks[[*SHARD, "value"]] = firsts[[*SHARD, "check"]]
    return Progress(totals, parts[columns[0]].astype(PART), held[columns[1]].astype(HELD), checks)


def with_todays_listings(saved: Saved, sources: Sequence[Source]) -> Saved:
    """Rename URLs, and add the sizes that format 2 lacks, unless a `Mix` must be dealt anew."""
    todays, listings = {each.listing.name: each.listing for each in sources}, []
    deals_again = saved.settings["by"] and len(saved.progress.lanes) == saved.lanes > 1
    for name, shards, sizes in saved.listings:
        today = todays.get(name, Listing(name, (), None))
        shards = tuple(_renamed(shards, today.shards))
        keeps_sizes = sizes or deals_again or shards != today.shards
        listings.append(Listing(name, shards, sizes if keeps_sizes else today.sizes))
    if saved.settings["presharded"] and any("?" in str(each.shards.shards) for each in sources):
        saved.progress.totals["digest"] = 0  # it was of the old names
    return saved._replace(listings=listings)


def _renamed(olds: Sequence[str], todays: Sequence[str]) -> Iterator[str]:
    """For a name that had a URL's query or its checksum, yield today's next with the same URL."""
    unchanged, by_url = set(olds) & set(todays), defaultdict(list)
    for name in reversed(todays):
        if name not in unchanged and (found := _URL.match(name)):
            by_url[found[1]].append(name)
    for name in olds:
        found = None if name in unchanged else _URL.match(name)
        had_query = found and found[2] in ("?", "... (")
        yield (by_url[found[1]] or [found[1]]).pop() if found and had_query else name


def _numbers(settings: Mapping[str, Any], sources: Sequence[Source]) -> list[range]:
    found = list(filter(None, map(Source.numbers, sources, settings["shards"])))
    if not len(found) == len(sources) == len(settings["shards"]):
        raise ValueError(
            f"state is for other data, {settings['shards']}, and is too old to name its shards; "
            "load it with the same shards in the same order, and save it again to change them"
        )
    return found


def _order(settings: Mapping[str, Any], source: int, cycle: int, shards: range) -> Sequence[int]:
    if not settings["shuffle"]:
        return shards
    seed = epoch_seed(settings["seed"], cycle, f"shards {source}")
    return (shards.start + permutation(len(shards), seed)).tolist()
