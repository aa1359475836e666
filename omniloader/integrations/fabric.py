"""omniloader's batch samplers and streams under Lightning Fabric, through its public interface."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader
from typing_extensions import override

from omniloader.integrations._feeds import Feed, SamplerFeed, feed_of
from omniloader.integrations._loader import check_loader
from omniloader.integrations._looping import LoopLoader
from omniloader.integrations._ranks import Ranks
from omniloader.streaming.loader import StreamLoader

__all__ = ["FabricLoader"]


class FabricLoader(LoopLoader):
    """Use this in place of `fabric.setup_dataloaders(loader)`.

    It shards the batches among the data-parallel ranks and puts them on the device. To resume,
    put it in the state that you give to `fabric.save` and `fabric.load`. Each pass is the next
    epoch, unless you call `set_epoch`. A peek with `next(iter(loader))` is not a pass.

    Args:
        loader: A DataLoader over one of omniloader's batch samplers, or a `StreamLoader`. If you
            have sharded it yourself, it is used as it is.
        fabric: The `Fabric` of this process, after `launch`.
        replan: Accept a mid-epoch checkpoint that has another batch size, budget or policy.

    Attributes:
        dataset: The DataLoader's dataset.
    """

    def __init__(
        self, loader: DataLoader[Any] | StreamLoader, fabric: Any, *, replan: bool = False
    ) -> None:
        check_loader(loader, replan)
        # Fabric checks that it was launched, and shows how seed_everything wants workers seeded.
        empty: Any = []
        seeding = fabric.setup_dataloaders(DataLoader(empty), use_distributed_sampler=False)
        feed = feed_of(loader, Ranks.of_strategy(fabric.strategy), replan)
        if isinstance(feed, SamplerFeed):
            feed.loader.worker_init_fn = feed.loader.worker_init_fn or seeding.worker_init_fn
        super().__init__(feed)
        self._fabric = fabric

    @override
    def _on_device(self, feed: Feed) -> Iterator[Any]:
        return map(self._fabric.to_device, feed)
