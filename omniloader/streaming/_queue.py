"""One loop's steps: the thread that plans them, its readers, and its link to the other ranks."""

import atexit
import multiprocessing
import os
import warnings
from collections import deque
from collections.abc import Generator
from itertools import groupby

from omniloader._checks import WarnOnce
from omniloader._run.background import Background, Signals
from omniloader._run.feed import Job, Slot
from omniloader._run.peers import Alone, Channel, connect
from omniloader._run.ranks import World
from omniloader._run.settings import Settings
from omniloader.streaming._batching import MOST_LANES
from omniloader.streaming._place import Round, Start, StreamPlace, Within
from omniloader.streaming._readers import Readers
from omniloader.streaming._rounds import Planned, rounds


class StreamQueue:
    """The steps of a stream from `start` on."""

    def __init__(self, start: Start, settings: Settings, world: World, warn: WarnOnce) -> None:
        self._start, self._setup, self._timeout = start, start.setup, settings.timeout
        self._process, self._signals, self._warn = os.getpid(), Signals(), warn
        talks = start.setup.lanes.talks
        self._peers: Channel = connect(world, self._signals, self._timeout) if talks else Alone()
        self._readers = Readers(start.setup)
        self._rounds = Background(self._planned(), self._signals)
        self._steps: deque[tuple[Round, list[Job]]] = deque()
        self._end: StreamPlace | None = None  # once the last round has come
        self._left_out = 0
        atexit.register(self.close, "its program ended")  # a thread inside torch would abort it
        try:
            processes = min(settings.num_readers, sum(start.setup.widths))
            self._readers.start(processes, settings.context or multiprocessing)
        except BaseException:
            self.close("its readers did not start")
            raise

    def start(self) -> None:
        self._rounds.start()

    def poll(self) -> list[Slot] | None:
        if self._needs_round and (planned := self._rounds.poll()):
            self._add(planned)
        return None if self._needs_round else self._next()

    def take(self) -> list[Slot] | None:
        while self._needs_round:
            while not self._rounds.wait(self._timeout / 8 or None):
                self._readers.check_stall(self._timeout)
            if planned := self._rounds.take():
                self._add(planned)
            else:
                self._end = self._start._replace(finished=True)
        return self._next()

    def end(self) -> StreamPlace:
        end, lanes = self._end, self._setup.lanes
        assert end is not None
        if not end.position and len(lanes.linked) == lanes.total:
            cause = (
                "a lane has none, and tail='drop' then stops all; use tail='split'"
                if self._left_out
                else "the source is empty, or oversize='skip' or drop_last leaves nothing"
            )
            raise ValueError(f"epoch {end.epoch} has no batches: {cause}")
        if self._left_out:
            warnings.warn(
                f"at least {self._left_out} samples were left out of epoch {end.epoch}, because "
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

    def _planned(self) -> Generator[Planned, None, None]:
        try:
            yield from rounds(self._start, self._readers, self._peers)
        except Exception as error:
            self._peers.leave(f"{type(error).__name__}: {error}")
            raise

    def _add(self, planned: Planned) -> None:
        this, jobs, self._left_out, notices = planned
        by_step = groupby(jobs, lambda job: job.number // MOST_LANES)
        self._steps += [(this, list(step)) for _, step in by_step]
        jobs.clear()  # so that each batch is freed once it is served
        if this.is_last:
            self._end = this.end
        for topic, message in notices.items():
            self._warn(message, topic)

    def _next(self) -> list[Slot] | None:
        if not self._steps:
            return None
        (this, jobs), own = self._steps.popleft(), self._setup.lanes.own
        before = (jobs[0].number // MOST_LANES - this.first) * len(own)
        counts = [before + job.number % MOST_LANES - own.start + 1 for job in jobs[:-1]]
        last = self._end if self._end and not self._steps else Within(this, before + len(own))
        return list(map(Slot, jobs, [*(Within(this, count) for count in counts), last]))
