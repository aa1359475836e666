"""A stream behind the interface that every loader uses."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from omniloader._checks import WarnOnce
from omniloader._core.plan import field_sum
from omniloader._core.policies import Buckets
from omniloader._run.feed import Feed, Job
from omniloader._run.ranks import World
from omniloader._run.settings import Settings
from omniloader._state.stream_tables import COUNTS, Progress
from omniloader.streaming._dealing import Part
from omniloader.streaming._hugging_face import is_stream
from omniloader.streaming._place import Start, StreamPlace
from omniloader.streaming._queue import StreamQueue
from omniloader.streaming._reading import Reading
from omniloader.streaming._resuming import restore, save
from omniloader.streaming._setup import Lanes, Setup, describe
from omniloader.streaming._windows import Window, pieces_of
from omniloader.streaming.mix import Mix
from omniloader.streaming.sources import as_shards


def stream_feed(settings: Settings) -> Callable[[World], Feed]:
    """Check a loader's settings, and return the function that gives a rank its feed."""
    remedy = "set the size of a step with grid_size"
    settings.refuse(("step_size", "step_tokens"), f"on a stream; {remedy}")
    settings.refuse(("sampler", "together", "apart"), "on a stream")
    mix = settings.data if isinstance(settings.data, Mix) else None
    given = mix.sources if mix else {0: settings.data}
    sources = tuple(as_shards(each, settings.presharded) for each in given.values())
    same = ("policy", "length", "group_by", "same_group", "shuffle", "seed", "tail", "presharded")
    lane, window = Lanes(1, range(1), range(1)), settings.window or _default_window(settings)
    setup = Setup(given, sources, mix, lane, window, **{n: getattr(settings, n) for n in same})
    _check(setup)
    if settings.num_readers > sum(setup.widths):
        warnings.warn(
            f"num_readers={settings.num_readers}, but only {sum(setup.widths)} can start, one for "
            "each open shard; use Shards with more shards and a larger interleave",
            stacklevel=6,
        )
    return partial(StreamFeed, settings, setup)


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


class StreamFeed:
    """One rank's lanes of a stream."""

    size, has_fixed_length = None, False

    def __init__(self, settings: Settings, setup: Setup, world: World) -> None:
        ranks, rank, _ = world
        total = settings.grid_size or ranks
        if total % ranks:
            raise ValueError(
                f"grid_size={total} must be a multiple of the number of ranks, {ranks}"
            )
        self.world, self.seed, self.per_step = world, setup.seed, total // ranks
        self.endless, self.uneven = setup.endless, setup.tail == "uneven"
        self.fetch = _Fetch(setup.mix is not None)
        own = range(rank * self.per_step, (rank + 1) * self.per_step)
        is_alone = self.uneven or (self.endless and len(world.members) != ranks)
        lanes = Lanes(total, own, own if is_alone else range(total))
        self._setup = replace(setup, lanes=lanes)
        self._settings, self._warn = settings, WarnOnce()

    def first_place(self, epoch: int | None = None, before: StreamPlace | None = None) -> Start:
        setup = before.setup if before else self._setup
        progress = Progress.blank(setup.lanes.linked, len(setup.sources))
        if before:
            progress.totals[list(COUNTS)] = before.start().progress.totals[list(COUNTS)]
        return Start(setup, epoch or 0, 0, False, progress)

    def open(self, place: StreamPlace) -> StreamQueue:
        setup, ranks, members = self._setup, self.world.num_replicas, self.world.members
        if setup.lanes.talks and len(members) != ranks:
            has = f"the group has {len(members)}" if members else "there is no process group"
            raise RuntimeError(
                f"tail={setup.tail!r} needs a process group of {ranks} ranks, but {has}; call "
                "torch.distributed.init_process_group(), pass the data-parallel ranks as group=, "
                "or use tail='uneven'"
            )
        for source in setup.given.values():  # before the readers start, and copy it
            # A Hugging Face stream would shuffle its shards anew, and they are dealt already.
            if hasattr(source, "set_epoch") and not is_stream(source):
                source.set_epoch(place.epoch)
        return StreamQueue(place.start(), self._settings, self.world, self._warn)

    def confirm(self, place: StreamPlace) -> None:
        """Do nothing: the ranks compare their runs before the first round."""

    def length(self, place: StreamPlace) -> int:
        raise TypeError("a stream has no len(): its batches are not known in advance")

    def counts(self, place: StreamPlace) -> dict[Any, dict[str, float]]:
        totals = place.totals().reshape(self.per_step, -1)
        rows = zip(*(totals[name].sum(axis=0).tolist() for name in COUNTS), strict=True)
        return {
            source: {name: n if n % 1 else int(n) for name, n in zip(COUNTS, row, strict=True)}
            for source, row in zip(self._setup.names, rows, strict=True)
        }

    def save(self, place: StreamPlace) -> dict[str, Any]:
        return save(place.start())

    def restore(self, state: Any, data_changed: bool = False) -> Start:
        return restore(state, self._setup, data_changed, keeps_window=not self._settings.window)

    def spares(self) -> Iterator[Job]:
        setup, reading = self._setup, Reading(self._setup)
        for source, shards in enumerate(setup.sources):
            for shard in range(len(shards.names)):
                for window in filter(None, map(Window.of, reading.chunks(Part(0, source, shard)))):
                    window = window[np.flatnonzero(~window.too_long(setup))]
                    pieces = pieces_of(window, setup)
                    for at, tokens in enumerate(field_sum(pieces.lengths).tolist()):
                        samples = pieces.contents(window, np.array([at]), setup)
                        yield Job(0, window.indices(pieces.of[[at]], setup), samples, tokens)


def _default_window(settings: Settings) -> int:
    """All lanes read a window before the first step. Below 1,000, batches get much emptier."""
    batch = settings.policy.batch_size if isinstance(settings.policy, Buckets) else 0
    return min(10_000, max(40_000 // (settings.grid_size or 1), 1_000, 10 * batch))


def _check(setup: Setup) -> None:
    for name, key in (("length", setup.length), ("group_by", setup.group_by)):
        if not (callable(key) or isinstance(key, str | int | None)):
            raise TypeError(
                f"on a stream, {name} must be a key or a function of a sample, got {key!r:.80}"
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
