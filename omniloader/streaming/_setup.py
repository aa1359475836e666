"""The data and the settings of a stream, as one frozen value that can be sent to a reader."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from zlib import crc32

from omniloader._core.limits import Limits
from omniloader._core.policies import Policy, limits_of
from omniloader._core.seeding import epoch_seed
from omniloader._samples import Key
from omniloader._state.stream_tables import Listing
from omniloader.streaming.mix import Mix
from omniloader.streaming.sources import Shards

_MOST_OPEN = 512  # shards in one lane; a process may usually open 1,024 files


class Lanes(NamedTuple):
    """Of `total` lanes this rank serves its `own`, and plans its steps with the `linked` ones."""

    total: int
    own: range
    linked: range  # all lanes, unless the ranks do not talk

    @property
    def talks(self) -> bool:
        return self.linked != self.own

    @property
    def rank(self) -> int:
        return self.own.start // len(self.own)

    @property
    def ranks(self) -> int:
        return self.total // len(self.own)


@dataclass(frozen=True)
class Setup:
    """The sources as they were `given` by name and as shards, and the loader's arguments."""

    given: dict[Any, Any]
    sources: tuple[Shards, ...]
    mix: Mix | None
    lanes: Lanes
    window: int
    policy: Policy
    length: Key | None
    group_by: Key | None
    same_group: bool
    shuffle: bool
    seed: int
    tail: str
    presharded: bool

    @property
    def endless(self) -> bool:
        return self.mix is not None and self.mix.total_tokens is None

    @cached_property
    def names(self) -> list[Any]:
        return list(self.given)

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
    def listings(self) -> list[Listing]:
        pairs = zip(self.names, self.sources, strict=True)
        return [Listing(str(name), each.names, each.sizes) for name, each in pairs]

    @property
    def shared_listings(self) -> list[Listing]:
        """What all ranks know of the sources. Presharded shards differ from rank to rank."""
        own = self.listings
        return [Listing(each.name, (), None) for each in own] if self.presharded else own

    def seed_for(self, epoch: int, purpose: str) -> int | None:
        return epoch_seed(self.seed, epoch, purpose) if self.shuffle else None

    def where(self, source: int, shard: int, position: int | None = None) -> str:
        name = self.names[source] if self.mix else None
        return describe(name, self.sources[source].names[shard], position)

    def settings(self) -> dict[str, Any]:
        """Describe what all ranks share as plain data. Of a function, only that it is one."""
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
            **({"ranks": self.lanes.ranks, "interleave": None} if self.presharded else {}),
        }


def describe(source: Any, shard: str, position: int | None) -> str:
    place = f"shard {shard}" if source is None else f"shard {shard} of source {source!r}"
    return place if position is None else f"position {position} of {place}"
