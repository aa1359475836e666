"""What every batch sampler offers."""

import heapq
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Sampler
from typing_extensions import override

from omniloader._checks import Array, whole_number
from omniloader._core.plan import Plan
from omniloader._indexed.order import SamplerView
from omniloader._indexed.plans import Plans
from omniloader._run.cursor import Cursor
from omniloader._run.ranks import gather_from_ranks
from omniloader._samples import own_copy
from omniloader.sampling._cursor import SamplerCursor

_FIXED = ("sampler", "lengths", "batch_size", "num_replicas", "rank", "grid_size", "batch_sampler")


class BatchSamplerFront(Sampler[list[int]]):
    """The methods and attributes of every batch sampler.

    Attributes:
        sampler: A view of the index sampler. Its `set_epoch` also sets this batch sampler's epoch.
        lengths: The lengths, as an array.
        batch_size: The size of every batch but the last, or `None` where sizes vary.
    """

    batch_size: int | None = None

    def __init__(self, plans: Plans) -> None:
        planner = plans.planner
        self.sampler = SamplerView(plans.source)
        self.lengths, self.shuffle, self.seed = planner.lengths, planner.shuffle, planner.seed
        if planner.batch_size and not plans.is_shared:
            self.batch_size = planner.batch_size
        self._own_cursor = SamplerCursor(plans)

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "_own_cursor" in vars(self)
        if is_built and name in ("seed", "shuffle"):
            checked: Any = whole_number(name, value, 0) if name == "seed" else bool(value)
            self._cursor.replan(replace(self._cursor.feed.planner, **{name: checked}))
        elif is_built and name in _FIXED and hasattr(self, name):
            is_its_own = name == "batch_size" and plans_of(self).planner.cut  # its cut() reads it
            if not (is_its_own or _is_same(value, getattr(self, name))):
                message = f"assigning {name} has no effect; build a new sampler with that {name}"
                warnings.warn(message, stacklevel=2)
                return
        super().__setattr__(name, value)

    def __copy__(self) -> "BatchSamplerFront":
        other = object.__new__(type(self))
        vars(other).update(vars(self), _own_cursor=copy(self._own_cursor))
        return other

    @cached_property
    def drop_last(self) -> bool:
        # Given one, Accelerate would drop whole batches too, and Lightning would rebuild us.
        raise AttributeError(
            "a batch sampler has no drop_last; for sentence-transformers over several datasets, "
            "train with class Mine(BatchSamplerTrainer, SentenceTransformerTrainer)"
        )

    @property
    def _cursor(self) -> SamplerCursor:
        return self._own_cursor

    @property
    def epoch(self) -> int:
        """The epoch that is running, or else the next one. After loading state, loop from here."""
        return self._cursor.leader.start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next loop. After that, the sampler stops counting epochs itself."""
        self._cursor.source.set_epoch(epoch)

    def __len__(self) -> int:
        """Return the number of batches in the epoch, including any served before a resume."""
        return self._cursor.length()

    @override
    def __iter__(self) -> Iterator[list[int]]:
        return self._cursor.iterator()

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the position in the run, as a small dict of plain values.

        Args:
            consumed: How many batches the current loop has taken. It is required while a plain
                DataLoader's workers have fetched ahead of the loop.
        """
        return self._cursor.leader.state(consumed)

    def load_state_dict(self, state: Mapping[str, Any], *, replan: bool = False) -> None:
        """Make the next loop continue from the saved position. Skipped samples are not read.

        Args:
            state: What `state_dict` returned, on any rank of any world size.
            replan: Allow the batch size, budget, policy or `grid_size` to differ from the saved
                one. The rest of the epoch is then batched with the new settings.

        Raises:
            ValueError: The state is damaged, is not a batch sampler's, or is from a newer release.
                Or it was saved in the middle of an epoch with other data or settings. The sampler
                is left unchanged.
        """
        self._cursor.resume(state, replan)

    def costliest(self, k: int = 1) -> list[list[int]]:
        """Return the coming epoch's `k` costliest batches. Try them first to find memory errors.

        A `DistributedBatchSampler` looks only at this rank's batches.
        """
        count, plans = whole_number("k", k), plans_of(self)
        found: list[tuple[float, list[int]]] = []
        for section in plans.section(self._cursor.leader.upcoming()).onwards():
            share = plans.share.of(section.plan).joined()
            costs = section.planner.costs(share)
            worst = np.argsort(-costs, kind="stable")[:count]
            found += zip(costs[worst].tolist(), share.serving(worst).batches(), strict=True)
        return [batch for _, batch in heapq.nlargest(count, found, key=lambda each: each[0])]

    def restore_order(self, outputs: Iterable[Any]) -> list[Any]:
        """Return the per-sample outputs of the last loop, ordered by dataset index.

        A sample that the loop did not serve gets `None`, so that the others keep their positions:
        one that was skipped, dropped, or served before a resume. With a `DistributedBatchSampler`,
        call it on every rank. Each gets the outputs of all ranks, on the CPU.

        Args:
            outputs: For each batch of the loop, a list or tensor with one entry per sample. It may
                lack the samples of length 0, which is what `sequence_lengths` gives a sample that
                is `None`. For a batch without any output, pass `None`.
        """
        last, outputs, plans = self._cursor.leader.latest, list(outputs), plans_of(self)
        if any(isinstance(output, Mapping | tuple) for output in outputs):
            raise TypeError("each of outputs must be a list or tensor; restore one field at a time")
        batches = list(plans.batches(last.start)) if last else []
        if len(outputs) != len(batches):
            raise ValueError(
                f"outputs must be a list of the last loop's {len(batches)} batches, not joined, "
                f"each with one entry for each sample; got {len(outputs)} items"
            )
        if last and not (last.place.finished or last.start.epoch == self._cursor.whole_epoch):
            raise ValueError(
                f"the last loop stopped after {last.received} of its {len(batches)} batches, so "
                "these outputs are from another; call restore_order before you take more batches"
            )
        done = [
            (_owners(batch, len(output), self.lengths), output)
            for batch, output in zip(batches, outputs, strict=True)
            if output is not None
        ]
        if (share := plans.share).num_replicas > 1:
            # A view would be sent with all of its base. Model-parallel processes share a rank.
            mine = share.rank, [(batch, own_copy(output)) for batch, output in done]
            shares = dict(gather_from_ranks(mine, share.num_replicas))
            done = [pair for theirs in shares.values() for pair in theirs]
        indices = [index for batch, _ in done for index in batch]
        entries = [entry for _, output in done for entry in output]
        return _in_order(entries, indices, plans.section(last.start).epoch.order[:] if last else [])


def plans_of(sampler: BatchSamplerFront) -> Plans:
    return sampler._cursor.feed


def whole_epoch(sampler: BatchSamplerFront) -> list[Plan]:
    """Return all ranks' batches in the sampler's current epoch, as one plan for each section."""
    plans = plans_of(sampler)
    section = plans.section(sampler._cursor.leader.start)
    if section.step:  # after a resume, it is the one that was saved
        section = section.epoch.first(plans.planner)
    return [each.plan for each in section.onwards()]


def lend(sampler: Any, cursor: Cursor) -> None:
    """Let a `DistributedBatchSampler` follow the cursor of the loader that serves its batches."""
    if sampler._cursor.unused or sampler.batch_sampler._cursor.unused:
        raise RuntimeError(
            "state was loaded into the batch sampler, where it has no effect; load it into the "
            "framework's wrapper, or resume from the framework's checkpoint"
        )
    sampler._cursor.lender = cursor


def _owners(batch: list[int], count: int, lengths: Array) -> list[int]:
    """Return the samples of `batch` that `count` outputs belong to."""
    if count == len(batch):
        return batch
    readable = [index for index in batch if lengths[index].any()]
    if count != len(readable):
        raise ValueError(
            f"outputs must have one entry for each sample, but the batch {reprlib.repr(batch)} has "
            f"{len(batch)} samples and {count} entries; if some samples are None, use Loader.map, "
            "or give them length 0 as sequence_lengths does"
        )
    return readable


def _in_order(entries: list[Any], indices: list[int], drawn: Any) -> list[Any]:
    """Return an entry, or else None, for each of the `drawn` indices in rising order."""
    order = np.argsort(indices, kind="stable")
    served = np.array(indices)[order]
    copy_numbers = np.arange(len(served)) - np.searchsorted(served, served)
    first, stop = (np.searchsorted(np.sort(drawn), served, side) for side in ("left", "right"))
    places, ordered = first + copy_numbers, [None] * len(drawn)
    is_drawn = places < stop  # the others were repeated to fill a step
    for place, entry in zip(places[is_drawn].tolist(), order[is_drawn].tolist(), strict=True):
        ordered[place] = entries[entry]
    return ordered


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (not isinstance(old, SamplerView) and np.array_equal(new, old))
