"""A loader for frameworks that leave the training loop to the user."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from omniloader.integrations._feeds import Feed, SamplerFeed, State, StreamFeed
from omniloader.sampling.distributed import DistributedBatchSampler
from omniloader.streaming.loader import StreamLoader

_MANY_PEEKS = 10


class FeedAttributes:
    """The attributes that show what a wrapper wraps."""

    @property
    def _feed(self) -> Feed:
        raise NotImplementedError

    @property
    def batch_sampler(self) -> DistributedBatchSampler:
        """This rank's batch sampler, for `restore_order` and `step_totals`. Streams have none."""
        if isinstance(feed := self._feed, SamplerFeed):
            return feed.batch_sampler
        raise AttributeError("a StreamLoader has no batch_sampler")

    @property
    def stream(self) -> StreamLoader:
        """This rank's `StreamLoader`, for its `counts`."""
        if isinstance(feed := self._feed, StreamFeed):
            return feed.stream
        raise AttributeError("a DataLoader has no stream")


@dataclass
class _Pass:
    epoch: int
    taken: int = 0
    is_open: bool = False
    is_peek: bool = False  # whether the loop has taken one batch, and done nothing with it so far


class LoopLoader(FeedAttributes):
    """Counts the epochs, and the batches that the loop has taken.

    It is no `DataLoader` on purpose, because frameworks rebuild and shard those.
    """

    def __init__(self, feed: Feed) -> None:
        self._own_feed = feed
        self._pass = _Pass(-1)
        self._served: int | None = None  # the epoch of an ended pass, until another is chosen
        self._peeks = 0
        if isinstance(feed, SamplerFeed):
            self.dataset = feed.loader.dataset

    @property
    def _feed(self) -> Feed:
        return self._own_feed

    @property
    def epoch(self) -> int:
        """The running epoch, or else the next one. After loading a checkpoint, loop from here."""
        epoch = self._feed.epoch
        return epoch + 1 if epoch == self._served and not self._feed.endless else epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        if epoch != self._pass.epoch:
            self._undo_peek()
        self._feed.set_epoch(epoch)
        self._served = None

    def __len__(self) -> int:
        """Return the number of this rank's batches in the whole of `epoch`."""
        return self._feed.length(self.epoch)

    def __iter__(self) -> Iterator[Any]:
        feed = self._feed
        self._undo_peek()
        if feed.endless:
            feed.rewind(self._pass.taken)  # the framework may have read ahead
        outer, this = (self._pass, feed.latest), _Pass(self.epoch, is_open=True)
        is_nested = self._pass.is_open
        self._pass, self._served = this, None
        feed.set_epoch(this.epoch)
        feed.tell_dataset(this.epoch)
        try:
            for batch in self._on_device(feed):
                this.taken += 1
                self._pass = this
                yield from _watched(batch, this) if this.taken == 1 else [batch]
        finally:
            this.is_open = False
            if self._pass is this and this.is_peek and is_nested:
                self._pass, feed.latest = outer
            elif self._pass is this:
                self._served = this.epoch
                self._undo_peek()

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that the loop took.

        With a `StreamLoader` it holds every rank's place, so every process must call it.
        """
        return self._feed.state_dict(self._pass.taken)

    def load_state_dict(self, state: State) -> None:
        """Make the next pass the rest of the saved epoch, on any number of ranks."""
        self._feed.load_state_dict(state)
        self._pass, self._served = _Pass(-1), None

    def _on_device(self, feed: Feed) -> Iterator[Any]:
        raise NotImplementedError

    def _undo_peek(self) -> None:
        if not self._pass.is_peek:
            return
        self._feed.rewind()
        self._pass, self._served, self._peeks = _Pass(-1), None, self._peeks + 1
        if self._peeks == _MANY_PEEKS:
            warnings.warn(
                f"the loader was left after its first batch {_MANY_PEEKS} times, and each time "
                "it went back to that batch; to move on, keep one iterator and call next() on it",
                stacklevel=3,
            )


def _watched(batch: Any, this: _Pass) -> Iterator[Any]:
    """Yield a pass's first batch. It is a peek until the loop takes another or trains on it."""
    this.is_peek = True
    with register_optimizer_step_post_hook(lambda *_: setattr(this, "is_peek", False)):
        yield batch
    this.is_peek = False
