"""What the frameworks' loaders share: sharding once, and counting the batches that were taken."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from omniloader.sampling.distributed import DistributedBatchSampler
from omniloader.sampling.planned import PlannedBatchSampler

_BATCHING_ARGUMENTS = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}


def check_loader(loader: Any) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    if not isinstance(loader, DataLoader) or not isinstance(batch_sampler, PlannedBatchSampler):
        raise TypeError(
            "loader must be a DataLoader, not yet prepared, whose batch_sampler is one of "
            f"omniloader's; got a {type(loader).__name__} over {batch_sampler!r}"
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


class CountingLoader:
    """A loader whose state is that of the batches it has handed out, not of those prefetched.

    It is no `DataLoader` on purpose: frameworks rebuild and shard those.
    """

    batch_sampler: DistributedBatchSampler
    _taken = 0

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def state_dict(self) -> dict[str, Any]:
        """Return the batch sampler's state after the last batch that was handed out."""
        in_pass = self.batch_sampler.runner.current is not None
        return self.batch_sampler.state_dict(self._consumed() if in_pass else None)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch."""
        self.batch_sampler.load_state_dict(state)

    def _consumed(self) -> int:
        return self._taken

    def _counted(self, batches: Iterable[Any]) -> Iterator[Any]:
        self._taken = 0
        for batch in batches:
            self._taken += 1
            yield batch
