"""A batch sampler's loops over its plans. `docs/samplers.md` states their rules."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from omniloader._checks import WarnOnce, whole_number_or_none
from omniloader._core.planner import Planner
from omniloader._indexed.plans import IndexedPlace, Plans
from omniloader._run.cursor import Cursor, Loop
from omniloader._run.ranks import group_size
from omniloader._state.indexed import parse_state
from omniloader._state.plans import check_replay, for_replay
from omniloader.sampling import _dataloaders, _guards


class SamplerLoops:
    """Moves a sampler's cursor.

    Two things differ from a loader. Every loop counts, since a DataLoader's workers make a look
    draw many batches. And an epoch that was set stays set, on the index sampler.

    Attributes:
        is_lent: Whether a wrapper moves the cursor instead, and chooses the epochs.
        whole_epoch: That of the last loop that was run to its end.
    """

    def __init__(self, plans: Plans) -> None:
        self.plans, self.source = plans, plans.source
        self.cursor: Any = Cursor(plans)  # type: ignore[arg-type]
        self.is_lent = False
        self.whole_epoch: int | None = None
        self.unstarted: int | None = None  # the id of an iterator that is newer than every loop
        self.loads = self._resumed_epoch = 0
        self._stamp = self.source.request_stamp
        self._promised_len: int | None = None  # what a trainer was told, and will not ask again
        self._replayed: list[list[int]] = []
        self._ends_with_replay = False
        self._warn = WarnOnce()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cursor": copy(self.cursor), "unstarted": None}

    @property
    def start(self) -> IndexedPlace:
        """Where the running loop began, or else where the next one will."""
        loop: Any = self._loop
        return loop.start if loop in self.cursor.running else self.upcoming

    @property
    def upcoming(self) -> IndexedPlace:
        return self.cursor.upcoming(self._chosen)

    @property
    def loaded(self) -> IndexedPlace | None:
        """The loaded place, until a loop uses it or somebody asks for another epoch."""
        place = None if self.cursor.latest or self.is_lent else self.cursor.origin
        return place if place and (place.epoch == self.upcoming.epoch or not self._asked) else None

    def replan(self, planner: Planner) -> None:
        self.plans = replace(self.plans, planner=planner)
        if isinstance(self.cursor.feed, Plans):
            self.cursor.feed = self.plans

    def length(self) -> int:
        length = self.plans.length(start := self.start)
        if _guards.trainer_reads_len():
            self._promised_len = length
            if self.cursor.latest is None:
                _guards.check_resume(self.plans.behind(start))
        return length

    def iterator(self) -> Iterator[list[int]]:
        _guards.check_dispatch(self.plans.shards)
        replayed, ends = self._replayed, self._ends_with_replay
        self._replayed, self._ends_with_replay = [], False
        if ends:
            return iter(replayed)
        return chain(replayed, _Batches(self)) if replayed else _Batches(self)

    def begin(self) -> Loop:
        """Start the next loop."""
        self.is_lent, cursor, plans = False, self.cursor, self.plans
        start = self.upcoming
        start = start._replace(section=plans.section(start))  # so that `len` stays as it is
        _guards.check_loop(plans, start, self._promised_len, self._resumed_epoch)
        if not plans.is_shared:
            self._check_ranks()
        last = cursor.latest
        repeats = last and last.received and last.start.epoch == start.epoch and not self._asked
        if repeats and (plans.planner.shuffle or self.source.is_random):
            self._warn(
                f"epoch {start.epoch} is being served again, in the same order; "
                "call set_epoch(epoch) before each loop",
                topic="served again",
            )
        if self._asked:  # people keep the iterator of a look, which must not hold the place
            cursor.running = [each for each in cursor.running if each.taken > 1]
        self._stamp, self.source.last_loop_sharded = self.source.request_stamp, plans.is_shared
        loop = cursor.open(start)
        loop.lead = _dataloaders.prefetch_lead()
        return loop

    def batches(self, loop: Any) -> Iterator[list[int]]:
        """Yield the batches of `loop`, and move it."""
        plans, start = self.plans, loop.start
        for section in plans.sections(start):
            for note in section.notes:
                self._warn(note)
            if section.repeats:
                self._warn(
                    f"{len(section.repeats)} batches of epoch {start.epoch} are served twice, "
                    f"because too few samples remain to fill a step of {plans.planner.grid.size}"
                )
            for batch, place in plans.batches(start, section):
                loop.receive(place)  # before yielding: a checkpoint counts the batch in hand
                loop.place = place
                yield batch
        loop.move_to(IndexedPlace(start.epoch, start.torch_seed, finished=True))
        loop.has_run_out = True

    def end(self, loop: Loop) -> None:
        """Note that a loop has ended, or that its iterator is gone."""
        cursor = self.cursor
        is_innermost = cursor.running[-1:] == [loop]
        cursor.close(loop)
        if not is_innermost:
            return
        cursor.ended = loop
        if loop.has_run_out:
            self.whole_epoch = loop.start.epoch
        if loop.has_run_out or loop.taken > 1:
            for each in cursor.running:
                each.outlived += 1
            # A loop's first batch may be outlived by one validation, but a kept look by many.
            cursor.running = [e for e in cursor.running if e.taken > 1 or e.outlived < 2]

    def save(self, consumed: int | None) -> dict[str, Any]:
        loop: Any = self._loop
        place, is_snapshot = self.loaded, _dataloaders.stateful_loader_snapshots()
        served = loop.received if loop else 0
        if (whole_number_or_none("consumed", consumed, 0) or 0) > served:
            raise ValueError(
                f"consumed={consumed}, but the current loop has been given {served} batches; "
                "count from 0 in every loop, a resumed one too"
            )
        if loop:
            if consumed is None and loop.taken < served and not is_snapshot:
                raise RuntimeError(
                    f"DataLoader's workers have drawn {served - loop.taken} batches that the "
                    "loop has not taken, and a resumed run would skip them; use Loader, or pass "
                    "state_dict(consumed=i + 1), where i counts this loop's batches from 0"
                )
            place = loop.place_after(consumed) or self._skip(loop.start, consumed or 0)[0]
        elif not place or self.unstarted:
            place = self.upcoming
        if self.source.last_loop_sharded and not (self.plans.is_shared or self.loaded):
            raise RuntimeError(
                "a DistributedBatchSampler serves this sampler's batches, and only it knows how "
                "many were served; call state_dict() and load_state_dict() on that"
            )
        if not is_snapshot:
            return self.cursor.feed.save(place)
        plans = self.plans
        return for_replay(plans.state_of(place), plans.planner, plans.share).to_dict()

    def load(self, saved: Any, replan: bool) -> None:
        state, plans = parse_state(saved), self.plans
        place, replay = plans.place_of(state, replan), _dataloaders.stateful_loader_replay()
        if replay and replay.batches:
            check_replay(state, place.section, plans.planner, plans.share)
        place, replayed = self._skip(place, replay.batches if replay else 0)
        # Saved inside the loop, a finished epoch still gets its empty loop.
        self._resumed_epoch = epoch = self._epoch_after(place, bool(replay and replay.within_loop))
        if self.source.chosen_epoch is not None:
            self.source.set_epoch(epoch)
        self.cursor.seek(place)
        self.cursor.set_epoch(epoch)
        self.loads, self.unstarted, self.whole_epoch = self.loads + 1, None, None
        self._stamp = self.source.request_stamp
        self._replayed, self._ends_with_replay = replayed, bool(replay and replay.discarded)

    @property
    def _chosen(self) -> int | None:
        return None if self.is_lent else self.source.chosen_epoch

    @property
    def _loop(self) -> Loop | None:
        """The loop whose place is saved, until a new iterator or another epoch replaces it."""
        cursor, epoch = self.cursor, self._chosen
        loops = () if self.unstarted else (*cursor.running[::-1], cursor.ended, cursor.latest)
        return next((each for each in loops if each and epoch in (None, each.start.epoch)), None)

    @property
    def _asked(self) -> bool:
        """Whether somebody has set the epoch since the last loop began or state was loaded."""
        return self.source.request_stamp != self._stamp

    def _check_ranks(self) -> None:
        """Say what goes wrong among ranks, where this sampler does not share out the batches."""
        self.source.check_ranks()
        if (shards := self.plans.shards) > 1 and not self.plans.planner.has_known_count:
            self._warn(
                f"the index sampler is sharded among {shards} ranks, which can get different "
                "numbers of batches and hang training; give the batch sampler all indices, such "
                "as ShuffledSampler(size), and wrap it in DistributedBatchSampler"
            )
        knows_ranks = hasattr(self.source.sampler, "num_replicas")
        if group_size() > 1 and not (knows_ranks or _guards.framework_shards()):
            self._warn(
                f"nothing shares this sampler's batches among the {group_size()} ranks, so each "
                "gets all of them; use Loader, or wrap the sampler in DistributedBatchSampler "
                "(with num_replicas=1 if each rank works alone)"
            )

    def _epoch_after(self, place: IndexedPlace, stays: bool = False) -> int:
        # StatefulDataLoader loads only as a loop begins, which is after the loop's set_epoch.
        if place.finished and self._asked and self.upcoming.epoch >= place.epoch:
            return self.upcoming.epoch
        return place.epoch + (place.finished and not stays)

    def _skip(self, place: IndexedPlace, count: int) -> tuple[IndexedPlace, list[list[int]]]:
        """Return the place `count` batches after `place`, and those batches."""
        skipped: list[list[int]] = []
        while len(skipped) < count:
            if place.finished:
                later = max(place.epoch + 1, self._epoch_after(place))
                place = self.plans.first_place(later, place)
            pairs = list(islice(self.plans.walk(place), count - len(skipped)))
            if not pairs:
                raise ValueError(f"the loader's state is beyond the end of epoch {place.epoch}")
            skipped += [batch for batch, _ in pairs]
            place = pairs[-1][1]
            if len(skipped) < count:
                place = place._replace(finished=True)
        return place, skipped


class _Batches:
    """A sampler's iterator. DataLoader makes some that it never uses, so its loop begins late."""

    def __init__(self, loops: SamplerLoops) -> None:
        self._loops, self._loads = loops, loops.loads
        self._loop: Loop | None = None
        self._is_closed, self._asked_in_vain = False, 0
        loops.unstarted = id(self)

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> list[int]:
        loops, loop = self._loops, self._loop
        if self._is_closed:
            raise StopIteration
        if loop is None:
            loop = self._loop = loops.begin()
            self._loads, self._batches = loops.loads, loops.batches(loop)
        if self._loads != loops.loads:
            raise RuntimeError(
                "this iterator began before load_state_dict(), so its batches are from the old "
                "place; load the state first, and then iterate over the loader"
            )
        batch = next(self._batches, None)
        if loops.cursor.latest is not loop or loops.unstarted:
            loops.cursor.follow(loop)
            loops.unstarted = None
        if batch is not None:
            return batch
        # A DataLoader asks once more for each batch that it hands to the loop, even past the end.
        self._asked_in_vain += 1
        loop.lead = max(_dataloaders.prefetch_lead(of=self) - self._asked_in_vain, 0)
        if not (loop.lead and loop.received):
            self.close()
        raise StopIteration

    def close(self) -> None:
        """End the loop, as closing a generator does."""
        self._is_closed = True
        if self._loop:
            self._loops.end(self._loop)
        elif self._loops.unstarted == id(self):
            self._loops.unstarted = None

    __del__ = close
