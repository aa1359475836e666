"""The data and the settings of a stream, as one frozen value that every rank has."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from zlib import crc32

from omniloader._core.limits import Limits
from omniloader._core.policies import Policy, limits_of
from omniloader._core.seeding import epoch_seed
from omniloader._samples import Key
from omniloader.streaming._dealing import Dealer, Listing
from omniloader.streaming.mix import Mix
from omniloader.streaming.sources import Shards, Wanted

_MOST_OPEN = 512  # shards in one lane; a process may usually open 1,024 files


class Lanes(NamedTuple):
    """Of `total` lanes this rank serves its `own`, and plans its steps with its `party`."""

    total: int
    own: range
    party: range


@dataclass(frozen=True)
class Setup:
    """The sources by number, and the loader's arguments.

    A source's `former` shards are numbered after its own. No lap deals them, but a state of format
    1 may have left some of them to read.
    """

    names: tuple[Any, ...]
    sources: tuple[Shards, ...]
    former: tuple[Shards | None, ...]
    mix: Mix | None
    policy: Policy
    length: Key | None
    group_by: Key | None
    same_group: bool
    window: int
    shuffle: bool
    seed: int
    tail: str
    presharded: bool

    @property
    def endless(self) -> bool:
        return self.mix is not None and self.mix.total_tokens is None

    @cached_property
    def limits(self) -> Limits:
        return limits_of(self.policy)

    @cached_property
    def longest(self) -> int | None:
        """The length at which samples are split or truncated, if they are."""
        cuts = self.limits.oversize in ("split", "truncate")
        return self.limits.longest_piece() if cuts else None

    @cached_property
    def widths(self) -> list[int]:
        """The number of each source's shards that a lane keeps open."""
        most = max(1, _MOST_OPEN // len(self.sources))
        return [min(each.interleave, len(each.shards), most) for each in self.sources]

    @cached_property
    def digests(self) -> list[int]:
        """A checksum of the names of each source's shards."""
        return [crc32(repr(each.names).encode()) for each in self.sources]

    @cached_property
    def shard_names(self) -> list[tuple[str, ...]]:
        pairs = zip(self.sources, self.former, strict=True)
        return [own.names + (former.names if former else ()) for own, former in pairs]

    def samples(
        self, source: int, shard: int, start: int, wanted: Wanted | None = None
    ) -> Iterator[Any]:
        own, former = self.sources[source], self.former[source]
        if former and shard >= len(own.shards):
            return former.samples(shard - len(own.shards), start)
        return own.samples(shard, start, wanted)

    def listings(self, lanes: int) -> list[Listing]:
        return [
            Listing(str(name), each.names, each.sizes if lanes > 1 else None)
            for name, each in zip(self.names, self.sources, strict=True)
        ]

    def dealer(self, lanes: Lanes, epoch: int) -> Dealer:
        among = lanes.own if self.presharded else range(lanes.total)
        return Dealer(self.listings(lanes.total), among, self.seed if self.shuffle else None, epoch)

    def seed_for(self, epoch: int, purpose: str) -> int | None:
        return epoch_seed(self.seed, epoch, purpose) if self.shuffle else None

    def where(self, source: int, shard: int, position: int | None = None) -> str:
        name = self.names[source] if self.mix else None
        return describe(name, self.shard_names[source][shard], position)

    def settings(self) -> dict[str, Any]:
        """Describe the settings as plain data. Of a function it says only that it is one."""
        mix = self.mix
        plain = ("seed", "shuffle", "presharded", "tail", "window", "same_group")
        return {name: getattr(self, name) for name in plain} | {
            "policy": {"kind": type(self.policy).__name__, **self.limits.settings()},
            "length": "a function" if callable(self.length) else self.length,
            "group_by": "a function" if callable(self.group_by) else self.group_by,
            "interleave": self.widths,
            "weights": mix and ("a function" if callable(mix.weights) else mix.shares(0)),
            "by": mix and mix.by,
            "total_tokens": mix and mix.total_tokens,
        }


def describe(source: Any, shard: str, position: int | None) -> str:
    place = f"shard {shard}" if source is None else f"shard {shard} of source {source!r}"
    return place if position is None else f"position {position} of {place}"
