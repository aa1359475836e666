"""Loading and collating batches in a torch DataLoader, which never waits for a round.

A DataLoader asks its sampler for work in the loop's own thread, several batches ahead. If that
waited for a round, a rank that prefetches far would wait for one that prefetches less, which in
turn waits for it in the model's collective. So when no batch is ready, the workers get a blank.
"""

import multiprocessing
import pickle
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override

from omniloader.streaming._fitting import Batch, Piece
from omniloader.streaming._reading import Labels, failure

_NOT_FOR_STREAMS = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset")


class Workers:
    """A DataLoader that is fed batches of samples. It lasts, so that its workers may persist."""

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
        # With a generator of its own, DataLoader leaves torch's global one alone.
        self._generator = torch.Generator()
        options["generator"] = options.get("generator") or self._generator
        self._jobs = _Jobs(num_workers)
        self._loader = DataLoader(
            _Work(where, load, collate_fn),
            batch_size=None,
            sampler=self._jobs,
            num_workers=num_workers,
            collate_fn=_unchanged,
            **options,
        )
        self._results: Iterator[Any] = iter(())

    def start(self, next_batch: Callable[[], Batch | None], seed: int) -> None:
        self._jobs.next_batch = next_batch
        self._generator.manual_seed(seed)
        self._results = iter(self._loader)

    def get(self) -> Any:
        """Return the next batch, which `next_batch` must have given or be able to give."""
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
        self._jobs.next_batch = _no_batch


class _Jobs:
    """The DataLoader's sampler: batches as they are ready, and else blanks."""

    def __init__(self, num_workers: int) -> None:
        self._num_workers = num_workers
        self.next_batch: Callable[[], Batch | None] = _no_batch
        self.are_real: deque[bool] = deque()

    def __iter__(self) -> Iterator[Batch | bytes | None]:
        self.are_real.clear()
        while True:
            batch = self.next_batch()
            if batch:
                self.are_real.append(True)
                # Plain pickle: torch's own would hold a file descriptor open for every tensor.
                yield pickle.dumps(batch) if self._num_workers else batch
                continue
            # A blank for every worker, so that timing does not decide which one gets a batch.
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
        batch: Batch = pickle.loads(job) if isinstance(job, bytes) else job
        samples = list(map(self._loaded, batch)) if self._load else [each.sample for each in batch]
        return self._collate_fn(samples) if self._collate_fn else samples

    def _loaded(self, piece: Piece) -> Any:
        assert self._load
        try:
            return self._load(piece.sample)
        except Exception as error:
            place = self._where(piece.source, piece.shard, piece.position)
            raise failure("load", place, error) from error


def _no_batch() -> None:
    return None


def _unchanged(result: Any) -> Any:
    return result
