"""What sentence-transformers' trainers need. The library is not imported."""

import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed.nn
from torch import Tensor
from torch.nn.functional import pad

from omniloader._core.policies import Policy
from omniloader._run.ranks import gather_from_ranks
from omniloader.integrations._trainer.swapping import swapped, wrapped
from omniloader.loading import Loader
from omniloader.sampling import PlannedBatchSampler


class Hooked(NamedTuple):
    """A sampler that was made by the function in `args.batch_sampler`."""

    sampler: PlannedBatchSampler


def is_its_trainer(trainer: Any) -> bool:
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(trainer).mro())


def from_its_hook(trainer: Any, dataset: Any, training: bool) -> Hooked | None:
    """Return the sampler that the function in `args.batch_sampler` makes, if it is one of ours."""
    if not (is_its_trainer(trainer) and callable(trainer.args.batch_sampler)):
        return None
    if isinstance(dataset, Mapping) or not hasattr(dataset, "__len__"):
        return None
    args, labels = trainer.args, trainer.data_collator.valid_label_columns
    size = args.train_batch_size if training else args.eval_batch_size
    drop_last, generator = training and args.dataloader_drop_last, torch.Generator()
    made = trainer.get_batch_sampler(dataset, size, drop_last, labels, generator, args.seed)
    return Hooked(made) if isinstance(made, PlannedBatchSampler) else None


@contextmanager
def over_several_datasets(trainer: Any) -> Iterator[None]:
    """Let its sampler over several datasets take ours from the hook, one for each dataset."""

    def one(own: Any, dataset: Any, batch_size: int, drop_last: bool, **kwargs: Any) -> Any:
        sampler = own(dataset, batch_size, drop_last, **kwargs)
        if isinstance(sampler, PlannedBatchSampler):  # it demands both, and passes them on
            vars(sampler := copy.copy(sampler)).update(batch_size=batch_size, drop_last=drop_last)
        return sampler

    def all_of_them(own: Any, batch_samplers: list[Any], **kwargs: Any) -> Any:
        sampler = own(batch_samplers=batch_samplers, **kwargs)
        if any(isinstance(each, PlannedBatchSampler) for each in batch_samplers):
            sampler.batch_size = None  # or Accelerate would drop the steps with a smaller batch
            stack.enter_context(gathering(trainer))
        return sampler

    with ExitStack() as stack:
        if is_its_trainer(trainer):
            stack.enter_context(wrapped(trainer, get_batch_sampler=one))
            stack.enter_context(wrapped(trainer, get_multi_dataset_batch_sampler=all_of_them))
        yield


def with_its_rule(trainer: Any, batches: Any) -> Any:
    """Return `batches` with the rule that `args.batch_sampler` names, or refuse them."""
    if not is_its_trainer(trainer):
        return batches
    if isinstance(batches, Policy):
        raise TypeError(
            "a policy alone cannot measure texts, and its micro-batches would change in-batch "
            "negatives; pass a function from the dataset to a Loader with length="
        )
    rule = getattr(trainer.args.batch_sampler, "value", trainer.args.batch_sampler)
    if rule == "batch_sampler":
        return batches
    given = batches.arguments if isinstance(batches, Loader) else {"apart": True}
    if rule not in ("no_duplicates", "no_duplicates_hashed") or given["apart"] is not None:
        raise ValueError(
            f"omniloader makes the batches, so batch_sampler={rule!r} would have no effect; leave "
            "it out, and give the sampler or Loader apart=, together= or group_by= instead"
        )
    unread = {"dataset_name", *trainer.data_collator.valid_label_columns}
    return batches.replace(apart=_linked(given["data"], unread))


def _linked(rows: Any, unread: set[str]) -> list[int]:
    """Return a key for each row. Rows that share a text, even through other rows, share a key."""
    parents: list[int] = []
    first_with: dict[str, int] = {}

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for number, row in enumerate(rows):
        parents.append(number)
        for name in row.keys() - unread:
            parents[root(number)] = root(first_with.setdefault(str(row[name]), number))
    return list(map(root, range(len(parents))))


@contextmanager
def gathering(trainer: Any) -> Iterator[None]:
    """Let losses with `gather_across_devices` take batches whose sizes differ between ranks.

    They expect a rank's rows at `rank * batch_size`. So each is told that it is rank 0, and gets
    its own rows first.
    """
    losses = trainer.loss if is_its_trainer(trainer) and trainer.args.world_size > 1 else {}
    losses = torch.nn.ModuleList(losses.values() if isinstance(losses, dict) else [losses])
    with ExitStack() as stack:
        for loss in losses.modules():
            if not getattr(loss, "gather_across_devices", False):
                continue
            modules = (sys.modules[kind.__module__] for kind in type(loss).mro())
            module = next((each for each in modules if hasattr(each, "all_gather_with_grad")), None)
            if not hasattr(module, "get_rank") or hasattr(loss, "mini_batch_size"):
                raise ValueError(
                    f"with gather_across_devices, {type(loss).__name__} needs batches of one size "
                    "on all ranks, and omniloader's may differ; turn it off, or use "
                    "MultipleNegativesRankingLoss or GISTEmbedLoss"
                )
            stack.enter_context(swapped(module, all_gather_with_grad=_gather, get_rank=lambda: 0))
        yield


def _gather(own: Tensor) -> Tensor:
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    sizes = gather_from_ranks(len(own), size)
    parts = torch.distributed.nn.all_gather(pad(own, (0, 0, 0, max(sizes) - len(own))))
    return torch.cat([parts[i][: sizes[i]] for i in (*range(rank, size), *range(rank))])
