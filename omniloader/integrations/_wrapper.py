"""What the wrappers for Lightning, Fabric and Accelerate share."""

from collections.abc import Callable, Iterator
from typing import Any

from omniloader._run.feed import Feed
from omniloader._run.loader import BaseLoader, cursor_of
from omniloader._run.ranks import gather_from_ranks
from omniloader._state.wrappers import Entry, state_in, stream_entry
from omniloader.loading import Loader
from omniloader.loading.steps import MeanOver, Step, loop_steps, synced_by


def entry_of(feed: Feed, state: dict[str, Any]) -> dict[str, Any]:
    """Return what a framework's checkpoint holds of one of the feed's states."""
    if feed.size is not None:
        return state
    # Ranks that run dry apart have states of their own, and frameworks keep only the first rank's.
    return stream_entry(gather_from_ranks(state, feed.world.num_replicas if feed.uneven else 1))


class LoopWrapper:
    """For frameworks that leave the loop to the user. It is no `DataLoader`, which they shard.

    Attributes:
        batch_sampler: This rank's part of a DataLoader's batch sampler, or else `None`.
    """

    def __init__(
        self, loader: BaseLoader, to_device: Callable[[Any], Any], data_changed: bool
    ) -> None:
        self._loader, self._to_device, self._data_changed = loader, to_device, data_changed
        self.batch_sampler = getattr(loader, "batch_sampler", None)
        self.dataset = getattr(loader, "dataset", None)

    @property
    def counts(self) -> dict[Any, dict[str, float]]:
        """What this rank has served. Read it here, as the wrapper may use a copy of your loader."""
        return self._loader.counts

    @property
    def epoch(self) -> int:
        """The running epoch, or else the next one. After loading a checkpoint, loop from here."""
        return self._loader.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop."""
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        """Return this rank's batches in the whole epoch, or with a step size, the epoch's steps."""
        cursor = cursor_of(self._loader)
        return cursor.feed.length(cursor.start)

    def __iter__(self) -> Iterator[Any]:
        return (batch for _, batch in self.with_indices())

    def with_indices(self) -> Iterator[tuple[list[Any], Any]]:
        """Loop over `(indices, batch)`, as `Loader.with_indices` does."""
        pairs = self._loader.with_indices()
        return ((indices, self._to_device(batch)) for indices, batch in pairs)

    def map(self, fn: Callable[[Any], Any], **options: Any) -> Any:
        """Return `fn`'s output for each sample in the dataset's order, as `Loader.map` does."""
        if not isinstance(loader := self._loader, Loader):
            raise TypeError("map needs a Loader; or use loader.batch_sampler.restore_order")
        return loader.map(lambda batch: fn(self._to_device(batch)), **options)

    def skip(self, steps: int) -> None:
        """Pass over the next `steps` steps without loading them. Call it on every process."""
        self._loader.skip(steps)

    def state_dict(self) -> dict[str, Any]:
        """Return the whole job's place after the last batch that the loop took."""
        return entry_of(cursor_of(self._loader).feed, self._loader.state_dict())

    def load_state_dict(self, state: Entry) -> None:
        """Make the next loop the rest of the saved epoch, on any number of ranks."""
        self._loader.load_state_dict(state_in(state), data_changed=self._data_changed)

    def _steps(self, mean_over: MeanOver, model: Any) -> Iterator[Step]:
        return (step.map(self._to_device) for step in loop_steps(self._loader, mean_over, model))


def for_deepspeed(step: Step, model: Any) -> Step:
    """Return a step that tells `model`, if it is a DeepSpeed engine, which micro-batch is last."""
    if not hasattr(model, "set_gradient_accumulation_boundary"):
        return step
    check_no_accumulation(model.gradient_accumulation_steps())
    return synced_by(step, model, model.set_gradient_accumulation_boundary)


def check_no_accumulation(count: int) -> None:
    if count != 1:
        raise ValueError(
            f"gradient_accumulation_steps is {count}, so the framework would divide each loss "
            "again; leave it at 1, and set the size of a step with the loader's step_size"
        )
