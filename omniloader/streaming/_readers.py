"""Processes that read parts. They decide nothing, so the batches do not depend on their number."""

import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from itertools import count
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any

import torch

from omniloader.streaming._dealing import Part
from omniloader.streaming._reading import Chunk, Reading


class Readers:
    """Gives each part to the least busy process. Without processes, the caller's thread reads.

    Attributes:
        awaited: The part that the caller's thread is waiting for, if any.
    """

    def __init__(self, reading: Reading) -> None:
        self.awaited: Part | None = None
        self._reading = reading
        self._readers: list[_Reader] = []
        self._tickets = count()
        self._chunks_read = 0
        self._is_closed = False

    @property
    def progress(self) -> int:
        """A number that changes whenever a chunk has been read."""
        return self._chunks_read + sum(reader.progress.value for reader in self._readers)

    def start(self, processes: int, context: Any) -> None:
        for _ in range(processes):
            self._readers.append(_Reader(self._reading, context or multiprocessing))

    def open(self, part: Part, again: Sequence[int] = ()) -> Iterator[Chunk]:
        """Return the samples at the positions `again`, and then those of `part`."""
        if not self._readers:
            return self._watched(part, self._reading.chunks(part, again))
        reader = min(self._readers, key=lambda reader: reader.open_parts)
        return self._watched(part, reader.open(next(self._tickets), part, again))

    def forget(self) -> None:
        """Close every open part."""
        for reader in self._readers:
            reader.forget()

    def close(self) -> None:
        self._is_closed = True
        for reader in self._readers:
            reader.close()

    def _watched(self, part: Part, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        while not self._is_closed:
            self.awaited = part
            chunk = next(chunks, None)
            self.awaited, self._chunks_read = None, self._chunks_read + 1
            if chunk is None:
                return
            yield chunk
        raise CancelledError


class _Reader:
    """One reader process. It reads each of its open parts one chunk ahead."""

    def __init__(self, reading: Reading, context: Any) -> None:
        self.open_parts, self.progress = 0, context.RawValue("q")
        self._where = reading.setup.where
        self._replies: dict[int, Chunk | Exception | None] = {}
        self._pipe, theirs = context.Pipe()
        arguments = reading, theirs, self.progress
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        with theirs:
            self._process.start()

    def open(self, ticket: int, part: Part, again: Sequence[int]) -> Iterator[Chunk]:
        self.open_parts += 1
        self._ask(ticket, part, again)
        return self._chunks(ticket, part)

    def forget(self) -> None:
        self.open_parts = 0
        self._ask(None)

    def close(self) -> None:
        self._process.kill()  # it may have inherited a handler that ignores a gentler signal
        self._process.join()

    def _chunks(self, ticket: int, part: Part) -> Iterator[Chunk]:
        while chunk := self._reply(ticket, part):
            self._ask(ticket)
            yield chunk
        self.open_parts -= 1

    def _ask(self, ticket: int | None, *what: Any) -> None:
        try:
            self._pipe.send((ticket, *what))
        except OSError:
            return  # the process is dead, which `_reply` reports with the shard's name

    def _reply(self, ticket: int, part: Part) -> Chunk | None:
        try:
            while ticket not in self._replies:
                self._replies.update(pickle.loads(self._pipe.recv_bytes()))
        except (EOFError, OSError):
            self._process.join(1)
            raise RuntimeError(
                f"the process that read {self._where(part.source, part.shard)} died with exit code "
                f"{self._process.exitcode}; try num_readers=0 to see why"
            ) from None
        reply = self._replies.pop(ticket)
        if isinstance(reply, Exception):
            raise reply
        return reply


def _serve(reading: Reading, pipe: Connection, progress: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the loop's process ends this one
    torch.set_num_threads(1)
    if "TOKENIZERS_PARALLELISM" in os.environ:  # if true, a fork waits for threads that it lacks
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    parts: dict[int, Iterator[Chunk]] = {}
    while True:
        ticket, *what = requests.get()
        if ticket is None:
            parts.clear()
            continue
        if what:
            parts[ticket] = reading.chunks(*what)
        try:
            while (chunk := next(parts[ticket], None)) and not chunk.positions:
                progress.value += 1
            progress.value += 1
            if chunk is None:
                del parts[ticket]
            # Plain pickle: torch's own would hold a file descriptor open for every tensor.
            reply = pickle.dumps({ticket: chunk})
        except Exception as error:
            kind = ValueError if isinstance(error, ValueError) else RuntimeError
            message = f"{error}\n\nIn a reader process:\n{traceback.format_exc()}"
            reply = pickle.dumps({ticket: kind(message)})
        pipe.send_bytes(reply)


def _listen(pipe: Connection, requests: SimpleQueue[Any]) -> None:
    """Queue requests as they come, so a full pipe cannot deadlock. Exit when the parent does."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    try:
        while parent.sentinel not in wait([pipe, parent.sentinel]):
            requests.put(pipe.recv())
    finally:
        os._exit(0)
