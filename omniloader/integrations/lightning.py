"""omniloader's batch samplers and streams in a Lightning `Trainer`.

Nothing of Lightning is imported, so this serves both `lightning` and `pytorch_lightning`.
"""

import warnings
from collections.abc import Callable, Iterator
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
        elif loader.endless and trainer.reload_dataloaders_every_n_epochs:
            raise ValueError(
                "reload_dataloaders_every_n_epochs would start a Mix again at each reload; leave "
                "it at 0, and to change the mix over time, make its weights a function"
            )
        self.sampler = _EpochHook(self._begin_epoch)
        self._original, self._trainer, self._replan = loader, trainer, replan
        self._feeds: dict[tuple[Ranks, bool], Feed] = {}
        self._saved: State | None = None  # a state that waits for its pass
        self._states: list[tuple[Any, State]] = []  # those of all training loaders, likewise
        self._begun: tuple[object, int] | None = None  # the fetcher and epoch of the last start
        self._offset = 0  # the number of batches that Lightning trained on before the latest pass
        self._served = {True: 0, False: 0}  # by the latest pass of training, and of evaluation

    def __len__(self) -> int:
        """Return the number of this rank's batches in the whole epoch."""
        trains = self._trainer.training and self._trains
        feed = self._feed_for(trains)
        if trains and isinstance(feed, SamplerFeed) and feed.may_vary and guards.estimates_steps():
            # Schedulers such as OneCycleLR fail if there are more steps than they were told.
            epochs = range(max(1, self._trainer.max_epochs))
            return max(feed.length(self._order_of(epoch)) for epoch in epochs)
        return feed.length(self._order_of(self._loop.epoch) if trains else 0)

    def __iter__(self) -> Iterator[Any]:
        fetcher = guards.lightning_fetcher()
        if fetcher is None or fetcher is not self._loop.fetcher:
            return self._evaluation_pass()
        # While it sets up, Lightning makes an iterator without knowing where it will resume.
        return self._training_pass() if self._begun and self._begun[0] is fetcher else iter(())

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that was trained on.

        With a `StreamLoader` it holds every rank's place, so every process must call it.
        """
        if self._saved:
            return dict(self._saved)
        return self._feed.state_dict(self._consumed if self._trains else self._served[False])

    def load_state_dict(self, state: State) -> None:
        """Make the next pass the rest of the saved epoch, on any number of ranks."""
        self._saved, self._states = state, self._loop.states

    @property
    def _loop(self) -> FitLoop:
        return FitLoop(self._trainer)

    @property
    def _trains(self) -> bool:
        """Whether this is a training loader. It may be given for validation as well."""
        return self in self._loop.loaders

    @property
    def _consumed(self) -> int:
        """The batches of the latest training pass, less any that are read ahead or in flight."""
        return min(max(self._loop.trained - self._offset, 0), self._served[True])

    @property
    @override
    def _feed(self) -> Feed:
        return self._feed_for(self._trains)

    def _feed_for(self, trains: bool) -> Feed:
        # Looked up late, and by rank: this object may be made before the processes are.
        key = (Ranks.of_strategy(self._trainer.strategy), trains)
        if key not in self._feeds:
            loader = self._original
            if isinstance(loader, StreamLoader) and not trains:
                loader = StreamLoader(**loader.arguments)  # training may be using the original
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
        if self._saved and not self._trains:
            feed.load_state_dict(self._saved)
            self._saved = None
        feed.set_epoch(0)
        yield from self._counted(feed, trains=False)

    def _training_pass(self) -> Iterator[Any]:
        feed = self._feed_for(True)
        self._offset += self._served[True]  # beside a longer loader, it has several passes an epoch
        feed.set_epoch(self._order_of(self._loop.epoch))
        yield from self._counted(feed, trains=True)

    def _counted(self, feed: Feed, trains: bool) -> Iterator[Any]:
        left = feed.length(feed.epoch) - feed.position if isinstance(feed, SamplerFeed) else None
        self._served[trains], batches = 0, iter(feed)
        for count, batch in enumerate(batches, 1):
            if count == left:
                next(batches, None)  # this stops the workers, and Lightning never asks past the end
            self._served[trains] = count
            yield batch

    def _begin_epoch(self) -> None:
        """Put our training loaders and Lightning's counters at the same place."""
        loop = self._loop
        if not self._trainer.training or not self._trains:
            return
        if self._begun == (loop.fetcher, loop.epoch):  # another of ours has done it for all
            return
        ours = [each for each in loop.loaders if isinstance(each, LightningLoader)]
        is_open = loop.is_resuming and self._resume(loop, ours)
        for each in ours:
            each._enter(loop, is_open)
        loop.recount()

    def _resume(self, loop: FitLoop, ours: list["LightningLoader"]) -> bool:
        """Settle where a resumed run goes on, and return whether that is within an epoch."""
        states, self._states = loop.states or self._states, []
        loop.drop_states()
        saved = next((state for each, state in states if each is self), self._saved or {})
        epoch = loop.has_more_of(saved)
        for each, state in states:
            if epoch is not None or each in ours:
                each.load_state_dict(state)
        if epoch is None:
            loop.resume_before(loop.epoch)
        else:
            loop.resume_within(epoch)
        return epoch is not None

    def _enter(self, loop: FitLoop, is_open: bool) -> None:
        feed, epoch = self._feed_for(True), self._order_of(loop.epoch)
        saved, self._saved = self._saved, None
        if is_open and loop.position and not saved:
            raise RuntimeError(
                f"Lightning resumes at batch {loop.position}, but the checkpoint has no state for "
                "this loader; resume from a checkpoint that was saved at the end of an epoch"
            )
        if saved and (is_open or feed.endless):
            feed.load_state_dict(saved)
        elif isinstance(feed, StreamFeed) and feed.endless:
            self._continue_mix(feed, loop)
        feed.set_epoch(epoch)
        feed.tell_dataset(epoch)
        if is_open and isinstance(feed, SamplerFeed) and len(loop.loaders) == 1:
            loop.move_to(feed.position)
        self._begun, self._offset, self._served[True] = (loop.fetcher, loop.epoch), loop.trained, 0

    def _continue_mix(self, feed: StreamFeed, loop: FitLoop) -> None:
        if self._trainer.overfit_batches or loop.is_resuming:  # as it is after lr_find
            feed.restart()
        else:
            feed.rewind(self._consumed)
        if loop.trained and not (feed.position or self._trainer.overfit_batches):
            warnings.warn(
                f"the Mix starts from its beginning, although the model has trained on "
                f"{loop.trained} batches; to go on with a Mix, pass ckpt_path= to fit",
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
