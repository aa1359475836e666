"""The loader that the Trainer gets."""

from collections.abc import Callable, Iterator
from typing import Any

from omniloader._run.indexed import IndexedFeed
from omniloader._run.loop import FeedLoader
from omniloader.loading.steps import steps_of


def has_steps(loader: FeedLoader) -> bool:
    """Say whether `loader` makes the optimizer steps, or else only their batches."""
    return any(map(loader.arguments.get, ("step_size", "step_tokens")))


class TrainerLoader:
    """This rank's batches. Only the training loop's pass moves the place that is saved.

    Attributes:
        loader: The loader that training or evaluation reads.
        given_sampler: The user's batch sampler, if there is one.
        first_epoch: The epoch that the Trainer's epoch 0 stands for. A resume moves it.
        is_due: Whether the next pass is the training loop's and not somebody's peek.
    """

    def __init__(
        self,
        loader: FeedLoader,
        aside: Callable[[], FeedLoader],
        dataset: Any,
        trainer: Any,
        given_sampler: Any = None,
    ) -> None:
        self.loader, self._aside, self._trainer, self.args = loader, aside, trainer, trainer.args
        self.given_sampler, self.dataset = given_sampler, loader.arguments.get("data", dataset)
        self.is_indexed = isinstance(loader.feed, IndexedFeed)
        self.has_steps = has_steps(loader)
        self.first_epoch = self.epoch = loader.epoch
        self.is_due = False
        self._running: Any = None

    @property
    def stream(self) -> FeedLoader:
        """Another name for `loader`."""
        return self.loader

    @property
    def items_per_step(self) -> int:
        return 1 if self.has_steps else self.args.gradient_accumulation_steps

    @property
    def items(self) -> int:
        """The number of this rank's batches in the whole epoch, or of its steps."""
        return self.loader.feed.length(self.loader.start)

    def set_epoch(self, epoch: int) -> None:
        self.end_pass()  # older Trainers stop by their count, and leave it open
        self.epoch = self.first_epoch + epoch
        self.loader.set_epoch(self.epoch)

    def __len__(self) -> int:
        # The Trainer divides by the accumulation to count its steps.
        return self.items * self.args.gradient_accumulation_steps // self.items_per_step

    def __iter__(self) -> Iterator[Any]:
        is_due, self.is_due = self.is_due, False
        if is_due:
            return self._training_pass()
        aside = self._aside()
        aside.set_epoch(self.epoch)
        return iter(aside)

    def end_pass(self) -> None:
        if self._running:
            self._running.close()

    def _training_pass(self) -> Iterator[Any]:
        loader, count = self.loader, self._trainer.count_targets
        is_resumed, is_empty = loader.start.position > 0, True
        self._running = steps_of(loader, count, None) if self.has_steps else iter(loader)
        for item in self._running:
            is_empty = False
            yield item
        if is_empty and is_resumed:  # the Trainer would take an empty epoch for the run's end
            self.first_epoch += 1
            self.set_epoch(self.epoch + 1 - self.first_epoch)
            yield from self._training_pass()
