"""The one worker pipeline: a torch DataLoader that loads and collates a feed's jobs.

A DataLoader asks its sampler for work in the loop's own thread, several batches ahead. If that
waited for a stream, a rank that prefetches far would wait for one that prefetches less, which in
turn waits for it in the model's collective. So when no step is ready, workers get an empty task.
"""

import pickle
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override

from omniloader._core.seeding import epoch_seed
from omniloader._run.feed import Fetch, Job, Place, Slot, StepQueue
from omniloader._run.settings import Settings
from omniloader._samples import seeded


class Loaded(NamedTuple):
    """A batch, or `None` if it has no sample, with the indices that are in it and that are not."""

    batch: Any
    indices: list[Any]
    unreadable: list[Any]
    tokens: float
    is_repeat: bool = False


@dataclass
class Work(Dataset[Any]):
    """Turns jobs into batches. Each worker has a copy."""

    fetch: Fetch
    load: Callable[[Any], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None
    seed: int

    @override
    def __getitem__(self, task: Any) -> Any:
        epoch, jobs = pickle.loads(task) if isinstance(task, bytes) else task
        return [self._batch(job, epoch) for job in jobs]

    def run(self, job: Job, epoch: int | None) -> Loaded:
        return _loaded(job, *self._batch(job, epoch))

    def _batch(self, job: Job, epoch: int | None) -> tuple[Any, list[int]]:
        """Return the batch, and the positions in `job` of the samples that are left out."""
        if not job.samples:
            return None, []
        with nullcontext() if self.is_pure else seeded(self._seed_of(job, epoch)):
            samples = self.fetch(job.samples, epoch)
            if self.load:
                samples = [self._load(*each) for each in zip(job.indices, samples, strict=True)]
            gaps = [at for at, sample in enumerate(samples) if sample is None]
            if gaps and job.groups:
                broken = {job.groups[at] for at in gaps}
                gaps = [at for at, group in enumerate(job.groups) if group in broken]
            if gaps:
                samples = _without(samples, gaps)
            if not samples:
                return None, gaps
            return self.collate_fn(samples) if self.collate_fn else samples, gaps

    @cached_property
    def is_pure(self) -> bool:
        """Whether no code of the user's runs, so that seeding would only cost time."""
        is_ours = type(self.collate_fn).__module__.startswith("omniloader.collate.")
        return self.fetch.is_pure and self.load is None and (is_ours or self.collate_fn is None)

    def _seed_of(self, job: Job, epoch: int | None) -> int:
        # An odd step gives every batch of an epoch another seed.
        return (_first_seed(self.seed, epoch or 0) + job.number * 0x9E3779B1) % 2**32

    def _load(self, index: Any, sample: Any) -> Any:
        assert self.load
        try:
            return None if sample is None else self.load(sample)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise RuntimeError(f"load failed at {self.fetch.where(index)}: {cause}") from error


class Workers:
    """Lends DataLoaders to loops. With `persistent_workers`, it keeps one between them."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._home = settings, threading.get_ident()
        self._idle: Any = None
        self._new_loader([], settings.num_workers)  # so that torch refuses bad options now

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": None}

    def count_for(self, work: Work) -> int:
        """Return how many processes must do `work` for the calling thread."""
        if self._settings.num_workers or work.is_pure:
            return self._settings.num_workers
        # Threads share the global generators. Seeding a batch in a prefetching thread would
        # disturb the training loop's draws, so one process stands in for that thread.
        return int(threading.get_ident() not in (self._home, threading.main_thread().ident))

    def borrow(self, work: Work, count: int) -> DataLoader[Any] | None:
        """Return a DataLoader for one loop, unless it would only add its overhead."""
        if not (count or self._settings.pins_memory):
            return None
        idle, self._idle = self._idle, None
        return idle if idle is not None and idle.dataset == work else self._new_loader(work, count)

    def give_back(self, loader: DataLoader[Any]) -> None:
        if loader.persistent_workers:
            self._idle = loader

    def _new_loader(self, work: Any, count: int) -> DataLoader[Any]:
        settings = self._settings
        options: dict[str, Any] = {
            **settings.options,
            # With a generator of its own, DataLoader leaves torch's global one alone.
            "generator": settings.options.get("generator") or torch.Generator(),
            "multiprocessing_context": settings.context if count else None,
            "timeout": settings.timeout if count else 0,
            "pin_memory": settings.pins_memory,
            "collate_fn": _unchanged,
        }
        return DataLoader(work, None, sampler=_Tasks(), num_workers=count, **options)


class Pipeline:
    """One loop's trip from a queue of steps, through the workers, to the loop.

    With `whole_steps`, a worker loads all of a step, so that the loop never waits for part of one.
    """

    def __init__(
        self, queue: StepQueue, workers: Workers, work: Work, epoch: int | None, whole_steps: bool
    ) -> None:
        self._queue, self._work, self._epoch, self._whole_steps = queue, work, epoch, whole_steps
        self._workers: Any = workers
        self._unsent: deque[list[Slot]] = deque()
        self._sent: deque[list[Slot]] = deque()
        self._count = 0
        self._loader: Any = None
        self._results: Any = None

    def start(self) -> None:
        # Fork the workers before the queue starts a thread, whose locks they would copy.
        self._start_workers()
        self._queue.start()

    def take(self) -> tuple[list[Loaded], Place] | None:
        """Return the next batch or step and the place after it, or `None` at the epoch's end."""
        if not (any(self._sent) or self._unsent or self._add(self._queue.take())):
            return None
        if not self._count and self._workers.count_for(self._work):  # another thread has taken over
            self._start_workers()
        slots: list[Slot] = []
        if self._results is None:
            slots = self._unsent.popleft()
            results = self._work[self._task(slots)]
        while not slots:
            results, slots = self._next_result(), self._sent.popleft()
        pairs = zip(slots, results, strict=True)
        return [_loaded(slot.job, *result) for slot, result in pairs], slots[-1].place

    def close(self, error: BaseException | None = None) -> None:
        self._queue.close(f"{type(error).__name__}: {error}" if error else "its loop stopped")
        if self._loader is not None:
            self._loader.sampler.tasks = None
            if error is None:
                self._workers.give_back(self._loader)
        # Persistent workers refer to this pipeline, and must end as soon as their loader is gone.
        self._workers = self._loader = self._results = None
        self._unsent.clear()
        self._sent.clear()

    def _start_workers(self) -> None:
        self._count = self._workers.count_for(self._work)
        self._loader = self._workers.borrow(self._work, self._count)
        if self._loader is not None:
            self._loader.sampler.tasks = self._tasks
            self._results = iter(self._loader)

    def _next_result(self) -> Any:
        try:
            return next(self._results)
        except BaseException as error:
            if self._count:  # these frames hold the iterator, and so its workers
                traceback.clear_frames(error.__traceback__)
            raise

    def _add(self, step: list[Slot] | None) -> bool:
        if step:
            self._unsent += [step] if self._whole_steps else [[slot] for slot in step]
        return bool(step)

    def _task(self, slots: list[Slot]) -> tuple[int | None, list[Job]]:
        return self._epoch, [slot.job for slot in slots]

    def _tasks(self) -> Iterator[Any]:
        while True:
            if self._unsent or self._add(self._queue.poll()):
                self._sent.append(slots := self._unsent.popleft())
                # Plain pickle: torch's own would hold a file descriptor open for every tensor.
                yield pickle.dumps(self._task(slots)) if self._count else self._task(slots)
                continue
            # One empty task a worker, so that timing does not decide which one gets a batch.
            for _ in range(self._count or 1):
                self._sent.append([])
                yield self._task([])


class _Tasks:
    """A DataLoader's sampler, which yields the tasks of whichever pipeline has borrowed it."""

    tasks: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks())


@lru_cache(maxsize=8)
def _first_seed(seed: int, epoch: int) -> int:
    return epoch_seed(seed, epoch, "augmentation")


def _loaded(job: Job, batch: Any, gaps: list[int]) -> Loaded:
    kept = _without(job.indices, gaps) if gaps else job.indices
    return Loaded(batch, kept, [job.indices[at] for at in gaps], job.tokens, job.is_repeat)


def _without(values: list[Any], gaps: list[int]) -> list[Any]:
    return [value for at, value in enumerate(values) if at not in gaps]


def _unchanged(result: Any) -> Any:
    return result
