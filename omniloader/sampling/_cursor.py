"""A batch sampler's cursor. `docs/samplers.md` states its rules."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from typing_extensions import override

from omniloader._checks import WarnOnce, whole_number_or_none
from omniloader._core.planner import Planner
from omniloader._indexed.plans import IndexedPlace, Plans
from omniloader._run.cursor import MAX_REWIND, Cursor, Loop
from omniloader._run.ranks import group_size
from omniloader._state.indexed import parse_state
from omniloader._state.plans import check_replay, for_replay
from omniloader.sampling import _dataloaders, _guards


class _Loop(Loop):
    """A loop that only counts its batches. Making a place for each would take a third longer.

    Attributes:
        lead: How many of them a DataLoader may have drawn for workers, ahead of the loop.
        outlived: How many longer loops have ended inside it.
    """

    start: IndexedPlace
    received = lead = outlived = 0
    has_run_out = False

    def __init__(self, plans: Plans, start: IndexedPlace) -> None:
        self.start, self.events, self._plans = start, Counter(), plans
        self._sections = [plans.section(start)]

    @property
    def taken(self) -> int:
        return max(self.received - self.lead, 0)

    @property
    @override
    def place(self) -> IndexedPlace:  # type: ignore[override]
        return self.place_after(self.received)

    @override
    def place_after(self, consumed: int) -> IndexedPlace:
        start, per_step = self.start, self._plans.share.per_step
        if self.has_run_out and consumed == self.received:
            return IndexedPlace(start.epoch, start.torch_seed, finished=True)
        begun = (s for s in self._sections[::-1] if s.step * per_step < start.position + consumed)
        return self._plans.after(start, consumed, next(begun, None))

    def batches(self, warn: WarnOnce) -> Iterator[Iterator[list[int]]]:
        """Yield the batches of each section."""
        plans, start = self._plans, self.start
        for section in plans.sections(start):
            for note in section.notes:
                warn(note)
            if section.repeats:
                warn(
                    f"{len(section.repeats)} batches of epoch {start.epoch} are served twice, "
                    f"because too few samples remain to fill a step of {plans.planner.grid.size}"
                )
            recent = [each for each in self._sections if each.end + MAX_REWIND >= section.step]
            self._sections = [*recent, section]
            yield plans.batches_in(section, start)
        self.has_run_out = True


class SamplerCursor(Cursor):
    """A cursor over plans.

    Three things differ from a loader's. Every loop counts, since a DataLoader's workers make a look
    draw many batches. An outer loop goes on after an inner one. And an epoch that was set stays
    set, on the index sampler.

    Attributes:
        lender: The cursor of a framework's wrapper that serves these plans.
        ended: Of nested loops, the last that ended while it held the place.
        whole_epoch: That of the last loop that was run to its end.
        unstarted: The id of an iterator that is newer than every loop.
    """

    feed: Plans  # type: ignore[assignment]
    running: list[_Loop]  # type: ignore[assignment]

    def __init__(self, plans: Plans) -> None:
        super().__init__(plans)  # type: ignore[arg-type]
        self.source, self._stamp = plans.source, plans.source.request_stamp
        self.lender: Cursor | None = None
        self.ended: _Loop | None = None
        self.whole_epoch: int | None = None
        self.unstarted: int | None = None
        self.loads = self._resumed_epoch = 0
        self._parted_at: object = None  # the lender's place when the sampler last ran a loop itself
        self._promised_len: int | None = None  # what a trainer was told, and will not ask again
        self._replayed: list[list[int]] = []
        self._ends_with_replay = False
        self._warn = WarnOnce()

    @override
    def __getstate__(self) -> dict[str, Any]:
        ended = self.running[-1] if self.running else self.ended
        return super().__getstate__() | {"ended": ended, "unstarted": None}

    @property
    def leader(self) -> Any:
        """Whichever of this cursor and its lender moved last."""
        return self.lender if self.lender and self.lender.place != self._parted_at else self

    @property
    @override
    def loop(self) -> Any:
        """The loop whose place is saved, until a new iterator or another epoch replaces it."""
        epoch = self.source.chosen_epoch
        loops = () if self.unstarted else (*self.running[::-1], self.ended, self.latest)
        return next((each for each in loops if each and epoch in (None, each.start.epoch)), None)

    @property
    @override
    def start(self) -> IndexedPlace:
        return loop.start if (loop := self.loop) in self.running else self.upcoming()

    @property
    def unused(self) -> Any:
        """The loaded place, until a loop uses it or somebody asks for another epoch."""
        place = None if self.latest else self.origin
        return place if place and (place.epoch == self.start.epoch or not self._is_asked) else None

    @override
    def upcoming(self, epoch: int | None = None) -> Any:
        return super().upcoming(self.source.chosen_epoch)

    def replan(self, planner: Planner) -> None:
        self.feed = replace(self.feed, planner=planner)

    def length(self) -> int:
        length = self.feed.length(start := self.leader.start)
        if _guards.trainer_reads_len():
            self._promised_len = length
            if self.leader.latest is None:
                _guards.check_resume(self.feed.behind(start))
        return length

    def iterator(self) -> Iterator[list[int]]:
        _guards.check_dispatch(self.feed.shards)
        replayed, ends = self._replayed, self._ends_with_replay
        self._replayed, self._ends_with_replay = [], False
        if ends:
            return iter(replayed)
        return chain(replayed, _Batches(self)) if replayed else _Batches(self)

    def open_next(self) -> tuple[_Loop, Iterator[list[int]]]:
        """Return the next loop and its batches."""
        if (leader := self.leader) is not self:
            self.seek(leader.upcoming())
            self.ended, self._parted_at = None, leader.place
        plans, start, last = self.feed, self.upcoming(), self.latest
        start = start._replace(section=plans.section(start))  # so that `len` stays as it is
        _guards.check_loop(plans, start, self._promised_len, self._resumed_epoch)
        if not plans.is_shared:
            self._check_ranks()
        repeats = last and last.received and last.start.epoch == start.epoch and not self._is_asked
        if repeats and (plans.planner.shuffle or self.source.is_random):
            self._warn(
                f"epoch {start.epoch} is being served again, in the same order; "
                "call set_epoch(epoch) before each loop",
                topic="served again",
            )
        if self._is_asked:  # people keep the iterator of a look, which must not hold the place
            self.running = [each for each in self.running if each.taken > 1]
        self._stamp, self.source.last_loop_sharded = self.source.request_stamp, plans.is_shared
        self.running.append(loop := _Loop(plans, start))
        loop.lead = _dataloaders.prefetch_lead()
        return loop, chain.from_iterable(loop.batches(self._warn))

    def follow(self, loop: _Loop) -> None:
        """Give the place to `loop`. Unlike `keep`, it lets the loops around it go on later."""
        self.running = [*(each for each in self.running if each is not loop), loop]
        self.latest, self.asked, self.unstarted = loop, None, None

    def leave(self, loop: _Loop) -> None:
        """Note that a loop has ended, or that its iterator is gone."""
        is_innermost = self.running[-1:] == [loop]
        self.close(loop)
        if not is_innermost:
            return
        self.ended = loop
        if loop.has_run_out:
            self.whole_epoch = loop.start.epoch
        if loop.has_run_out or loop.taken > 1:
            for each in self.running:
                each.outlived += 1
            # A loop's first batch may be outlived by one validation, but a kept look by many.
            self.running = [each for each in self.running if each.taken > 1 or each.outlived < 2]

    @override
    def state(self, consumed: int | None = None) -> dict[str, Any]:
        loop, plans, is_snapshot = self.loop, self.feed, _dataloaders.stateful_loader_snapshots()
        served = loop.received if loop else 0
        if (whole_number_or_none("consumed", consumed, 0) or 0) > served:
            raise ValueError(
                f"consumed={consumed}, but the current loop has been given {served} batches; "
                "count from 0 in every loop, a resumed one too"
            )
        if loop and consumed is None and loop.taken < served and not is_snapshot:
            raise RuntimeError(
                f"DataLoader's workers have drawn {served - loop.taken} batches that the "
                "loop has not taken, and a resumed run would skip them; use Loader, or pass "
                "state_dict(consumed=i + 1), where i counts this loop's batches from 0"
            )
        if self.source.last_loop_sharded and not (plans.is_shared or self.unused):
            raise RuntimeError(
                "a DistributedBatchSampler serves this sampler's batches, and only it knows how "
                "many were served; call state_dict() and load_state_dict() on that"
            )
        if loop:
            place = loop.place_after(served if consumed is None else int(consumed))
        else:
            place = self.unused if self.unused and not self.unstarted else self.upcoming()
        state = plans.state_of(place)
        return (for_replay(state, plans.planner, plans.share) if is_snapshot else state).to_dict()

    def resume(self, saved: Any, replan: bool) -> None:
        """Make the next loop go on from a state. A refused one changes nothing."""
        state, plans = parse_state(saved), self.feed
        place, replay = plans.place_of(state, replan), _dataloaders.stateful_loader_replay()
        if replay.batches:
            check_replay(state, place.section, plans.planner, plans.share)
        place, self._replayed = self._skip(place, replay.batches)
        # Saved inside the loop, a finished epoch still gets its empty loop.
        self._resumed_epoch = epoch = self._epoch_after(place, replay.within_loop)
        if self.source.chosen_epoch is not None:
            self.source.set_epoch(epoch)
        for cursor in filter(None, (self, self.lender)):
            cursor.seek(place)
            cursor.set_epoch(epoch)
        self.ended = self.unstarted = self.whole_epoch = None
        self.loads += 1
        self._stamp, self._ends_with_replay = self.source.request_stamp, replay.discarded

    @property
    def _is_asked(self) -> bool:
        """Whether somebody has set the epoch since the last loop began or state was loaded."""
        return self.source.request_stamp != self._stamp

    def _check_ranks(self) -> None:
        """Say what goes wrong among ranks, where this sampler does not share out the batches."""
        self.source.check_ranks()
        if (shards := self.feed.shards) > 1 and not self.feed.planner.has_known_count:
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
        if place.finished and self._is_asked and self.upcoming().epoch >= place.epoch:
            return self.upcoming().epoch
        return place.epoch + (place.finished and not stays)

    def _skip(self, place: IndexedPlace, count: int) -> tuple[IndexedPlace, list[list[int]]]:
        """Return the place `count` batches after `place`, and those batches."""
        skipped: list[list[int]] = []
        while len(skipped) < count:
            if place.finished or skipped:
                later = self._epoch_after(place._replace(finished=True))
                place = self.feed.first_place(max(place.epoch + 1, later), place)
            batches = list(islice(self.feed.batches(place), count - len(skipped)))
            if not batches:
                raise ValueError(f"the loader's state is beyond the end of epoch {place.epoch}")
            skipped += batches
            place = self.feed.after(place, len(batches))
        return place, skipped


class _Batches:
    """A sampler's iterator. DataLoader makes some that it never uses, so its loop begins late."""

    def __init__(self, cursor: SamplerCursor) -> None:
        self._cursor = cursor
        self._loop: _Loop | None = None
        self._is_closed, self._asked_in_vain = False, 0
        cursor.unstarted = id(self)

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> list[int]:
        cursor, loop = self._cursor, self._loop
        if self._is_closed:
            raise StopIteration
        if loop is None:
            loop, self._batches = cursor.open_next()
            self._loop, self._loads = loop, cursor.loads
        if self._loads != cursor.loads:
            raise RuntimeError(
                "this iterator began before load_state_dict(), so its batches are from the old "
                "place; load the state first, and then iterate over the loader"
            )
        batch = next(self._batches, None)
        if cursor.latest is not loop or cursor.unstarted:
            cursor.follow(loop)
        if batch is not None:
            loop.received += 1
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
            self._cursor.leave(self._loop)
        elif self._cursor.unstarted == id(self):
            self._cursor.unstarted = None

    __del__ = close
