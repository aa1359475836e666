"""omniloader's batch samplers and streams under an `Accelerator`, through its public interface."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from omniloader.integrations._feeds import Feed, feed_of
from omniloader.integrations._loader import check_loader
from omniloader.integrations._looping import LoopLoader
from omniloader.integrations._ranks import Ranks
from omniloader.streaming.loader import StreamLoader

__all__ = ["AccelerateLoader"]


class AccelerateLoader(LoopLoader):
    """Use this in place of `accelerator.prepare(loader)`.

    It shards the batches among the data-parallel ranks, puts them on the device, ends gradient
    accumulation with the epoch, and is part of `save_state` and `load_state`. Each pass is the
    next epoch, unless you call `set_epoch`. A peek with `next(iter(loader))` is not a pass.

    Args:
        loader: A DataLoader over one of omniloader's batch samplers, or a `StreamLoader`. If you
            have sharded it yourself, it is used as it is.
        accelerator: The accelerator of this process.
        replan: Accept a mid-epoch checkpoint that has another batch size, budget or policy.

    Attributes:
        dataset: The DataLoader's dataset.
    """

    def __init__(
        self,
        loader: DataLoader[Any] | StreamLoader,
        accelerator: Accelerator,
        *,
        replan: bool = False,
    ) -> None:
        check_loader(loader, replan)
        super().__init__(feed_of(loader, Ranks.of_accelerator(accelerator), replan))
        # Told of one process, Accelerate does all that it does for a loader except shard it.
        self._prepared = prepare_data_loader(
            # With its own generator, this DataLoader draws nothing from torch's global one.
            DataLoader(_Batches(self._feed), None, collate_fn=_as_is, generator=torch.Generator()),
            accelerator.device,
            num_processes=1,
            process_index=0,
            put_on_device=accelerator.device_placement,
            dispatch_batches=False,
            non_blocking=accelerator.non_blocking,
        )
        accelerator.register_for_checkpointing(self)

    @override
    def _on_device(self, feed: Feed) -> Iterator[Any]:
        return iter(self._prepared)


class _Batches(IterableDataset[Any]):
    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    @override
    def __iter__(self) -> Iterator[Any]:
        return iter(self._feed)


def _as_is(batch: Any) -> Any:
    return batch
