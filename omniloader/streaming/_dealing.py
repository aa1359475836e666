"""Which lane reads which samples of a source. Nothing here opens a shard."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple
from zlib import crc32

from omniloader._core.seeding import epoch_seed, permutation
from omniloader._state.stream_tables import RING, Listing

_GOLDEN = 2654435769  # RING over the golden ratio: its multiples spread evenly round the ring


class Part(NamedTuple):
    """The samples of a shard that one lane has still to read.

    They are every `stride`th from position `start` on, whose points on a ring lie from `low` to
    `high`. So lanes can share a shard in any proportions, without knowing its number of samples.
    No dealing makes a `stride` above 1, but a loaded state may have one.
    """

    lane: int
    source: int
    shard: int
    start: int = 0
    stride: int = 1
    low: int = 0
    high: int = RING

    @property
    def is_shared(self) -> bool:
        return self.stride > 1 or self.high - self.low < RING

    def has(self, position: Any) -> Any:
        """Return whether a position, or each of an array, belongs to the part."""
        point = position * _GOLDEN % RING
        is_ahead = (position >= self.start) & ((position - self.start) % self.stride == 0)
        return is_ahead & (self.low <= point) & (point < self.high)


@dataclass(frozen=True)
class Dealer:
    """Deals shards to `lanes`, cycle by cycle. Without a `seed` they keep their order."""

    listings: Sequence[Listing]
    lanes: range
    seed: int | None
    epoch: int

    def order(self, source: int, cycle: int, count: int) -> Sequence[int]:
        if self.seed is None or count < 2:
            return range(count)
        purpose = f"lap {cycle} of source {self.listings[source].name}"  # saved runs depend on it
        return permutation(count, epoch_seed(self.seed, self.epoch, purpose)).tolist()

    def cycle(self, source: int, cycle: int) -> list[Part]:
        """Return every lane's parts of one reading of a source."""
        listing = self.listings[source]
        order = self.order(source, cycle, len(listing.shards))
        # The lanes take turns to be first, so that each meets every sample of a tiny source.
        first = cycle if self.seed is None else cycle + self.epoch + crc32(listing.name.encode())
        first %= len(self.lanes)
        parts = [Part(0, source, shard) for shard in order]
        return deal(parts, self.sizes(parts), [*self.lanes[first:], *self.lanes[:first]])

    def sizes(self, parts: Sequence[Part]) -> list[float]:
        """Return the sizes of `parts`. How much is left of a begun one is unknown: say half."""
        sizes = []
        for _, source, shard, start, stride, low, high in parts:
            known = self.listings[source].sizes
            whole = max(known[shard], 1) if known else 1
            sizes.append(whole * (high - low) / RING / stride / (1 + (start > 0)))
        return sizes


def deal(parts: Sequence[Part], sizes: Sequence[float], lanes: Sequence[int]) -> list[Part]:
    """Give each lane an equal share of `sizes`: whole parts while they fit, and then slices.

    A lane must read all of a shard for its slice, so slices come last, and it has two at most.

    Examples:
        >>> parts = [Part(0, 0, shard) for shard in range(3)]
        >>> [(p.lane, p.shard, (p.high - p.low) / RING) for p in deal(parts, [1, 1, 1], [0, 1])]
        [(0, 0, 1.0), (1, 1, 1.0), (0, 2, 0.5), (1, 2, 0.5)]
    """
    count, share = len(lanes), sum(sizes) / len(lanes)
    loads = [(0.0, turn) for turn in range(count)]
    dealt, shared = [], []
    for part, size in zip(parts, sizes, strict=True):
        load, turn = loads[0]
        # The margin keeps files of nearly equal size whole, and is too small to affect equal ones.
        if load + size <= share + size / (2 * count):
            heapq.heapreplace(loads, (load + size, turn))
            dealt.append(Part(lanes[turn], *part[1:]))
        else:
            shared.append((part, size))
    if not shared:
        return dealt

    # Lay the shared parts end to end, and cut that line in proportion to the lanes' needs.
    needs = [max(0, share - load) for load, _ in loads]
    scale = sum(size for _, size in shared) / sum(needs)
    ends = [*accumulate(need * scale for need in needs[:-1]), float("inf")]
    begin = 0.0
    for part, size in shared:
        low, at = part.low, bisect_right(ends, begin)
        while low < part.high:
            high = part.low + round(min((ends[at] - begin) / size, 1) * (part.high - part.low))
            if low < high:
                dealt.append(part._replace(lane=lanes[loads[at][1]], low=low, high=high))
            low, at = high, at + 1
        begin += size
    return dealt
