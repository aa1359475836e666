"""A loader that Lightning trains on. Lightning counts the epochs, and reads ahead of training."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import repeat
from typing import Any

from omniloader._run.batched import BatchFeed
from omniloader._run.feed import Place
from omniloader._run.indexed import IndexedFeed
from omniloader._run.loop import FeedLoader
from omniloader.integrations._fit_loop import FitLoop
from omniloader.integrations._ranked import Entry, state_in
from omniloader.integrations._wrapper import deepspeed_boundary
from omniloader.loading.steps import MeanOver, steps_of

_READ_AHEAD = 8  # more than Lightning does, in case a user's iterable adds to that


class Training:
    """Starts `loader` where each epoch begins. With `mean_over`, its items are steps."""

    def __init__(
        self, loader: FeedLoader, trainer: Any, mean_over: MeanOver | None, data_changed: bool
    ) -> None:
        self.loader, self._trainer, self._mean_over = loader, trainer, mean_over
        self._data_changed = data_changed
        self._first = self._start = loader.start
        self._is_due = False  # whether the epoch's first pass is still to come
        # The latest places, each with the number of items before it. A signal handler may save at
        # any moment, so this is replaced and never changed.
        self._places = [(0, self._first)]

    @property
    def place(self) -> Place:
        """The place after the last item that was trained on."""
        trained, places = FitLoop(self._trainer).trained, self._places
        return next((place for count, place in places[::-1] if count <= trained), places[0][1])

    @property
    def place_in_epoch(self) -> Place:
        """Where Lightning's present epoch began, or where it will."""
        epoch = self._order_of(FitLoop(self._trainer).epoch)
        return self._start if self._start.epoch == epoch else self.loader.feed.first_place(epoch)

    @property
    def position(self) -> int:
        """The number of the epoch's items that came before a resume."""
        return self._start.position // self._width

    def length(self, place: Place) -> int:
        return -(-self.loader.feed.length(place) // self._width)

    @cached_property
    def longest(self) -> int:
        """The most items of any epoch, since OneCycleLR fails on more steps than it was told."""
        feed, epochs = self.loader.feed, range(max(1, self._trainer.max_epochs))
        if isinstance(feed, BatchFeed) and feed.planner.has_known_count:
            return self.length(self.place_in_epoch)
        return max(self.length(feed.first_place(each)) for each in {*map(self._order_of, epochs)})

    def restored(self, saved: Entry) -> Place:
        return self.loader.feed.restore(state_in(saved), self._data_changed)

    def enter(self, saved: Entry | None, goes_on: bool) -> None:
        """Begin Lightning's epoch. With `goes_on`, it is the rest of the `saved` one."""
        loop, feed = FitLoop(self._trainer), self.loader.feed
        epoch, overfits = self._order_of(loop.epoch), self._trainer.overfit_batches
        if overfits and loop.is_at_last_batch:
            saved = None  # no pass would use it up, and the next epoch is epoch 0 again
        # Nothing is trained after lr_find either, which takes its training back.
        is_new = bool(loop.trained) and not overfits
        place = self.place if is_new else self._first
        if saved and (goes_on or feed.endless):
            place, is_new = self.restored(saved), False
        elif saved:
            with suppress(ValueError):  # a new epoch may have new data, and then counts from 0
                place, is_new = self.restored(saved), True
        elif feed.endless:
            self._check_mix(has_trained=is_new)
        if not feed.endless and (is_new or place.epoch != epoch):
            place = feed.first_place(epoch, place)
        self._start, self._places, self._is_due = place, [(loop.trained, place)], True
        self.loader.go_to(place)
        self.loader.set_epoch(place.epoch)  # if it is finished, the pass is empty

    def items(self, is_alone: bool) -> Iterator[Any]:
        """Run a pass. Beside a longer loader, there are several in an epoch."""
        loader, (count, place) = self.loader, self._places[-1]
        if not self._is_due:
            loader.go_to(place := loader.feed.first_place(place.epoch, place))
        self._is_due, first = False, count
        for count, (_, item) in enumerate(self.items_of(loader), first + 1):
            self._places = [*self._places[-_READ_AHEAD:], (count, loader.reached)]
            yield item
        self._places = [*self._places[:-1], (count, loader.place)]
        if isinstance(loader.feed, IndexedFeed) and is_alone:
            # Lightning validates only after as many items as it was told, and passes over a None.
            # Items are missing if all of their samples were None, or if a step had no target.
            yield from repeat(None, self.length(place) - self.position - (count - first))

    def items_of(self, loader: FeedLoader) -> Iterator[tuple[list[Any], Any]]:
        """Loop over `loader`, which may be a twin of this one. Each item comes with its indices."""
        if self._mean_over is None:
            pairs = loader.with_indices()
        else:
            model = self._trainer.strategy.model
            steps, within = steps_of(loader, self._mean_over, model), deepspeed_boundary(model)
            pairs = ((step.indices, step.within(within)) for step in steps)
        for pair in pairs:
            loader.keep_look()
            if loader.reached.finished:
                next(pairs, None)  # this stops the workers, and Lightning never asks past the end
            yield pair

    @property
    def _width(self) -> int:
        """How many of the feed's positions make an item."""
        feed = self.loader.feed
        return feed.share.per_step if self._mean_over and isinstance(feed, BatchFeed) else 1

    def _order_of(self, epoch: int) -> int:
        return 0 if self._trainer.overfit_batches else epoch

    def _check_mix(self, has_trained: bool) -> None:
        if self._trainer.reload_dataloaders_every_n_epochs:
            raise ValueError(
                "reload_dataloaders_every_n_epochs would start a Mix again at each reload; leave "
                "it at 0, and to change the mix over time, make its weights a function"
            )
        if has_trained and not self.place.position:
            warnings.warn(
                "the Mix starts from its beginning, although the model has trained on "
                f"{FitLoop(self._trainer).trained} batches; to go on with a Mix, pass ckpt_path= "
                "to fit",
                stacklevel=2,
            )
