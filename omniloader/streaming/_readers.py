"""Processes that read parts. They decide nothing, so the batches do not depend on their number."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import torch

from omniloader.streaming._dealing import Part
from omniloader.streaming._reading import Chunk, Reading
from omniloader.streaming._setup import Setup


class Readers:
    """Gives each part to the least busy process. Without processes, the caller's thread reads."""

    def __init__(self, setup: Setup) -> None:
        self._reading, self._readers = Reading(setup), list[_Reader]()
        self._awaited: Part | None = None
        self._last_read: Any = SimpleNamespace(value=0.0)  # when a chunk was last read or asked for
        self._tickets, self._is_closed = count(), False

    def start(self, processes: int, context: Any) -> None:
        self._last_read = context.RawValue("d") if processes else self._last_read
        for _ in range(processes):
            self._readers.append(_Reader(self._reading, self._last_read, context))

    def open(self, part: Part, again: Sequence[int] = ()) -> Iterator[Chunk]:
        """Return the samples at the positions `again`, and then those of `part`."""
        if not self._readers:
            return self._watched(part, self._reading.chunks(part, again))
        reader = min(self._readers, key=lambda reader: reader.open_parts)
        reader.open_parts += 1
        reader.ask(ticket := next(self._tickets), part, again)
        return self._watched(part, reader.chunks(ticket, self._reading.setup.where(*part[1:3])))

    def check_stall(self, timeout: float) -> None:
        """Raise if a part is awaited, and nothing has been read for `timeout` seconds."""
        if (part := self._awaited) and time.monotonic() - self._last_read.value > timeout:
            raise TimeoutError(
                f"reading {self._reading.setup.where(part.source, part.shard)} has stalled for "
                f"{timeout:g} s; raise timeout if reading is that slow"
            )

    def forget(self) -> None:
        """Close every open part."""
        for reader in self._readers:
            reader.open_parts = 0
            reader.ask(None)

    def close(self) -> None:
        self._is_closed = True
        for reader in self._readers:
            reader.process.kill()  # it may have inherited a handler that ignores a gentler signal
            reader.process.join()

    def _watched(self, part: Part, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        while not self._is_closed:
            self._last_read.value, self._awaited = time.monotonic(), part
            chunk, self._awaited = next(chunks, None), None
            if chunk is None:
                return
            yield chunk
        raise CancelledError


class _Reader:
    """One reader process. It reads each of its open parts one chunk ahead."""

    def __init__(self, reading: Reading, last_read: Any, context: Any) -> None:
        self.open_parts, self._replies = 0, dict[int, Chunk | Exception | None]()
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(None, _serve, args=(reading, theirs, last_read), daemon=True)
        with theirs:
            self.process.start()

    def ask(self, ticket: int | None, *what: Any) -> None:
        with suppress(OSError):  # the process is dead, which `chunks` reports with the shard's name
            self._pipe.send((ticket, *what))

    def chunks(self, ticket: int, shard: str) -> Iterator[Chunk]:
        while True:
            try:
                while ticket not in self._replies:
                    self._replies.update(pickle.loads(self._pipe.recv_bytes()))
            except (EOFError, OSError):
                self.process.join(1)
                raise RuntimeError(
                    f"the process that read {shard} died with exit code {self.process.exitcode}; "
                    "try num_readers=0 to see why"
                ) from None
            if isinstance(reply := self._replies.pop(ticket), Exception):
                raise reply
            if reply is None:
                self.open_parts -= 1
                return
            self.ask(ticket)
            yield reply


def _serve(reading: Reading, pipe: Connection, last_read: Any) -> None:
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
                last_read.value = time.monotonic()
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
