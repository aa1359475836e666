"""How the ranks talk: numbered exchanges through the process group's key-value store.

A store is used instead of collectives for three reasons. A wait on it can be abandoned when the
loop ends. It starts no thread that would make forking unsafe. And its calls need not be ordered
with the model's collectives.
"""

import io
import pickle
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar
from zlib import crc32

import torch.distributed as dist

from omniloader._run.background import Signals
from omniloader._run.ranks import World

T = TypeVar("T")

_MAX_VALUE_BYTES = 4 << 20  # a TCPStore refuses values over 8 MiB


class Alone:
    """A rank that talks to no other."""

    def gather(self, note: T) -> list[T]:
        return [note]

    def swap(self, parcels: Mapping[int, T]) -> dict[int, T]:
        return dict(parcels)

    def leave(self, reason: str) -> None:
        pass


class Peers:
    """The connection to the other ranks. All must make the same calls in the same order."""

    def __init__(self, store: Any, size: int, rank: int, signals: Signals, timeout: float) -> None:
        self._store, self._size, self._rank = store, size, rank
        self._signals, self._timeout = signals, timeout
        self._number = 0

    def gather(self, note: T) -> list[T]:
        """Return every rank's note, in rank order."""
        self._number += 1
        self._store.append(self._key("notes"), pickle.dumps((self._rank, note)))
        self._count("written")
        if not self._wait_for("written"):
            raise RuntimeError(self._store.get("left").decode())
        notes = self._notes()
        self._count("read")
        # Rank 0 deletes the keys once all have read. It may host the store, so it must not exit
        # before that either.
        if self._rank == 0 and self._wait_for("read"):
            for name in ("notes", "written", "written/all", "read", "read/all"):
                self._store.delete_key(self._key(name))
        return [notes[rank] for rank in range(self._size)]

    def swap(self, parcels: Mapping[int, T]) -> dict[int, T]:
        """Send each parcel to the rank that is its key, and return those received, by sender."""
        me = self._rank
        sent = self.gather({to: self._post(to, each) for to, each in parcels.items() if to != me})
        received = {rank: self._fetch(keys[me]) for rank, keys in enumerate(sent) if me in keys}
        self.gather(None)  # the store's host must not exit before all have fetched
        return received | ({me: parcels[me]} if me in parcels else {})

    def leave(self, reason: str) -> None:
        """Make the others raise, instead of wait, when they next need this rank."""
        with suppress(RuntimeError):  # the store has gone with its host
            self._store.compare_set("left", "", f"the stream ended on rank {self._rank}: {reason}")

    def _key(self, name: str) -> str:
        return f"{self._number}/{name}"

    def _count(self, name: str) -> None:
        if self._store.add(self._key(name), 1) == self._size:
            self._store.set(self._key(f"{name}/all"), "")

    def _wait_for(self, name: str) -> bool:
        """Return True once all ranks are counted under `name`, or False if one has left."""
        done = [self._key(f"{name}/all")]
        began = needed = time.monotonic()
        while not self._store.check(done):
            if self._store.check(["left"]):
                return self._store.check(done)
            now = time.monotonic()
            # The clock runs only while the loop waits: it may be busy with validation for hours.
            needed = needed if self._signals.waiting.is_set() else now
            if now - needed > self._timeout:
                missing = sorted(set(range(self._size)) - set(self._notes()))
                raise TimeoutError(
                    f"rank {self._rank} waited {self._timeout:g} s for "
                    f"{f'ranks {missing}' if missing else 'the other ranks'} to read their data; "
                    "iterate the loader on every rank, or pass num_replicas=1 if this rank works "
                    "alone, or raise timeout if reading is that slow"
                )
            if self._signals.stopped.wait(min(0.0005 + (now - began) / 10, 0.25)):
                raise CancelledError
        return True

    def _notes(self) -> dict[int, Any]:
        data = self._store.get(self._key("notes"))
        file, notes = io.BytesIO(data), []
        while file.tell() < len(data):
            notes.append(pickle.load(file))
        return dict(notes)

    def _post(self, to: int, parcel: object) -> list[str]:
        data = pickle.dumps(parcel)
        starts = range(0, len(data), _MAX_VALUE_BYTES)
        keys = [self._key(f"parcel/{self._rank}/{to}/{start}") for start in starts]
        for key, start in zip(keys, starts, strict=True):
            self._store.set(key, data[start : start + _MAX_VALUE_BYTES])
        return keys

    def _fetch(self, keys: list[str]) -> Any:
        data = b"".join(map(self._store.get, keys))
        for key in keys:
            self._store.delete_key(key)
        return pickle.loads(data)


Channel: TypeAlias = Alone | Peers


def connect(world: World, signals: Signals, timeout: float) -> Peers:
    """Return a new connection to all processes of the group, without waiting for them."""
    members = world.members
    shared: Any = dist.distributed_c10d._get_default_store()
    name = f"omniloader/{crc32(repr(members).encode()):08x}"
    # Connections are matched by order, as collectives are: all ranks' nth share their keys.
    number = shared.add(f"{name}/passes/{dist.get_rank()}", 1)
    store = dist.PrefixStore(f"{name}/{number}", shared)  # type: ignore[attr-defined]
    me = members.index(dist.get_rank())
    return Peers(store, len(members), me, signals, timeout or shared.timeout.total_seconds())


def check_agree(world: World, settings: Mapping[str, Any], timeout: float) -> None:
    """Wait for the other ranks, and raise on all if their `settings` differ or one is missing."""
    if world.num_replicas == 1 or len(world.members) < world.num_replicas:
        return
    signals = Signals()
    signals.waiting.set()
    notes = connect(world, signals, timeout).gather((world.rank, dict(settings)))
    for name in settings:
        values = [theirs.get(name) for _, theirs in notes]
        if any(value != values[0] for value in values):
            raise ValueError(
                f"the ranks differ in {name}: by process, {values}; build, load and iterate the "
                "loader in the same way on every rank"
            )
    if len({rank for rank, _ in notes}) < world.num_replicas:
        raise ValueError(
            f"some batches go to no process: num_replicas is {world.num_replicas}, but the "
            f"processes have the ranks {[rank for rank, _ in notes]}"
        )
