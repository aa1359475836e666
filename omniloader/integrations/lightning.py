"""omniloader in a Lightning `Trainer`.

Nothing of Lightning is imported, so this serves both `lightning` and `pytorch_lightning`.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader, SequentialSampler

from omniloader._run.guards import frame
from omniloader._run.loader import BaseLoader, cursor_of
from omniloader._run.ranks import gather_from_ranks
from omniloader._state.wrappers import Entry
from omniloader.attention import check_model
from omniloader.integrations._fit_loop import FitLoop
from omniloader.integrations._ranks import Given, Ranks, check_given, on_ranks
from omniloader.integrations._training import Training
from omniloader.integrations._wrapper import entry_of
from omniloader.loading.mapping import check_one_output_each, rows_of
from omniloader.loading.steps import MeanOver, loop_steps

__all__ = ["LightningLoader"]


class LightningLoader:
    """A loader that Lightning shards once, reshuffles each epoch and resumes exactly.

    Return it from a `*_dataloader` hook, or pass it to `fit`, `validate`, `test` or `predict`.

    Args:
        loader: A `Loader`, a `StreamLoader`, or a DataLoader over one of omniloader's batch
            samplers. If you have chosen its ranks yourself, it keeps them.
        trainer: The trainer that will run it. In a hook, that is `self.trainer`.
        replan: Let a batch sampler resume mid-epoch with another batch size, budget or policy.
        data_changed: Let a stream resume although sources or shards were added or removed.
    """

    def __init__(
        self, loader: Given, trainer: Any, *, replan: bool = False, data_changed: bool = False
    ) -> None:
        check_given(loader, replan)
        if not hasattr(trainer, "fit_loop"):
            raise TypeError(
                f"trainer must be a Lightning Trainer, got {trainer!r}; "
                "under Fabric, use omniloader.integrations.fabric.FabricLoader"
            )
        if isinstance(loader, DataLoader):
            self.dataset = loader.dataset
        self.sampler = _EpochHook(self._begin_epoch)
        self._given, self._trainer, self._replan = loader, trainer, replan
        self._data_changed = data_changed
        self._mean_over: MeanOver | None = None
        self._made: dict[Ranks, tuple[Training, BaseLoader]] = {}
        self._saved: Entry | None = None  # a checkpoint's entry, until its epoch begins
        self._begun: tuple[object, int] | None = None  # the fetcher and epoch of the last start
        self._evaluated: list[list[Any]] | None = None  # the last loop's indices, unless it trained
        self._is_checked = False
        self._promised: int | None = None  # the length that Lightning read while it set up

    def steps(self, mean_over: MeanOver) -> "LightningLoader":
        """Return a loader whose items are whole optimizer steps, as from `Loader.steps`."""
        options = {"replan": self._replan, "data_changed": self._data_changed}
        other = LightningLoader(self._given, self._trainer, **options)
        other._mean_over = mean_over
        return other

    def restore_order(self, outputs: Iterable[Any]) -> list[Any]:
        """Return one output for each sample, in the dataset's order. Call it on every rank.

        Args:
            outputs: What `predict` returned, or the like for the last validation or test. Each
                batch's is what the function of `Loader.map` returns.
        """
        feed, batches, outputs = self._training.feed, self._evaluated or [], list(outputs)
        if feed.size is None:
            raise TypeError("restore_order needs indexed data; let a stream's samples carry ids")
        check_one_output_each(feed)
        if len(outputs) != len(batches):
            raise ValueError(
                f"outputs must have an item for each of the last evaluation's {len(batches)} "
                f"batches, got {len(outputs)}"
            )
        rows = chain.from_iterable(map(rows_of, outputs, map(len, batches)))
        own = list(zip(chain.from_iterable(batches), rows, strict=True))
        found = dict(chain(*gather_from_ranks(own, feed.world.num_replicas, feed.world.group)))
        return [found.get(index) for index in range(feed.size)]

    @property
    def counts(self) -> dict[Any, dict[str, float]]:
        """What this rank has served. Read it here, as the wrapper may use a copy of your loader."""
        self._training.commit()
        return self._loader.counts

    @property
    def batch_sampler(self) -> Any:
        """This rank's part of a DataLoader's batch sampler, or else `None`."""
        if frame(".deepspeed", "_auto_select_batch_size").get("train_dataloader") is self:
            raise AttributeError("batch sizes vary, so DeepSpeed must keep its default")
        return getattr(self._loader, "batch_sampler", None)

    def __len__(self) -> int:
        """Return the number of this rank's batches or steps in the whole epoch."""
        if not self._is_training:
            return self._training.length(self._training.feed.first_place(0))
        length = len(self._training)
        if not (self._loop.is_running or self._training.feed.has_fixed_length):
            length = self._training.longest
        if frame(".loops.fit_loop", "setup_data"):
            self._promised = length
        return length

    def __iter__(self) -> Iterator[Any]:
        fit_loop = frame(".loops.fit_loop", "setup_data").get("self")
        if fit_loop and fit_loop.trainer is not self._trainer:
            raise RuntimeError(
                "this LightningLoader was made for another Trainer, so it would neither reshuffle "
                "nor resume; make a new one for each Trainer, or return it from train_dataloader()"
            )
        if self._is_training and not self._is_listed:
            return self._hidden_training()
        if self._is_training and self._loop.is_setting_up:
            self._loop.once_restored(self._reopen_last_epoch)
            return iter(())
        return self._evaluation()

    def state_dict(self) -> dict[str, Any]:
        """Return the whole job's place after the last batch that was trained on."""
        if saved := self._saved or self._loop.state_of(self):
            return dict(saved)
        feed = self._training.feed
        return entry_of(feed, feed.save(self._training.place))

    def load_state_dict(self, state: Entry) -> None:
        """Make the next training loop the rest of the saved epoch, on any number of ranks."""
        self._saved = state
        loop = self._loop
        if self._is_training and not self._is_listed and state["epoch"] < loop.epoch:
            if (epoch := loop.open_epoch(state)) is None:
                loop.resume_before(loop.epoch)
            else:
                loop.resume_within(epoch)

    @property
    def _loop(self) -> FitLoop:
        return FitLoop(self._trainer)

    @property
    def _is_listed(self) -> bool:
        """Whether Lightning has this as a training loader. It may validate on it as well."""
        return self in self._loop.loaders

    @property
    def _is_training(self) -> bool:
        """Whether this is being trained on, perhaps hidden inside an iterable of the user's."""
        return self._trainer.training and (self._is_listed or self not in self._loop.val_loaders)

    @property
    def _parts(self) -> tuple[Training, BaseLoader]:
        """The training, and a copy of its loader for every other loop."""
        # Made late, and by rank: this object may be made before the processes are.
        ranks = Ranks.of_strategy(self._trainer.strategy)
        if ranks not in self._made:
            trained = on_ranks(self._given, ranks, self._replan)
            training = Training(trained, self._trainer, self._mean_over, self._data_changed)
            self._made[ranks] = training, on_ranks(copy.copy(self._given), ranks, self._replan)
        return self._made[ranks]

    @property
    def _training(self) -> Training:
        return self._parts[0]

    @property
    def _loader(self) -> BaseLoader:
        is_fitting = self._trainer.training and self._is_listed
        return self._training.loader if is_fitting or self._evaluated is None else self._parts[1]

    def _evaluation(self) -> Iterator[Any]:
        """Serve epoch 0, so that every evaluation has the same batches."""
        if not self._is_training:  # a look may be taken on one rank alone
            self._check_packs()
        cursor = cursor_of(loader := self._parts[1])
        cursor.seek(cursor.feed.first_place(0))
        loader.set_epoch(0)
        if self._mean_over is None:
            pairs = loader.with_indices()
        else:
            steps = loop_steps(loader, self._mean_over, self._trainer.strategy.model)
            pairs = ((step.indices, step) for step in steps)
        self._evaluated = served = []
        for indices, item in pairs:
            served.append([] if cursor.feed.size is None else indices)
            if cursor.reached.finished:
                next(pairs, None)  # this stops the workers, and Lightning never asks past the end
            yield item

    def _hidden_training(self) -> Iterator[Any]:
        if self._loop.is_resuming and not (self._begun or self._loop.is_at_last_batch):
            self._check_has_state()
        self._enter(goes_on=True)
        if self._promised and self._promised != (length := len(self)):
            raise RuntimeError(
                f"epoch {self._loop.epoch} has {length} batches, but Lightning counted "
                f"{self._promised}, and cannot recount a loader inside an iterable of your own; "
                "give Lightning the LightningLoader itself, or pin a sampler's num_batches="
            )
        yield from self._training

    def _begin_epoch(self) -> None:
        """Put our training loaders and Lightning's counters at the same place."""
        loop = self._loop
        if not (self._trainer.training and self._is_listed):
            return
        if self._begun == (loop.fetcher, loop.epoch):  # another of ours has done it for all
            return
        is_within = loop.is_resuming and self._resume()
        for each in (ours := self._ours):
            each._enter(goes_on=is_within or not loop.is_resuming)
        loop.fetch_from([each._training if each in ours else each for each in loop.loaders])
        if not is_within or len(loop.loaders) > 1:
            return
        if self._training.feed.size is not None:
            loop.move_to(self._training.position)  # other ranks or settings give another count
        elif not self._training.place.finished:
            loop.expect_more()

    @property
    def _ours(self) -> list["LightningLoader"]:
        return [each for each in self._loop.loaders if isinstance(each, LightningLoader)]

    def _reopen_last_epoch(self) -> None:
        """Lightning counts an epoch that it stopped as done, and after the last begins no other."""
        if self._loop.is_resuming and self._loop.epoch == self._trainer.max_epochs:
            self._ours[0]._resume()

    def _resume(self) -> bool:
        """Settle where a resumed run goes on, and return whether that is within an epoch."""
        loop, ours, states = self._loop, self._ours, self._loop.states
        for each, state in states:
            if each in ours:
                each._saved = state
        loop.forget_states()
        epoch = loop.open_epoch(self._saved)
        if epoch is None or not all(each._goes_on_in(epoch) for each in ours):
            loop.resume_before(loop.epoch)
            return False
        for each in ours:
            each._check_has_state()
        for each, state in states:
            each.load_state_dict(state)
        loop.resume_within(epoch)
        return True

    def _goes_on_in(self, epoch: int) -> bool:
        """Say whether the saved place is within `epoch`, in the two cases where it may not be."""
        if epoch < self._loop.epoch:  # Lightning stopped it early, and new data may have come since
            try:
                self._training.restored(self._saved or {})
            except ValueError as error:
                warnings.warn(f"the rest of the stopped epoch is left out: {error}", stacklevel=2)
                return False
        elif self._saved and self._loop.is_at_last_batch:  # that may be of the epoch before
            place = self._training.restored(self._saved)
            return place.position > 0 or place.finished
        return True

    def _check_has_state(self) -> None:
        if self._loop.position and not self._saved:
            raise RuntimeError(
                f"Lightning resumes at batch {self._loop.position}, but has restored no state for "
                "this loader; resume from a checkpoint that was saved at the end of an epoch"
            )

    def _check_packs(self) -> None:
        if not self._is_checked:
            check_model(self._trainer.strategy.model, self._training.loader.collate_fn)
            self._is_checked = True

    def _enter(self, goes_on: bool) -> None:
        self._check_packs()
        self._training.enter(self._saved, goes_on)
        self._saved = self._evaluated = None
        self._begun = self._loop.fetcher, self._loop.epoch


class _EpochHook(SequentialSampler):
    """A loader's `sampler`. Lightning calls its `set_epoch` when an epoch's place is settled.

    Under `overfit_batches`, Lightning would rebuild a loader with any other kind of sampler.
    """

    def __init__(self, begin_epoch: Callable[[], None]) -> None:
        super().__init__(())
        self._begin_epoch = begin_epoch

    def set_epoch(self, epoch: int) -> None:
        self._begin_epoch()
