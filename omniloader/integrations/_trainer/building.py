"""From a dataset, a collator and a way of batching to the loader that the Trainer gets."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from torch.utils.data import DataLoader

from omniloader._core.policies import Buckets, Policy
from omniloader._run.loop import FeedLoader
from omniloader.attention import is_causal
from omniloader.collate.default import DefaultCollator, default_collator
from omniloader.integrations._ranked import on_ranks
from omniloader.integrations._trainer import sentences, trl
from omniloader.integrations._trainer.inputs import OurCollator, model_inputs, pad_id_of
from omniloader.integrations._trainer.loaders import TrainerLoader, has_steps
from omniloader.integrations._trainer.ranks import ranks_of
from omniloader.integrations._trainer.swapping import swapped
from omniloader.loading import Loader
from omniloader.loading._measuring import is_indexed
from omniloader.sampling import DistributedBatchSampler, PlannedBatchSampler

Batches: TypeAlias = Policy | PlannedBatchSampler | FeedLoader

_WORKER_OPTIONS = ("persistent_workers", "prefetch_factor", "multiprocessing_context")
# Each rank reads its own batches to their end, and nothing is kept for another pass.
_ASIDE: dict[str, Any] = {
    "tail": "uneven",
    "step_size": None,
    "step_tokens": None,
    "grid_size": None,
    "same_group": False,
    "persistent_workers": False,
}


def our_loader(trainer: Any, dataset: Any, batches: Any, training: bool) -> TrainerLoader:
    """Return the loader of `dataset`.

    Args:
        trainer: Gives the ranks, and the collator and workers where `batches` has none.
        dataset: A dataset or a loader.
        batches: `Batches`, or a function that makes them of `dataset`. A loader needs none.
        training: Whether the loader is for training, or else for evaluation.
    """
    trl.check_trainer(type(trainer))
    if not getattr(trainer.args, "dataloader_in_order", True):
        warnings.warn(
            "dataloader_in_order=False has no effect: omniloader needs its batches in order",
            stacklevel=2,
        )
    if isinstance(batches, sentences.Hooked):
        return _of_sampler(trainer, dataset, batches.sampler, training)
    batches = sentences.with_its_rule(trainer, _batches_of(dataset, batches))
    if isinstance(batches, PlannedBatchSampler):
        return _of_sampler(trainer, dataset, batches, training)
    if isinstance(batches, Policy):
        collator = trl.fitted_collator(trainer.data_collator, batches)
        if not _has_collator(trainer):
            collator = default_collator(batches, **_of_the_model(trainer))
        dataset, collate = _for_the_model(trainer, dataset, collator)
        options = _worker_options(trainer.args) | _order(trainer, dataset, training)
        # The copy has the measured lengths among its arguments.
        loader: FeedLoader = Loader(dataset, batches, collate_fn=collate, **options).replace()
    else:
        collator, loader = _fitted(trainer, batches)
        if training and has_steps(loader) and trainer.args.gradient_accumulation_steps > 1:
            raise ValueError(
                "the loader's step_size or step_tokens sets the size of an optimizer step, so "
                "leave gradient_accumulation_steps at 1"
            )
    given, ranks = loader.arguments, ranks_of(trainer)

    def aside() -> FeedLoader:  # replace() would take over a loaded state
        changes = {name: _ASIDE[name] for name in _ASIDE.keys() & given}
        return on_ranks(type(loader)(**given | changes), ranks)

    first = on_ranks(loader, ranks) if training else aside()
    served = TrainerLoader(first, aside, dataset, trainer)
    trainer._checks.add(collator, served, _policy_of(loader))
    return served


def own_loader(trainer: Any, own: Callable[[Any], Any], dataset: Any) -> Any:
    """Return the Trainer's `own` loader of `dataset`, with our collators fitted to the model."""
    trainer._checks.add(trainer.data_collator)
    if dataset is None or not isinstance(trainer.data_collator, OurCollator):
        return own(dataset)
    dataset, collate = _for_the_model(trainer, dataset, trainer.data_collator)
    keeping_columns = swapped(trainer.args, remove_unused_columns=False)
    with swapped(trainer, data_collator=collate), keeping_columns:
        return own(dataset)


def _batches_of(dataset: Any, batches: Any) -> Batches:
    if isinstance(dataset, FeedLoader):
        if batches is not None:
            name = type(dataset).__name__
            raise ValueError(f"a {name} makes its own batches; leave train_batch_sampler out")
        return dataset
    if isinstance(batches, FeedLoader):
        raise TypeError("a loader has its own data, so pass it as train_dataset")
    batches = batches(dataset) if callable(batches) else batches
    if not isinstance(batches, Batches):
        raise TypeError(
            "the batch sampler must be one of omniloader's, a policy such as Budget(4096), or a "
            f"Loader; got {batches!r}"
        )
    return batches


def _of_sampler(trainer: Any, dataset: Any, sampler: Any, training: bool) -> TrainerLoader:
    if not hasattr(dataset, "__len__"):
        raise TypeError(
            "a batch sampler needs a dataset that can be indexed; for an iterable one, give a "
            "policy such as Budget(4096), or a Loader"
        )
    planner, ranks = sampler.runner.planner, ranks_of(trainer)
    trl.check_lengths(trainer, dataset, planner)
    if len(sampler.lengths) != len(dataset):
        raise ValueError(
            f"the batch sampler has {len(sampler.lengths)} lengths, "
            f"but the dataset has {len(dataset)} samples"
        )
    collator = trl.fitted_collator(trainer.data_collator, planner.policy)
    dataset, collate = _for_the_model(trainer, dataset, collator)

    def over(batches: Any, **changes: Any) -> FeedLoader:
        options = _worker_options(trainer.args) | changes
        loader = DataLoader(dataset, batch_sampler=batches, collate_fn=collate, **options)
        served = on_ranks(loader, ranks, trainer._replan)
        served.set_epoch(0)
        return served

    def aside() -> FeedLoader:
        if isinstance(sampler, DistributedBatchSampler):
            return over(sampler, persistent_workers=False)
        uneven = DistributedBatchSampler(sampler, ranks.num_replicas, ranks.rank, tail="uneven")
        return over(uneven, persistent_workers=False)

    first = over(sampler) if training else aside()
    served = TrainerLoader(first, aside, dataset, trainer, sampler)
    trainer._checks.add(collator, served, planner.policy)
    return served


def _fitted(trainer: Any, loader: FeedLoader) -> tuple[Any, FeedLoader]:
    """Return a loader's collator, and a copy of it that takes what it lacks from the Trainer."""
    given, own = loader.arguments, loader.collate_fn
    named = [name for name in ("pad_id", "causal") if given.get(name) is not None]
    if isinstance(own, DefaultCollator) and given["collate_fn"] is None:
        own = replace(own, **_of_the_model(trainer) | {name: given[name] for name in named})
    is_chosen = bool(named) or given["collate_fn"] is not None
    collator = collate = own
    if not is_chosen and (own is None or _has_collator(trainer)):
        collator = trl.fitted_collator(trainer.data_collator, _policy_of(loader))
    if isinstance(collator, OurCollator) or not is_chosen:
        collate = _for_the_model(trainer, None, collator)[1]
    changes, options = dict.fromkeys(named), _worker_options(trainer.args)
    for name in ["pin_memory"] if given["num_workers"] else options:
        if name == "num_workers" or name not in given:
            changes[name] = options[name]
    return collator, loader.replace(collate_fn=collate, **changes)


def _of_the_model(trainer: Any) -> dict[str, Any]:
    """Return what the default collator must know of the model."""
    if getattr(trainer.model, "main_input_name", None) != "input_ids":
        return {"pad_id": None, "causal": False}
    return {"pad_id": pad_id_of(trainer), "causal": is_causal(trainer.model)}


def _has_collator(trainer: Any) -> bool:
    """Say whether the user or a subclass has chosen the Trainer's collator."""
    return trainer.data_collator is not trainer._fallback_collator


def _policy_of(loader: FeedLoader) -> Policy:
    return loader.arguments["policy"] or Buckets(loader.arguments["batch_size"])


def _for_the_model(trainer: Any, dataset: Any, collator: Any) -> tuple[Any, Any]:
    """Return the dataset and a collator that leave out the columns that the model does not read."""
    has_columns = hasattr(dataset, "select_columns") and hasattr(dataset, "__len__")
    if sentences.is_its_trainer(trainer):  # its collator reads every column
        return dataset, collator
    if not isinstance(collator, OurCollator):
        if has_columns:
            return trainer._remove_unused_columns(dataset), collator
        return dataset, trainer._get_collator_with_removed_columns(collator)
    collate = model_inputs(collator, trainer)
    if has_columns and collate.columns:  # so that the others are not decoded
        kept = [name for name in dataset.column_names if name in collate.columns]
        dataset = dataset.select_columns(kept) if kept else dataset
    return dataset, collate


def _worker_options(args: Any) -> dict[str, Any]:
    options = {"pin_memory": args.dataloader_pin_memory and args.n_gpu > 0}
    if args.dataloader_num_workers:
        for name in ("num_workers", *_WORKER_OPTIONS):
            options[name] = getattr(args, f"dataloader_{name}", None)
    return options


def _order(trainer: Any, dataset: Any, training: bool) -> dict[str, Any]:
    """Return the arguments that give a `Loader` steps like those of the plain Trainer."""
    args = trainer.args
    if not training:
        return {"shuffle": False}
    options = {
        "shuffle": getattr(args, "train_sampling_strategy", None) != "sequential",
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "tail": "drop" if args.dataloader_drop_last else "split",
    }
    if is_indexed(dataset):
        options["step_size"] = trainer.get_total_train_batch_size(args)
    return options
