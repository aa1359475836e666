"""The one name that replaces `DataLoader`."""

import operator
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
from typing_extensions import override

from omniloader._core.policies import Policy
from omniloader._indexed.building import indexed_feed
from omniloader._indexed.items import DatasetReader
from omniloader._run.loader import BaseLoader, Built, cursor_of, server_of
from omniloader._run.settings import Settings, one_policy
from omniloader._samples import as_dataset
from omniloader.collate.default import default_collator
from omniloader.loading._measuring import RULES, Measured, is_indexed, measure_all
from omniloader.loading.mapping import map_data
from omniloader.loading.steps import MeanOver, Step, loop_steps
from omniloader.streaming._feed import stream_feed


class Loader(BaseLoader):
    """Batch a dataset or a stream with little padding, on any number of ranks, and resume exactly.

    Each loop over the loader is the next epoch, and serves every sample once over all ranks. A
    sample that is `None` is left out. Random augmentation is seeded for each batch, so it does not
    depend on the workers or on a resume.

    Args:
        data: Indexed data: a list, a dataset, or a mapping of columns such as a tokenizer's output.
            Or a stream: `Shards`, a `Mix`, or anything else that can be iterated again.
        policy: Which samples share a batch: `Budget`, `Packs`, `Buckets` or a `Policy` of your own.
        length: The key of a sample's sequence or length, a function of a sample, or for indexed
            data an array. By default it is `input_ids`, or else the sample's only sequence.
        batch_size: Short for the policy `Buckets(batch_size)`.
        shuffle: Whether each epoch has a new random order.
        seed: The seed of the order and of augmentation. It must be the same on every rank.
        sampler: Yields the indices of an epoch for all ranks, as an `OmniSampler` does.
        step_size: Make each optimizer step of the next so many samples, over all ranks. The policy
            then only cuts a step into micro-batches. Loop with `steps`.
        step_tokens: The same, with as many samples as have at most so many tokens.
        grid_size: Otherwise, the number of batches in a step over all ranks. Steps are the same on
            any number of ranks that divides it. By default there is one for each rank.
        window: How many samples are planned at once: by default a whole epoch of indexed data, or
            10,000 of a stream, and fewer if `grid_size` is above 4. One that covers the data
            sorts all of it, which pads the least.
        group_by: A key, a function or an array. All samples in a batch have the same value.
        same_group: Give all batches of a step the same `group_by` value too.
        together: Likewise. Samples with the same value share a batch, side by side.
        apart: Likewise. Samples with the same value never share a batch.
        load: A function that makes a sample ready for the collator, such as by decoding its audio.
        collate_fn: Makes a batch of a list of samples. By default, one that fits the policy.
        pad_id: The token that the default collator pads `input_ids` with.
        causal: Whether the model predicts next tokens. Missing labels are then the tokens. Packs
            need it to be `True` or `False`.
        device: Where to move every batch, without blocking. For CUDA it turns on `pin_memory`.
        num_workers: The number of processes that measure, load and collate.
        num_readers: The number of processes that read a stream's shards.
        num_replicas: The number of data-parallel ranks. By default it is the size of `group`.
        rank: This process's rank among them. By default it is its rank in `group`.
        group: The data-parallel process group. By default it is all processes.
        tail: What to do with an epoch's incomplete last step. `"split"` serves it on all ranks,
            `"drop"` leaves it out, and `"uneven"` gives some ranks fewer batches.
        presharded: The stream yields only this rank's samples.
        **dataloader_kwargs: Passed to torch's DataLoader, as `pin_memory` is. `timeout` also limits
            the wait for other ranks.

    Attributes:
        dataset: The `data`, as a DataLoader names it.

    Examples:
        >>> from omniloader import Budget
        >>> loader = Loader([[5, 6, 7], [1], [8, 9], [2, 3, 4]], Budget(6), pad_id=0, shuffle=False)
        >>> [batch["input_ids"].tolist() for batch in loader]
        [[[1, 0], [8, 9]], [[5, 6, 7], [2, 3, 4]]]
    """

    _measured: tuple[list[Any], Measured] | None = None

    def __init__(
        self,
        data: Any,
        policy: Policy | None = None,
        length: Any = None,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        sampler: Any = None,
        step_size: int | None = None,
        step_tokens: float | None = None,
        grid_size: int | None = None,
        window: int | None = None,
        group_by: Any = None,
        same_group: bool = False,
        together: Any = None,
        apart: Any = None,
        load: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pad_id: int | None = None,
        causal: bool | None = None,
        device: torch.device | str | int | None = None,
        num_workers: int = 0,
        num_readers: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        tail: Literal["split", "drop", "uneven"] = "split",
        presharded: bool = False,
        **dataloader_kwargs: Any,
    ) -> None:
        settings = Settings(
            data,
            one_policy(policy, batch_size),
            length,
            shuffle=shuffle,
            seed=seed,
            sampler=sampler,
            step_size=step_size,
            step_tokens=step_tokens,
            grid_size=grid_size,
            window=window,
            group_by=group_by,
            same_group=same_group,
            together=together,
            apart=apart,
            load=load,
            collate_fn=collate_fn,
            pad_id=pad_id,
            causal=causal,
            device=device,
            num_workers=num_workers,
            num_readers=num_readers,
            num_replicas=num_replicas,
            rank=rank,
            group=group,
            tail=tail,
            presharded=presharded,
            options=dataloader_kwargs,
        )
        super().__init__(settings)

    def __len__(self) -> int:
        """Return this rank's batches in the whole epoch, or with a step size, the epoch's steps."""
        cursor = cursor_of(self)
        return cursor.feed.length(cursor.start)

    def steps(self, mean_over: MeanOver, model: Any = None) -> Iterator[Step]:
        """Loop over the optimizer steps of the next epoch. Every rank must do so.

        Args:
            mean_over: What a batch's loss is a mean over: `"samples"`, `"labels"` (those that are
                not -100), `"next_tokens"` (the same without each row's first, as in a causal
                language model), or a function that counts those things in a batch.
            model: The model. Under DDP, its gradients are then synchronised once a step. A
                transformers model that gets packs is checked to keep their samples apart.

        Examples:
            >>> from omniloader import Budget
            >>> loader = Loader([[1] * n for n in (2, 9, 2, 2)], Budget(9), step_size=4, pad_id=0)
            >>> for step in loader.steps(mean_over="samples"):
            ...     print(sorted((batch["input_ids"].shape[1], weight) for batch, weight in step))
            [(2, 0.75), (9, 0.25)]
        """
        return loop_steps(self, mean_over, model)

    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        to: str | os.PathLike[str] | None = None,
        per_token: bool | Collection[Any] = False,
        verify: bool = True,
    ) -> Any:
        """Return a list of `fn`'s output for each sample, in the data's order, on every rank.

        It runs without gradients, with the least padding, and makes the batches smaller if `fn`
        runs out of memory. A sample that is left out gets `None`. All ranks call `fn` equally
        often, if need be on a copy of another's batch, so keep no totals in it. It takes all
        samples, with a warning if there is a `sampler`, and moves neither the epoch nor the place.
        A `Mix` needs `total_tokens`, and gives the samples that it draws on one rank, unshuffled.

        Args:
            fn: Takes a batch, and returns a tensor, array or list with a row for each sample, or a
                dict or tuple of those.
            to: A folder or URL to write Parquet to, in place of the list. Each file is a part of
                `window` samples, and another run writes those that are missing. Each rank then
                works alone, and needs the whole model.
            per_token: Cut all outputs, or those under these keys, to each sample's tokens. They
                are `[rows, tokens, ...]`, as the batch's mask or pack is.
            verify: Compute a few finished samples again, and refuse a folder where they differ.

        Examples:
            >>> loader = Loader([[5, 6, 7], [1], [8, 9]], batch_size=2, pad_id=0)
            >>> loader.map(lambda batch: batch["input_ids"].sum(dim=1).tolist())
            [18, 1, 17]
        """
        return map_data(server_of(self), fn, to, per_token, verify)

    @override
    def _build(self, settings: Settings) -> Built:
        _collator(settings, None)  # refuses bad arguments before any measuring
        if not is_indexed(settings.data):
            self.dataset = settings.data
            key = None if callable(settings.length) else settings.length
            return stream_feed(settings), _collator(settings, key)
        settings.refuse(("num_readers", "presharded"), "on indexed data")
        self.dataset = as_dataset(settings.data)
        lengths, key, keys, withheld = self._measure(settings)
        feed_of = indexed_feed(settings, DatasetReader(self.dataset, withheld), lengths, keys)
        return feed_of, _collator(settings, key)

    def _measure(self, settings: Settings) -> Measured:
        """Measure the data, unless `replace` has changed nothing that decides the result."""
        inputs = [getattr(settings, name) for name in ("data", "length", *RULES)]
        if not (self._measured and all(map(operator.is_, inputs, self._measured[0]))):
            self._measured = inputs, measure_all(self.dataset, settings)
        return self._measured[1]


def _collator(settings: Settings, key: Any) -> Callable[[list[Any]], Any]:
    own = settings.collate_fn
    return own or default_collator(settings.policy, settings.pad_id, settings.causal, key)
