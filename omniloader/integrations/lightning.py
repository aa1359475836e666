"""omniloader's batch samplers in a Lightning `Trainer`.

Two internals are used, because no public hook has them in time. `fit_loop.epoch_progress` is the
epoch: `set_epoch` arrives after Lightning has taken the length, and `current_epoch` is stale on
resuming. `fit_loop.epoch_loop.batch_progress` tells a batch in flight from one trained on, and is
reset in the one case where Lightning forgets to.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader
from typing_extensions import override

from omniloader.integrations._loader import (
    CountingLoader,
    check_loader,
    sharded,
    with_batch_sampler,
)
from omniloader.sampling.distributed import DistributedBatchSampler

__all__ = ["LightningLoader"]


class LightningLoader(CountingLoader):
    """A DataLoader that Lightning shards once, reshuffles each epoch and resumes exactly.

    Return it from a `*_dataloader` hook, or pass it to `fit`, `validate`, `test` or `predict`.

    Args:
        loader: A DataLoader over one of omniloader's batch samplers. One that is a
            `DistributedBatchSampler` already is used as it is.
        trainer: The trainer that will run it: `self.trainer` in a hook.

    Attributes:
        dataset: The loader's dataset.
    """

    def __init__(self, loader: DataLoader[Any], trainer: Trainer) -> None:
        check_loader(loader)
        self.dataset = loader.dataset
        # Lightning fills this in under seed_everything(workers=True).
        self.worker_init_fn: Callable[[int], None] | None = loader.worker_init_fn
        self._original = loader
        self._trainer: Any = trainer
        self._trains = False  # whether the last pass was one of training
        self._loaders: dict[tuple[int, int], Any] = {}

    @property
    def batch_sampler(self) -> DistributedBatchSampler:  # type: ignore[override]
        """This rank's batch sampler, for `restore_order` and `step_totals`."""
        return self._loader().batch_sampler

    @override
    def __len__(self) -> int:
        self._follow_trainer()
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning calls iter() before it has settled which epoch it resumes, so
        # the workers must not start until the first batch is wanted.
        self._trains = self._trainer.training
        self._follow_trainer()
        loader = self._loader()
        loader.worker_init_fn = self.worker_init_fn
        this, batches = self.batch_sampler.runner.coming_pass(), iter(loader)
        for batch in self._counted(batches):
            if this.start + self._taken == this.length:
                next(batches, None)  # Lightning never asks past the end, which stops the workers
            yield batch

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        fit_loop = self._trainer.fit_loop
        if state["epoch"] < fit_loop.epoch_progress.current.processed:
            # Resuming an epoch-end checkpoint under max_steps, Lightning keeps the old epoch's
            # batch count, and would end the new one after a single batch.
            fit_loop.epoch_loop.batch_progress.reset_on_run()

    @override
    def _consumed(self) -> int:
        batches = self._trainer.fit_loop.epoch_loop.batch_progress.current
        return max(0, self._taken - (batches.ready - batches.processed))

    def _follow_trainer(self) -> None:
        # An evaluation loader stays at epoch 0, and so at the length that Lightning has read.
        epoch = self._trainer.fit_loop.epoch_progress.current.processed
        self.batch_sampler.set_epoch(epoch if self._trainer.training or self._trains else 0)

    def _loader(self) -> Any:
        # Looked up late, and by rank: this object may be made before the processes are.
        place = self._trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        key = (place["num_replicas"], place["rank"])
        if key not in self._loaders:
            batch_sampler = sharded(self._original.batch_sampler, *key)
            self._loaders[key] = with_batch_sampler(self._original, batch_sampler)
        return self._loaders[key]
