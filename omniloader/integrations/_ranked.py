"""From what a user gives a framework to a loader for its ranks, and that loader's saved entry."""

import json
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from omniloader._run.indexed import IndexedFeed
from omniloader._run.loop import FeedLoader
from omniloader._run.ranks import World, gather_from_ranks, group_size
from omniloader.integrations._ranks import Ranks
from omniloader.integrations._sampler_loader import SamplerLoader
from omniloader.sampling.distributed import DistributedBatchSampler
from omniloader.sampling.planned import PlannedBatchSampler

Entry = Mapping[str, Any]


def check_given(loader: Any, replan: bool) -> None:
    if isinstance(loader, FeedLoader):
        if replan:
            name = type(loader).__name__
            raise ValueError(f"replan=True has no effect: a {name} always accepts new settings")
        return
    batch_sampler = getattr(loader, "batch_sampler", None)
    if not isinstance(loader, DataLoader) or not isinstance(batch_sampler, PlannedBatchSampler):
        raise TypeError(
            "loader must be a Loader, a StreamLoader, or a DataLoader, not yet prepared, whose "
            f"batch_sampler is one of omniloader's; got a {type(loader).__name__} over "
            f"{batch_sampler!r}"
        )


def on_ranks(
    loader: FeedLoader | DataLoader[Any], ranks: Ranks, replan: bool = False
) -> FeedLoader:
    """Return `loader` for a framework's `ranks`, unless the user has chosen its ranks.

    Every process must call it, because it may make a process group.
    """
    check_given(loader, replan)
    if isinstance(loader, DataLoader):
        if not isinstance(own := loader.batch_sampler, DistributedBatchSampler):
            return SamplerLoader.of(loader, replan, ranks.world())
        ranks.check_agrees("batch sampler", own.num_replicas)
        return SamplerLoader.of(loader, replan, World(own.num_replicas, own.rank))
    if loader.arguments["num_replicas"] is not None or loader.arguments["group"] is not None:
        ranks.check_agrees(type(loader).__name__, loader.feed.world.num_replicas)
    elif ranks.num_replicas != max(group_size(), 1):
        return loader.replace(**ranks.world()._asdict())
    return loader


def entry_of(loader: FeedLoader, consumed: int | None = None) -> dict[str, Any]:
    """Return what a framework's checkpoint holds of `loader`. It has `epoch` and `finished`."""
    return as_entry(loader, loader.state_dict(consumed))


def as_entry(loader: FeedLoader, state: dict[str, Any]) -> dict[str, Any]:
    feed = loader.feed
    if isinstance(feed, IndexedFeed):
        return state
    # Ranks that run dry apart have states of their own, and frameworks keep only the first rank's.
    states = gather_from_ranks(state, feed.world.num_replicas) if feed.uneven else [state]
    # These are the keys that a stream's entry has always had. A sharded checkpoint needs them.
    return {
        "epoch": state["epoch"],
        "finished": all(each["finished"] for each in states),
        "ranks": json.dumps(list({json.dumps(each): each for each in states}.values())),
    }


def state_in(entry: Entry) -> Any:
    """Return the state in an entry. A stream's may be a list with one for each rank."""
    if "ranks" not in entry:
        return entry
    states = json.loads(entry["ranks"])
    return states if len(states) > 1 else states[0]


def load_entry(loader: FeedLoader, entry: Entry, data_changed: bool = False) -> None:
    loader.load_state_dict(state_in(entry), data_changed=data_changed)
