"""Loading and collating batches in a torch DataLoader, which never waits for a round.

A DataLoader asks its sampler for work in the loop's own thread, several batches ahead. If that
waited for a round, a rank that prefetches far would wait for one that prefetches less, which in
turn waits for it in the model's collective. So when no batch is ready, workers get an empty job.
"""

import multiprocessing
import pickle
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override

from omniloader._checks import Array
from omniloader.streaming._catalog import Labels, failure

Job: TypeAlias = tuple[Array, list[Any]]  # the names and the samples of one batch

_NOT_FOR_STREAMS = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset")


class Workers:
    """A DataLoader that is fed batches. It is kept between passes, for `persistent_workers`."""

    def __init__(
        self,
        where: Labels,
        load: Callable[[Any], Any] | None,
        collate_fn: Callable[[list[Any]], Any] | None,
        num_workers: int,
        **options: Any,
    ) -> None:
        for name in _NOT_FOR_STREAMS:
            if name in options:
                raise TypeError(f"a StreamLoader takes no {name}; its policy makes the batches")
        if not options.get("in_order", True):
            raise ValueError("in_order=False would break resuming and the ranks' shared order")
        context = options.pop("multiprocessing_context", None)
        self.context = multiprocessing.get_context(context) if isinstance(context, str) else context
        self.timeout = options.pop("timeout", 0)
        if self.timeout < 0:
            raise ValueError(f"timeout must not be negative, got {self.timeout}")
        if num_workers:
            options |= {"multiprocessing_context": self.context, "timeout": self.timeout}
        self._generator = options.pop("generator", None)
        self._jobs, self._work = _Jobs(num_workers), _Work(where, load, collate_fn)
        self._loader = DataLoader(
            self._work,
            batch_size=None,
            sampler=self._jobs,
            num_workers=num_workers,
            collate_fn=_unchanged,
            **options,
        )
        self._results: Iterator[Any] = iter(())

    def start(self, next_job: Callable[[], Job | None], seed: int) -> None:
        self._jobs.next_job = next_job
        # With a generator of its own, DataLoader leaves torch's global one alone. It is not kept,
        # because a loader that holds one cannot be sent to a spawned process.
        self._loader.generator = self._generator or torch.Generator().manual_seed(seed)
        self._results = iter(self._loader)
        self._loader.generator = None

    def get(self) -> Any:
        """Return the next batch, which `next_job` must have given or be able to give."""
        if not (self._loader.num_workers or self._loader.pin_memory):
            return self._work[self._jobs.next_job()]  # a DataLoader would only add its overhead
        try:
            while True:
                result = next(self._results)
                if self._jobs.are_real.popleft():
                    return result
        except BaseException as error:
            if self._loader.num_workers:  # these frames hold the iterator, and so its workers
                traceback.clear_frames(error.__traceback__)
            raise

    def stop(self) -> None:
        self._results = iter(())
        self._jobs.next_job = _no_job


class _Jobs:
    """The DataLoader's sampler: a batch if one is ready, and else an empty job."""

    def __init__(self, num_workers: int) -> None:
        self._num_workers = num_workers
        self.next_job: Callable[[], Job | None] = _no_job
        self.are_real: deque[bool] = deque()

    def __iter__(self) -> Iterator[Job | bytes | None]:
        self.are_real.clear()
        while True:
            job = self.next_job()
            if job:
                self.are_real.append(True)
                # Plain pickle: torch's own would hold a file descriptor open for every tensor.
                yield pickle.dumps(job) if self._num_workers else job
                continue
            # One empty job a worker, so that timing does not decide which one gets a batch.
            for _ in range(self._num_workers or 1):
                self.are_real.append(False)
                yield None


class _Work(Dataset[Any]):
    def __init__(
        self,
        where: Labels,
        load: Callable[[Any], Any] | None,
        collate_fn: Callable[[list[Any]], Any] | None,
    ) -> None:
        self._where, self._load, self._collate_fn = where, load, collate_fn

    @override
    def __getitem__(self, job: Any) -> Any:
        if job is None:
            return None
        names, samples = pickle.loads(job) if isinstance(job, bytes) else job
        if self._load:
            for i, sample in enumerate(samples):
                try:
                    samples[i] = self._load(sample)
                except Exception as error:
                    raise failure("load", self._where(*names[i].item()[:3]), error) from error
        return self._collate_fn(samples) if self._collate_fn else samples


def _no_job() -> None:
    return None


def _unchanged(result: Any) -> Any:
    return result
