"""The loader for streams."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from typing_extensions import Self, override

from omniloader._core.policies import Policy
from omniloader._run.loader import BaseLoader, Built
from omniloader._run.settings import Settings
from omniloader._samples import Key
from omniloader.streaming._feed import stream_feed

__all__ = ["StreamLoader"]

_COUNTS = ("samples", "tokens", "skipped")


class StreamLoader(BaseLoader):
    """Batch a stream of unknown lengths on any number of ranks, and resume it exactly.

    The loader reads `window` samples, shuffles them, lets the policy cut them, and serves the
    batches in shuffled order while it reads the next window. Each loop over the loader is the
    next epoch, and serves every sample once. `num_workers` and `num_readers` change no batch.
    `Loader` serves the same batches, and adds a default collator and `steps`.

    Args:
        source: `Shards`, a `Mix`, a Hugging Face `IterableDataset`, or anything else that can be
            iterated again.
        policy: How samples are batched: `Buckets`, `Budget`, `Packs` or a `Policy` of your own.
        length: The key of a sample's sequence, or of its length. Or a function of a sample that
            returns its length: a number, or one for each field. By default it is `input_ids`, or
            else the sample's only sequence.
        window: The number of samples that are batched together. A lane holds about two windows.
        shuffle: Shuffle the shards, each window's samples, and its batches.
        seed: The seed of those orders. It must be the same on every rank.
        load: A function that makes a sample ready for `collate_fn`, such as decoding its audio.
        collate_fn: Makes a batch from a list of samples. Without it, the list is the batch.
        num_workers: The number of processes that run `load` and `collate_fn`.
        num_readers: The number of processes that read and measure samples. Each open shard is read
            by one, so no more start than the sources' `interleave` adds up to.
        num_replicas: The number of data-parallel ranks. By default it is the size of `group`.
        rank: This process's rank among them. By default it is its rank in `group`.
        group: The data-parallel process group. By default it is all processes.
        tail: What happens when one lane runs out of data before the others. With `"split"` the
            others give it batches, and with `"drop"` all stop. With `"uneven"` each rank goes on
            alone, and its state is its own.
        presharded: The source yields only this rank's samples.
        group_by: A key or a function of a sample. Only samples with equal values share a batch.
        same_group: Give all batches of a step one `group_by` value.
        grid_size: The number of lanes, each with its own shards and windows. A step is one batch
            of each, the same on any number of ranks that divides it. By default each rank has one.
        **dataloader_kwargs: Passed to torch's DataLoader. `multiprocessing_context` also starts
            the readers, and `timeout` also limits the wait for a stalled `read` or rank.

    Examples:
        >>> from omniloader import Packs
        >>> documents = [{"ids": [1, 2, 3, 4, 5, 6]}, {"ids": [7, 8]}]
        >>> for pack in StreamLoader(documents, Packs(4, oversize="split"), "ids", shuffle=False):
        ...     print(sorted(piece["ids"] for piece in pack))
        [[1, 2, 3, 4]]
        [[5, 6], [7, 8]]
    """

    def __init__(
        self,
        source: Any,
        policy: Policy,
        length: Key | None = None,
        *,
        window: int = 10_000,
        shuffle: bool = True,
        seed: int = 0,
        load: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        num_readers: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        tail: str = "split",
        presharded: bool = False,
        group_by: Key | None = None,
        same_group: bool = False,
        grid_size: int | None = None,
        **dataloader_kwargs: Any,
    ) -> None:
        settings = Settings(
            source,
            policy,
            length,
            shuffle=shuffle,
            seed=seed,
            window=window,
            load=load,
            collate_fn=collate_fn,
            num_workers=num_workers,
            num_readers=num_readers,
            num_replicas=num_replicas,
            rank=rank,
            group=group,
            tail=tail,
            presharded=presharded,
            group_by=group_by,
            same_group=same_group,
            grid_size=grid_size,
            options=dataloader_kwargs,
        )
        super().__init__(settings)

    @override
    def _build(self, settings: Settings) -> Built:
        return stream_feed(settings), settings.collate_fn

    @property
    @override
    def arguments(self) -> dict[str, Any]:
        given = self._settings.arguments | {"source": self._settings.data}
        names = [*inspect.signature(StreamLoader).parameters, *self._settings.options]
        return {name: given[name] for name in names if name in given}

    @override
    def replace(self, **changes: Any) -> Self:
        if "source" in changes:
            changes["data"] = changes.pop("source")
        return super().replace(**changes)

    @property
    @override
    def counts(self) -> dict[Any, dict[str, float]]:
        """The `samples` and `tokens` that this rank has served, and the tokens `skipped`.

        The keys are the names or indices of a `Mix`'s sources, or 0 for a single source. The
        counts add up over epochs and resumes. `unreadable` is added once a sample was `None`.
        """
        return {
            source: {
                name: row[name] for name in _COUNTS + ("unreadable",) * bool(row["unreadable"])
            }
            for source, row in super().counts.items()
        }
