"""Everything that reads or changes the inside of Lightning's training loop.

Lightning reads a loader's length once, perhaps before it has restored a checkpoint, and works
out from its own counters where a resumed run goes on. No public hook corrects either, so this
module does, at the start of each epoch. The tests run all of it on the oldest and newest Lightning.
"""

import copy
import math
from collections.abc import Callable, Sized
from typing import Any

from omniloader._state.wrappers import Entry


class FitLoop:
    """A view of `trainer.fit_loop`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._epochs = self._loop.epoch_progress
        self._batches = self._loop.epoch_loop.batch_progress

    @property
    def loaders(self) -> list[Any]:
        return _loaders_of(self._loop)

    @property
    def val_loaders(self) -> list[Any]:
        return _loaders_of(self._loop.epoch_loop.val_loop)

    @property
    def fetcher(self) -> Any:
        """What iterates the training loaders. Each setup of the data makes a new one."""
        return self._loop._data_fetcher

    @property
    def epoch(self) -> int:
        """The running or the next epoch. `trainer.current_epoch` can be stale after a resume."""
        return self._epochs.current.processed

    @property
    def trained(self) -> int:
        """The number of batches that were trained on in all epochs."""
        return self._batches.total.processed

    @property
    def position(self) -> int:
        """The number of batches that were trained on in this epoch."""
        return self._batches.current.processed

    @property
    def is_at_last_batch(self) -> bool:
        return self._batches.is_last_batch

    @property
    def is_resuming(self) -> bool:
        return self._loop.is_resuming

    @property
    def is_running(self) -> bool:
        """Whether the loop has begun. `estimated_stepping_batches` sets the loaders up before."""
        return bool(self._trainer._signal_connector._original_handlers)  # set as the loop begins

    @property
    def is_setting_up(self) -> bool:
        """Whether a new fetcher makes its first iterator, not knowing yet where the run resumes."""
        return self.fetcher is not None and self.fetcher.iterator is None

    def once_restored(self, action: Callable[[], None]) -> None:
        """Call `action` after a checkpoint's counters are loaded, before the loop reads them."""

        def setup_data() -> None:
            del self._loop.setup_data
            self._loop.setup_data()
            action()

        if self.is_running:
            action()
        else:
            self._loop.setup_data = setup_data

    @property
    def states(self) -> list[tuple[Any, Entry]]:
        """The checkpoint's states that are still to be loaded, each with its loader.

        Lightning never loads them after `estimated_stepping_batches`, or at an epoch's end.
        """
        states = self._loop._combined_loader_states_to_load
        stateful = [each for each in self.loaders if hasattr(each, "load_state_dict")]
        return list(zip(stateful, states, strict=True)) if len(states) == len(stateful) else []

    def state_of(self, loader: object) -> Entry | None:
        return next((state for each, state in self.states if each is loader), None)

    def forget_states(self) -> None:
        self._loop._combined_loader_states_to_load = []

    def open_epoch(self, state: Entry | None) -> int | None:
        """Return the epoch that a checkpoint left unfinished, if any. `state` is a loader's."""
        if self._epochs.current.started > self.epoch:
            return self.epoch
        if not state or not self.position or self.is_at_last_batch:
            return None
        if state["epoch"] == self.epoch > 0:  # some resumed runs fail to count an epoch as started
            return self.epoch
        # max_steps or max_time stopped it, and Lightning counted it as done.
        return self.epoch - 1 if self.epoch and not state.get("finished", True) else None

    def resume_within(self, epoch: int) -> None:
        for count in (self._epochs.current, self._epochs.total):
            count.ready = count.started = epoch + 1
            count.processed = count.completed = epoch
        self._loop.restarting = True
        self._loop.update_restart_stage()

    def resume_before(self, epoch: int) -> None:
        """Start `epoch` afresh. Lightning would keep the batch count of the one before."""
        for count in (self._epochs.current, self._epochs.total):
            count.ready = count.started = count.processed = count.completed = epoch
        if self._loop.epoch_loop.restarted_on_train_batch_end:
            self._batches.increment_completed()
            self._loop.epoch_loop.reset_restart_stage()
        self._batches.reset_on_run()
        self._loop.reset_restart_stage()

    def move_to(self, position: int) -> None:
        """Count `position` batches of this epoch as trained on."""
        self._batches.current.increment_by(position - self.position)

    def expect_more(self) -> None:
        """Take back that the last batch has come. It may have been fetched, but not trained on."""
        if self.position < self._loop.max_batches:
            self._batches.is_last_batch = False

    def fetch_from(self, loaders: list[Any]) -> None:
        """Make the fetcher read `loaders` in this epoch, and take their lengths.

        Anyone else who loops over the trainer's own loaders then takes nothing from training.
        """
        trainer, loop, combined = self._trainer, self._loop, copy.copy(self._loop._combined_loader)
        loop._combined_loader._iterator = None  # the copy has it now, and will release it
        combined.flattened, combined.limits = loaders, list(map(self._limit, loaders))
        self.fetcher.setup(combined)
        if not trainer.current_epoch or loop.is_resuming or loop.epoch_loop.restarting:
            iter(loop._data_fetcher)  # in all other epochs Lightning does so itself
        shortest = combined._mode == "min_size"
        loop.max_batches = (min if shortest else max)(combined.limits)
        share = trainer.val_check_interval
        if isinstance(share, float) and trainer.val_check_batch and loop.max_batches < math.inf:
            trainer.val_check_batch = max(1, int(loop.max_batches * share))

    def _limit(self, loader: Sized) -> float:
        limit = self._trainer.limit_train_batches
        try:
            length = len(loader)
        except (TypeError, NotImplementedError):
            return limit if isinstance(limit, int) else math.inf
        return min(length, limit if isinstance(limit, int) else max(1, int(length * limit)))


def _loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else loop._combined_loader.flattened
