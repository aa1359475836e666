"""omniloader's batch samplers and streams in a Lightning `Trainer`.

Nothing of Lightning is imported, so this serves both `lightning` and `pytorch_lightning`.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, SequentialSampler
from typing_extensions import override

from omniloader._run import guards
from omniloader.integrations._feeds import Feed, SamplerFeed, State, StreamFeed, feed_of
from omniloader.integrations._fit_loop import FitLoop
from omniloader.integrations._loader import check_loader
from omniloader.integrations._looping import FeedAttributes
from omniloader.integrations._ranks import Ranks
from omniloader.streaming.loader import StreamLoader

__all__ = ["LightningLoader"]


class LightningLoader(FeedAttributes):
    """A loader that Lightning shards once, reshuffles each epoch and resumes exactly.

    Return it from a `*_dataloader` hook, or pass it to `fit`, `validate`, `test` or `predict`.

    Args:
        loader: A DataLoader over one of omniloader's batch samplers, or a `StreamLoader`. If you
            have sharded it yourself, it is used as it is.
        trainer: The trainer that will run it. In a hook, that is `self.trainer`.
        replan: Accept a mid-epoch checkpoint that has another batch size, budget or policy.

    Attributes:
        dataset: The DataLoader's dataset.
    """

    def __init__(
        self, loader: DataLoader[Any] | StreamLoader, trainer: Any, *, replan: bool = False
    ) -> None:
        check_loader(loader, replan)
        if not hasattr(trainer, "fit_loop"):
            raise TypeError(
                f"trainer must be a Lightning Trainer, got {trainer!r}; "
                "under Fabric, use omniloader.integrations.fabric.FabricLoader"
            )
        if isinstance(loader, DataLoader):
            self.dataset = loader.dataset
            # Lightning fills this in under seed_everything(workers=True).
            self.worker_init_fn: Callable[[int], None] | None = loader.worker_init_fn
        self.sampler = _EpochHook(self._begin_epoch)
        self._original, self._trainer, self._replan = loader, trainer, replan
        self._feeds: dict[tuple[Ranks, bool], Feed] = {}
        self._saved: State | None = None  # a state that waits for its pass
        self._begun: tuple[object, int] | None = None  # the fetcher and epoch of the last start
        self._offset = 0  # the number of batches that Lightning trained on before the latest pass
        self._served = {True: 0, False: 0}  # by the latest pass of training, and of evaluation
        self._evaluated_last = False

    @property
    @override
    def batch_sampler(self) -> Any:
        """This rank's batch sampler, for `restore_order` and `step_totals`. `None` for a stream."""
        return super().batch_sampler if isinstance(self._original, DataLoader) else None

    def __len__(self) -> int:
        """Return the number of this rank's batches in the whole epoch."""
        feed = self._feed_for(self._is_training)
        if not self._is_training or isinstance(feed, StreamFeed):
            return feed.length(0)
        if feed.may_vary and guards.estimates_steps():
            return self._longest_epoch
        length = feed.length(self._order_of(self._loop.epoch))
        # Lightning cannot be made to recount a hidden loader, so len() lets the sampler object.
        return length if self._is_listed else len(feed.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        guards.check_trainer(self._trainer)
        loop, fetcher = self._loop, guards.lightning_fetcher()
        if self._is_listed and fetcher is not None and fetcher is loop.fetcher:
            # While it sets up, Lightning makes an iterator without knowing where it will resume.
            is_settled = self._begun and self._begun[0] is fetcher
            return self._training_pass() if is_settled else iter(())
        if self._is_training and not self._is_listed:
            return self._hidden_pass()
        return self._evaluation_pass()

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that was trained on.

        With a `StreamLoader` it holds every rank's place, so every process must call it.
        """
        if self._saved:
            return dict(self._saved)
        if self._is_listed or self._begun:
            return self._feed_for(True).state_dict(self._consumed)
        return self._feed_for(False).state_dict(self._served[False])

    def load_state_dict(self, state: State) -> None:
        """Make the next pass the rest of the saved epoch, on any number of ranks."""
        loop = self._loop
        if self._is_training and not self._is_listed:
            self._feed_for(True).load_state_dict(state)
            if state["epoch"] < loop.epoch:
                loop.resume_before(loop.epoch)
        else:
            self._saved = state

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
    def _consumed(self) -> int:
        """The batches of the latest training pass, less any that are read ahead or in flight."""
        return min(max(self._loop.trained - self._offset, 0), self._served[True])

    @cached_property
    def _longest_epoch(self) -> int:
        """Schedulers such as OneCycleLR fail if there are more steps than they were told."""
        epochs = {self._order_of(epoch) for epoch in range(max(1, self._trainer.max_epochs))}
        return max(map(self._feed_for(True).length, epochs))

    @property
    @override
    def _feed(self) -> Feed:
        is_fitting = self._trainer.training and self._is_listed
        return self._feed_for(is_fitting or not self._evaluated_last)

    def _feed_for(self, trains: bool) -> Feed:
        """Evaluation gets a spare feed wherever it could move the place of training."""
        is_spare = not trains and (self._is_listed or isinstance(self._original, StreamLoader))
        # Looked up late, and by rank: this object may be made before the processes are.
        key = (Ranks.of_strategy(self._trainer.strategy), is_spare)
        if key not in self._feeds:
            loader = self._original
            if isinstance(loader, StreamLoader) and is_spare:
                loader = StreamLoader(**loader.arguments)
            self._feeds[key] = feed_of(loader, key[0], self._replan)
        feed = self._feeds[key]
        if isinstance(feed, SamplerFeed):
            feed.loader.worker_init_fn = self.worker_init_fn
        return feed

    def _order_of(self, epoch: int) -> int:
        return 0 if self._trainer.overfit_batches else epoch

    def _evaluation_pass(self) -> Iterator[Any]:
        """Serve epoch 0, so that every evaluation has the same batches."""
        feed = self._feed_for(False)
        if isinstance(feed, StreamFeed):
            feed.restart()
        if self._saved and not self._is_listed:
            feed.load_state_dict(self._saved)
            self._saved = None
        feed.set_epoch(0)
        yield from self._counted(feed, trains=False)

    def _training_pass(self) -> Iterator[Any]:
        feed = self._feed_for(True)
        self._offset += self._served[True]  # beside a longer loader, it has several passes an epoch
        feed.set_epoch(self._order_of(self._loop.epoch))
        yield from self._counted(feed, trains=True)

    def _hidden_pass(self) -> Iterator[Any]:
        self._enter(goes_on=True)
        yield from self._training_pass()

    def _counted(self, feed: Feed, trains: bool) -> Iterator[Any]:
        left = feed.left if isinstance(feed, SamplerFeed) else None
        self._served[trains], batches = 0, iter(feed)
        for count, batch in enumerate(batches, 1):
            if count == left:
                next(batches, None)  # this stops the workers, and Lightning never asks past the end
            self._served[trains], self._evaluated_last = count, not trains
            yield batch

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
        if is_within and len(loop.loaders) == 1 and isinstance(self._feed, SamplerFeed):
            loop.move_to(self._feed.position)  # on other ranks, a fixed grid has another count
        loop.recount()

    def _resume(self, ours: list["LightningLoader"]) -> bool:
        """Settle where a resumed run goes on, and return whether that is within an epoch."""
        loop = self._loop
        states = loop.take_states()
        for each, state in states:
            if each in ours:
                each._saved = state
        epoch = loop.open_epoch(self._saved)
        if epoch is not None and epoch < loop.epoch and not all(each._fits() for each in ours):
            epoch = None
        if epoch is None:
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

    def _fits(self) -> bool:
        """Say whether an epoch that Lightning stopped early, and counts as done, can go on."""
        try:
            self._feed_for(True).load_state_dict(self._saved or {})
        except ValueError as error:
            warnings.warn(f"the rest of the stopped epoch is left out: {error}", stacklevel=2)
            return False
        return True

    def _enter(self, goes_on: bool) -> None:
        """Prepare this epoch's pass. With `goes_on`, it is the rest of a loaded state's epoch."""
        loop, feed = self._loop, self._feed_for(True)
        epoch, saved, self._saved = self._order_of(loop.epoch), self._saved, None
        if self._trainer.overfit_batches and loop.is_at_last_batch:
            saved = None  # no pass would use it up, and the next epoch is epoch 0 again
        if saved and (goes_on or feed.endless):
            feed.load_state_dict(saved)
        elif saved and saved["epoch"] < epoch:
            with suppress(ValueError):  # a new epoch may have new data, and then counts from 0
                feed.load_state_dict(saved)
        elif isinstance(feed, StreamFeed) and feed.endless:
            self._continue_mix(feed)
        feed.set_epoch(epoch)
        feed.tell_dataset(epoch)
        self._begun, self._offset, self._served[True] = (loop.fetcher, loop.epoch), loop.trained, 0

    def _continue_mix(self, feed: StreamFeed) -> None:
        trainer, trained = self._trainer, self._loop.trained
        if trainer.reload_dataloaders_every_n_epochs:
            raise ValueError(
                "reload_dataloaders_every_n_epochs would start a Mix again at each reload; leave "
                "it at 0, and to change the mix over time, make its weights a function"
            )
        if trainer.overfit_batches or not trained:  # lr_find trains, and then takes that back
            feed.restart()
            return
        feed.rewind(self._consumed)
        if not feed.position:
            warnings.warn(
                f"the Mix starts from its beginning, although the model has trained on {trained} "
                "batches; to go on with a Mix, pass ckpt_path= to fit",
                stacklevel=2,
            )


class _EpochHook(SequentialSampler):
    """A loader's `sampler`. Lightning calls its `set_epoch` when an epoch's place is settled.

    Under `overfit_batches`, Lightning would rebuild a loader with any other kind of sampler.
    """

    def __init__(self, begin_epoch: Callable[[], None]) -> None:
        super().__init__(())
        self._begin_epoch = begin_epoch

    def set_epoch(self, epoch: int) -> None:
        self._begin_epoch()
