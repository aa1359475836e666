"""What the Trainer takes for a dataloader."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from omniloader._run.guards import frame
from omniloader._run.loader import BaseLoader, server_of

_FOR_EVALUATION: dict[str, Any] = {
    "tail": "uneven",
    "step_size": None,
    "step_tokens": None,
    "grid_size": None,
    "same_group": False,
    "persistent_workers": False,
}


def for_evaluation(loader: BaseLoader) -> BaseLoader:
    """Return a copy whose ranks each read their batches to the end, and wait for no other."""
    names = _FOR_EVALUATION.keys() & loader.arguments
    return loader.replace(**{name: _FOR_EVALUATION[name] for name in names})


class TrainerLoader:
    """This rank's batches. Training and evaluation read `loader`, so a loop here moves nothing."""

    told_length: int | None = None  # in a run, where transformers 4 asks again in each epoch

    def __init__(self, loader: BaseLoader, args: Any, given_sampler: Any = None) -> None:
        self.loader, self.server, self._args = loader, server_of(loader), args
        self.dataset, self.given_sampler = self.server.settings.data, given_sampler

    def __len__(self) -> int:
        if self.told_length:
            return self.told_length
        length = self.server.feed.length(self.server.feed.first_place(self.loader.epoch))
        # The Trainer divides by the accumulation to count its steps.
        has_steps = self.server.settings.has_step_size
        return length * self._args.gradient_accumulation_steps if has_steps else length

    def __iter__(self) -> Iterator[Any]:
        if frame("transformers.trainer", "evaluation_loop"):
            raise TypeError(
                "predictions can be put in dataset order only if evaluation gets the loader that "
                "BatchSamplerTrainer made; to change the batches, change the collator"
            )
        is_sampler = self.given_sampler is not None
        server = self.server if is_sampler else server_of(for_evaluation(self.loader))
        with closing(server.batches(server.feed.first_place(self.loader.epoch))) as items:
            yield from (item.value for item in items if item.value is not None)
