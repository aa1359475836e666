"""The place in the data, as a file in the Trainer's checkpoint."""

import json
from math import ceil, isclose
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerState

from omniloader.integrations._ranked import entry_of, load_entry
from omniloader.integrations._trainer.loaders import TrainerLoader
from omniloader.sampling import DistributedBatchSampler

FILE_NAME = "omniloader.json"


def save(served: TrainerLoader, consumed: int, checkpoint: Path) -> None:
    """Write the place after `consumed` items of the pass. Every process must call it."""
    saved = {_kind(served): entry_of(served.loader, consumed)}
    if served.args.should_save:
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / FILE_NAME).write_text(json.dumps(saved), encoding="utf-8")


def resume(served: TrainerLoader, checkpoint: Path) -> int:
    """Move the loader to the checkpoint's place, and return the number of steps behind it."""
    trainer_state = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
    loader, file, kind = served.loader, checkpoint / FILE_NAME, _kind(served)
    served.first_epoch, fraction = int(trainer_state.epoch or 0), (trainer_state.epoch or 0) % 1
    saved = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    if served.args.ignore_data_skip or (not saved and served.is_indexed and not fraction):
        return trainer_state.global_step
    try:
        if not saved and served.given_sampler is not None:
            saved = {kind: _counted_state(served, checkpoint, trainer_state)}
        if kind not in saved:
            raise ValueError(f"it holds no state of a {kind}")
        load_entry(loader, saved[kind])
    except ValueError as error:
        raise ValueError(
            f"cannot resume from {checkpoint}: {error}. To start the epoch again instead, set "
            "ignore_data_skip=True"
        ) from None
    served.first_epoch = loader.epoch
    if served.is_indexed and 0 < served.items == loader.start.position:
        next(iter(loader), None)  # too few samples are left for these ranks, and it warns of that
        served.first_epoch += 1
    return trainer_state.global_step


def _kind(served: TrainerLoader) -> str:
    return "sampler" if served.is_indexed else "stream"


def _counted_state(served: TrainerLoader, checkpoint: Path, saved: TrainerState) -> dict[str, Any]:
    """Work out the state of a checkpoint from omniloader 0.1, whose epochs planner 1 made."""
    # Each process saved its random generators in a file, perhaps on its own machine.
    files = {*gather_object([file.name for file in checkpoint.glob("rng_state*.pth")])}
    sampler, accumulation = served.given_sampler, served.args.gradient_accumulation_steps
    if not isinstance(sampler, DistributedBatchSampler):
        sampler = DistributedBatchSampler(sampler, len(files) or served.args.world_size, 0)
    sampler.runner.seek(served.first_epoch, 0, version=1)
    length = sampler.runner.coming_pass().length
    epoch, steps = divmod(saved.global_step, ceil(length / accumulation))
    if not isclose(epoch + steps * accumulation / length, saved.epoch or 0):
        raise ValueError(
            f"it has no {FILE_NAME}, so it needs the batch sampler and the "
            "gradient_accumulation_steps that it was saved with, and one of them differs"
        )
    sampler.runner.seek(epoch, steps * accumulation, version=1)
    return sampler.state_dict()
