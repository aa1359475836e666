"""Checking a user's loader, and rebuilding it over this rank's share of its batches."""

import inspect
from typing import Any

from torch.utils.data import DataLoader

from omniloader.sampling.distributed import DistributedBatchSampler
from omniloader.sampling.planned import PlannedBatchSampler
from omniloader.streaming.loader import StreamLoader

_BATCHING_ARGUMENTS = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}


def check_loader(loader: Any, replan: bool) -> None:
    if isinstance(loader, StreamLoader):
        if replan:
            raise ValueError(
                "replan=True has no effect: a StreamLoader always accepts new settings"
            )
        return
    batch_sampler = getattr(loader, "batch_sampler", None)
    if not isinstance(loader, DataLoader) or not isinstance(batch_sampler, PlannedBatchSampler):
        raise TypeError(
            "loader must be a StreamLoader, or a DataLoader, not yet prepared, whose batch_sampler "
            f"is one of omniloader's; got a {type(loader).__name__} over {batch_sampler!r}"
        )


def sharded(batch_sampler: Any, num_replicas: int, rank: int) -> DistributedBatchSampler:
    """Return this rank's share of `batch_sampler`. One that the user sharded stays as it is."""
    if isinstance(batch_sampler, DistributedBatchSampler):
        return batch_sampler
    return DistributedBatchSampler(batch_sampler, num_replicas, rank)


def with_batch_sampler(loader: DataLoader[Any], batch_sampler: Any) -> DataLoader[Any]:
    """Return a plain DataLoader with the dataset and settings of `loader`."""
    names = inspect.signature(DataLoader).parameters.keys() - _BATCHING_ARGUMENTS
    return DataLoader(
        batch_sampler=batch_sampler, **{name: getattr(loader, name) for name in names}
    )
