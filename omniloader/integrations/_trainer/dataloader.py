"""What the Trainer takes for a dataloader."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from omniloader._run.loader import BaseLoader, server_of


class TrainerLoader:
    """This rank's batches. Training and evaluation read `loader`, so a loop here moves nothing."""

    def __init__(self, loader: BaseLoader, args: Any, given_sampler: Any = None) -> None:
        self.loader, self.server, self._args = loader, server_of(loader), args
        self.dataset, self.given_sampler = self.server.settings.data, given_sampler

    def __len__(self) -> int:
        length = self.server.feed.length(self._start)
        # The Trainer divides by the accumulation to count its steps.
        has_steps = self.server.settings.has_step_size
        return length * self._args.gradient_accumulation_steps if has_steps else length

    def __iter__(self) -> Iterator[Any]:
        with closing(self.server.batches(self._start)) as items:
            yield from (item.value for item in items if item.value is not None)

    @property
    def _start(self) -> Any:
        return self.server.feed.first_place(self.loader.epoch)
