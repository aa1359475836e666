"""Calling the user's function on the batches of parts, and on smaller ones if memory runs out."""

import math
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from omniloader._core.plan import Plan
from omniloader._run.background import Background, Signals
from omniloader._run.feed import Job
from omniloader._run.serving import Server
from omniloader._run.workers import Loaded
from omniloader.loading.mapping._outputs import cut_tokens, cutter_of, rows_of
from omniloader.loading.mapping._parts import Part

# What the allocators of CUDA and MPS, and of the CPU on Unix and on Windows, say.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


class Call(NamedTuple):
    """A batch of a part, loaded."""

    part: Part
    batch: list[int]
    job: Job
    loaded: Loaded


@dataclass
class Calls:
    """Loads batches and calls `fn` on them. After it runs out of memory, none costs over `most`."""

    server: Server
    fn: Callable[[Any], Any]
    per_token: bool | Collection[Any]
    most: float = math.inf
    _again: list[tuple[Part, list[int]]] = field(default_factory=list, init=False)

    def each(
        self, parts: Iterable[Part], first: int = 0, step: int = 1
    ) -> Generator[Call, None, None]:
        """Yield every `step`th batch from the `first`. Call `rows` on each before the next."""
        ahead = _read_ahead(part for part in parts)
        sent = deque[tuple[Part, list[int], Job]]()

        def jobs() -> Iterator[Job]:
            batches = ((part, batch) for part in ahead for batch in part.batches())
            for part, whole in islice(batches, first, None, step):
                for batch in self._fitted(part, whole):
                    sent.append((part, batch, part.job(batch) if batch else Job(0, [], [], 0)))
                    yield sent[-1][-1]

        with closing(ahead), closing(self.server.load(jobs())) as results:
            for loaded in results:
                call = Call(*sent.popleft(), loaded)
                if len(self._fitted(call.part, call.batch)) == 1:
                    yield call
                else:  # it was on its way to the workers when `most` fell
                    self._again.append((call.part, call.batch))
                while self._again:
                    part, whole = self._again.pop()
                    batch, *rest = self._fitted(part, whole)
                    self._again += ((part, each) for each in rest)
                    yield Call(part, batch, job := part.job(batch), self._load_here(job))

    def rows(self, call: Call) -> dict[int, Any]:
        """Return the outputs by position. If memory runs out there are none, and it comes again."""
        part, batch = call.part, call.loaded.batch
        if batch is None:
            return {}
        positions = [at[-1] if isinstance(at, tuple) else at for at in call.loaded.indices]
        items = np.array(positions) - part.base
        if self.per_token:  # before `fn`, which may change the batch
            cutter = cutter_of(batch, part.planner.lengths[items], part.planner.room(items))
        try:
            output = self.fn(batch)
        except Exception as error:
            if _is_out_of_memory(error) and (halves := _halves(part, call.batch)):
                self.most = min(self.most, max(_cost(part, half) for half in halves))
                self._again += ((part, half) for half in halves)
                return {}
            kind = torch.cuda.OutOfMemoryError if _is_out_of_memory(error) else RuntimeError
            cause = f"{type(error).__name__}: {error}"
            raise kind(f"fn failed on {part.where(sorted(positions))}: {cause}") from error
        if self.per_token:
            output = cut_tokens(output, self.per_token, cutter)
        return dict(zip(positions, rows_of(output, len(positions)), strict=True))

    def stand_in(self, job: Job) -> None:
        """Call `fn` only because other ranks do."""
        try:
            self.fn(self._load_here(job).batch)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise

    def _load_here(self, job: Job) -> Loaded:
        loaded = self.server.work.run(job, None)
        return loaded._replace(batch=self.server.on_device(loaded.batch))

    def _fitted(self, part: Part, batch: list[int]) -> list[list[int]]:
        is_over = batch and self.most < math.inf and _cost(part, batch) > self.most
        halves = _halves(part, batch) if is_over else []
        return [each for half in halves for each in self._fitted(part, half)] or [batch]


def _read_ahead(parts: Generator[Part, None, None]) -> Generator[Part, None, None]:
    """Read and tokenize the next part while the model works. It starts after the workers' fork."""
    thread = Background(parts, signals := Signals())
    thread.start()
    try:
        yield from iter(thread.take, None)
    finally:
        signals.stopped.set()
        thread.join(0)


def _is_out_of_memory(error: Exception) -> bool:
    is_said = isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    return is_said or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


def _as_plan(batch: list[int]) -> Plan:
    return Plan(np.array(batch), np.array([0, len(batch)]), np.arange(1))


def _cost(part: Part, batch: list[int]) -> float:
    return part.planner.costs(_as_plan(batch))[0]


def _halves(part: Part, batch: list[int]) -> list[list[int]]:
    """Return a batch in two, or nothing if it is one sample or one `together` group."""
    plan = _as_plan(batch)
    return list(part.planner.split(plan, 1).batches()) if part.planner.leads(plan).sum() > 1 else []
