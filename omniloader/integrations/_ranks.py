"""From what a user gives a framework to a loader for that framework's ranks."""

from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch.distributed as dist
from torch.utils.data import DataLoader

from omniloader._run.guards import model_peers
from omniloader._run.loader import BaseLoader, cursor_of
from omniloader._run.ranks import World, gather_from_ranks, group_size
from omniloader.loading.wrapped import SamplerLoader
from omniloader.sampling import DistributedBatchSampler, PlannedBatchSampler

Given: TypeAlias = BaseLoader | DataLoader[Any]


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


def check_given(loader: Any, replan: bool) -> None:
    name, batch_sampler = type(loader).__name__, getattr(loader, "batch_sampler", None)
    if isinstance(loader, BaseLoader):
        if replan:
            raise ValueError(f"replan=True has no effect: a {name} always accepts new settings")
    elif not (isinstance(loader, DataLoader) and isinstance(batch_sampler, PlannedBatchSampler)):
        raise TypeError(
            "loader must be a Loader, a StreamLoader, or a DataLoader, not yet prepared, whose "
            f"batch_sampler is one of omniloader's; got a {name} over {batch_sampler!r}"
        )


def on_ranks(loader: Given, ranks: Ranks, replan: bool = False) -> BaseLoader:
    """Return `loader` for a framework's `ranks`, unless the user has chosen its ranks.

    Every process must call it, because it may make a process group.
    """
    check_given(loader, replan)
    if isinstance(loader, DataLoader):
        if not isinstance(own := loader.batch_sampler, DistributedBatchSampler):
            return SamplerLoader(loader, replan, _world(ranks))
        loader = SamplerLoader(loader, replan, World(own.num_replicas, own.rank))
    elif loader.arguments["num_replicas"] is None and loader.arguments["group"] is None:
        is_default = ranks.num_replicas == max(group_size(), 1)
        return loader if is_default else loader.replace(**_world(ranks)._asdict())
    if ranks.peers > 1 and (size := cursor_of(loader).feed.world.num_replicas) > ranks.num_replicas:
        raise ValueError(
            f"the batches are sharded among {size} ranks, but the framework has only "
            f"{ranks.num_replicas} data-parallel ranks, so processes that share a model would get "
            f"different batches; pass num_replicas={ranks.num_replicas} and rank={ranks.rank}"
        )
    return loader


def _world(ranks: Ranks) -> World:
    needs_group = min(ranks.num_replicas, ranks.peers) > 1
    return World(*ranks[:2], _group(ranks, dist.group.WORLD) if needs_group else None)


@cache
def _group(ranks: Ranks, world: object) -> "dist.ProcessGroup":
    """Return a group with one process of each rank. None is ever freed, so each is made once."""
    by_process = gather_from_ranks(ranks.rank, ranks.num_replicas)
    peers = [
        [process for process, rank in enumerate(by_process) if rank == each]
        for each in range(ranks.num_replicas)
    ]
    return dist.new_subgroups_by_enumeration(list(map(list, zip(*peers, strict=True))))[0]
