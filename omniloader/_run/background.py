"""A thread that makes the next item while the last one is in use."""

import threading
import traceback
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

_JOIN_SECONDS = 10  # a `read` that hangs must not hang the loop's exit too


@dataclass(frozen=True)
class Signals:
    """Flags that the training loop sets: it has `stopped`, or it is `waiting` for the thread."""

    stopped: threading.Event = field(default_factory=threading.Event)
    waiting: threading.Event = field(default_factory=threading.Event)


class Background(Generic[T]):
    """Runs an iterator one item ahead. Its error is raised only where an item is needed."""

    def __init__(self, items: Generator[T, None, None], signals: Signals) -> None:
        self._signals = signals
        self._item: T | None = None
        self._error: BaseException | None = None
        self._ready, self._taken = threading.Event(), threading.Semaphore(0)
        self._thread = threading.Thread(None, self._run, "omniloader", (items,), daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait until there is an item, an error or the end. Return whether that came in time."""
        self._signals.waiting.set()
        if is_ready := self._ready.wait(seconds):
            self._signals.waiting.clear()
        return is_ready

    def poll(self) -> T | None:
        """Return the next item if it is ready."""
        if not self._ready.is_set() or self._item is None:
            return None
        item, self._item = self._item, None
        self._ready.clear()
        self._taken.release()
        return item

    def take(self) -> T | None:
        """Wait for the next item, and return it, or `None` if there are no more."""
        self.wait()
        if self._error:
            raise self._error
        return self.poll()

    def join(self, timeout: float) -> None:
        """Wait for the thread to end, for at most `timeout` if not 0. Set `stopped` first."""
        self._taken.release()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(min(timeout or _JOIN_SECONDS, _JOIN_SECONDS))

    def _run(self, items: Generator[T, None, None]) -> None:
        try:
            for self._item in items:
                self._ready.set()
                self._taken.acquire()
                if self._signals.stopped.is_set():
                    items.close()  # which closes the files that it has open
                    break
        except BaseException as error:
            for each in (error, error.__cause__ or error):  # their frames would keep files open
                traceback.clear_frames(each.__traceback__)
            self._error = error
        self._ready.set()
