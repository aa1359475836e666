"""What the call stack tells about the framework that drives a sampler.

A framework that is about to lose data gives a sampler no sign of it through any public hook.
Its frames are on the stack, though, so these checks read framework internals from there. They
import no framework. Should one rename a function, the check that looks for it finds nothing and
stays silent; the tests run each check against the real framework.

Guards only warn or raise, except for three that a bare batch sampler needs under torch's own
loaders: `prefetch_lead`, `stateful_loader_snapshots` and `stateful_loader_replay`. No result of a
`Loader` depends on them. `tests/sampling/test_epochs.py` runs the programs that need them.
"""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

from omniloader._run.place import Pass
from omniloader._run.ranks import check_alone, group_size

_ACCELERATE = "accelerate.data_loader"
_FABRIC = "fabric.wrappers"  # of lightning or lightning_fabric
_LIGHTNING = ".loops.fit_loop"  # of lightning.pytorch or pytorch_lightning
_LIGHTNING_EVALUATION = ".loops.evaluation_loop"
_LIGHTNING_SHARDING = "fabric.utilities.distributed"
_STATEFUL = "stateful_dataloader.stateful_dataloader"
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


@dataclass(frozen=True)
class Replay:
    """What `StatefulDataLoader` does after it has loaded a sampler's state.

    Attributes:
        batches: It draws and throws away so many, which it had served since its last snapshot.
        discarded: It then throws the iterator away, because that had been run to its end.
        within_loop: It was saved inside the loop, so the loop runs that epoch once more.
    """

    batches: int
    discarded: bool
    within_loop: bool


def stateful_loader_replay() -> Replay | None:
    """Return what a `StatefulDataLoader` that is loading its state will do, if one is.

    This changes results. Without it, a resumed run would gain or lose an epoch.
    """
    state = frame(_STATEFUL, "__init__").get("next_iter_state")
    if not state:
        return None
    finished = bool(state.get("_iterator_finished"))
    # Lightning moves on to the next epoch by itself, and says so only after it has called iter().
    is_lightning = frame(_LIGHTNING, "setup_data", "run")
    return Replay(state.get("_steps_since_snapshot", 0), finished, not (finished or is_lightning))


def prefetch_lead(of: object = None) -> int:
    """Return how far the calling DataLoader draws ahead. With `of`, it must read that directly.

    This decides when a pass counts as ended: when the loop has its last batch, not the workers.
    """
    loader: Any = frame("dataloader", "_try_put_index").get("self")
    if loader is None or (of is not None and loader._sampler_iter is not of):
        return 0
    return int(loader._prefetch_factor * loader._num_workers)


def stateful_loader_snapshots() -> bool:
    """Say whether a `StatefulDataLoader` with workers is asking for the state.

    Such a state also records the ranks and settings, because the loader may replay batches.
    """
    return bool(frame(_STATEFUL, "_get_main_state"))


def framework_shards() -> bool:
    """Say whether Accelerate or Lightning looks after the ranks. `check_pass` checks those."""
    dealers = ("__iter__", "_iter_with_no_split", "_iter_with_split")
    return bool(frame(_ACCELERATE, *dealers) or frame(_LIGHTNING, "setup_data", "run"))


def check_pass(this: Pass, promised: int | None, shards: int, resumed_epoch: int) -> None:
    """Refuse a pass that the framework above would get wrong.

    `promised` is the length that a trainer was told, `shards` the number of ranks among which
    the sampler has already shared the epoch, and `resumed_epoch` where a loaded state put it.
    """
    _check_dealing(this, shards)
    _check_skipping(this)
    if this.epoch < resumed_epoch and frame(_FABRIC, "__iter__"):
        raise RuntimeError(
            f"the sampler was resumed in epoch {resumed_epoch}, but Fabric counts from 0 and has "
            f"set it to epoch {this.epoch}; instead of fabric.setup_dataloaders(loader), use "
            "omniloader.integrations.fabric.FabricLoader"
        )
    fit_loop = frame(_LIGHTNING, "run").get("self")
    if promised is None or not (fit_loop or frame(_TRAINER, "train")):
        return
    if this.length != promised:
        raise RuntimeError(
            f"epoch {this.epoch} has {this.length} batches, but the trainer counted {promised} and "
            "holds every epoch to that, which loses samples or skips validation; "
            f"{_USE_WRAPPER}, or pin the count with the sampler's num_batches="
        )
    if fit_loop and fit_loop.trainer.training:
        _check_lightning_position(fit_loop, this.start)
        _check_lightning_sharding(fit_loop, shards)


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


def check_drop_last(batch_size: int | None) -> None:
    """Hide a sampler's `drop_last`, except from sentence-transformers, which demands it.

    Given one, Accelerate would drop whole batches too, and Lightning would rebuild the sampler.
    """
    if not frame("sentence_transformers.base.sampler", "__init__"):
        raise AttributeError("a batch sampler has no attribute 'drop_last'")
    if batch_size is None or group_size() > 1:  # Accelerate would drop steps with a smaller batch
        raise TypeError(
            "over several datasets, sentence-transformers takes all batches to have one size; "
            "train with class Mine(BatchSamplerTrainer, SentenceTransformerTrainer), which does not"
        )


def _dealer() -> Any:
    """Return the part of Accelerate that is dealing batches to several processes, if one is."""
    dealer: Any = frame(_ACCELERATE, "_iter_with_no_split", "_iter_with_split").get("self")
    return dealer if dealer is not None and dealer.num_processes > 1 else None


def _dispatches() -> bool:
    loader = frame(_ACCELERATE, "__iter__", having="slice_fn").get("self")
    return loader is not None and loader.state.num_processes > 1


def _check_dealing(this: Pass, shards: int) -> None:
    if _dispatches():
        warnings.warn(
            "dispatch_batches=True joins the ranks' batches and cuts them anew, and repeats "
            f"samples to even them out; to keep the batches as planned, {_USE_WRAPPER}",
            stacklevel=2,
        )
    if (dealer := _dealer()) is None:
        return
    if shards > 1:
        raise RuntimeError(
            f"these batches are already shared among {shards} ranks, and Accelerate would shard "
            f"them twice and lose data; instead of accelerator.prepare(loader), {_USE_WRAPPER}"
        )
    incomplete_round = this.length % dealer.num_processes and not dealer.split_batches
    size = this.remaining.section.planner.batch_size
    has_short_batch = (
        size and sum(each.plan.sizes.sum() for each in this.remaining.sections()) % size
    )
    if dealer.even_batches and (incomplete_round or has_short_batch):
        warnings.warn(
            "Accelerate will repeat samples to even out its processes; "
            f"to see each sample once, {_USE_WRAPPER}",
            stacklevel=2,
        )


def _check_skipping(this: Pass) -> None:
    if not getattr(frame(_ACCELERATE, "__iter__").get("self"), "skip_batches", 0):
        return
    if this.start:
        raise RuntimeError(
            "the sampler has restored its own position, and skip_first_batches would skip as "
            "many batches again; use only one of them"
        )
    loader = frame(_ACCELERATE, "__iter__", having="iteration").get("self")
    if loader is not None and loader.iteration != this.epoch:
        raise RuntimeError(
            f"Accelerate is resuming epoch {loader.iteration}, but its set_epoch has not reached "
            f"the sampler, which is at epoch {this.epoch}; {_USE_WRAPPER}"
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


def frame(module: str, *functions: str, having: str = "__class__") -> dict[str, Any]:
    """Return the variables of the nearest running call to one of `module`'s `functions`."""
    call = inspect.currentframe()
    while call is not None:
        if (
            call.f_code.co_name in functions
            and call.f_globals.get("__name__", "").endswith(module)
            and hasattr(call.f_locals.get("self"), having)
        ):
            return dict(call.f_locals)
        call = call.f_back
    return {}
