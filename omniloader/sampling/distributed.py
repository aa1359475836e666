"""One global plan, shared out among ranks."""

import os
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from omniloader._checks import Array, one_of, whole_number_or_none
from omniloader.sampling._limited import LimitedBatchSampler
from omniloader.sampling._planning.plan import Plan, widened
from omniloader.sampling._planning.steps import balanced, rank_slots, whole_steps
from omniloader.sampling._progress import Pass
from omniloader.sampling._ranks import gather_from_ranks, group_size, resolve_rank
from omniloader.sampling._source import shard_count
from omniloader.sampling.planned import PlannedBatchSampler
from omniloader.sampling.seeding import epoch_seed

__all__ = ["DistributedBatchSampler"]


class DistributedBatchSampler(PlannedBatchSampler):
    """Batch globally, then shard: every rank makes the same plan, and serves its part of it.

    Batches are grouped into steps of `grid_size`, and a rank takes `grid_size // num_replicas`
    consecutive batches of each. So a step holds the same samples in the same order on every
    world size that divides the grid. Ranks need not communicate.

    Args:
        batch_sampler: A bucket, budget or packing sampler over the whole, unsharded stream.
        num_replicas: The number of data-parallel ranks; by default, the process group's size.
        rank: This process's rank among them; by default, its rank in the process group.
        grid_size: The number of batches in a step; by default, `num_replicas`.
        concatenate: Serve a rank's batches of a step as one, instead of one after another.
        balance: Group batches of similar padded cost, so that no rank waits long. `False` groups
            them as they come, for steps of mixed lengths.
        tail: Where the batches do not make whole steps, `"split"` splits some, `"drop"` leaves
            random ones out, and `"uneven"` lets the ranks' counts differ.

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
    ) -> None:
        _check_shardable(batch_sampler, concatenate)
        self._assumed_alone = num_replicas is None and not group_size()
        if self._assumed_alone and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ValueError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group; call "
                "torch.distributed.init_process_group() first, or pass num_replicas and rank"
            )
        self.num_replicas, self.rank = resolve_rank(num_replicas, rank)
        self.grid_size = whole_number_or_none("grid_size", grid_size) or self.num_replicas
        if self.grid_size % self.num_replicas:
            raise ValueError(
                f"grid_size={grid_size} must be a multiple of num_replicas={self.num_replicas}"
            )
        self.batch_sampler = inner = batch_sampler
        super().__init__(inner.sampler, inner.lengths, shuffle=inner.shuffle, seed=inner.seed)
        self._padded, self._packed, self._distributed = inner._padded, inner._packed, True
        self._tail = one_of("tail", tail, ("split", "drop", "uneven"))
        self._balance = bool(balance)
        self._width = self.grid_size // self.num_replicas
        self._batches_per_step = 1 if concatenate else self._width

    @override
    def cut(self, lengths: Array) -> tuple[ArrayLike, ArrayLike]:
        return self.batch_sampler.cut(lengths)

    def step_totals(self, values: ArrayLike) -> Array:
        """Return the sum of `values` over all ranks' samples, for each step of the pass.

        Call it after `set_epoch` and before the loop. A resumed pass starts at entry 0.

        Args:
            values: A number for each sample, by dataset index: its target tokens, say.
        """
        array = np.asarray(values)
        if array.shape[:1] != self.lengths.shape[:1] or array.dtype.kind not in "biuf":
            raise ValueError(
                f"values must hold a number for each of the {len(self.lengths)} samples, "
                f"got shape {array.shape} of {array.dtype}"
            )
        this = self._this_pass()
        steps = this.plan.joined(self.grid_size)
        totals = np.add.reduceat(widened(array[steps.indices]), steps.offsets[:-1])
        at_end = this.start and this.start == len(this.share)
        return totals[len(totals) if at_end else this.start // self._batches_per_step :]

    def verify(self) -> None:
        """Check that all ranks hold the same plan and place. Every rank must call it.

        Raises:
            RuntimeError: On every rank, saying what differs.
        """
        this = self._this_pass()
        mine = {
            "epoch": this.epoch,
            "first step": this.start // self._batches_per_step,
            "lengths": self._lengths_digest,
            **self._settings(),
            "the stream (plan checksum)": this.plan.digest,
        }
        views = gather_from_ranks(mine, self.num_replicas)
        for name in views[0]:
            values = [view.get(name) for view in views]
            if any(value != values[0] for value in values):
                raise RuntimeError(f"the ranks' plans differ in {name}: by rank, {values}")
        places = gather_from_ranks((self.num_replicas, self.rank), self.num_replicas)
        for size in {size for size, _ in places}:
            if len({rank for each, rank in places if each == size}) < size:
                raise RuntimeError(f"some share has no rank: (num_replicas, rank) are {places}")

    @override
    def _plan(self, indices: Array, epoch: int) -> Plan:
        plan, lengths, order = self.batch_sampler._arrange(indices, epoch)
        lengths = lengths[order]  # within pools, and so much quicker than by dataset index
        seed = epoch_seed(self.seed, epoch, "tail")
        plan, costs = whole_steps(plan, lengths, self._packed, self.grid_size, self._tail, seed)
        if not self._balance:
            return plan
        step_seed = epoch_seed(self.seed, epoch, "steps") if self.shuffle else None
        return plan.serving(balanced(plan.order, costs, self.grid_size, step_seed))

    @override
    def _share(self, plan: Plan) -> Plan:
        slots = rank_slots(len(plan), self.grid_size, self._width, self.rank)
        share = plan.serving(plan.order[slots])
        return share if self._batches_per_step == self._width else share.joined(self._width)

    @override
    def _most_batches(self, plan: Plan) -> int:
        steps, excess = divmod(len(plan), self.grid_size)
        return steps * self._batches_per_step + min(excess, self._batches_per_step)

    @override
    def _shards(self) -> int:
        return self.num_replicas

    @override
    def _check_pass(self, this: Pass) -> None:
        if self._assumed_alone and group_size() > 1:
            raise RuntimeError(
                "this DistributedBatchSampler was built before the process group, and would give "
                "every rank all the data; build it afterwards, or pass num_replicas and rank"
            )
        if self.batch_sampler._progress.bookmark:
            raise RuntimeError(
                "state was loaded into the wrapped batch sampler, where it has no effect; call "
                "state_dict() and load_state_dict() on the DistributedBatchSampler"
            )
        super()._check_pass(this)

    @override
    def _from_all_ranks(self, batches: list[Any], outputs: list[Any]) -> tuple[list[Any], ...]:
        # Keyed by rank, because model-parallel processes hold the same share.
        shares = dict(gather_from_ranks((self.rank, (batches, outputs)), self.num_replicas))
        return tuple([item for share in shares.values() for item in share[i]] for i in (0, 1))

    @override
    def _settings(self) -> dict[str, Any]:
        own = {"grid_size": self.grid_size, "balance": self._balance, "tail": self._tail}
        return self.batch_sampler._settings() | own


def _check_shardable(batch_sampler: PlannedBatchSampler, concatenate: bool) -> None:
    if not isinstance(batch_sampler, PlannedBatchSampler):
        raise TypeError(
            "batch_sampler must be one of omniloader's, such as LengthBucketBatchSampler, "
            f"got {batch_sampler!r}"
        )
    if batch_sampler._distributed:
        raise ValueError("batch_sampler is sharded already; wrap it only once")
    if (shards := shard_count(batch_sampler.sampler, whole=True)) > 1:
        raise ValueError(
            f"the stream is already sharded among {shards} ranks, so it would be sharded twice; "
            "give the batch sampler a whole stream, such as ShuffledSampler(size)"
        )
    if concatenate and isinstance(batch_sampler, LimitedBatchSampler):
        raise ValueError(
            "concatenate=True would join batches past their max_tokens budget; "
            "leave it off, and accumulate gradients over a step's batches"
        )
