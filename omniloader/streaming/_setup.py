"""The settings that decide a rank's batches, as one frozen value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from omniloader._core.limits import Limits
from omniloader._core.policies import Buckets, Policy, limits_of
from omniloader._core.seeding import epoch_seed
from omniloader.streaming._catalog import Catalog
from omniloader.streaming._dealing import Dealer
from omniloader.streaming._fitting import Fitting
from omniloader.streaming._reading import Key
from omniloader.streaming.mix import Mix


@dataclass(frozen=True)
class Setup:
    catalog: Catalog
    mix: Mix | None
    policy: Policy
    length: Key
    group_by: Key | None
    window: int
    shuffle: bool
    seed: int
    tail: str
    presharded: bool
    num_replicas: int = 1
    rank: int = 0

    @cached_property
    def limits(self) -> Limits:
        return limits_of(self.policy)

    @cached_property
    def fitting(self) -> Fitting:
        return Fitting(self.limits, self.length, self.catalog.where)

    @property
    def source_rank(self) -> int:
        """The rank to deal shards to. A presharded source is dealt whole, as to a lone rank 0."""
        return 0 if self.presharded else self.rank

    @property
    def may_drop_the_rest(self) -> bool:
        """Whether the policy may leave out all unread samples, making any batch the last."""
        drops = isinstance(self.policy, Buckets) and self.policy.drop_last
        return not self.mix and (drops or self.limits.oversize == "skip")

    def dealer(self, source: int) -> Dealer:
        shards = len(self.catalog.sources[source].shards)
        ranks = 1 if self.presharded else self.num_replicas
        return Dealer(source, shards, ranks, self.seed if self.shuffle else None)

    def seed_for(self, epoch: int, purpose: str) -> int | None:
        return epoch_seed(self.seed, epoch, purpose) if self.shuffle else None

    def settings(self) -> dict[str, dict[str, Any]]:
        """Describe the loader for a state, in three groups by how freely they may change."""
        mix, sources = self.mix, self.catalog.sources
        names = map(str, self.catalog.names)
        return {
            "data": {
                "shards": [[name, each.digest] for name, each in zip(names, sources, strict=True)],
                "endless": mix is not None,
                "presharded": self.presharded,
            },
            "order": {"seed": self.seed, "shuffle": self.shuffle},
            "batching": {
                "policy": {"kind": type(self.policy).__name__, **self.limits.settings()},
                "window": self.window,
                "tail": self.tail,
                "length": _described(self.length),
                "group_by": _described(self.group_by),
                "interleave": [each.interleave for each in sources],
                "weights": mix and ("a function" if callable(mix.weights) else mix.shares(0)),
                "by": mix and mix.by,
            },
        }


def _described(key: Any) -> Any:
    return "a function" if callable(key) else key
