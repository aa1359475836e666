"""omniloader under an `Accelerator`."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import send_to_device
from typing_extensions import override

from omniloader._run.loader import cursor_of
from omniloader.integrations._ranks import Given, Ranks, on_ranks
from omniloader.integrations._wrapper import LoopWrapper, check_no_accumulation
from omniloader.loading.steps import MeanOver, Step, synced_by

__all__ = ["AccelerateLoader"]

T = TypeVar("T")

_MICRO_BATCH_SIZE = "train_micro_batch_size_per_gpu"


class AccelerateLoader(LoopWrapper):
    """Use this in place of `accelerator.prepare(loader)`, and loop over it as over a `Loader`.

    It shares the batches among the data-parallel ranks, puts them on the device, ends gradient
    accumulation with the epoch, and is part of `save_state` and `load_state`. Under DeepSpeed,
    make it before you prepare the model.

    Args:
        loader: A `Loader`, a `StreamLoader`, or a DataLoader over one of omniloader's batch
            samplers. If you have chosen its ranks yourself, it keeps them.
        accelerator: The accelerator of this process.
        replan: Let a batch sampler resume mid-epoch with another batch size, budget or policy.
        data_changed: Let a stream resume although sources or shards were added or removed.
    """

    def __init__(
        self,
        loader: Given,
        accelerator: Accelerator,
        *,
        replan: bool = False,
        data_changed: bool = False,
    ) -> None:
        ranked = on_ranks(loader, Ranks.of_accelerator(accelerator), replan)
        super().__init__(ranked, self._place, data_changed)
        self._accelerator = accelerator
        accelerator.register_for_checkpointing(self)
        deepspeed = accelerator.state.deepspeed_plugin
        if deepspeed and deepspeed.is_auto(_MICRO_BATCH_SIZE):
            # Accelerate would ask a DataLoader for it. DeepSpeed only reports throughput by it.
            deepspeed.deepspeed_config[_MICRO_BATCH_SIZE] = 1

    def steps(self, mean_over: MeanOver, model: Any = None) -> Iterator[Step]:
        """Loop over optimizer steps, as `Loader.steps` does. Leave out `accelerator.accumulate`."""
        check_no_accumulation(self._accelerator.gradient_accumulation_steps)
        # Under DeepSpeed, `accelerator.backward` takes the optimizer's step if this is set.
        set_sync = partial(setattr, self._accelerator, "sync_gradients")
        steps = self._steps(mean_over, model)
        return self._tracked(synced_by(step, self._accelerator, set_sync) for step in steps)

    @override
    def with_indices(self) -> Iterator[tuple[list[Any], Any]]:
        return self._tracked(super().with_indices())

    def _place(self, batch: Any) -> Any:
        accelerator = self._accelerator
        if not accelerator.device_placement:
            return batch
        return send_to_device(batch, accelerator.device, accelerator.non_blocking)

    def _tracked(self, items: Iterator[T]) -> Iterator[T]:
        """Tell Accelerate of the epoch's last item, with which gradient accumulation ends."""
        progress = _Progress(self._accelerator)
        progress.begin()
        try:
            for item in items:
                progress.end_of_dataloader = cursor_of(self._loader).reached.finished
                yield item
        finally:
            progress.end()


class _Progress(DataLoaderStateMixin):  # type: ignore[misc]
    def __init__(self, accelerator: Accelerator) -> None:
        self.gradient_state = accelerator.gradient_state
