"""Guards of a batch sampler that a framework has been given without its wrapper."""

import warnings
from typing import Any

from omniloader._indexed.plans import IndexedPlace, Plans
from omniloader._run.guards import frame
from omniloader._run.ranks import check_alone

_ACCELERATE = "accelerate.data_loader"
_FABRIC = "fabric.wrappers"  # of lightning or lightning_fabric
_LIGHTNING = ".loops.fit_loop"  # of lightning.pytorch or pytorch_lightning
_LIGHTNING_EVALUATION = ".loops.evaluation_loop"
_LIGHTNING_SHARDING = "fabric.utilities.distributed"
_TRAINER = "transformers.trainer"
_USE_WRAPPER = "use omniloader.integrations (see the docs page of your framework)"


def trainer_reads_len() -> bool:
    """Say whether the caller is a trainer that will hold every epoch to this length."""
    return bool(
        frame(_LIGHTNING, "setup_data")
        or frame(_LIGHTNING_EVALUATION, "setup_data")
        or frame(_TRAINER, "set_initial_training_values")
    )


def check_resume(start: int) -> None:
    """Refuse, while Lightning sets up its loaders, a mid-epoch resume that they will not follow."""
    fit_loop = frame(_LIGHTNING, "setup_data").get("self")
    if fit_loop and not fit_loop._combined_loader_states_to_load:
        _check_lightning_position(fit_loop, start)


def framework_shards() -> bool:
    """Say whether Accelerate or Lightning looks after the ranks. `check_loop` checks those."""
    dealers = ("__iter__", "_iter_with_no_split", "_iter_with_split")
    return bool(frame(_ACCELERATE, *dealers) or frame(_LIGHTNING, "setup_data", "run"))


def check_loop(plans: Plans, start: IndexedPlace, promised: int | None, resumed_epoch: int) -> None:
    """Refuse a loop from `start` that the framework above would get wrong.

    `promised` is the length that a trainer was told, and `resumed_epoch` where a loaded state put
    the sampler.
    """
    _check_dealing(plans, start)
    _check_skipping(start)
    if start.epoch < resumed_epoch and frame(_FABRIC, "__iter__"):
        raise RuntimeError(
            f"the sampler was resumed in epoch {resumed_epoch}, but Fabric counts from 0 and has "
            f"set it to epoch {start.epoch}; instead of fabric.setup_dataloaders(loader), use "
            "omniloader.integrations.fabric.FabricLoader"
        )
    fit_loop = frame(_LIGHTNING, "run").get("self")
    if promised is None or not (fit_loop or frame(_TRAINER, "train")):
        return
    if (length := plans.length(start)) != promised:
        raise RuntimeError(
            f"epoch {start.epoch} has {length} batches, but the trainer counted {promised} and "
            "holds every epoch to that, which loses samples or skips validation; "
            f"{_USE_WRAPPER}, or pin the count with the sampler's num_batches="
        )
    if fit_loop and fit_loop.trainer.training:
        _check_lightning_position(fit_loop, plans.behind(start))
        _check_lightning_sharding(fit_loop, plans.shards)


def check_dispatch(shards: int) -> None:
    """Refuse to let Accelerate send one of `shards` shares to all its processes."""
    if shards > 1 and _dispatches():
        raise RuntimeError(
            f"the data is already shared among {shards} ranks, and dispatch_batches=True would "
            "train on the first rank's share alone; give an OmniSampler num_replicas=1, or "
            f"{_USE_WRAPPER}"
        )


def check_omni_sampler(shards: int, assumed_alone: bool) -> None:
    """Refuse an `OmniSampler` that would be sharded twice, or not at all."""
    is_wrapped = frame(_LIGHTNING_SHARDING, "reset", "__getitem__")
    is_dealt = is_wrapped or _dealer() is not None or _dispatches()
    if is_dealt and shards > 1:
        raise RuntimeError(
            f"this OmniSampler already shares its samples among {shards} ranks, and the framework "
            "would shard them twice and lose data; give it num_replicas=1"
        )
    if assumed_alone and not is_dealt:
        check_alone("OmniSampler")


def _dealer() -> Any:
    """Return the part of Accelerate that is dealing batches to several processes, if one is."""
    dealer: Any = frame(_ACCELERATE, "_iter_with_no_split", "_iter_with_split").get("self")
    return dealer if dealer is not None and dealer.num_processes > 1 else None


def _dispatches() -> bool:
    loader = frame(_ACCELERATE, "__iter__", having="slice_fn").get("self")
    return loader is not None and loader.state.num_processes > 1


def _check_dealing(plans: Plans, start: IndexedPlace) -> None:
    if _dispatches():
        warnings.warn(
            "dispatch_batches=True joins the ranks' batches and cuts them anew, and repeats "
            f"samples to even them out; to keep the batches as planned, {_USE_WRAPPER}",
            stacklevel=2,
        )
    if (dealer := _dealer()) is None:
        return
    if (shards := plans.shards) > 1:
        raise RuntimeError(
            f"these batches are already shared among {shards} ranks, and Accelerate would shard "
            f"them twice and lose data; instead of accelerator.prepare(loader), {_USE_WRAPPER}"
        )
    incomplete_round = plans.length(start) % dealer.num_processes and not dealer.split_batches
    size = (section := plans.section(start)).planner.batch_size
    has_short_batch = size and sum(each.plan.sizes.sum() for each in section.onwards()) % size
    if dealer.even_batches and (incomplete_round or has_short_batch):
        warnings.warn(
            "Accelerate will repeat samples to even out its processes; "
            f"to see each sample once, {_USE_WRAPPER}",
            stacklevel=2,
        )


def _check_skipping(start: IndexedPlace) -> None:
    if not getattr(frame(_ACCELERATE, "__iter__").get("self"), "skip_batches", 0):
        return
    if start.position or start.finished:
        raise RuntimeError(
            "the sampler has restored its own position, and skip_first_batches would skip as "
            "many batches again; use only one of them"
        )
    loader = frame(_ACCELERATE, "__iter__", having="iteration").get("self")
    if loader is not None and loader.iteration != start.epoch:
        raise RuntimeError(
            f"Accelerate is resuming epoch {loader.iteration}, but its set_epoch has not reached "
            f"the sampler, which is at epoch {start.epoch}; {_USE_WRAPPER}"
        )


def _check_lightning_position(fit_loop: Any, start: int) -> None:
    batches = fit_loop.epoch_loop.batch_progress
    done = batches.current.processed
    mid_epoch = fit_loop.epoch_loop.restarting and done and not batches.is_last_batch
    alone = not isinstance(fit_loop.trainer.train_dataloader, dict | list | tuple)  # several cycle
    if mid_epoch and alone and done != start:
        raise RuntimeError(
            f"Lightning resumes at batch {done}, but the sampler at batch {start}, "
            f"which loses samples; {_USE_WRAPPER}"
        )


def _check_lightning_sharding(fit_loop: Any, shards: int) -> None:
    replicas = (fit_loop.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    if replicas > 1 and shards == 1:
        warnings.warn(
            f"nothing shares these batches among Lightning's {replicas} ranks; unless each rank "
            f"has data of its own, {_USE_WRAPPER}",
            stacklevel=2,
        )
