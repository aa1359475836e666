"""One loop's steps: the thread that plans them, its readers, and its link to the other ranks."""

import atexit
import os
import time
import warnings
from collections import deque
from collections.abc import Generator
from itertools import groupby
from typing import Any

from omniloader._run.background import Background, Signals
from omniloader._run.feed import Job, Slot
from omniloader._run.peers import Alone, Channel, connect
from omniloader._run.ranks import World
from omniloader.streaming._lane import MOST_LANES
from omniloader.streaming._place import Round, Start, StreamPlace, Within
from omniloader.streaming._readers import Readers
from omniloader.streaming._reading import Reading
from omniloader.streaming._rounds import Delivery, deliveries
from omniloader.streaming._setup import Lanes, Setup


class StreamQueue:
    """The steps of a stream from `start` on. `warned` has the warnings that were given before."""

    def __init__(
        self,
        setup: Setup,
        world: World,
        lanes: Lanes,
        start: Start,
        timeout: float,
        warned: set[str],
    ) -> None:
        self._setup, self._lanes, self._timeout, self._warned = setup, lanes, timeout, warned
        self._process, self._signals = os.getpid(), Signals()
        talks = lanes.party != lanes.own
        self._peers: Channel = connect(world, self._signals, timeout) if talks else Alone()
        self._readers = Readers(Reading(setup))
        self._rounds = Background(self._deliveries(start), self._signals)
        self._steps: deque[tuple[Round, list[Job]]] = deque()
        self._end: StreamPlace | None = None  # once the last round has come
        self._left_out, self._start = 0, start

    def start_readers(self, processes: int, context: Any) -> None:
        atexit.register(self.close, "its program ended")  # a thread inside torch would abort it
        try:
            self._readers.start(min(processes, sum(self._setup.widths)), context)
        except BaseException:
            self.close("its readers did not start")
            raise

    def start(self) -> None:
        self._rounds.start()

    def poll(self) -> list[Slot] | None:
        if self._needs_round:
            self._add(self._rounds.poll())
        return None if self._needs_round else self._next()

    def take(self) -> list[Slot] | None:
        while self._needs_round:
            self._wait()
            if delivery := self._rounds.take():
                self._add(delivery)
            else:
                self._end = self._start
        return self._next()

    def end(self) -> StreamPlace:
        end, setup, lanes, left_out = self._end, self._setup, self._lanes, self._left_out
        assert end is not None
        if left_out and setup.tail == "split":
            warnings.warn(
                f"{left_out} samples were left out of epoch {end.epoch}, because they are too few "
                f"to give each of the {lanes.total} lanes one more batch",
                stacklevel=4,
            )
        elif not end.position and len(lanes.party) == lanes.total:
            cause = (
                "a lane has none, and tail='drop' then stops all; use tail='split'"
                if left_out
                else "the source is empty, or oversize='skip' or drop_last leaves nothing"
            )
            raise ValueError(f"epoch {end.epoch} has no batches: {cause}")
        elif left_out:
            warnings.warn(
                f"at least {left_out} samples were left out of epoch {end.epoch}, because "
                "tail='drop' serves only whole steps; tail='split' serves them",
                stacklevel=4,
            )
        return end

    def close(self, reason: str) -> None:
        if self._signals.stopped.is_set() or os.getpid() != self._process:  # a fork has a copy
            return
        atexit.unregister(self.close)
        if self._end is None:
            self._peers.leave(reason)
        self._signals.stopped.set()
        self._readers.close()
        self._rounds.join(self._timeout)
        self._steps.clear()

    @property
    def _needs_round(self) -> bool:
        # A finite stream keeps one step back, since its place must say whether the epoch is over.
        return self._end is None and len(self._steps) <= (not self._setup.endless)

    def _deliveries(self, start: Start) -> Generator[Delivery, None, None]:
        try:
            yield from deliveries(self._setup, self._lanes, start, self._readers, self._peers)
        except Exception as error:
            self._peers.leave(f"{type(error).__name__}: {error}")
            raise

    def _wait(self) -> None:
        """Wait for a round, unless reading makes no progress for `timeout` seconds."""
        progress, since = self._readers.progress, time.monotonic()
        while not self._rounds.wait(self._timeout / 8 or None):
            part = self._readers.awaited
            if part is None or progress != self._readers.progress:
                progress, since = self._readers.progress, time.monotonic()
            elif time.monotonic() - since > self._timeout:
                raise TimeoutError(
                    f"reading {self._setup.where(part.source, part.shard)} has stalled for "
                    f"{self._timeout:g} s; raise timeout if reading is that slow"
                )

    def _add(self, delivery: Delivery | None) -> None:
        if not delivery:
            return
        this, jobs, self._left_out, skipped, unreadable = delivery
        by_step = groupby(jobs, lambda job: job.number // MOST_LANES)
        self._steps += [(this, list(step)) for _, step in by_step]
        jobs.clear()  # so that each batch is freed once it is served
        if this.is_last:
            self._end = Within(this, this.batches)
        if skipped:
            oversize = self._setup.limits.oversize
            self._warn(
                "skipped",
                f"oversize={oversize!r} has left out {skipped:g} tokens of samples over "
                f"{self._setup.limits}; loader.counts has the total so far as 'skipped'",
            )
        if unreadable:
            self._warn(
                "unreadable",
                f"the sample at {unreadable} is None; such samples are left out, and "
                "loader.counts has their number",
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=7)

    def _next(self) -> list[Slot] | None:
        if not self._steps:
            return None
        (this, jobs), own = self._steps.popleft(), self._lanes.own
        before = (jobs[0].number // MOST_LANES - this.first) * len(own)
        after: list[StreamPlace] = [
            Within(this, before + job.number % MOST_LANES - own.start + 1) for job in jobs[:-1]
        ]
        after.append(
            self._end if self._end and not self._steps else Within(this, before + len(own))
        )
        return list(map(Slot, jobs, after))
