"""From a dataset, a collator and a way of batching to the loader that the Trainer gets."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from torch.utils.data import DataLoader

from omniloader._core.policies import Policy
from omniloader._run.loader import BaseLoader
from omniloader.attention import is_causal
from omniloader.collate.default import DefaultCollator, default_collator
from omniloader.integrations._ranks import on_ranks
from omniloader.integrations._trainer import sentences, trl
from omniloader.integrations._trainer.checks import check_training
from omniloader.integrations._trainer.dataloader import TrainerLoader, for_evaluation
from omniloader.integrations._trainer.inputs import OurCollator, model_inputs, pad_id_of
from omniloader.integrations._trainer.ranks import ranks_of
from omniloader.integrations._trainer.swapping import swapped
from omniloader.loading import Loader
from omniloader.loading._measuring import is_indexed
from omniloader.sampling import DistributedBatchSampler, PlannedBatchSampler
from omniloader.sampling.front import plans_of

Batches: TypeAlias = Policy | PlannedBatchSampler | BaseLoader

_WORKER_OPTIONS = ("persistent_workers", "prefetch_factor", "multiprocessing_context")


def our_loader(trainer: Any, dataset: Any, batches: Any, training: bool) -> TrainerLoader:
    """Return the loader of `dataset`.

    Args:
        trainer: Gives the ranks, and the collator and workers where `batches` has none.
        dataset: A dataset or a loader.
        batches: `Batches`, or a function that makes them of `dataset`. A loader needs none.
        training: Whether the loader is for training, or else for evaluation.
    """
    trl.check_trainer(trainer)
    if isinstance(batches, sentences.Hooked):
        batches = batches.sampler
    else:
        batches = sentences.with_its_rule(trainer, _batches_of(dataset, batches))
        if training:
            _check_step(trainer.args, dataset, batches)
    sampler = batches if isinstance(batches, PlannedBatchSampler) else None
    if sampler is not None:
        collator, loader = _of_sampler(trainer, dataset, sampler, training)
    else:
        if isinstance(batches, Policy):
            collator, loader = _of_policy(trainer, dataset, batches, training)
        else:
            collator, loader = _fitted(trainer, batches)
        loader = on_ranks(
            loader.replace() if training else for_evaluation(loader), ranks_of(trainer)
        )
    served = TrainerLoader(loader, trainer.args, sampler)
    trainer._checks.add(collator, served.server)
    if training:
        check_training(trainer.args, served.server)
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
    if isinstance(dataset, BaseLoader):
        if batches is not None:
            name = type(dataset).__name__
            raise ValueError(f"a {name} makes its own batches; leave train_batch_sampler out")
        return dataset
    if isinstance(batches, BaseLoader):
        raise TypeError("a loader has its own data, so pass it as train_dataset")
    batches = batches(dataset) if callable(batches) else batches
    if not isinstance(batches, Batches):
        raise TypeError(
            "the batch sampler must be one of omniloader's, a policy such as Budget(4096), or a "
            f"Loader; got {batches!r}"
        )
    return batches


def _check_step(args: Any, dataset: Any, batches: Batches) -> None:
    """Refuse, or warn of, an argument for the size of a step that would have no effect."""
    given = batches.arguments if isinstance(batches, BaseLoader) else {}
    if args.gradient_accumulation_steps > 1 and any(map(given.get, ("step_size", "step_tokens"))):
        raise ValueError(
            "the loader's step_size or step_tokens sets the size of an optimizer step, so leave "
            "gradient_accumulation_steps at 1"
        )
    if (size := args.per_device_train_batch_size) == type(args).per_device_train_batch_size:
        return
    if not isinstance(batches, Policy):
        reason = f"the {type(batches).__name__} makes the batches"
        warnings.warn(f"per_device_train_batch_size={size} has no effect: {reason}", stacklevel=2)
    elif not is_indexed(dataset):
        raise ValueError(
            f"per_device_train_batch_size={size} cannot be kept on an iterable dataset, where a "
            "step is gradient_accumulation_steps of the policy's batches; leave it out, or use the "
            "plain trainer with unpad(model)"
        )


def _of_policy(trainer: Any, dataset: Any, policy: Policy, training: bool) -> tuple[Any, Any]:
    if training and not type(trainer)._get_train_sampler.__module__.startswith("transformers."):
        raise TypeError(
            "a policy draws the samples itself, so your _get_train_sampler would have no effect; "
            "give its sampler to a Loader, or use the plain trainer with unpad(model)"
        )
    collator = trl.fitted_collator(trainer.data_collator, policy)
    if not _has_collator(trainer):
        collator = default_collator(policy, **_of_the_model(trainer))
    dataset, collate = _for_the_model(trainer, dataset, collator)
    options = _worker_options(trainer.args) | _order(trainer, dataset, training)
    return collator, Loader(dataset, policy, collate_fn=collate, **options)


def _of_sampler(trainer: Any, dataset: Any, sampler: Any, training: bool) -> tuple[Any, Any]:
    if not hasattr(dataset, "__len__"):
        raise TypeError(
            "a batch sampler needs a dataset that can be indexed; for an iterable one, give a "
            "policy such as Budget(4096), or a Loader"
        )
    planner, ranks = plans_of(sampler).planner, ranks_of(trainer)
    trl.check_lengths(trainer, dataset, planner)
    if len(sampler.lengths) != len(dataset):
        raise ValueError(
            f"the batch sampler has {len(sampler.lengths)} lengths, "
            f"but the dataset has {len(dataset)} samples"
        )
    collator = trl.fitted_collator(trainer.data_collator, planner.policy)
    dataset, collate = _for_the_model(trainer, dataset, collator)
    options = _worker_options(trainer.args)
    options["persistent_workers"] = training and bool(options.get("persistent_workers"))
    if not (training or isinstance(sampler, DistributedBatchSampler)):
        sampler = DistributedBatchSampler(sampler, ranks.num_replicas, ranks.rank, tail="uneven")
    given = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, **options)
    loader = on_ranks(given, ranks, trainer._replan)
    loader.set_epoch(0)
    return collator, loader


def _fitted(trainer: Any, loader: BaseLoader) -> tuple[Any, Any]:
    """Return a loader's collator, and a copy of it that takes what it lacks from the Trainer."""
    given, own = loader.arguments, loader.collate_fn
    named = [name for name in ("pad_id", "causal") if given.get(name) is not None]
    if isinstance(own, DefaultCollator) and given["collate_fn"] is None:
        own = replace(own, **_of_the_model(trainer) | {name: given[name] for name in named})
    is_chosen = bool(named) or given["collate_fn"] is not None
    collator = collate = own
    if not is_chosen and (own is None or _has_collator(trainer)):
        collator = trl.fitted_collator(trainer.data_collator, given["policy"])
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
        return {"shuffle": False, "tail": "uneven"}
    options = {
        "shuffle": getattr(args, "train_sampling_strategy", None) != "sequential",
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "tail": "drop" if args.dataloader_drop_last else "split",
    }
    if is_indexed(dataset):
        options["step_size"] = trainer.get_total_train_batch_size(args)
    return options
