"""A loader that Lightning trains on. Lightning counts the epochs, and reads ahead of training."""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

from omniloader._run.feed import Event, Place
from omniloader._run.loader import BaseLoader, cursor_of, server_of
from omniloader._run.serving import Item
from omniloader._state.wrappers import Entry, state_in
from omniloader.integrations._fit_loop import FitLoop
from omniloader.integrations._wrapper import for_deepspeed
from omniloader.loading.steps import MeanOver, steps_from


class Training:
    """What Lightning's fetcher loops over. With `mean_over`, its items are steps."""

    def __init__(
        self, loader: BaseLoader, trainer: Any, mean_over: MeanOver | None, data_changed: bool
    ) -> None:
        self.loader, self._cursor, self.feed = loader, cursor_of(loader), cursor_of(loader).feed
        self._trainer, self._mean_over, self._data_changed = trainer, mean_over, data_changed
        self._per_item = self.feed.per_step if mean_over else 1
        self._first = self._start = self._cursor.start
        self._is_due = False  # whether the epoch's first loop is still to come
        # The committed place and those read since, each with the number of items before it. A
        # signal handler may save at any moment, so the list is replaced and never changed.
        self._read: list[tuple[int, Place, list[Event]]] = [(0, self._first, [])]

    @property
    def place(self) -> Place:
        """The place after the last item that was trained on."""
        read, trained = self._read, FitLoop(self._trainer).trained
        return next((place for count, place, _ in read[::-1] if count <= trained), read[0][1])

    @property
    def position(self) -> int:
        """The number of the epoch's items that came before a resume."""
        return self._start.position // self._per_item

    def commit(self) -> None:
        """Tell the cursor of what Lightning has trained on since the last call."""
        while len(self._read) > 1 and self._read[1][0] <= FitLoop(self._trainer).trained:
            self._read = self._read[1:]
            self._cursor.commit(*self._read[0][1:])

    def length(self, start: Place) -> int:
        return -(-self.feed.length(start) // self._per_item)

    def __len__(self) -> int:
        epoch = self._order_of(FitLoop(self._trainer).epoch)
        return self.length(
            self._start if self._start.epoch == epoch else self.feed.first_place(epoch)
        )

    @cached_property
    def longest(self) -> int:
        """The most items of any epoch, since OneCycleLR fails on more steps than it was told."""
        epochs = {*map(self._order_of, range(max(1, self._trainer.max_epochs)))}
        return max(self.length(self.feed.first_place(each)) for each in epochs)

    def restored(self, saved: Entry) -> Place:
        return self.feed.restore(state_in(saved), self._data_changed)

    def enter(self, saved: Entry | None, goes_on: bool) -> None:
        """Begin Lightning's epoch. With `goes_on`, it is the rest of the `saved` one."""
        loop, feed = FitLoop(self._trainer), self.feed
        epoch, overfits = self._order_of(loop.epoch), self._trainer.overfit_batches
        if overfits and loop.is_at_last_batch:
            saved = None  # no loop would use it up, and the next epoch is epoch 0 again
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
        self.commit()
        self._start, self._read, self._is_due = place, [(loop.trained, place, [])], True
        self._cursor.seek(place)
        self._cursor.set_epoch(place.epoch)  # if it is finished, the loop is empty
        self._cursor.begin()

    def __iter__(self) -> Iterator[Any]:
        count, start, _ = self._read[-1]
        if not self._is_due:  # beside a longer loader, there are several loops in an epoch
            start = self.feed.first_place(start.epoch, start)
        self._is_due, promised = False, 0
        if self.feed.size is not None and len(FitLoop(self._trainer).loaders) == 1:
            promised = count + len(self) - self.position
        for value, _, place, events in self._items(start):
            # Lightning validates only after as many items as it was told, and passes over a None.
            is_served = value is not None or (count < promised and not start.finished)
            count += is_served
            self._read = [*self._read, (count, place, events)]
            self.commit()
            if is_served:
                yield value

    def _items(self, start: Place) -> Iterator[Item]:
        server, model = server_of(self.loader), self._trainer.strategy.model
        if self._mean_over is None:
            if server.settings.has_step_size:
                raise TypeError(
                    "with step_size or step_tokens, use LightningLoader(...).steps(...)"
                )
            items = server.batches(start)
        else:
            items = steps_from(server, start, self._mean_over, model)
        with closing(items):
            for item in items:
                if item.place.finished:
                    deque(items, 0)  # this stops the workers, and Lightning never asks past the end
                if self._mean_over and item.value:
                    item = item._replace(value=for_deepspeed(item.value, model))
                yield item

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
