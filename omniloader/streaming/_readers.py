"""Processes that read parts. They decide nothing, so the batches do not depend on their number."""

import os
import pickle
import signal
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import CancelledError
from itertools import count
from multiprocessing import parent_process
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any

import torch

from omniloader.streaming._dealing import Part
from omniloader.streaming._reading import Reading
from omniloader.streaming._tables import Pieces


class Readers:
    """Gives each part to the least busy process. Without processes, the caller's thread reads."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._readers: list[_Reader] = []
        self._tickets = count()
        self._is_closed = False

    def start(self, processes: int, context: Any) -> None:
        for _ in range(processes):
            self._readers.append(_Reader(self._reading, context))

    def open(self, source: int, part: Part) -> Iterator[Pieces]:
        if not self._readers:
            return self._until_closed(self._reading.chunks(source, part))
        reader = min(self._readers, key=lambda reader: reader.open_parts)
        return reader.open(next(self._tickets), source, part)

    def close(self) -> None:
        self._is_closed = True
        for reader in self._readers:
            reader.close()

    def _until_closed(self, chunks: Iterator[Pieces]) -> Iterator[Pieces]:
        for chunk in chunks:
            if self._is_closed:
                raise CancelledError
            yield chunk


class _Reader:
    """One reader process. It reads each of its open parts one chunk ahead."""

    def __init__(self, reading: Reading, context: Any) -> None:
        self.open_parts = 0
        self._catalog = reading.catalog
        self._replies: dict[int, Pieces | Exception | None] = {}
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(reading, theirs), daemon=True)
        with theirs:
            self._process.start()

    def open(self, ticket: int, source: int, part: Part) -> Iterator[Pieces]:
        self.open_parts += 1
        self._ask(ticket, source, part)
        return self._chunks(ticket, source, part.shard)

    def close(self) -> None:
        self._process.kill()  # it may have inherited a handler that ignores a gentler signal
        self._process.join()

    def _chunks(self, ticket: int, source: int, shard: int) -> Iterator[Pieces]:
        while chunk := self._reply(ticket, source, shard):
            self._ask(ticket)
            yield chunk
        self.open_parts -= 1

    def _ask(self, ticket: int, *what: Any) -> None:
        try:
            self._pipe.send((ticket, *what))
        except OSError:
            return  # the process is dead, which `_reply` reports with the shard's name

    def _reply(self, ticket: int, source: int, shard: int) -> Pieces | None:
        try:
            while ticket not in self._replies:
                self._replies.update(pickle.loads(self._pipe.recv_bytes()))
        except (EOFError, OSError):
            self._process.join(1)
            raise RuntimeError(
                f"the process that read {self._catalog.where(source, shard)} died with exit code "
                f"{self._process.exitcode}; try num_readers=0 to see why"
            ) from None
        reply = self._replies.pop(ticket)
        if isinstance(reply, Exception):
            raise reply
        return reply


def _serve(reading: Reading, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the loop's process ends this one
    torch.set_num_threads(1)
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    parts: dict[int, Iterator[Pieces]] = {}
    while True:
        ticket, *what = requests.get()
        if what:
            parts[ticket] = reading.chunks(*what)
        try:
            chunk = next(parts[ticket], None)
            if not chunk:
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
    parent = parent_process()
    assert parent is not None
    try:
        while parent.sentinel not in wait([pipe, parent.sentinel]):
            requests.put(pipe.recv())
    finally:
        os._exit(0)
