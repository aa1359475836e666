"""omniloader's batch samplers under an `Accelerator`. Only its public interface is used."""

from collections.abc import Iterator, Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from typing_extensions import override

from omniloader.integrations._loader import (
    CountingLoader,
    check_loader,
    sharded,
    with_batch_sampler,
)

__all__ = ["AccelerateLoader"]


class AccelerateLoader(CountingLoader):
    """What to use in place of `accelerator.prepare(loader)`.

    It shards once, puts batches on the device, ends gradient accumulation with the epoch, and is
    part of `save_state` and `load_state`. Each pass is the next epoch, unless one is set.

    Args:
        loader: A DataLoader over one of omniloader's batch samplers. One that is a
            `DistributedBatchSampler` already is used as it is.
        accelerator: The accelerator of this process.

    Attributes:
        batch_sampler: This rank's batch sampler, for `restore_order` and `step_totals`.
        dataset: The loader's dataset.
    """

    def __init__(self, loader: DataLoader[Any], accelerator: Accelerator) -> None:
        check_loader(loader)
        self.dataset = loader.dataset
        self.batch_sampler = sharded(
            loader.batch_sampler, accelerator.num_processes, accelerator.process_index
        )
        # Told of one process, Accelerate does all that it does for a loader except shard it.
        self._prepared = prepare_data_loader(
            with_batch_sampler(loader, self.batch_sampler),
            accelerator.device,
            num_processes=1,
            process_index=0,
            put_on_device=accelerator.device_placement,
            non_blocking=accelerator.non_blocking,
        )
        self._served: int | None = None  # the epoch of a pass that nobody has moved on from
        accelerator.register_for_checkpointing(self)

    @property
    def epoch(self) -> int:
        """The running epoch, else the coming one. After `load_state`, loop from here."""
        epoch = self.batch_sampler.epoch
        return epoch + 1 if epoch == self._served else epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self.batch_sampler.set_epoch(epoch)
        self._served = None

    @override
    def __len__(self) -> int:
        if self._served is not None:
            self.set_epoch(self.epoch)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        epoch, self._served = self.epoch, None
        self._prepared.set_epoch(epoch)  # or it would impose a count of its own
        try:
            yield from self._counted(self._prepared)
        finally:
            self._served = epoch

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._served = None
