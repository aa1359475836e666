"""omniloader in a Lightning `Trainer`.

Nothing of Lightning is imported, so this serves both `lightning` and `pytorch_lightning`.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader, SequentialSampler
from typing_extensions import override

from omniloader._run.indexed import IndexedFeed
from omniloader._run.loop import FeedLoader
from omniloader._run.ranks import gather_from_ranks
from omniloader.integrations import _fit_loop
from omniloader.integrations._fit_loop import FitLoop
from omniloader.integrations._ranked import Entry, as_entry, check_given, on_ranks
from omniloader.integrations._ranks import Ranks
from omniloader.integrations._training import Training
from omniloader.integrations._wrapper import Given, Wrapper
from omniloader.loading.mapping import check_one_output_each, rows_of
from omniloader.loading.steps import MeanOver

__all__ = ["LightningLoader"]


class LightningLoader(Wrapper):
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
        self._made: dict[Ranks, tuple[Training, FeedLoader]] = {}
        self._saved: Entry | None = None  # a checkpoint's entry, until its epoch begins
        self._begun: tuple[object, int] | None = None  # the fetcher and epoch of the last start
        self._evaluated: list[list[Any]] | None = None  # the last pass's indices, unless it trained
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
        feed, batches, outputs = self._loader.feed, self._evaluated or [], list(outputs)
        if not isinstance(feed, IndexedFeed):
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
        return [found.get(index) for index in range(len(feed.planner.lengths))]

    @property
    @override
    def batch_sampler(self) -> Any:
        """This rank's part of a DataLoader's batch sampler, or else `None`."""
        if _fit_loop.deepspeed_asks(self):
            raise AttributeError("batch sizes vary, so DeepSpeed must keep its default")
        return super().batch_sampler

    def __len__(self) -> int:
        """Return the number of this rank's batches or steps in the whole epoch."""
        training = self._training
        if not self._is_training:
            return training.length(training.loader.feed.first_place(0))
        is_estimate = _fit_loop.estimates_steps()
        length = training.longest if is_estimate else training.length(training.place_in_epoch)
        if _fit_loop.setting_up():
            self._promised = length
        return length

    def __iter__(self) -> Iterator[Any]:
        if (fit_loop := _fit_loop.setting_up()) and fit_loop.trainer is not self._trainer:
            raise RuntimeError(
                "this LightningLoader was made for another Trainer, so it would neither reshuffle "
                "nor resume; make a new one for each Trainer, or return it from train_dataloader()"
            )
        fetcher = _fit_loop.calling_fetcher()
        if self._is_listed and fetcher is not None and fetcher is self._loop.fetcher:
            # While it sets up, Lightning makes an iterator without knowing where it will resume.
            is_settled = self._begun and self._begun[0] is fetcher
            return self._training_pass() if is_settled else iter(())
        if self._is_training and not self._is_listed:
            return self._hidden_pass()
        return self._evaluation_pass()

    def state_dict(self) -> dict[str, Any]:
        """Return the whole job's place after the last batch that was trained on."""
        if saved := self._saved or self._loop.state_of(self):
            return dict(saved)
        loader = self._training.loader
        return as_entry(loader, loader.feed.save(self._training.place))

    def load_state_dict(self, state: Entry) -> None:
        """Make the next training pass the rest of the saved epoch, on any number of ranks."""
        self._saved = state
        if self._is_training and not self._is_listed and state["epoch"] < self._loop.epoch:
            self._loop.resume_before(self._loop.epoch)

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
    def _parts(self) -> tuple[Training, FeedLoader]:
        """The training, and a twin of its loader for every other pass, which moves no place."""
        # Looked up late, and by rank: this object may be made before the processes are.
        ranks = Ranks.of_strategy(self._trainer.strategy)
        if ranks not in self._made:
            loader = on_ranks(self._given, ranks, self._replan)
            training = Training(loader, self._trainer, self._mean_over, self._data_changed)
            self._made[ranks] = training, copy.copy(loader)
        return self._made[ranks]

    @property
    def _training(self) -> Training:
        return self._parts[0]

    @property
    @override
    def _loader(self) -> FeedLoader:
        is_fitting = self._trainer.training and self._is_listed
        return self._training.loader if is_fitting or self._evaluated is None else self._parts[1]

    def _evaluation_pass(self) -> Iterator[Any]:
        """Serve epoch 0, so that every evaluation has the same batches."""
        training, loader = self._parts
        loader.go_to(loader.feed.first_place(0))
        self._evaluated = served = []
        for indices, item in training.items_of(loader):
            served.append(indices if isinstance(loader.feed, IndexedFeed) else [])
            yield item

    def _training_pass(self) -> Iterator[Any]:
        for item in self._training.items(is_alone=self._loop.loaders == [self]):
            self._evaluated = None
            yield item

    def _hidden_pass(self) -> Iterator[Any]:
        self._enter(goes_on=True)
        if self._promised and self._promised != (length := len(self)):
            raise RuntimeError(
                f"epoch {self._loop.epoch} has {length} batches, but Lightning counted "
                f"{self._promised}, and cannot recount a loader inside an iterable of your own; "
                "give Lightning the LightningLoader itself, or pin a sampler's num_batches="
            )
        yield from self._training_pass()

    def _begin_epoch(self) -> None:
        """Put our training loaders and Lightning's counters at the same place."""
        loop = self._loop
        if not (self._trainer.training and self._is_listed):
            return
        if self._begun == (loop.fetcher, loop.epoch):  # another of ours has done it for all
            return
        ours = [each for each in loop.loaders if isinstance(each, LightningLoader)]
        is_within = loop.is_resuming and self._resume(ours)
        for each in ours:
            each._enter(goes_on=is_within or not loop.is_resuming)
        loop.recount()
        if not is_within or len(loop.loaders) > 1:
            return
        if isinstance(self._loader.feed, IndexedFeed):
            loop.move_to(self._training.position)  # other ranks or settings give another count
        elif not self._training.place.finished:
            loop.expect_more()

    def _resume(self, ours: list["LightningLoader"]) -> bool:
        """Settle where a resumed run goes on, and return whether that is within an epoch."""
        loop = self._loop
        states = loop.states
        for each, state in states:
            if each in ours:
                each._saved = state
        loop.forget_states()
        epoch = loop.open_epoch(self._saved)
        if epoch is None or not all(each._goes_on_in(epoch) for each in ours):
            loop.resume_before(loop.epoch)
            return False
        if loop.position and not all(each._saved for each in ours):
            raise RuntimeError(
                f"Lightning resumes at batch {loop.position}, but the checkpoint has no state for "
                "this loader; resume from a checkpoint that was saved at the end of an epoch"
            )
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

    def _enter(self, goes_on: bool) -> None:
        self._training.enter(self._saved, goes_on)
        self._saved, self._begun = None, (self._loop.fetcher, self._loop.epoch)


class _EpochHook(SequentialSampler):
    """A loader's `sampler`. Lightning calls its `set_epoch` when an epoch's place is settled.

    Under `overfit_batches`, Lightning would rebuild a loader with any other kind of sampler.
    """

    def __init__(self, begin_epoch: Callable[[], None]) -> None:
        super().__init__(())
        self._begin_epoch = begin_epoch

    def set_epoch(self, epoch: int) -> None:
        self._begin_epoch()
