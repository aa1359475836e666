"""omniloader under Lightning Fabric."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from omniloader.integrations._ranks import Given, Ranks, on_ranks
from omniloader.integrations._wrapper import LoopWrapper, for_deepspeed
from omniloader.loading.steps import MeanOver, Step

__all__ = ["FabricLoader"]


class FabricLoader(LoopWrapper):
    """Use this in place of `fabric.setup_dataloaders(loader)`, and loop over it as over a `Loader`.

    It shares the batches among the data-parallel ranks and puts them on the device. To resume,
    put it in the state that you give to `fabric.save` and `fabric.load`.

    Args:
        loader: A `Loader`, a `StreamLoader`, or a DataLoader over one of omniloader's batch
            samplers. If you have chosen its ranks yourself, it keeps them.
        fabric: The `Fabric` of this process, after `launch`.
        replan: Let a batch sampler resume mid-epoch with another batch size, budget or policy.
        data_changed: Let a stream resume although sources or shards were added or removed.
    """

    def __init__(
        self, loader: Given, fabric: Any, *, replan: bool = False, data_changed: bool = False
    ) -> None:
        empty: Any = []
        # Fabric refuses this before `launch`, when it does not know its ranks yet.
        fabric.setup_dataloaders(DataLoader(empty), use_distributed_sampler=False)
        self._strategy = fabric.strategy
        ranked = on_ranks(loader, Ranks.of_strategy(fabric.strategy), replan)
        super().__init__(ranked, fabric.to_device, data_changed)

    def steps(self, mean_over: MeanOver, model: Any = None) -> Iterator[Step]:
        """Loop over optimizer steps, as `Loader.steps` does. `model` is from `fabric.setup`."""
        engine = getattr(self._strategy, "model", None)  # only DeepSpeed's strategy has one
        inner = getattr(model, "_forward_module", model)
        return (for_deepspeed(step, engine) for step in self._steps(mean_over, inner))
