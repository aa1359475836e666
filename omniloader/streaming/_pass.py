"""One `for` loop over a loader: its processes, its thread, and the steps it has taken."""

import atexit
import multiprocessing
import os
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

from omniloader._checks import Array
from omniloader._core.seeding import epoch_seed
from omniloader._run.background import Background, Signals
from omniloader._run.peers import Alone, Channel, connect
from omniloader._run.ranks import World
from omniloader.streaming._intake import Intake
from omniloader.streaming._place import Counts, Place
from omniloader.streaming._planner import Planner, Round
from omniloader.streaming._readers import Readers
from omniloader.streaming._reading import Reading
from omniloader.streaming._setup import Setup
from omniloader.streaming._workers import Job, Workers

_MAX_REWIND = 64  # how many batches back `consumed` can always reach


class History:
    """The latest rounds of a pass, without their samples, and the step that the loop is at."""

    def __init__(self, start: Place) -> None:
        self.epoch, self.first, self.step = start.epoch, start.step, start.step
        self.planned = start.step  # every step below this has its batch
        self.is_complete = False
        self._rounds: deque[tuple[Place, Array]] = deque([(start, start.counts[None])])

    def add(self, new: Round) -> None:
        self._rounds.append((new.place, new.counts))
        self.planned, self.is_complete = new.place.until, new.place.last
        while self._end(0) < self.step - _MAX_REWIND:
            self._rounds.popleft()

    def place(self, consumed: int | None = None) -> Place:
        """Return the place after `consumed` batches of this pass, or after all received."""
        step = self.step if consumed is None else self.first + consumed
        if not self._rounds[0][0].step <= step <= self.step:
            raise ValueError(
                f"consumed={consumed}, but the loop has received {self.step - self.first} batches "
                f"of this pass, and the loader can go back by {_MAX_REWIND}"
            )
        place, counts = self._round_ending_at(step)
        return place.at(step, counts[step - place.step])

    def counts(self) -> Counts:
        if self.is_complete and self.step == self.planned:
            return self.place().counts
        place, counts = self._round_ending_at(self.step)
        return counts[self.step - place.step]

    def _round_ending_at(self, step: int) -> tuple[Place, Array]:
        # Between two rounds, use the earlier. The later may not be ready, and a state must not
        # depend on timing.
        if self.is_complete and step == self.planned:
            return self._rounds[-1]
        return next(each for i, each in enumerate(self._rounds) if self._end(i) >= step)

    def _end(self, index: int) -> int:
        place, counts = self._rounds[index]
        return place.step + len(counts) - 1


class Pass:
    """Serves the batches from `start` on."""

    def __init__(self, setup: Setup, start: Place, workers: Workers, group: Any) -> None:
        self.history = History(start)
        self._setup, self._workers = setup, workers
        self._process = os.getpid()
        self._signals = Signals()
        self._peers = _connect(setup, group, self._signals, workers.timeout)
        # Each open part is read up to two chunks ahead. Keep all that to a quarter of a window.
        chunk_size = max(1, min(512, setup.window // (8 * setup.catalog.open_at_once)))
        self._readers = Readers(Reading(setup.catalog, setup.length, setup.group_by, chunk_size))
        intake = Intake(setup, start.progress, self._readers.open)
        self._rounds = Background(
            Planner(setup, start, intake, self._peers).rounds(), self._signals
        )
        self._unsent: deque[Job] = deque()

    @property
    def is_closed(self) -> bool:
        return self._signals.stopped.is_set()

    def batches(self, num_readers: int) -> Iterator[Any]:
        setup, history = self._setup, self.history
        atexit.register(self.close)  # a thread that is inside torch at exit aborts the process
        # Start the processes before the thread. A fork would copy any lock that the thread holds.
        context = self._workers.context or multiprocessing
        self._readers.start(min(num_readers, setup.catalog.open_at_once), context)
        purpose = f"workers of rank {setup.rank} from step {history.step}"
        self._workers.start(self._next_job, epoch_seed(setup.seed, history.epoch, purpose))
        self._rounds.start()
        while True:
            if self._needs_round(history.step):
                self._add(self._rounds.take())
            if history.step == history.planned:
                break
            batch = self._workers.get()
            if setup.may_drop_the_rest and self._needs_round(history.step + 1):
                # A state saved after this batch must know whether the epoch is over.
                self._rounds.wait()
                self._add(self._rounds.poll())
            history.step += 1
            yield batch
        self._report(history.place())

    def close(self, reason: str = "its loop stopped") -> None:
        if self.is_closed or os.getpid() != self._process:  # a fork has a copy of this object
            return
        atexit.unregister(self.close)
        if not self.history.is_complete:
            self._peers.leave(reason)
        self._signals.stopped.set()
        self._readers.close()
        self._workers.stop()
        self._rounds.join()
        self._unsent.clear()

    def _needs_round(self, step: int) -> bool:
        return step == self.history.planned and not self.history.is_complete

    def _next_job(self) -> Job | None:
        if not self._unsent:
            self._add(self._rounds.poll())
        return self._unsent.popleft() if self._unsent else None

    def _add(self, new: Round | None) -> None:
        if new:
            self.history.add(new)
            self._unsent += new.jobs
            new.jobs.clear()  # so that each batch is freed once it is served

    def _report(self, end: Place) -> None:
        setup = self._setup
        if end.left_out and setup.tail == "split":
            warnings.warn(
                f"{end.left_out} samples were left out of epoch {end.epoch}, because they are too "
                f"few to give each of the {setup.num_replicas} ranks one more batch",
                stacklevel=4,
            )
        elif not end.step and (setup.tail != "uneven" or setup.num_replicas == 1):
            cause = (
                "a rank has none, and tail='drop' then stops all ranks; use tail='split'"
                if end.left_out
                else "the source is empty, or oversize='skip' or drop_last leaves nothing"
            )
            raise ValueError(f"epoch {end.epoch} has no batches: {cause}")
        elif end.left_out:
            warnings.warn(
                f"at least {end.left_out} samples were left out of epoch {end.epoch}, because "
                "tail='drop' stops all ranks when the first runs out; tail='split' serves them",
                stacklevel=4,
            )


def _connect(setup: Setup, group: Any, signals: Signals, timeout: float) -> Channel:
    world = World(setup.num_replicas, setup.rank, group)
    size, members = world.num_replicas, world.members
    if size == 1 or setup.tail == "uneven" or (setup.mix and len(members) != size):
        return Alone()
    if len(members) != size:
        has = f"the group has {len(members)}" if members else "there is no process group"
        raise RuntimeError(
            f"tail={setup.tail!r} needs a process group of {size} ranks, but {has}; call "
            "torch.distributed.init_process_group(), pass the data-parallel ranks as group=, "
            "or use tail='uneven'"
        )
    return connect(world, signals, timeout)
