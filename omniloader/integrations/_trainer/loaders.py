"""The loader that the Trainer gets, over a batch sampler or a stream."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from omniloader._core.seeding import epoch_seed
from omniloader._tensors import has_axis
from omniloader.integrations._feeds import Feed, SamplerFeed, StreamFeed
from omniloader.integrations._loader import with_batch_sampler
from omniloader.integrations._looping import FeedAttributes
from omniloader.integrations._ranks import Ranks
from omniloader.streaming import StreamLoader

Collate: TypeAlias = Callable[[list[Any]], Any]
Measured: TypeAlias = tuple[Any, list[int]]

_WORKER_OPTIONS = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
)


class Loader(FeedAttributes):
    """This rank's batches. Only the training loop's pass moves the place that is saved.

    Attributes:
        given: The user's batch sampler or stream, which may not be sharded.
        first_epoch: The epoch that the Trainer's epoch 0 stands for. A resume moves it.
        is_due: Whether the next pass is the training loop's, and not somebody's peek.
        multiple_of: What the collator rounds each sample up to within a pack.
    """

    dataset: Any = None
    is_due = False
    multiple_of = 1

    def __init__(self, feed: Feed, ranks: Ranks, args: TrainingArguments, given: Any) -> None:
        self.feed, self.ranks, self.args, self.given = feed, ranks, args, given
        self.first_epoch = self.epoch = 0
        if isinstance(feed, SamplerFeed):
            self.dataset = feed.loader.dataset

    @classmethod
    def of_sampler(
        cls, batch_sampler: Any, own: DataLoader[Any], ranks: Ranks, args: TrainingArguments
    ) -> "Loader":
        """Load the sampler's batches with the settings of the Trainer's `own` loader."""
        dataset: Any = own.dataset
        if not hasattr(dataset, "__len__"):
            raise TypeError(
                "a batch sampler needs a dataset that can be indexed; for an iterable one, use a "
                "StreamLoader"
            )
        if len(batch_sampler.lengths) != len(dataset):
            raise ValueError(
                f"the batch sampler has {len(batch_sampler.lengths)} lengths, "
                f"but the dataset has {len(dataset)} samples"
            )
        loader = with_batch_sampler(own, batch_sampler)
        # With the global generator, a resumed run would draw where an unbroken one does not.
        loader.generator, loader.in_order = torch.Generator(), True
        return cls(SamplerFeed(loader, batch_sampler, ranks), ranks, args, batch_sampler)

    @classmethod
    def of_stream(
        cls, stream: StreamLoader, collate: Collate, ranks: Ranks, args: TrainingArguments
    ) -> "Loader":
        """Load the stream's batches. It takes from the Trainer the settings that it lacks."""
        given = stream.arguments
        pin_memory = given.get("pin_memory", args.dataloader_pin_memory and args.n_gpu > 0)
        options = {"collate_fn": collate, "pin_memory": pin_memory}
        if args.dataloader_num_workers and not given["num_workers"]:
            for name in _WORKER_OPTIONS:
                options[name] = given.get(name) or getattr(args, f"dataloader_{name}", None)
        loader = cls(StreamFeed(stream.replace(**options), ranks), ranks, args, stream)
        loader.first_epoch = loader.epoch = loader.feed.epoch
        return loader

    @property
    def _feed(self) -> Feed:
        return self.feed

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.first_epoch + epoch
        self.feed.set_epoch(self.epoch)

    def __len__(self) -> int:
        return self.feed.length(self.epoch)

    def __iter__(self) -> Iterator[Any]:
        is_due, self.is_due = self.is_due, False
        return self._training_pass() if is_due else (batch for batch, _ in self.aside())

    def aside(self, batches: Iterable[list[int]] | None = None) -> Iterable[Measured]:
        """Return a pass that moves no place and waits for no other rank.

        Each batch comes with its samples' numbers of tokens, which a pack does not always tell.
        """
        if isinstance(self.feed, StreamFeed):
            given = self.stream.arguments
            given.update(collate_fn=_Measuring(given["collate_fn"]), tail="uneven")
            given["persistent_workers"] = False
            stream = StreamLoader(**given)  # replace() would take over a loaded state
            stream.set_epoch(self.epoch)
            return stream
        if batches is None:
            batches = self.batch_sampler.runner.this_pass().batches()
        loader = with_batch_sampler(self.feed.loader, batches)
        loader.collate_fn = _Measuring(loader.collate_fn)
        return loader

    def _training_pass(self) -> Iterator[Any]:
        feed = self.feed
        feed.set_epoch(self.epoch)  # the Trainer has just given the sampler its own count
        feed.tell_dataset(self.epoch)
        if self.ranks.num_replicas > 1 and self._is_uneven():
            raise ValueError(
                "the Trainer's processes wait for each other at every step, so training with "
                "tail='uneven' would hang; leave tail at its default"
            )
        if isinstance(feed, SamplerFeed):
            feed.loader.generator.manual_seed(epoch_seed(self.args.seed, self.epoch, "workers"))
        is_resumed, is_empty = feed.position > 0, True
        for batch in feed:
            is_empty = False
            yield batch
        if is_empty and is_resumed:  # the Trainer would take an empty epoch for the run's end
            self.first_epoch, self.epoch = self.first_epoch + 1, self.epoch + 1
            yield from self._training_pass()

    def _is_uneven(self) -> bool:
        if isinstance(self.feed, StreamFeed):
            return self.stream.arguments["tail"] == "uneven" and not self.feed.endless
        return (
            self.batch_sampler.runner.this_pass().remaining.count % self.batch_sampler.grid_size > 0
        )


@dataclass(frozen=True)
class _Measuring:
    collate: Collate

    def __call__(self, samples: list[Any]) -> Measured:
        loaded = (sample for sample in samples if sample is not None)
        tokens = (each.get("input_ids") if isinstance(each, Mapping) else None for each in loaded)
        lengths = [len(own) if has_axis(own) else 0 for own in tokens]  # type: ignore[arg-type]
        return self.collate(samples), lengths
