"""The one worker pipeline: a torch DataLoader that loads and collates a feed's jobs.

A DataLoader asks its sampler for work in the loop's own thread, several batches ahead. If that
waited for a stream, a rank that prefetches far would wait for one that prefetches less, which in
turn waits for it in the model's collective. So when no step is ready, workers get an empty task.
"""

import multiprocessing
import pickle
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override

from omniloader._checks import whole_number
from omniloader._core.seeding import epoch_seed
from omniloader._run.feed import Fetch, Job, Place, Slot, StepQueue
from omniloader._samples import seeded

_DECIDED_BY_THE_POLICY = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset")


class Loaded(NamedTuple):
    """A batch, or `None` if it has no sample, with the indices that are in it and that are not."""

    batch: Any
    indices: list[Any]
    unreadable: list[Any]
    tokens: float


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
        """Return the batch, and the positions in `job` of the samples that are `None`."""
        if not job.samples:
            return None, []
        with nullcontext() if self._is_pure else seeded(self._seed_of(job, epoch)):
            samples = self.fetch(job.samples, epoch)
            if self.load:
                samples = [self._load(*each) for each in zip(job.indices, samples, strict=True)]
            gaps = [at for at, sample in enumerate(samples) if sample is None]
            if gaps:
                samples = [sample for sample in samples if sample is not None]
            if not samples:
                return None, gaps
            return self.collate_fn(samples) if self.collate_fn else samples, gaps

    @cached_property
    def _is_pure(self) -> bool:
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
    """The settings of the pipeline. With `persistent_workers`, it keeps them between loops.

    Attributes:
        context: The multiprocessing context that the user chose, if any.
        timeout: The user's limit on a wait, in seconds, or 0.
    """

    def __init__(
        self,
        load: Callable[[Any], Any] | None,
        collate_fn: Callable[[list[Any]], Any] | None,
        num_workers: int,
        **options: Any,
    ) -> None:
        for name, function in (("load", load), ("collate_fn", collate_fn)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, got {function!r}")
        for name in _DECIDED_BY_THE_POLICY:
            if name in options:
                raise TypeError(
                    f"the loader takes no {name}; its policy makes the batches, as in "
                    "Buckets(32, drop_last=True)"
                )
        if not options.get("in_order", True):
            raise ValueError("in_order=False would break resuming and the ranks' shared order")
        self.load, self.collate_fn = load, collate_fn
        self.count = whole_number("num_workers", num_workers, 0)
        context = options.pop("multiprocessing_context", None)
        self.context = multiprocessing.get_context(context) if isinstance(context, str) else context
        self.timeout = options.pop("timeout", 0)
        if self.timeout < 0:
            raise ValueError(f"timeout must not be negative, got {self.timeout}")
        if self.count:
            options |= {"multiprocessing_context": self.context, "timeout": self.timeout}
        self._options = options
        self._idle: DataLoader[Any] | None = None
        self._new_loader([])  # so that torch refuses bad options now

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": None}

    def work(self, fetch: Fetch, seed: int) -> Work:
        return Work(fetch, self.load, self.collate_fn, seed)

    def borrow(self, work: Work) -> DataLoader[Any] | None:
        """Return a DataLoader for one loop, unless it would only add its overhead."""
        if not (self.count or self._options.get("pin_memory")):
            return None
        idle: Any = self._idle
        self._idle = None
        return idle if idle is not None and idle.dataset == work else self._new_loader(work)

    def give_back(self, loader: DataLoader[Any]) -> None:
        if loader.persistent_workers:
            self._idle = loader

    def _new_loader(self, work: Any) -> DataLoader[Any]:
        # With a generator of its own, DataLoader leaves torch's global one alone.
        generator = self._options.get("generator") or torch.Generator()
        options: dict[str, Any] = self._options | {"generator": generator, "collate_fn": _unchanged}
        return DataLoader(work, None, sampler=_Tasks(), num_workers=self.count, **options)


class _Task(NamedTuple):
    slots: list[Slot]
    ends_step: bool


class Pipeline:
    """One loop's trip from a queue of steps, through the workers, to the loop.

    With `whole_steps`, a worker loads all of a step, so that the loop never waits for part of one.
    """

    def __init__(
        self, queue: StepQueue, workers: Workers, work: Work, epoch: int | None, whole_steps: bool
    ) -> None:
        self.queue, self._workers, self._work = queue, workers, work
        self._epoch, self._whole_steps = epoch, whole_steps
        self._unsent: deque[_Task] = deque()
        self._sent: deque[_Task | None] = deque()  # None is a result that nobody wants
        self._loader: Any = None
        self._results: Iterator[Any] | None = None

    def start(self) -> None:
        # Fork the workers before the queue starts a thread, whose locks they would copy.
        self._loader = self._workers.borrow(self._work)
        if self._loader is not None:
            self._loader.sampler.tasks = self._tasks
            self._results = iter(self._loader)
        self.queue.start()

    def take(self) -> tuple[list[Loaded], Place] | None:
        """Return the next batch or step and the place after it, or `None` at the epoch's end."""
        if not (any(self._sent) or self._unsent or self._add(self.queue.take())):
            return None
        task = None
        if self._results is None:
            task = self._unsent.popleft()
            results = self._work[self._message(task)]
        while task is None:
            results, task = self._next_result(), self._sent.popleft()
        pairs = zip(task.slots, results, strict=True)
        return [_loaded(slot.job, *result) for slot, result in pairs], task.slots[-1].place

    def skip(self, steps: int) -> Place | None:
        """Pass over `steps` steps, or fewer at the epoch's end. Return the place after them."""
        place = None
        while steps and (task := self._withdraw()):
            place, steps = task.slots[-1].place, steps - task.ends_step
        if steps:
            warnings.warn(
                f"skip stopped at the epoch's end, with {steps} steps still to go; choose the "
                "epoch with set_epoch, and count the steps from its start",
                stacklevel=3,
            )
        return place

    def close(self, reason: str, failed: bool = False) -> None:
        self.queue.close(reason)
        if self._loader is not None:
            self._loader.sampler.tasks = None
            if not failed:
                self._workers.give_back(self._loader)
        # Persistent workers refer to this pipeline, and must end as soon as their loader is gone.
        self._workers, self._loader, self._results = NO_WORKERS, None, None
        self._unsent.clear()
        self._sent.clear()

    def _withdraw(self) -> _Task | None:
        for at, task in enumerate(self._sent):
            if task:
                self._sent[at] = None
                return task
        return self._unsent.popleft() if self._unsent or self._add(self.queue.take()) else None

    def _next_result(self) -> Any:
        try:
            return next(self._results)  # type: ignore[arg-type]
        except BaseException as error:
            if self._workers.count:  # these frames hold the iterator, and so its workers
                traceback.clear_frames(error.__traceback__)
            raise

    def _add(self, step: list[Slot] | None) -> bool:
        if step:
            parts = [step] if self._whole_steps else [[slot] for slot in step]
            self._unsent += (_Task(part, part is parts[-1]) for part in parts)
        return bool(step)

    def _message(self, task: _Task) -> tuple[int | None, list[Job]]:
        return self._epoch, [slot.job for slot in task.slots]

    def _tasks(self) -> Iterator[Any]:
        count = self._workers.count
        while True:
            if self._unsent or self._add(self.queue.poll()):
                self._sent.append(task := self._unsent.popleft())
                # Plain pickle: torch's own would hold a file descriptor open for every tensor.
                yield pickle.dumps(self._message(task)) if count else self._message(task)
                continue
            # One empty task a worker, so that timing does not decide which one gets a batch.
            for _ in range(count or 1):
                self._sent.append(None)
                yield None, []


class _Tasks:
    """A DataLoader's sampler, which yields the tasks of whichever pipeline has borrowed it."""

    tasks: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks())


@lru_cache(maxsize=8)
def _first_seed(seed: int, epoch: int) -> int:
    return epoch_seed(seed, epoch, "augmentation")


def _loaded(job: Job, batch: Any, gaps: list[int]) -> Loaded:
    if not gaps:
        return Loaded(batch, job.indices, [], job.tokens)
    kept = [index for at, index in enumerate(job.indices) if at not in gaps]
    return Loaded(batch, kept, [job.indices[at] for at in gaps], job.tokens)


def _unchanged(result: Any) -> Any:
    return result


NO_WORKERS = Workers(None, None, 0)
