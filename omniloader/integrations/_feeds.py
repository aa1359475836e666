"""One rank's batches, from a batch sampler or from a stream, behind one interface.

A feed knows no framework. It serves the epoch that it was last told, and saves the place after
any number of batches, because frameworks read ahead of their loops.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from torch.utils.data import DataLoader

from omniloader._run.place import Pass
from omniloader._run.ranks import gather_from_ranks, group_size
from omniloader._run.resuming import saved_form
from omniloader.integrations._loader import sharded, with_batch_sampler
from omniloader.integrations._ranks import Ranks
from omniloader.streaming.loader import StreamLoader

State: TypeAlias = Mapping[str, Any]


class SamplerFeed:
    """The batches of `loader`'s dataset that `batch_sampler` gives to this rank.

    Attributes:
        replan: Whether a state that was saved under other batching settings is accepted.
        latest: The latest pass, until another epoch or a state replaces it.
    """

    endless = False

    def __init__(
        self, loader: DataLoader[Any], batch_sampler: Any, ranks: Ranks, replan: bool = False
    ) -> None:
        self.batch_sampler = sharded(batch_sampler, ranks.num_replicas, ranks.rank)
        self.replan = replan
        ranks.check_agrees("batch sampler", self.batch_sampler.num_replicas)
        self.loader = with_batch_sampler(loader, self.batch_sampler)
        self.latest: Pass | None = None
        self._dataset_epoch: int | None = None

    @property
    def epoch(self) -> int:
        return self.batch_sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. A state that was loaded from that epoch still applies."""
        self.batch_sampler.set_epoch(epoch)
        if self.latest is not self.batch_sampler.runner.running:
            self.latest = None

    def tell_dataset(self, epoch: int) -> None:
        """Call the dataset's `set_epoch`, if it has one."""
        if set_epoch := getattr(self.loader.dataset, "set_epoch", None):
            set_epoch(epoch)
            if self.loader.persistent_workers and epoch != self._dataset_epoch:
                # Running workers have their own copies of the dataset, at the old epoch.
                self.loader = with_batch_sampler(self.loader, self.batch_sampler)
            self._dataset_epoch = epoch

    @property
    def position(self) -> int:
        """The number of the epoch's batches that were served before the next pass."""
        return self.batch_sampler.runner.coming_pass().start

    @property
    def left(self) -> int:
        """The number of batches in the next pass."""
        coming = self.batch_sampler.runner.coming_pass()
        return coming.length - coming.start

    @property
    def may_vary(self) -> bool:
        """Whether epochs of equally many samples can have different numbers of batches."""
        return not self.batch_sampler.runner.planner.has_known_count

    def length(self, epoch: int) -> int:
        """Return the number of batches in all of `epoch`, and move the sampler to that epoch."""
        if epoch != self.epoch:
            self.batch_sampler.set_epoch(epoch)
        # Not len(), which would hold every later epoch under a trainer to this count.
        return self.batch_sampler.runner.this_pass().length

    def __iter__(self) -> Iterator[Any]:
        this, passes = None, self.batch_sampler.runner.passes
        for batch in self.loader:
            self.latest = this = this or passes.last
            yield batch
        self.latest = this or passes.last

    def rewind(self, consumed: int = 0) -> None:
        """Make the next pass begin after the first `consumed` batches of the latest one."""
        if self.latest and (consumed or self.latest.start):
            self.load_state_dict(self.state_dict(consumed))
        elif self.latest:  # unlike loading a state, this leaves older iterators alive
            self.batch_sampler.set_epoch(self.latest.epoch)
            self.latest = None

    def state_dict(self, consumed: int) -> dict[str, Any]:
        """Return the place after `consumed` batches of the latest pass, or the next one's start."""
        # The pass is asked directly: an evaluation over the same stream may have moved its epoch.
        runner = self.batch_sampler.runner
        place = self.latest.place_after(consumed) if self.latest else runner.coming_pass().place
        return saved_form(place, runner.share).to_dict()

    def load_state_dict(self, state: State) -> None:
        self.batch_sampler.load_state_dict(state, replan=self.replan)
        self.latest = None


class StreamFeed:
    """The batches that a `StreamLoader` gives to this rank. Its state holds every rank's.

    Attributes:
        latest: The epoch of the latest pass, until another epoch or a state replaces it.
    """

    def __init__(self, stream: StreamLoader, ranks: Ranks) -> None:
        given = stream.arguments
        if given["group"] is not None:
            ranks.check_agrees("StreamLoader", given["group"].size())
        elif given["num_replicas"] is not None:
            ranks.check_agrees("StreamLoader", given["num_replicas"])
        elif ranks.num_replicas != max(group_size(), 1):
            size, rank, group = ranks.num_replicas, ranks.rank, ranks.group()
            stream = stream.replace(num_replicas=size, rank=rank, group=group)
        self.stream, self.endless = stream, stream.endless
        self._first = stream.state_dict() if stream.endless else None
        self.latest: int | None = None

    @property
    def epoch(self) -> int:
        epoch = self.stream.epoch  # the stream moves on by itself when a pass ends
        return epoch - 1 if epoch - 1 == self.latest else epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. A state that was loaded from that epoch still applies."""
        if epoch != self.latest and not self.endless:
            self.latest = None
        self.stream.set_epoch(epoch)

    def tell_dataset(self, epoch: int) -> None:
        """Do nothing: a stream's source must yield the same samples in every epoch."""

    @property
    def position(self) -> int:
        """The number of the epoch's batches that were served before the next pass."""
        return self.stream.state_dict()["step"]

    def length(self, epoch: int) -> int:
        raise TypeError("a StreamLoader has no len(): it does not know its batches in advance")

    def __iter__(self) -> Iterator[Any]:
        self.latest = self.stream.epoch
        yield from self.stream

    def restart(self) -> None:
        """Take an endless stream back to where it first stood."""
        if self._first:
            self.load_state_dict(self._first)

    def rewind(self, consumed: int = 0) -> None:
        """Make the next pass begin after the first `consumed` batches of the latest one."""
        if self.latest is not None:
            self.load_state_dict(self.stream.state_dict(consumed))

    def state_dict(self, consumed: int) -> dict[str, Any]:
        """Return all ranks' places after `consumed` batches. Every process must call it."""
        own = self.stream.state_dict(None if self.latest is None else consumed)
        # Keyed by rank, because processes that share a model have the same state.
        states = {each["rank"]: each for each in gather_from_ranks(own, own["num_replicas"])}
        finished = all(each["finished"] for each in states.values())
        # One string, so that a sharded checkpoint has the same keys on any number of ranks.
        return {
            "epoch": own["epoch"],
            "finished": finished,
            "ranks": json.dumps([*states.values()]),
        }

    def load_state_dict(self, state: State) -> None:
        self.stream.load_state_dict(json.loads(state["ranks"]) if "ranks" in state else state)
        self.latest = None


Feed: TypeAlias = SamplerFeed | StreamFeed


def feed_of(loader: DataLoader[Any] | StreamLoader, ranks: Ranks, replan: bool = False) -> Feed:
    """Return this rank's part of `loader`. One that the user has sharded is used as it is."""
    if isinstance(loader, StreamLoader):
        return StreamFeed(loader, ranks)
    return SamplerFeed(loader, loader.batch_sampler, ranks, replan)
