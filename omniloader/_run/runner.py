"""The one owner of a batch sampler's epoch and place. `docs/samplers.md` states its rules."""

import warnings
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from omniloader._checks import whole_number
from omniloader._core.planner import VERSION, Planner
from omniloader._core.steps import Share
from omniloader._run import guards
from omniloader._run.indices import IndexSource
from omniloader._run.passes import Passes
from omniloader._run.place import IndexedPlace, Pass, Remaining
from omniloader._run.plans import Plans
from omniloader._run.ranks import group_size
from omniloader._run.resuming import check_replay, for_replay, saved_form
from omniloader._run.state import parse_state


class Runner:
    """Turns a stream and a planner into passes, and remembers how far they got.

    Attributes:
        share: This rank's part of each step.
        sharded: Whether it was given a share, so that all ranks must make the same plan.
        fixed_grid: Whether the user chose the grid, so that a loaded state is not regrouped.
    """

    def __init__(
        self,
        source: IndexSource,
        planner: Planner,
        share: Share | None = None,
        fixed_grid: bool = False,
        inner: "Runner | None" = None,
    ) -> None:
        self.source, self._planner, self.fixed_grid = source, planner, fixed_grid
        self._inner, self._inner_planner = inner, inner and inner.planner
        self.share, self.sharded = share or Share(), share is not None
        self.passes = Passes()
        self._restored: IndexedPlace | None = None
        self._resumed_epoch = 0
        self._counted = source.epoch or 0  # the coming epoch, as long as nobody has set one
        self._stamp = source.request_stamp
        self._torch_seed: int | None = None  # fixed by the first pass, or by a loaded state
        self._plans = Plans(source, self.sharded)
        self._promised_len: int | None = None  # what a trainer was told, and will not ask again
        self._replay: guards.Replay | None = None
        self._replayed: list[list[int]] = []
        self._told: set[str] = set()

    def __copy__(self) -> "Runner":
        twin = object.__new__(Runner)
        vars(twin).update(vars(self), passes=copy(self.passes))
        return twin

    @property
    def planner(self) -> Planner:
        """The settings. They follow those of the `inner` runner, whose batches this one shards."""
        if self._inner and self._inner.planner is not self._inner_planner:
            self._inner_planner = self._inner.planner
            self._planner = replace(self._inner.planner, grid=self._planner.grid)
        return self._planner

    @planner.setter
    def planner(self, planner: Planner) -> None:
        self._planner = planner

    @property
    def epoch(self) -> int:
        return running.epoch if (running := self.running) else self.coming_epoch

    @property
    def coming_epoch(self) -> int:
        epoch = self.source.chosen_epoch
        return self._counted if epoch is None else epoch

    @property
    def current(self) -> Pass | None:
        """The pass whose place is saved, until a new iterator or another epoch replaces it."""
        return self.passes.current(self.source.chosen_epoch)

    @property
    def running(self) -> Pass | None:
        return self.passes.running(self.source.chosen_epoch)

    @property
    def restored(self) -> IndexedPlace | None:
        """The loaded place, until a pass uses it or somebody asks for another epoch."""
        place = self._restored
        return place if place and (place.epoch == self.coming_epoch or not self._asked) else None

    def coming_pass(self) -> Pass:
        """Return the pass that the next iterator would serve. Nothing moves."""
        place = self.restored
        if not place or place.epoch != self.coming_epoch:
            place = IndexedPlace(self.coming_epoch, self._or_own(self._torch_seed))
        return self._pass_from(place)

    def this_pass(self) -> Pass:
        return self.running or self.coming_pass()

    def length(self) -> int:
        this = self.this_pass()
        if guards.trainer_reads_len():
            self._promised_len = this.length
            if self.passes.last is None:
                guards.check_resume(this.start)
        return this.length

    def iterator(self) -> Iterator[list[int]]:
        guards.check_dispatch(self._shards)
        replay, replayed = self._replay, self._replayed
        self._replay, self._replayed = None, []
        if replay and replay.discarded:
            return iter(replayed)
        return chain(replayed, _Batches(self)) if replayed else _Batches(self)

    def begin(self) -> Pass:
        """Start the coming pass."""
        this, planner, last = self.coming_pass(), self.planner, self.passes.last
        guards.check_pass(this, self._promised_len, self._shards, self._resumed_epoch)
        if not self.sharded:
            self._check_ranks()
        repeats = last and last.served and last.epoch == this.epoch and not self._asked
        if repeats and (planner.shuffle or self.source.is_random):
            self.tell(
                f"epoch {this.epoch} is being served again, in the same order; "
                "call set_epoch(epoch) before each pass",
                topic="served again",
            )
        if self._asked:
            self.passes.forget_peeks()
        self._restored, self._stamp = None, self.source.request_stamp
        self.source.last_pass_sharded = self.sharded
        self._torch_seed, this.lead = this.place.torch_seed, guards.prefetch_lead()
        return this

    def follow(self, this: Pass) -> None:
        """Give the place to a pass that was asked for a batch."""
        self.passes.follow(this)
        if this.served or this.place.position or this.place.finished:
            self._counted = this.epoch + 1

    def tell(self, note: str, topic: str | None = None) -> None:
        """Warn, once for each topic."""
        if (topic or note) not in self._told:
            self._told.add(topic or note)
            warnings.warn(note, stacklevel=2)

    def save(self, consumed: int | None = None) -> dict[str, Any]:
        current, place = self.current, self.restored
        served, is_snapshot = current.served if current else 0, guards.stateful_loader_snapshots()
        if consumed is not None and whole_number("consumed", consumed, 0) > served:
            raise ValueError(
                f"consumed={consumed}, but the current pass has served {served} batches; "
                "count from 0 in every pass, a resumed one too"
            )
        if current:
            if consumed is None and current.taken < served and not is_snapshot:
                raise RuntimeError(
                    f"DataLoader's workers have drawn {served - current.taken} batches that the "
                    "loop has not taken, and a resumed run would skip them; use Loader, or pass "
                    "state_dict(consumed=i + 1), where i counts this loop's batches from 0"
                )
            place = current.place_after(served if consumed is None else int(consumed))
        elif not place or (self.passes.unstarted and place.epoch != self.coming_epoch):
            place = IndexedPlace(self.coming_epoch, self._or_own(self._torch_seed))
        if self.source.last_pass_sharded and not (self.sharded or self._restored):
            raise RuntimeError(
                "a DistributedBatchSampler serves this sampler's batches, and only it knows how "
                "many were served; call state_dict() and load_state_dict() on that"
            )
        state = saved_form(place, self.share)
        if is_snapshot:
            state = for_replay(state, self.planner, self.share)
        return state.to_dict()

    def load(self, saved: Any, replan: bool = False) -> None:
        state, share = parse_state(saved), self.share
        state = replace(state, torch_seed=self._or_own(state.torch_seed))
        place = self._plans.restore(state, self.planner, share, replan, self.fixed_grid)
        replay = guards.stateful_loader_replay()
        if replay and replay.batches:
            check_replay(state, place, self.planner, share)
        place, replayed = self._skip(place, replay.batches if replay else 0)
        self._move_to(place, stay=bool(replay and replay.within_loop))
        self._replay, self._replayed = replay, replayed

    def seek(self, epoch: int, position: int, version: int = VERSION) -> None:
        """Make the next pass begin after `position` batches, in the order of planner `version`."""
        place = IndexedPlace(epoch, self._or_own(self._torch_seed), position)
        drawn, steps = self._plans.draw(place, self.planner), -(-position // self.share.per_step)
        section = drawn.reach(drawn.first(replace(self.planner, version=version)), steps)
        self._move_to(replace(place, remaining=Remaining(drawn, section)), stay=False)

    @property
    def _shards(self) -> int:
        """The number of ranks among which this sampler, or its stream, shares the epoch."""
        return self.share.num_replicas if self.sharded else self.source.shard_count(whole=False)

    @property
    def _asked(self) -> bool:
        """Whether somebody has set the epoch since the last pass began or state was loaded."""
        return self.source.request_stamp != self._stamp

    def _check_ranks(self) -> None:
        """Say what goes wrong among ranks, where this sampler does not share out the batches."""
        self.source.check_ranks()
        if self._shards > 1 and not self.planner.has_known_count:
            self.tell(
                f"the stream is sharded among {self._shards} ranks, which can get different "
                "numbers of batches and hang training; give the batch sampler a whole stream, such "
                "as ShuffledSampler(size), and wrap it in DistributedBatchSampler"
            )
        knows_ranks = hasattr(self.source.sampler, "num_replicas")
        if group_size() > 1 and not (knows_ranks or guards.framework_shards()):
            self.tell(
                f"nothing shares this sampler's batches among the {group_size()} ranks, so each "
                "gets all of them; use Loader, or wrap the sampler in DistributedBatchSampler "
                "(with num_replicas=1 if each rank works alone)"
            )

    def _epoch_after(self, place: IndexedPlace, stay: bool) -> int:
        # StatefulDataLoader loads only as a pass begins, which is after the loop's set_epoch.
        if place.finished and self._asked and self.coming_epoch >= place.epoch:
            return self.coming_epoch
        return place.epoch + 1 if place.finished and not stay else place.epoch

    def _move_to(self, place: IndexedPlace, stay: bool) -> None:
        """Make `place` the place. With `stay`, a finished epoch still gets its empty pass."""
        self._resumed_epoch = epoch = self._epoch_after(place, stay)
        if self.source.chosen_epoch is None:
            self._counted = epoch
        else:
            self.source.set_epoch(epoch)
        self.passes, self._restored, self._replay, self._replayed = Passes(), place, None, []
        self._stamp, self._torch_seed = self.source.request_stamp, place.torch_seed

    def _skip(self, place: IndexedPlace, count: int) -> tuple[IndexedPlace, list[list[int]]]:
        """Return the place `count` batches after `place`, and those batches."""
        skipped: list[list[int]] = []
        while len(skipped) < count:
            if place.finished:
                later = max(place.epoch + 1, self._epoch_after(place, stay=False))
                place = IndexedPlace(later, place.torch_seed)
            this = self._pass_from(place)
            skipped += islice(this.serve(), count - len(skipped))
            if not this.served:
                raise ValueError(f"the loader's state is beyond the end of epoch {this.epoch}")
            place = this.place_after(this.served)
        return place, skipped

    def _or_own(self, torch_seed: int | None) -> int | None:
        return self.source.torch_seed(self.sharded) if torch_seed is None else torch_seed

    def _pass_from(self, place: IndexedPlace) -> Pass:
        return Pass(place, self._plans.remaining(place, self.planner), self.share)


class _Batches:
    """A sampler's iterator. DataLoader makes some that it never uses, so its pass begins late."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._passes = runner, runner.passes
        self._pass: Pass | None = None
        self._closed = False
        runner.passes.unstarted = id(self)

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> list[int]:
        runner, this, passes = self._runner, self._pass, self._runner.passes
        if self._closed:
            raise StopIteration
        if this is None:
            this = self._pass = runner.begin()
            self._passes = passes
            self._batches = this.serve(runner.tell)
        if this.exhausted and this.done:  # the first test spares each batch a call
            raise StopIteration
        if self._passes is not passes:
            raise RuntimeError(
                "this iterator began before load_state_dict(), so its batches are from the old "
                "place; load the state first, and then iterate over the loader"
            )
        batch = next(self._batches, None)
        this.asked += 1
        if passes.last is not this or passes.unstarted:
            runner.follow(this)
        if batch is not None:
            return batch
        # A wrapper between us and the DataLoader will not pass on its requests past the end.
        this.lead = guards.prefetch_lead(of=self)
        if this.done:
            passes.close(this)
        raise StopIteration

    def close(self) -> None:
        """End the pass, as closing a generator does."""
        self._closed = True
        if self._pass:
            self._passes.close(self._pass)
        elif self._passes.unstarted == id(self):
            self._passes.unstarted = None

    __del__ = close
