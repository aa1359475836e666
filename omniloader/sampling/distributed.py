"""One global plan, shared out among ranks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor
from typing_extensions import override

from omniloader._checks import Array, whole_number_or_none
from omniloader._core.plan import widened
from omniloader._core.planner import Grid
from omniloader._indexed.planning import shared
from omniloader._run.ranks import (
    check_alone,
    differences,
    gather_from_ranks,
    group_size,
    resolve_rank,
)
from omniloader._state.plans import settings_of
from omniloader.sampling._cursor import SamplerCursor
from omniloader.sampling.front import BatchSamplerFront, plans_of
from omniloader.sampling.planned import PlannedBatchSampler


@PlannedBatchSampler.register  # so that one isinstance test finds any of our batch samplers
class DistributedBatchSampler(BatchSamplerFront):
    """Share the batches of a batch sampler among ranks, so that each sample is used once.

    Every rank plans the same batches, so the ranks need not communicate. The batches are grouped
    into optimizer steps of `grid_size`, and each rank takes `grid_size // num_replicas` consecutive
    batches of a step. A step therefore holds the same samples in the same order on every world
    size that divides `grid_size`.

    Args:
        batch_sampler: One of omniloader's batch samplers, over the whole dataset.
        num_replicas: The number of data-parallel ranks; by default, the process group's size.
        rank: This process's rank among them; by default, its rank in the process group.
        grid_size: The number of batches in a step; by default, `num_replicas`.
        concatenate: Join a rank's batches of each step into one batch.
        balance: Group batches of similar cost, so that no rank waits long. With `False`, or if
            the batch sampler does not shuffle, each step takes the next batches in order.
        tail: What to do if the batches do not fill the last step. `"split"` splits some batches,
            `"drop"` leaves random ones out, and `"uneven"` gives some ranks fewer batches.
        same_group: Make all batches of a step have the same `group_by` key.

    Examples:
        >>> from omniloader import LengthBucketBatchSampler
        >>> batches = LengthBucketBatchSampler(range(8), [1, 9, 1, 9, 2, 8, 2, 8], 2, shuffle=False)
        >>> [list(DistributedBatchSampler(batches, 2, rank)) for rank in range(2)]
        [[[0, 2], [5, 7]], [[4, 6], [1, 3]]]
    """

    def __init__(
        self,
        batch_sampler: PlannedBatchSampler,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        grid_size: int | None = None,
        concatenate: bool = False,
        balance: bool = True,
        tail: Literal["split", "drop", "uneven"] = "split",
        same_group: bool = False,
    ) -> None:
        _check_shardable(batch_sampler)
        self._assumed_alone = num_replicas is None and not group_size()
        if self._assumed_alone:
            check_alone("DistributedBatchSampler")
        self.batch_sampler, self._followed = batch_sampler, plans_of(batch_sampler)
        self.num_replicas, self.rank = resolve_rank(num_replicas, rank)
        self.grid_size = whole_number_or_none("grid_size", grid_size) or self.num_replicas
        grid = Grid(self.grid_size, bool(balance), tail, bool(same_group))
        plans = shared(self._followed, self.num_replicas, self.rank, grid, bool(concatenate))
        super().__init__(replace(plans, fixed_grid=grid_size is not None))

    @property
    @override
    def _cursor(self) -> SamplerCursor:
        cursor, inner = self._own_cursor, plans_of(self.batch_sampler)
        if inner is not self._followed:  # its seed or shuffle was assigned
            self._followed = inner
            cursor.replan(replace(inner.planner, grid=cursor.feed.planner.grid))
        return cursor

    @override
    def __iter__(self) -> Iterator[list[int]]:
        if self._assumed_alone:
            check_alone("DistributedBatchSampler")
        if self.batch_sampler._cursor.unused:
            raise RuntimeError(
                "state was loaded into the wrapped batch sampler, where it has no effect; call "
                "state_dict() and load_state_dict() on the DistributedBatchSampler"
            )
        return super().__iter__()

    def cut(self, lengths: Array) -> tuple[ArrayLike, ArrayLike]:
        """Cut `lengths` as the wrapped sampler does."""
        return self.batch_sampler.cut(lengths)

    def step_totals(self, values: ArrayLike) -> Array:
        """Return the sum of `values` over all ranks' samples, for each step of the loop.

        Call it after `set_epoch` and before the loop. After a resume, entry 0 is the next step.

        Args:
            values: A number for each sample by dataset index, such as its count of target tokens.
        """
        array = np.asarray(values.tolist() if isinstance(values, Tensor) else values)
        if array.shape[:1] != self.lengths.shape[:1] or array.dtype.kind not in "biuf":
            raise ValueError(
                f"values must hold a number for each of the {len(self.lengths)} samples, "
                f"got shape {array.shape} of {array.dtype}"
            )
        start, plans = self._cursor.leader.start, plans_of(self)
        first = plans.section(start)
        steps = (section.plan.joined(self.grid_size) for section in first.onwards())
        totals = np.concatenate(
            [np.add.reduceat(widened(array[each.indices]), each.offsets[:-1]) for each in steps]
        )
        served = start.position // plans.share.per_step - first.step
        return totals[len(totals) if start.finished else served :]

    def verify(self) -> None:
        """Check that all ranks have the same batches and position. Every rank must call it.

        Raises:
            RuntimeError: The ranks differ. It is raised on every rank, and says what differs.
        """
        start, plans = self._cursor.leader.start, plans_of(self)
        mine = {
            "epoch": start.epoch,
            "first step": "the end" if start.finished else start.position // plans.share.per_step,
            "lengths": plans.planner.lengths_digest,
            **settings_of(plans.planner),
            "the order (plan checksum)": plans.section(start).digest,
        }
        for name, values in differences(gather_from_ranks(mine, self.num_replicas)):
            raise RuntimeError(f"the ranks' plans differ in {name}: by rank, {values}")
        places = gather_from_ranks((self.num_replicas, self.rank), self.num_replicas)
        for size in {size for size, _ in places}:
            if len({rank for each, rank in places if each == size}) < size:
                raise RuntimeError(
                    "some batches go to no process, because a rank is missing; the processes have "
                    f"(num_replicas, rank) = {places}"
                )


def _check_shardable(batch_sampler: PlannedBatchSampler) -> None:
    if not isinstance(batch_sampler, PlannedBatchSampler):
        raise TypeError(
            "batch_sampler must be one of omniloader's, such as LengthBucketBatchSampler, "
            f"got {batch_sampler!r}"
        )
    if plans_of(batch_sampler).is_shared:
        raise ValueError("batch_sampler is sharded already; wrap it only once")
