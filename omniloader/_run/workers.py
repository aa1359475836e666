"""The one worker pipeline: a torch DataLoader that loads and collates a feed's jobs.

A DataLoader asks its sampler for work in the loop's own thread, several batches ahead. If that
waited for a stream, a rank that prefetches far would wait for one that prefetches less, which in
turn waits for it in the model's collective. So when no step is ready, workers get an empty task.
"""

import pickle
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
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
    """Does `work` for any number of loops. With `persistent_workers`, it keeps one DataLoader."""

    def __init__(self, settings: Settings, work: Work) -> None:
        self._settings, self._work, self._home = settings, work, threading.get_ident()
        self._idle: Any = None
        self._new_loader(settings.num_workers)  # so that torch refuses bad options now

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": None}

    def run(
        self, queue: StepQueue, epoch: int | None, whole_steps: bool
    ) -> Generator[tuple[list[Loaded], Place], None, None]:
        """Yield each batch or step of `queue` with the place after it, and then close the queue.

        With `whole_steps`, a worker loads all of a step, so the loop never waits for part of one.
        """
        tasks, error = _Tasks(queue, epoch, whole_steps), None
        loader = results = None
        try:
            # Fork the workers before the queue starts a thread, whose locks they would copy.
            loader, results = self._start(tasks)
            queue.start()
            while any(tasks.sent) or tasks.has_unsent(queue.take):
                if not tasks.workers and self._count():  # another thread has taken over
                    loader, results = self._start(tasks)
                batches = next(results)
                if slots := tasks.sent.popleft():
                    pairs = zip(slots, batches, strict=True)
                    yield [_loaded(slot.job, *batch) for slot, batch in pairs], slots[-1].place
        except BaseException as caught:
            if not isinstance(caught, GeneratorExit):
                error = f"{type(caught).__name__}: {caught}"
            if tasks.workers:  # these frames hold the iterator, and so its workers
                traceback.clear_frames(caught.__traceback__)
            raise
        finally:
            queue.close(error or "its loop stopped")
            if loader is not None and loader.persistent_workers and not error:
                self._idle, loader.sampler.tasks = loader, None
            del loader, results  # an error keeps this frame

    def _count(self) -> int:
        """Return how many processes must do the work for the calling thread."""
        if self._settings.num_workers or self._work.is_pure:
            return self._settings.num_workers
        # Threads share the global generators. Seeding a batch in a prefetching thread would
        # disturb the training loop's draws, so one process stands in for that thread.
        return int(threading.get_ident() not in (self._home, threading.main_thread().ident))

    def _start(self, tasks: "_Tasks") -> tuple[Any, Any]:
        """Return a DataLoader, unless it would only add its overhead, and the tasks' results."""
        tasks.workers = self._count()
        if not (tasks.workers or self._settings.pins_memory):
            return None, map(self._work.__getitem__, tasks)
        loader, self._idle = self._idle, None
        loader = self._new_loader(tasks.workers) if loader is None else loader
        loader.sampler.tasks = tasks
        return loader, iter(loader)

    def _new_loader(self, count: int) -> Any:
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
        return DataLoader(self._work, None, sampler=_Relay(), num_workers=count, **options)


class _Tasks:
    """One loop's tasks for so many `workers`. `sent` has the slots of those that are not back."""

    def __init__(self, queue: StepQueue, epoch: int | None, whole_steps: bool) -> None:
        self._queue, self._epoch, self._whole_steps, self.workers = queue, epoch, whole_steps, 0
        self._unsent: deque[list[Slot]] = deque()
        self.sent: deque[list[Slot]] = deque()

    def has_unsent(self, next_step: Callable[[], list[Slot] | None]) -> bool:
        if not self._unsent and (step := next_step()):
            self._unsent += [step] if self._whole_steps else [[slot] for slot in step]
        return bool(self._unsent)

    def __iter__(self) -> Iterator[Any]:
        while True:
            is_ready = self.has_unsent(self._queue.poll)
            # One empty task a worker, so that timing does not decide which one gets a batch.
            for slots in [self._unsent.popleft()] if is_ready else [[]] * (self.workers or 1):
                self.sent.append(slots)
                task = self._epoch, [slot.job for slot in slots]
                # Plain pickle: torch's own would hold a file descriptor open for every tensor.
                yield pickle.dumps(task) if self.workers else task


class _Relay:
    """A DataLoader's sampler, which yields the tasks of whichever loop is using it."""

    tasks: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks)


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
