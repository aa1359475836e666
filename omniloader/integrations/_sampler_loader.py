"""A DataLoader over one of our batch samplers, as a loader that owns its loop."""

import inspect
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from torch.utils.data import DataLoader
from typing_extensions import override

from omniloader._run.batched import BatchFeed
from omniloader._run.items import DatasetReader, Items
from omniloader._run.loop import FeedLoader, Loop, Present
from omniloader._run.place import Pass
from omniloader._run.ranks import World
from omniloader._run.workers import Loaded, Workers
from omniloader.sampling.distributed import DistributedBatchSampler

T = TypeVar("T")

_DECIDED_BY_THE_SAMPLER = {"batch_size", "shuffle", "sampler", "drop_last", "in_order"}


class SamplerLoader(FeedLoader):
    """Serves this rank's share of `batch_sampler`'s batches. One that is sharded stays as it is.

    The sampler is kept at the loader's place, for its `restore_order` and `step_totals`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_sampler: Any,
        collate_fn: Callable[[list[Any]], Any],
        num_workers: int,
        replan: bool,
        num_replicas: int,
        rank: int,
        group: Any,
        **options: Any,
    ) -> None:
        given = {name: each for name, each in locals().items() if name not in ("self", "__class__")}
        if not isinstance(batch_sampler, DistributedBatchSampler):
            batch_sampler = DistributedBatchSampler(batch_sampler, num_replicas, rank)
        self.dataset, self.batch_sampler = dataset, batch_sampler
        workers = Workers(None, collate_fn, num_workers, **options)
        feed_of = partial(_feed, dataset, batch_sampler, replan, workers.timeout)
        ranks = {"num_replicas": batch_sampler.num_replicas, "rank": batch_sampler.rank}
        super().__init__(feed_of, workers, given.pop("options") | given | ranks)

    @classmethod
    def of(cls, loader: DataLoader[Any], replan: bool, world: World) -> "SamplerLoader":
        """Return a loader with the dataset, the batch sampler and the settings of `loader`."""
        names = inspect.signature(DataLoader).parameters.keys() - _DECIDED_BY_THE_SAMPLER
        settings = {name: getattr(loader, name) for name in names}
        return cls(**settings, replan=replan, **world._asdict())

    def __len__(self) -> int:
        return self.feed.length(self.start)

    @override
    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.batch_sampler.set_epoch(epoch)

    @override
    def serve(self, present: Present[T], whole_steps: bool) -> Generator[T, None, None]:
        runner, this = self.batch_sampler.runner, self._pass_from(self._start(self.feed))
        if runner.restored or self.batch_sampler.batch_sampler.runner.restored:
            raise RuntimeError(
                "state was loaded into the batch sampler, where it has no effect; load it into the "
                "framework's wrapper, or resume from the framework's checkpoint"
            )
        if not self._running:
            runner.passes.forget_peeks()
        batches = this.serve()

        def follow(loop: Loop, loaded: list[Loaded], on_last: Callable[[], None]) -> T | None:
            this.asked += len(list(zip(loaded, batches, strict=False)))
            self._show(this)
            return present(loop, loaded, on_last)

        try:
            yield from super().serve(follow, whole_steps)
        finally:
            runner.passes.close(this)

    @override
    def _reset(self, origin: Any) -> None:
        super()._reset(origin)
        if origin and origin.position:
            self._show(self._pass_from(origin))
        elif origin:
            self.batch_sampler.set_epoch(origin.epoch + origin.finished)

    def _pass_from(self, place: Any) -> Pass:
        assert isinstance(self.feed, BatchFeed)
        return self.feed.pass_from(place)

    def _show(self, this: Pass) -> None:
        if self.batch_sampler.runner.source.epoch != this.epoch:
            self.batch_sampler.set_epoch(this.epoch)
        self.batch_sampler.runner.follow(this)


def _feed(
    dataset: Any, sampler: DistributedBatchSampler, replan: bool, timeout: float, world: World
) -> BatchFeed:
    runner = sampler.runner
    items = Items(DatasetReader(dataset), runner.source, runner.planner)
    return BatchFeed(items, world, timeout, runner.share, replan, runner.fixed_grid)
