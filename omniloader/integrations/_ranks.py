"""Which part of the data a framework wants this process to read."""

from functools import cache
from typing import Any, NamedTuple

import torch.distributed as dist

from omniloader._run.bare import model_peers
from omniloader._run.ranks import World, gather_from_ranks


class Ranks(NamedTuple):
    """The data-parallel ranks. Each is `peers` processes, which share one model and one batch."""

    num_replicas: int = 1
    rank: int = 0
    peers: int = 1

    @classmethod
    def of_accelerator(cls, accelerator: Any) -> "Ranks":
        """Return the ranks that `accelerator.prepare` would shard a loader among."""
        peers = model_peers(accelerator.state)
        return cls(accelerator.num_processes // peers, accelerator.process_index // peers, peers)

    @classmethod
    def of_strategy(cls, strategy: Any) -> "Ranks":
        """Return the ranks of the strategy of a Lightning `Trainer` or a `Fabric`."""
        place = getattr(strategy, "distributed_sampler_kwargs", None)
        if not place:
            return cls()
        size = place["num_replicas"]
        return cls(size, place["rank"], max(1, strategy.world_size // size))

    def check_agrees(self, name: str, num_replicas: int) -> None:
        """Refuse a user's own sharding that would split up the processes of one model."""
        if self.peers > 1 and num_replicas > self.num_replicas:
            raise ValueError(
                f"the {name} is sharded among {num_replicas} ranks, but the framework has only "
                f"{self.num_replicas} data-parallel ranks, so processes that share a model would "
                f"get different batches; pass num_replicas={self.num_replicas} and rank={self.rank}"
            )

    def world(self) -> World:
        """Return these ranks as a loader takes them. Every process must call it."""
        return World(self.num_replicas, self.rank, self.group())

    def group(self) -> "dist.ProcessGroup | None":
        """Return a group with one process of each rank, unless the default group will do.

        Every process must call it.
        """
        return _group(self, dist.group.WORLD) if min(self.num_replicas, self.peers) > 1 else None


@cache
def _group(ranks: Ranks, world: object) -> "dist.ProcessGroup":
    """Make the groups once for each `world`, since they are never freed."""
    by_process = gather_from_ranks(ranks.rank, ranks.num_replicas)
    peers = [
        [process for process, rank in enumerate(by_process) if rank == each]
        for each in range(ranks.num_replicas)
    ]
    return dist.new_subgroups_by_enumeration(list(map(list, zip(*peers, strict=True))))[0]
