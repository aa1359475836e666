"""The general batch sampler, which takes any index stream and any policy."""

import warnings
from abc import ABC
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from omniloader._checks import (
    Array,
    as_indices,
    as_lengths,
    unread_lengths,
    whole_number,
    whole_number_or_none,
)
from omniloader._core.cutting import cut_by_policy
from omniloader._core.plan import widened
from omniloader._core.planner import Planner
from omniloader._core.policies import Buckets, Policy, check_indexed
from omniloader._core.rules import Rules, as_keys
from omniloader._run.indices import IndexSource, SamplerView, SizedSampler
from omniloader._run.runner import Runner
from omniloader.sampling._front import BatchSamplerFront
from omniloader.sampling.streams import ShuffledSampler

__all__ = ["PlannedBatchSampler"]

ApartKeys: TypeAlias = ArrayLike | Literal["copies"]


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
        apart: ApartKeys | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        source = SamplerView.source_of(sampler)
        own_cut = None if type(self).cut is PlannedBatchSampler.cut else self.cut
        if policy is None and not own_cut:
            raise TypeError("give a policy such as Budget(4096), or subclass and write cut()")
        if policy is None and pool_size is not None:
            raise ValueError("pool_size has no effect without a policy: cut() gets the whole epoch")
        if together is not None and window is not None:
            raise ValueError(
                "together cannot be used with window, because a group could fall into two "
                "windows; leave window out, or make each group one sample of the dataset"
            )
        is_spread = isinstance(policy, Buckets) and policy.remainder == "spread"
        if is_spread and not (together is None and apart is None):
            warnings.warn("remainder='spread' has no effect with together or apart", stacklevel=2)
        policy = _SamplersOwn() if policy is None else check_indexed(policy)
        array = as_lengths(lengths) if window is None else unread_lengths(lengths)
        keys = {"group_by": group_by, "together": together, "apart": apart}
        planner = Planner(
            array,
            policy,
            num_batches=whole_number_or_none("num_batches", num_batches),
            rules=Rules(**{name: as_keys(name, each, len(array)) for name, each in keys.items()}),
            shuffle=bool(shuffle),
            seed=whole_number("seed", seed, 0),
            cut=own_cut,
            **_spans(policy, pool_size, window),
        )
        _check_members(source, planner)
        super().__init__(Runner(source, planner))

    def cut(self, lengths: Array) -> tuple[ArrayLike, ArrayLike]:
        """Decide which samples share a batch, as `Policy.cut` does. By default, ask the policy.

        If you override it, it gets the lengths of a whole epoch or window, rounded by the regime.
        """
        planner = self.runner.planner
        return cut_by_policy(planner.policy, widened(np.asarray(lengths)), planner.pool_size)


class _SamplersOwn(Policy):
    """Stands in for the policy of a sampler that writes its own `cut`."""

    @override
    def cut(self, lengths: Array) -> tuple[ArrayLike, ArrayLike]:
        raise NotImplementedError("this sampler has no policy, so its cut() must do the work")


def _spans(policy: Policy, pool_size: int | None, window: int | None) -> dict[str, Any]:
    """Return the pool and the window, in whole batches where batches have one size."""
    pool_size = whole_number_or_none("pool_size", pool_size)
    window = whole_number_or_none("window", window)
    size = policy.batch_size if isinstance(policy, Buckets) else 1
    if pool_size and pool_size % size:
        raise ValueError(f"pool_size={pool_size} must be a multiple of the batch size, {size}")
    return {"pool_size": pool_size, "window": window and window + -window % size}


def _check_members(source: IndexSource, planner: Planner) -> None:
    """Refuse now what would fail in some epoch. With windows, read nothing that grows with data."""
    size, limits = len(planner.lengths), planner.limits
    limits.check_fields(planner.lengths)
    if isinstance(source.sampler, ShuffledSampler) and source.sampler.size:
        as_indices("sampler", [source.sampler.size - 1], size)
    if planner.window:
        return
    members = source.members()
    indices = None if members is None else as_indices("sampler", members[:], size)
    if not (limits.bound_lengths or limits.pricing.cost or planner.rules.together):
        return
    served = np.arange(size) if indices is None else indices
    skipped = planner.skipped(served)
    if skipped.any():
        warnings.warn(f"skipping {skipped.sum()} samples that do not fit {limits}", stacklevel=4)
    # Another stream may draw only a part of each group.
    is_whole = isinstance(source.sampler, ShuffledSampler) and source.sampler.size == size
    if planner.rules.together and (is_whole or indices is not None):
        planner.check_groups(served[~skipped])
