"""The place in the data, as a file in the Trainer's checkpoint."""

import json
from math import ceil, isclose
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerState

from omniloader.integrations._feeds import Feed, SamplerFeed
from omniloader.integrations._loader import sharded
from omniloader.integrations._trainer.loaders import Loader

FILE_NAME = "omniloader.json"


def save(loader: Loader, consumed: int, checkpoint: Path) -> None:
    """Write the place after `consumed` batches of the pass. Every process must call it."""
    saved = {_kind(loader): loader.feed.state_dict(consumed)}
    if loader.args.should_save:
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / FILE_NAME).write_text(json.dumps(saved), encoding="utf-8")


def resume(loader: Loader, checkpoint: Path, replan: bool) -> int:
    """Move `loader` to the checkpoint's place, and return the number of steps behind it."""
    trainer_state = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
    feed, file, kind = loader.feed, checkpoint / FILE_NAME, _kind(loader)
    loader.first_epoch, fraction = int(trainer_state.epoch or 0), (trainer_state.epoch or 0) % 1
    saved = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    is_stateless = not saved and isinstance(feed, SamplerFeed)
    if loader.args.ignore_data_skip or (is_stateless and not fraction):
        return trainer_state.global_step
    try:
        state = (
            _counted_state(loader, checkpoint, trainer_state) if is_stateless else saved.get(kind)
        )
        if state is None:
            raise ValueError(f"it holds no state of a {kind}")
        if isinstance(feed, SamplerFeed):
            feed.replan = replan
        feed.load_state_dict(state)
    except ValueError as error:
        raise ValueError(
            f"cannot resume from {checkpoint}: {error}. To start the epoch again instead, set "
            "ignore_data_skip=True"
        ) from None
    loader.first_epoch = state["epoch"] + (state["finished"] or _is_spent(feed))
    return trainer_state.global_step


def _is_spent(feed: Feed) -> bool:
    """Say, and warn, if too few samples are left of the epoch to make a step on these ranks."""
    if not isinstance(feed, SamplerFeed):
        return False  # a stream finds that out when it is read
    runner = feed.batch_sampler.runner
    return next(runner.coming_pass().serve(runner.tell), None) is None


def _kind(loader: Loader) -> str:
    return "sampler" if isinstance(loader.feed, SamplerFeed) else "stream"


def _counted_state(loader: Loader, checkpoint: Path, saved: TrainerState) -> dict[str, Any]:
    """Work out the state of a checkpoint from omniloader 0.1, whose epochs planner 1 made."""
    # Each process saved its random generators in a file, perhaps on its own machine.
    files = {*gather_object([file.name for file in checkpoint.glob("rng_state*.pth")])}
    sampler = sharded(loader.given, len(files) or loader.args.world_size, 0)
    accumulation = loader.args.gradient_accumulation_steps
    sampler.runner.seek(loader.first_epoch, 0, version=1)
    length = sampler.runner.coming_pass().length
    epoch, steps = divmod(saved.global_step, ceil(length / accumulation))
    if not isclose(epoch + steps * accumulation / length, saved.epoch or 0):
        raise ValueError(
            f"it has no {FILE_NAME}, so it needs the batch sampler and the "
            "gradient_accumulation_steps that it was saved with, and one of them differs"
        )
    sampler.runner.seek(epoch, steps * accumulation, version=1)
    return sampler.state_dict()
