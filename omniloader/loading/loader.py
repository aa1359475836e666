"""The one name that replaces `DataLoader`."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch.distributed as dist
from typing_extensions import Self, override

from omniloader._core.policies import Buckets, Policy, limits_of
from omniloader._run.drawn import StepFeed
from omniloader._run.indexed import IndexedFeed
from omniloader._run.loop import FeedLoader
from omniloader._run.workers import Loaded, Workers
from omniloader._samples import as_dataset
from omniloader.collate.default import default_collator
from omniloader.loading._indexed import indexed_feed
from omniloader.loading._measuring import is_indexed, measure_all
from omniloader.loading.mapping import map_batches
from omniloader.loading.steps import MeanOver, Step, steps_of
from omniloader.streaming._feed import stream_feed

__all__ = ["Loader"]

_STREAM_WINDOW = 10_000


class Loader(FeedLoader):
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
            10,000 of a stream.
        group_by: A key, a function or an array. All samples in a batch have the same value.
        same_group: Give all batches of a step the same `group_by` value too.
        together: Likewise. Samples with the same value share a batch, side by side.
        apart: Likewise. Samples with the same value never share a batch.
        load: A function that makes a sample ready for the collator, such as by decoding its audio.
        collate_fn: Makes a batch of a list of samples. By default, one that fits the policy.
        pad_id: The token that the default collator pads `input_ids` with.
        causal: Whether the model predicts next tokens. Missing labels are then the tokens. Packs
            need it to be `True` or `False`.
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
        num_workers: int = 0,
        num_readers: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        tail: Literal["split", "drop", "uneven"] = "split",
        presharded: bool = False,
        **dataloader_kwargs: Any,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in _NOT_ARGUMENTS}
        policy = _one_policy(policy, batch_size)
        workers = Workers(load, collate_fn, num_workers, **dataloader_kwargs)
        if collate_fn is None:
            default_collator(policy, pad_id, causal)  # refuses bad arguments before any measuring
        else:
            _refuse(given, ("pad_id", "causal"), "with a collate_fn of your own")
        names = ("shuffle", "seed", "grid_size", "same_group", "tail")
        shared = {name: given[name] for name in names} | {"timeout": workers.timeout}
        self.dataset = as_dataset(data) if is_indexed(data) else data
        self._found: dict[str, Any] = {}  # what was measured, for `replace`
        if is_indexed(data):
            _refuse(given, ("num_readers", "presharded"), "on indexed data")
            dataset, rules = self.dataset, {name: given[name] for name in _RULES}
            measured, keys = measure_all(dataset, length, rules, workers)
            self._found, key = {"length": measured, **keys}, measured.key
            shared |= {name: given[name] for name in ("sampler", "window", *_STEP_SIZES)}
            feed_of = indexed_feed(dataset, policy, measured.lengths, **keys, **shared)
        else:
            _refuse(given, _STEP_SIZES, "on a stream; set the size of a step with grid_size")
            _refuse(given, ("sampler", "together", "apart"), "on a stream")
            shared |= {name: given[name] for name in ("group_by", "presharded", "num_readers")}
            shared["window"] = _STREAM_WINDOW if window is None else window
            feed_of = stream_feed(data, policy, length, context=workers.context, **shared)
            key = None if callable(length) else length
        workers.collate_fn = collate_fn or default_collator(policy, pad_id, causal, key)
        super().__init__(feed_of, workers, given | dataloader_kwargs)

    def __len__(self) -> int:
        """Return this rank's batches in the whole epoch, or with a step size, the epoch's steps."""
        return self.feed.length(self.start)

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
        return steps_of(self, mean_over, model)

    def map(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Return `fn`'s output for each sample, in the dataset's order, on every rank.

        It runs without gradients, the costliest batch first, and makes the batches smaller if `fn`
        runs out of memory. A sample that is left out gets `None`. The epoch and place do not move.

        Args:
            fn: Takes a batch, and returns a tensor, array or list with a row for each sample, or a
                dict or tuple of those.

        Examples:
            >>> loader = Loader([[5, 6, 7], [1], [8, 9]], batch_size=2, pad_id=0)
            >>> loader.map(lambda batch: batch["input_ids"].sum(dim=1).tolist())
            [18, 1, 17]
        """
        if not isinstance(feed := self.checked_feed(), IndexedFeed):
            raise TypeError("map needs indexed data; for a stream, loop over with_indices()")
        outputs, unreadable = map_batches(feed, self._workers, fn)
        self._count_unreadable(Counter(), unreadable)  # it warns, but map moves no count
        return outputs

    @override
    def replace(self, **changes: Any) -> Self:
        other = super().replace(**(({} if "data" in changes else self._found) | changes))
        other._arguments = self._arguments | changes  # so that other data is measured anew
        return other

    @override
    def _batches(self) -> Iterator[Loaded]:
        if isinstance(self.feed, StepFeed):
            raise TypeError(
                "with step_size or step_tokens, a batch is only part of an optimizer step; loop "
                "with `for step in loader.steps(mean_over=...)`, and then over the step"
            )
        return super()._batches()


_NOT_ARGUMENTS = ("self", "__class__", "dataloader_kwargs")
_RULES = ("group_by", "together", "apart")
_STEP_SIZES = ("step_size", "step_tokens")


def _one_policy(policy: Policy | None, batch_size: int | None) -> Policy:
    if (policy is None) == (batch_size is None):
        raise TypeError(
            "give either a policy, such as Budget(4096), or a batch_size; to limit a budget's "
            "samples too, use Budget(4096, max_batch_size=...)"
        )
    if isinstance(policy, int):
        raise TypeError(f"policy must be a Policy; did you mean batch_size={policy}?")
    policy = Buckets(batch_size) if policy is None else policy  # type: ignore[arg-type]
    limits_of(policy)
    return policy


def _refuse(given: dict[str, Any], names: tuple[str, ...], where: str) -> None:
    for name in names:
        if given[name] is not None and (name not in ("num_readers", "presharded") or given[name]):
            raise ValueError(f"{name} cannot be used {where}")
