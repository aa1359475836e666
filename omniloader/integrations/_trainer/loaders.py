"""The loader that the Trainer gets."""

from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainingArguments

from omniloader._run.indexed import IndexedFeed
from omniloader._run.loop import FeedLoader


def has_steps(loader: FeedLoader) -> bool:
    """Say whether `loader` makes the optimizer steps, or else only their batches."""
    return any(map(loader.arguments.get, ("step_size", "step_tokens")))


class TrainerLoader:
    """This rank's batches. Only the training loop's pass moves the place that is saved.

    Attributes:
        loader: The loader that training or evaluation reads.
        given_sampler: The user's batch sampler, if there is one.
        first_epoch: The epoch that the Trainer's epoch 0 stands for. A resume moves it.
        due: Makes the next pass, if that is the training loop's and not somebody's peek.
    """

    def __init__(
        self,
        loader: FeedLoader,
        aside: Callable[[], FeedLoader],
        dataset: Any,
        args: TrainingArguments,
        given_sampler: Any = None,
    ) -> None:
        self.loader, self._aside, self.args = loader, aside, args
        self.given_sampler, self.dataset = given_sampler, loader.arguments.get("data", dataset)
        self.is_indexed = isinstance(loader.feed, IndexedFeed)
        self.has_steps = has_steps(loader)
        self.first_epoch = self.epoch = loader.epoch
        self.due: Callable[[], Iterator[Any]] | None = None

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
        self.epoch = self.first_epoch + epoch
        self.loader.set_epoch(self.epoch)

    def __len__(self) -> int:
        # The Trainer divides by the accumulation to count its steps.
        return self.items * self.args.gradient_accumulation_steps // self.items_per_step

    def __iter__(self) -> Iterator[Any]:
        due, self.due = self.due, None
        if due:
            return due()
        aside = self._aside()
        aside.set_epoch(self.epoch)
        return iter(aside)
