"""How the ranks talk: numbered exchanges through the process group's key-value store.

A store is used instead of collectives for three reasons. A wait on it can be abandoned when the
loop ends. It starts no thread that would make forking unsafe. And its calls need not be ordered
with the model's collectives.
"""

import os
import pickle
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar
from uuid import uuid4
from zlib import crc32

import torch.distributed as dist

from omniloader._run.background import Signals
from omniloader._run.ranks import World, differences

T = TypeVar("T")

_MOST_BYTES = 4 << 20  # in one call; a TCPStore refuses more than 8 MiB
_HEADER = struct.Struct("<II")  # the sender and the size of some bytes
_PROGRAM = uuid4().hex


class Alone:
    """A rank that talks to no other."""

    def agree(self, settings: Mapping[str, Any]) -> None:
        pass

    def gather(self, note: T) -> list[T]:
        return [note]

    def swap(self, parcels: Mapping[int, T]) -> dict[int, T]:
        return dict(parcels)

    def leave(self, reason: str) -> None:
        pass


class Peers:
    """A link to the other processes. All make the same calls in the same order, `agree` first.

    The store may outlive a job that torchrun restarts, with the keys of its earlier attempts. So
    the first process makes up a prefix for the link, and sends it to each other that asks.
    """

    def __init__(
        self, lobby: Any, world: World, index: int, signals: Signals, timeout: float, joining: float
    ) -> None:
        self._lobby, self._world, self._size = lobby, world, len(world.members)
        self._signals, self._timeouts = signals, (timeout, joining)
        self._is_first, self._me, self._token = index == 0, index, uuid4().hex
        self._store: Any = _prefixed(self._token, lobby) if self._is_first else None
        self._number = self._greeted = 0

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Wait for the others, and raise on all if their `settings` differ or one is missing."""
        world = self._world
        if not self._is_first:
            self._lobby.append("askers", f"{self._token} ")
            self._wait(lambda: self._lobby.check([f"for/{self._token}"]))
            self._store = _prefixed(self._lobby.get(f"for/{self._token}").decode(), self._lobby)
            self._lobby.delete_key(f"for/{self._token}")
        ranks, views = zip(*self.gather((world.rank, dict(settings))), strict=True)
        for name, values in differences(views):
            raise ValueError(
                f"the ranks differ in {name}: by process, {values}; build, load and iterate "
                "the loader in the same way on every rank"
            )
        if len(set(ranks)) < world.num_replicas:
            raise ValueError(
                f"some batches go to no process: num_replicas is {world.num_replicas}, but the "
                f"processes have the ranks {list(ranks)}"
            )
        self._me = world.rank

    def gather(self, note: T) -> list[T]:
        """Return every rank's note, in rank order."""
        self._number += 1
        self._send("notes", note)
        self._count("written")
        if not self._wait(lambda: self._all_have("written")):
            raise RuntimeError(self._store.get("left").decode())
        notes = self._received("notes")
        self._count("read")
        # The first process deletes the keys once all have read. It may host the store, so it must
        # not exit before that either.
        if self._is_first and self._wait(lambda: self._all_have("read")):
            for name in ("notes", "written", "written/all", "read", "read/all"):
                self._store.delete_key(self._key(name))
            if self._number == 1:
                self._lobby.delete_key("askers")
        return [notes[rank] for rank in range(self._size)]

    def swap(self, parcels: Mapping[int, T]) -> dict[int, T]:
        """Send each parcel to the rank that is its key, and return those received, by sender.

        Follow it with a `gather`, so that the store's host stays until all have their parcels.
        """
        me, name = self._me, "parcels/{}".format
        self._number += 1
        for to in parcels.keys() - {me}:
            self._send(name(to), parcels[to])
        key = self._key(name(me))
        self.gather(None)
        received = _decoded(self._store.get(key)) if self._store.check([key]) else {}
        self._store.delete_key(key)
        return received | ({me: parcels[me]} if me in parcels else {})

    def leave(self, reason: str) -> None:
        """Make the others raise, instead of wait, when they next need this rank."""
        if self._store is not None:
            with suppress(RuntimeError):  # the store has gone with its host
                message = f"the stream ended on rank {self._world.rank}: {reason}"
                self._store.compare_set("left", "", message)

    def _key(self, name: str) -> str:
        return f"{self._number}/{name}"

    def _send(self, name: str, value: object) -> None:
        data = pickle.dumps(value)
        for start in range(0, len(data), _MOST_BYTES):
            some = data[start : start + _MOST_BYTES]
            self._store.append(self._key(name), _HEADER.pack(self._me, len(some)) + some)

    def _received(self, name: str) -> dict[int, Any]:
        return _decoded(self._store.get(self._key(name)))

    def _count(self, name: str) -> None:
        if self._store.add(self._key(name), 1) == self._size:
            self._store.set(self._key(f"{name}/all"), "")

    def _all_have(self, name: str) -> bool:
        if self._is_first and self._number == 1 and self._lobby.check(["askers"]):
            askers = self._lobby.get("askers").decode().split()
            for token in askers[self._greeted :]:
                self._lobby.set(f"for/{token}", self._token)
            self._greeted = len(askers)
        return self._store.check([self._key(f"{name}/all")])

    def _wait(self, is_done: Callable[[], bool]) -> bool:
        """Return True once `is_done`, or False if a rank has left."""
        timeout = self._timeouts[self._number <= 1]
        began = needed = time.monotonic()
        while not is_done():
            if self._store is not None and self._store.check(["left"]):
                return is_done()
            now = time.monotonic()
            # The clock runs only while the loop waits: it may be busy with validation for hours.
            needed = needed if self._signals.waiting.is_set() else now
            if now - needed > timeout:
                came = range(1, self._size) if self._store is None else self._received("notes")
                missing = sorted(set(range(self._size)) - set(came))
                raise TimeoutError(
                    f"rank {self._world.rank} waited {timeout:g} s for "
                    f"{f'ranks {missing}' if missing else 'the other ranks'} to read their data; "
                    "iterate the loader on every rank, or pass num_replicas=1 if this rank works "
                    "alone, or raise timeout if reading is that slow"
                )
            if self._signals.stopped.wait(min(0.0005 + (now - began) / 10, 0.25)):
                raise CancelledError
        return True


Channel: TypeAlias = Alone | Peers


def connect(world: World, signals: Signals, timeout: float) -> Peers:
    """Return a new link to all processes of the group, without waiting for them."""
    members, me = world.members, dist.get_rank()
    shared: Any = dist.distributed_c10d._get_default_store()
    name = f"omniloader/{crc32(repr(members).encode()):08x}"
    # Links are matched by order, as collectives are. A process that was restarted counts anew.
    number = shared.add(f"{name}/links/{_PROGRAM}/{os.getpid()}/{me}", 1)
    lobby, limit = _prefixed(f"{name}/{number}", shared), shared.timeout.total_seconds()
    # Ranks that never join may be waiting in a collective. This rank's error says more than theirs.
    return Peers(lobby, world, members.index(me), signals, timeout or limit, timeout or limit / 2)


def check_agree(world: World, settings: Mapping[str, Any], timeout: float) -> None:
    """Wait for the other ranks, and raise on all if their `settings` differ or one is missing."""
    if world.num_replicas > 1 and len(world.members) >= world.num_replicas:
        signals = Signals()
        signals.waiting.set()
        connect(world, signals, timeout).agree(settings)


def _prefixed(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def _decoded(data: bytes) -> dict[int, Any]:
    """Return what each rank has appended to one key."""
    parts, at = defaultdict(list), 0
    while at < len(data):
        rank, size = _HEADER.unpack_from(data, at)
        at += _HEADER.size + size
        parts[rank].append(data[at - size : at])
    return {rank: pickle.loads(b"".join(some)) for rank, some in parts.items()}
