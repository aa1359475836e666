"""A stream behind the interface that every loader uses."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from omniloader._core.plan import field_sum
from omniloader._core.policies import Buckets
from omniloader._run.feed import Feed, Job
from omniloader._run.ranks import World
from omniloader._run.settings import Settings
from omniloader.streaming._backlog import COUNTS, Backlog
from omniloader.streaming._dealing import Part
from omniloader.streaming._hugging_face import is_stream
from omniloader.streaming._place import Start, StreamPlace
from omniloader.streaming._queue import StreamQueue
from omniloader.streaming._reading import Reading
from omniloader.streaming._setup import Lanes, Setup, describe
from omniloader.streaming._state import restore, save
from omniloader.streaming._windows import Window, pieces_of
from omniloader.streaming.mix import Mix
from omniloader.streaming.sources import as_shards, former_shards


def stream_feed(settings: Settings) -> Callable[[World], Feed]:
    """Check a loader's settings, and return the function that gives a rank its feed."""
    source, presharded, num_readers = settings.data, settings.presharded, settings.num_readers
    mix = source if isinstance(source, Mix) else None
    sources = mix.sources if mix else {0: source}
    setup = Setup(
        tuple(sources),
        tuple(as_shards(each, presharded) for each in sources.values()),
        tuple(None if presharded else former_shards(each) for each in sources.values()),
        mix,
        settings.policy,
        settings.length,
        settings.group_by,
        settings.same_group,
        settings.window or 10_000,
        settings.shuffle,
        settings.seed,
        settings.tail,
        presharded,
    )
    _check(setup)
    if num_readers > sum(setup.widths):
        warnings.warn(
            f"num_readers={num_readers}, but only {sum(setup.widths)} can start, one for each open "
            "shard; use Shards with more shards and a larger interleave",
            stacklevel=3,
        )
    # A Hugging Face stream would shuffle its shards anew, and the loader has dealt them already.
    told = [each for each in sources.values() if hasattr(each, "set_epoch") and not is_stream(each)]
    return partial(
        StreamFeed, setup, told, settings.grid_size, num_readers, settings.context, settings.timeout
    )


@dataclass(frozen=True)
class _Fetch:
    """A stream's jobs hold their samples already."""

    is_mix: bool
    is_pure = True  # it draws no random numbers

    def __call__(self, samples: list[Any], epoch: int | None) -> list[Any]:
        return samples

    def where(self, index: Any) -> str:
        source, shard, position = index
        return describe(source if self.is_mix else None, shard, position)


@dataclass(frozen=True, eq=False)
class StreamFeed:
    """One rank's lanes of a stream. The sources in `told` are told each epoch."""

    setup: Setup
    told: list[Any]
    grid_size: int | None
    num_readers: int
    context: Any
    timeout: float
    world: World
    warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if (self.grid_size or 0) % self.world.num_replicas:
            raise ValueError(
                f"grid_size={self.grid_size} must be a multiple of the number of ranks, "
                f"{self.world.num_replicas}"
            )

    @property
    def seed(self) -> int:
        return self.setup.seed

    size = None

    @property
    def per_step(self) -> int:
        return len(self.lanes.own)

    def confirm(self, place: StreamPlace) -> None:
        """Do nothing: the ranks compare their runs before the first round."""

    @property
    def endless(self) -> bool:
        return self.setup.endless

    @property
    def uneven(self) -> bool:
        return self.setup.tail == "uneven"

    @property
    def fetch(self) -> _Fetch:
        return _Fetch(self.setup.mix is not None)

    @property
    def lanes(self) -> Lanes:
        ranks, rank, _ = self.world
        total = self.grid_size or ranks
        own = range(rank * total // ranks, (rank + 1) * total // ranks)
        is_alone = self.uneven or (self.endless and len(self.world.members) != ranks)
        return Lanes(total, own, own if is_alone else range(total))

    def first_place(self, epoch: int | None = None, before: StreamPlace | None = None) -> Start:
        lanes = self.lanes
        backlog = Backlog.blank(lanes.party, len(self.setup.sources))
        if before:
            tallies = before.start().backlog.of(lanes.party).tallies
            rows = np.isin(backlog.tallies["lane"], tallies["lane"])
            for name in COUNTS:
                backlog.tallies[name][rows] = tallies[name]
        return Start(epoch or 0, 0, False, backlog)

    def open(self, place: StreamPlace) -> StreamQueue:
        lanes, (ranks, _, _), members = self.lanes, self.world, self.world.members
        if lanes.party != lanes.own and len(members) != ranks:
            has = f"the group has {len(members)}" if members else "there is no process group"
            raise RuntimeError(
                f"tail={self.setup.tail!r} needs a process group of {ranks} ranks, but {has}; call "
                "torch.distributed.init_process_group(), pass the data-parallel ranks as group=, "
                "or use tail='uneven'"
            )
        for source in self.told:  # before the readers start, and copy it
            source.set_epoch(place.epoch)
        queue = StreamQueue(self.setup, self.world, lanes, place.start(), self.timeout, self.warned)
        queue.start_readers(self.num_readers, self.context)
        return queue

    def length(self, place: StreamPlace) -> int:
        raise TypeError("a stream has no len(): its batches are not known in advance")

    def counts(self, place: StreamPlace) -> dict[Any, dict[str, float]]:
        own = self.lanes.own
        tallies = place.tallies(own).reshape(len(own), -1)
        rows = zip(*(tallies[name].sum(axis=0).tolist() for name in COUNTS), strict=True)
        return {
            source: {name: n if n % 1 else int(n) for name, n in zip(COUNTS, row, strict=True)}
            for source, row in zip(self.setup.names, rows, strict=True)
        }

    def save(self, place: StreamPlace) -> dict[str, Any]:
        lanes, start = self.lanes, place.start()
        if start is place:  # it may know of lanes that this rank will lose sight of
            start = start._replace(backlog=start.backlog.of(lanes.party))
        return save(start, self.setup, lanes, self.world)

    def restore(self, state: Any, data_changed: bool = False) -> Start:
        return restore(state, self.setup, self.lanes, self.world, data_changed)

    def spares(self) -> Iterator[Job]:
        setup, reading = self.setup, Reading(self.setup)
        for source, (name, shards) in enumerate(zip(setup.names, setup.sources, strict=True)):
            for shard, shard_name in enumerate(shards.names):
                for chunk in reading.chunks(Part(0, source, shard)):
                    window = Window.of(chunk)[0]
                    window = window[np.flatnonzero(~window.too_long(setup))] if window else window
                    pieces = pieces_of(window, setup)
                    for at, tokens in enumerate(field_sum(pieces.lengths).tolist()):
                        index = name, shard_name, window.name(pieces.of[at])[2]
                        yield Job(
                            0, [index], pieces.contents(window, np.array([at]), setup), tokens
                        )


def _check(setup: Setup) -> None:
    for name, key in (("length", setup.length), ("group_by", setup.group_by)):
        if not (callable(key) or isinstance(key, str | int | None)):
            raise TypeError(
                f"on a stream, {name} must be a key or a function of a sample, got {key!r:.80}"
            )
    if setup.longest is not None and callable(setup.length):
        raise ValueError(
            f"oversize={setup.limits.oversize!r} needs length to be the key of the sequence to "
            "cut, such as 'input_ids', not a function"
        )
    if setup.longest == 0:
        raise ValueError(f"not even one token fits in {setup.policy!r}; raise its limit")
    if isinstance(setup.policy, Buckets) and setup.window < setup.policy.batch_size:
        raise ValueError(
            f"window={setup.window} cannot fill a batch of {setup.policy.batch_size}; "
            "make it many times the batch size"
        )
    if setup.endless and setup.tail == "drop":
        raise ValueError("tail='drop' would have no effect: this Mix never runs out of data")
    if setup.same_group and setup.group_by is None:
        raise ValueError("same_group=True needs group_by")
    if setup.same_group and setup.tail == "uneven":
        raise ValueError("same_group=True needs the ranks in step, so not tail='uneven'")
