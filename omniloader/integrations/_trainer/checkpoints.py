"""The place in the data, in the Trainer's checkpoint."""

from pathlib import Path
from typing import Any

from transformers import TrainerState

from omniloader._run.ranks import gather_from_ranks
from omniloader._state.wrappers import FILE_NAME, Entry, counted_entry, read_entry, state_in
from omniloader.integrations._trainer.dataloader import TrainerLoader
from omniloader.sampling import DistributedBatchSampler
from omniloader.sampling.front import plans_of


def resume(served: TrainerLoader, args: Any, checkpoint: Path) -> int:
    """Move the loader to the checkpoint's place, and return the number of steps behind it."""
    saved = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
    entry, (epoch, fraction) = read_entry(checkpoint), divmod(saved.epoch or 0, 1)
    is_between_epochs = served.server.feed.size is not None and not fraction
    if args.ignore_data_skip or (entry is None and is_between_epochs):
        served.loader.set_epoch(int(epoch))
        return saved.global_step
    try:
        entry = entry or _without_a_file(served, args, checkpoint, saved)
        served.loader.load_state_dict(state_in(entry))
    except ValueError as error:
        raise ValueError(
            f"cannot resume from {checkpoint}: {error}. To start the epoch again instead, set "
            "ignore_data_skip=True"
        ) from None
    return saved.global_step


def _without_a_file(served: TrainerLoader, args: Any, checkpoint: Path, saved: Any) -> Entry:
    if (sampler := served.given_sampler) is None:
        raise ValueError(f"it has no {FILE_NAME}")
    if not isinstance(sampler, DistributedBatchSampler):
        # Each process saved its random generators in a file, perhaps on its own machine.
        own = {file.name for file in checkpoint.glob("rng_state*.pth")}
        files = set().union(*gather_from_ranks(own, args.world_size))
        sampler = DistributedBatchSampler(sampler, len(files) or args.world_size, 0)
    counts = saved.global_step, saved.epoch or 0, args.gradient_accumulation_steps
    return counted_entry(plans_of(sampler), *counts)
