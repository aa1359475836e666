"""The base of every batch sampler: epochs, length, iteration and saved state, written once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import Sampler
from typing_extensions import override

from omniloader._checks import Array, as_indices, as_lengths, whole_number
from omniloader.sampling import _callers
from omniloader.sampling._planning.plan import Plan, batch_costs, checksum, widened
from omniloader.sampling._progress import Bookmark, Pass, Progress
from omniloader.sampling._source import (
    Source,
    draw,
    fixed_members,
    initial_seed,
    is_random,
    shard_count,
)
from omniloader.sampling._state import PLANNER, State, check_same_plan, parse_state
from omniloader.sampling.seeding import _permutation, epoch_seed
from omniloader.sampling.streams import ShuffledSampler, SizedSampler

__all__ = ["PlannedBatchSampler"]


class PlannedBatchSampler(Sampler[list[int]], ABC):
    """A batch sampler that plans each epoch from lengths alone. Subclass it and write `cut`.

    Args:
        sampler: The stream of indices that an epoch holds.
        lengths: The length of each sample, by dataset index: tokens, frames or seconds.
        shuffle: Whether to shuffle the batches across the epoch.
        seed: Seeds the shuffle, and a torch random sampler, together with the epoch.

    Attributes:
        sampler: The stream, behind a `set_epoch` that also reaches this batch sampler.
        lengths: The lengths, as an array.
        batch_size: The size of every batch but the last, or `None` where sizes vary.
    """

    batch_size: int | None = None
    _packed = False  # whether a batch costs the sum of its lengths, not count times longest
    _distributed = False  # whether every rank must arrive at the same plan
    _batches_per_step = 1

    def __init__(
        self, sampler: SizedSampler, lengths: ArrayLike, *, shuffle: bool = True, seed: int = 0
    ) -> None:
        self.sampler = sampler if isinstance(sampler, Source) else Source(sampler)
        self.lengths = as_lengths(lengths)
        self.shuffle = bool(shuffle)
        self.seed = whole_number("seed", seed, 0)
        if (members := fixed_members(self.sampler)) is not None:
            as_indices("sampler", members, len(self.lengths))
        elif isinstance(sampler, ShuffledSampler) and sampler.size:
            as_indices("sampler", [sampler.size - 1], len(self.lengths))
        self._padded = self.lengths  # the room that each sample takes in a batch
        self._progress = Progress(self.sampler)
        self._torch_seed: int | None = None  # fixed by the first pass, or by a loaded state
        self._planned: Pass | None = None
        self._promised_len: int | None = None
        self._discard_iterator = False

    @abstractmethod
    def cut(self, lengths: Array) -> tuple[ArrayLike, ArrayLike]:
        """Decide who shares a batch.

        Args:
            lengths: The lengths of the epoch's samples in stream order, as int64 or float64;
                never empty.

        Returns:
            `order`, a permutation of the positions in `lengths`, and `offsets`, rising from 0 to
                `len(lengths)`. Batch `b` holds the samples at `order[offsets[b]:offsets[b + 1]]`.
        """

    @property
    def epoch(self) -> int:
        """The running epoch, else the coming one. After loading a state, loop from here."""
        running = self._progress.running
        return running.epoch if running else self._progress.coming_epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, and stop counting passes as epochs."""
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        """Return the number of batches in a whole pass of `epoch`, even while resuming."""
        this = self._this_pass()
        if _callers.trainer_reads_len():
            self._promised_len = len(this.share)
            if self._progress.last is None:
                _callers.check_resume(this.start)
        return len(this.share)

    @override
    def __iter__(self) -> Iterator[list[int]]:
        if self._discard_iterator:
            self._discard_iterator = False
            return iter(())
        # DataLoader makes iterators that it never uses, so a pass begins at its first batch.
        self._progress.superseded = True
        return self._serve()

    def costliest(self, k: int = 1) -> list[list[int]]:
        """Return the coming epoch's `k` largest batches, to run out of memory early if at all.

        Under `DistributedBatchSampler` they are this rank's.
        """
        share = self._coming_pass().share.joined()
        costs = batch_costs(widened(self._padded[share.indices]), share.offsets, self._packed)
        worst = np.argsort(-costs, kind="stable")[: whole_number("k", k)]
        return list(share.serving(worst).batches())

    def restore_order(self, outputs: Iterable[Any]) -> list[Any]:
        """Return the per-sample outputs of the last pass, ordered by dataset index.

        Under `DistributedBatchSampler` every rank must call it, and gets all ranks' outputs.

        Args:
            outputs: For each batch of the pass, a list or tensor with one entry a sample.
        """
        last, outputs = self._progress.last, list(outputs)
        if any(isinstance(output, Mapping | tuple) for output in outputs):
            raise TypeError("each of outputs must be a list or tensor; restore one field at a time")
        batches = list(last.share.batches(last.start)) if last else []
        if [len(output) for output in outputs] != [len(batch) for batch in batches]:
            raise ValueError(
                f"outputs must hold one entry for each sample of the last pass's {len(batches)} "
                f"batches, batch by batch; got {len(outputs)} batches, or batches of other sizes"
            )
        batches, outputs = self._from_all_ranks(batches, outputs)
        entries = list(chain.from_iterable(outputs))
        return [entries[i] for i in np.argsort(list(chain.from_iterable(batches)), kind="stable")]

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the place in the run, as a small, plain dict that is the same on every rank.

        Args:
            consumed: How many batches the loop has taken from the current pass. A plain
                DataLoader with workers draws ahead, so there it must be given.
        """
        current, bookmark = self._progress.current, self._progress.bookmark
        served = current.position - current.start if current else 0
        if consumed is not None and whole_number("consumed", consumed, 0) > served:
            raise ValueError(
                f"consumed={consumed}, but the current pass has served {served} batches; "
                "count from 0 in every pass, a resumed one too"
            )
        if current:
            position = current.start + (served if consumed is None else int(consumed))
            return self._state_at(current, position).to_dict()
        if bookmark and bookmark.position:
            return self._state_at(self._coming_pass(), bookmark.position).to_dict()
        finished = bookmark is not None and bookmark.position is None
        epoch = bookmark.epoch if bookmark else self.epoch
        torch_seed = self._stream_seed(self._torch_seed)
        return State(epoch, finished=finished, torch_seed=torch_seed).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch. No skipped sample is read.

        Raises:
            ValueError: The state is damaged, foreign or newer, or is from the middle of another
                plan. The sampler is then as it was.
        """
        saved = parse_state(state)
        position = saved.step * self._batches_per_step + saved.within_step
        if position and saved.plan:
            resumed = self._plan_pass(saved.epoch, self._stream_seed(saved.torch_seed))
            check_same_plan(saved.plan, self._describe(resumed.plan))
            if saved.within_step and saved.batches_per_step != self._batches_per_step:
                raise ValueError(
                    f"state was saved within a step of {saved.batches_per_step} batches a rank, "
                    f"but here a rank takes {self._batches_per_step}; resume on the same world "
                    "size, or save between steps"
                )
            if position > self._most_batches(resumed.plan):
                raise ValueError(f"state is damaged: step {saved.step} is beyond the epoch's end")
            self._planned = resumed
        self._torch_seed = saved.torch_seed
        self._progress.restore(Bookmark(saved.epoch, None if saved.finished else position))
        self._discard_iterator = _callers.loader_will_discard_iterator()

    def _serve(self) -> Iterator[list[int]]:
        this = self._coming_pass()
        self._check_pass(this)
        self._progress.begin(this, shuffled=self.shuffle or is_random(self.sampler))
        self._torch_seed, this.running = this.torch_seed, True
        try:
            for batch in this.share.batches(this.start):
                this.position += 1  # before yielding: a checkpoint counts the batch in hand
                self._progress.superseded = False
                yield batch
            this.exhausted = True
        finally:
            this.running = False

    def _check_pass(self, this: Pass) -> None:
        short = self.batch_size is not None and len(this.share.indices) % self.batch_size > 0
        _callers.check_pass(
            this.epoch, this.start, len(this.share), self._promised_len, self._shards(), short
        )

    def _this_pass(self) -> Pass:
        return self._progress.running or self._coming_pass()

    def _coming_pass(self) -> Pass:
        torch_seed = self._stream_seed(self._torch_seed)
        self._planned = plans = self._plan_pass(self._progress.coming_epoch, torch_seed)
        start = min(self._progress.coming_start(len(plans.share)), len(plans.share))
        return Pass(plans.epoch, plans.torch_seed, plans.plan, plans.share, start, start)

    def _stream_seed(self, fixed: int | None) -> int | None:
        return initial_seed(self.sampler, self._distributed) if fixed is None else fixed

    def _plan_pass(self, epoch: int, torch_seed: int | None) -> Pass:
        # Keeping the plan is also what makes a draw that len() needed serve the next pass.
        if self._planned and (self._planned.epoch, self._planned.torch_seed) == (epoch, torch_seed):
            return self._planned
        indices = draw(self.sampler, self.seed, epoch, torch_seed, self._distributed)
        indices = as_indices("sampler", indices, len(self.lengths))
        plan = self._plan(indices, epoch)
        return Pass(epoch, torch_seed, plan, self._share(plan))

    def _state_at(self, this: Pass, position: int) -> State:
        # With tail="uneven", a rank's own last batch need not be the epoch's.
        ended = this.exhausted or position == self._most_batches(this.plan)
        if position == len(this.share) and ended:
            return State(this.epoch, finished=True, torch_seed=this.torch_seed)
        step, within = divmod(position, self._batches_per_step)
        plan = self._describe(this.plan) if position else None
        per_step = self._batches_per_step if within else 0
        return State(this.epoch, step, within, per_step, False, this.torch_seed, plan)

    def _describe(self, plan: Plan) -> dict[str, Any]:
        return {
            "planner": PLANNER,
            "lengths": self._lengths_digest,
            "settings": self._settings(),
            "digest": plan.digest,
        }

    @cached_property
    def _lengths_digest(self) -> str:
        return f"{len(self.lengths)} with checksum {checksum('<f8', self.lengths)}"

    # The rest is what the package's own samplers override.

    def _settings(self) -> dict[str, Any]:
        return {"class": type(self).__name__, "shuffle": self.shuffle, "seed": self.seed}

    def _plan(self, indices: Array, epoch: int) -> Plan:
        return self._arrange(indices, epoch)[0]

    def _arrange(self, indices: Array, epoch: int) -> tuple[Plan, Array, Array]:
        """Return the plan, and the lengths in stream order with the order that it puts them in."""
        indices = self._select(indices)
        lengths = widened(self._padded[indices])
        order, offsets = np.arange(0), np.arange(1)
        if len(indices):
            order, offsets = map(np.asarray, self._cut(indices, lengths))
            _check_cut(order, offsets, len(indices))
        plan = Plan(indices[order], offsets.astype(np.int64), self._batch_order(offsets, epoch))
        return plan, lengths, order

    def _select(self, indices: Array) -> Array:
        return indices

    def _cut(self, indices: Array, lengths: Array) -> tuple[ArrayLike, ArrayLike]:
        return self.cut(lengths)

    def _batch_order(self, offsets: Array, epoch: int) -> Array:
        count = len(offsets) - 1
        if not self.shuffle:
            return np.arange(count)
        return _permutation(count, epoch_seed(self.seed, epoch, "batches"))

    def _share(self, plan: Plan) -> Plan:
        return plan

    def _most_batches(self, plan: Plan) -> int:
        """Return the batch count of the rank that has most."""
        return len(plan)

    def _shards(self) -> int:
        return shard_count(self.sampler, whole=False)

    def _from_all_ranks(self, batches: list[Any], outputs: list[Any]) -> tuple[list[Any], ...]:
        return batches, outputs


def _check_cut(order: Array, offsets: Array, size: int) -> None:
    seen = np.zeros(size, bool)
    if order.shape == (size,):
        seen[as_indices("the order from cut()", order, size)] = True
    if not seen.all():
        raise ValueError(f"cut() must order each of the {size} positions exactly once")
    spans = offsets.ndim == 1 and offsets.size and (offsets[0], offsets[-1]) == (0, size)
    if not spans or offsets.dtype.kind not in "iu" or (offsets[1:] <= offsets[:-1]).any():
        raise ValueError(f"cut() must return integer offsets that rise from 0 to {size}")
