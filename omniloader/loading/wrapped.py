"""A DataLoader over one of our batch samplers, as a loader that a framework's wrapper can hold."""

import inspect
from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from typing_extensions import override

from omniloader._indexed.batched import BatchFeed
from omniloader._indexed.items import DatasetReader, Items
from omniloader._run.loader import BaseLoader, Built, cursor_of
from omniloader._run.ranks import World
from omniloader._run.settings import Settings
from omniloader.sampling.distributed import DistributedBatchSampler
from omniloader.sampling.front import lend, plans_of

_NOT_OPTIONS = {"dataset", "collate_fn", "num_workers", "in_order"}
_DECIDED_BY_THE_SAMPLER = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}


class SamplerLoader(BaseLoader):
    """Serves this rank's share of a DataLoader's batches. A sharded sampler stays as it is.

    Attributes:
        batch_sampler: This rank's sampler. It shares the loader's cursor, for `restore_order` and
            `step_totals`.
    """

    def __init__(self, loader: DataLoader[Any], replan: bool, world: World) -> None:
        sampler: Any = loader.batch_sampler
        if not isinstance(sampler, DistributedBatchSampler):
            sampler = DistributedBatchSampler(sampler, world.num_replicas, world.rank)
        self.dataset, self.batch_sampler, self._replan = loader.dataset, sampler, replan
        names = inspect.signature(DataLoader).parameters.keys() - _DECIDED_BY_THE_SAMPLER
        settings = Settings(
            loader.dataset,
            plans_of(sampler).planner.policy,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            num_replicas=sampler.num_replicas,
            rank=sampler.rank,
            group=world.group,
            options={name: getattr(loader, name) for name in names - _NOT_OPTIONS},
        )
        super().__init__(settings)
        lend(sampler, cursor_of(self))

    def __len__(self) -> int:
        cursor = cursor_of(self)
        return cursor.feed.length(cursor.start)

    @override
    def _build(self, settings: Settings) -> Built:
        items = Items(DatasetReader(settings.data), plans_of(self.batch_sampler))
        feed_of = partial(BatchFeed, items, timeout=settings.timeout, replan=self._replan)
        return feed_of, settings.collate_fn
