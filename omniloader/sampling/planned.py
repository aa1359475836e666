"""The general batch sampler, which takes any index sampler and any policy."""

from abc import ABC
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from omniloader._checks import Array, whole_number, whole_number_or_none
from omniloader._core.cutting import cut_by_policy
from omniloader._core.plan import widened
from omniloader._core.policies import Policy, check_indexed
from omniloader._indexed.order import SamplerView, SizedSampler
from omniloader._indexed.planning import check_members, new_planner
from omniloader._indexed.plans import Plans
from omniloader.sampling.front import BatchSamplerFront, plans_of


class PlanOptions(TypedDict, total=False):
    """The arguments of `PlannedBatchSampler` that its subclasses pass on."""

    num_batches: int | None
    window: int | None
    group_by: ArrayLike | None
    together: ArrayLike | None
    apart: ArrayLike | None


class PlannedBatchSampler(BatchSamplerFront, ABC):
    """A batch sampler that plans each epoch from lengths alone.

    Args:
        sampler: Yields the dataset indices of an epoch, such as `ShuffledSampler(len(dataset))`.
        lengths: Each sample's length by dataset index, of shape `(n,)` or `(n, fields)`. Tokens,
            frames and seconds all work.
        policy: Decides which samples share a batch: `Buckets`, `Budget`, `Packs` or a `Policy` of
            your own. Only a subclass that overrides `cut` may leave it out.
        pool_size: How many samples are sorted and batched together. A larger pool pads less and is
            less random. With `None`, it is the whole epoch or window. But if over 1% of the indices
            are repeats, a budget or packs use about 100 batches, so that the copies spread out.
        num_batches: Split batches until every epoch has this many. An epoch that needs more is an
            error.
        window: Plan this many samples at a time, instead of the whole epoch at once.
        group_by: A key for each sample. All samples in a batch have the same key.
        together: A key for each sample. Samples with the same key share a batch, side by side
            and in the order of the dataset.
        apart: A key for each sample. Samples with the same key never share a batch. Pass
            `"copies"` to keep the copies of a repeated index apart.
        shuffle: Whether to shuffle the batches across the epoch or window.
        seed: The seed of that shuffle, and of a torch random sampler. The epoch is mixed into it.

    Examples:
        >>> from omniloader import Budget
        >>> list(PlannedBatchSampler(range(4), [2, 6, 3, 5], Budget(12), shuffle=False))
        [[0, 2], [3, 1]]
    """

    def __init__(
        self,
        sampler: SizedSampler,
        lengths: ArrayLike,
        policy: Policy | None = None,
        *,
        pool_size: int | None = None,
        num_batches: int | None = None,
        window: int | None = None,
        group_by: ArrayLike | None = None,
        together: ArrayLike | None = None,
        apart: ArrayLike | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        source = SamplerView.source_of(sampler)
        own_cut = None if type(self).cut is PlannedBatchSampler.cut else self.cut
        if policy is None and not own_cut:
            raise TypeError("give a policy such as Budget(4096), or subclass and write cut()")
        if policy is None and pool_size is not None:
            raise ValueError("pool_size has no effect without a policy: cut() gets the whole epoch")
        planner = new_planner(
            lengths,
            _SamplersOwn() if policy is None else check_indexed(policy),
            {"group_by": group_by, "together": together, "apart": apart},
            pool_size,
            window,
            num_batches=whole_number_or_none("num_batches", num_batches),
            shuffle=bool(shuffle),
            seed=whole_number("seed", seed, 0),
            cut=own_cut,
        )
        check_members(source, planner)
        super().__init__(Plans(source, planner))

    def cut(self, lengths: Array) -> tuple[ArrayLike, ArrayLike]:
        """Decide which samples share a batch, as `Policy.cut` does. By default, ask the policy.

        If you override it, it gets the lengths of a whole epoch or window, rounded by the regime.
        """
        planner = plans_of(self).planner
        return cut_by_policy(planner.policy, widened(np.asarray(lengths)), planner.pool_size)


class _SamplersOwn(Policy):
    """Stands in for the policy of a sampler that writes its own `cut`."""

    @override
    def cut(self, lengths: Array) -> tuple[ArrayLike, ArrayLike]:
        raise NotImplementedError("this sampler has no policy, so its cut() must do the work")
