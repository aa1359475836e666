"""From the arguments of a loader or a batch sampler to checked plans."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from omniloader._checks import as_indices, as_lengths, one_of, unread_lengths, whole_number_or_none
from omniloader._core.grid import Share
from omniloader._core.planner import Grid, Planner
from omniloader._core.policies import Buckets, Policy
from omniloader._core.rules import Rules, as_keys
from omniloader._indexed.order import IndexSource, ShuffledSampler
from omniloader._indexed.plans import Plans


def new_planner(
    lengths: Any,
    policy: Policy,
    keys: Mapping[str, Any],
    pool_size: int | None,
    window: int | None,
    **others: Any,
) -> Planner:
    """Return the planner of a user's arguments. `keys` has each rule's, and may hold `None`."""
    if keys["together"] is not None and window is not None:
        raise ValueError(
            "together cannot be used with window, because a group could fall into two "
            "windows; leave window out, or make each group one sample of the dataset"
        )
    is_spread = isinstance(policy, Buckets) and policy.remainder == "spread"
    if is_spread and not (keys["together"] is None and keys["apart"] is None):
        warnings.warn("remainder='spread' has no effect with together or apart", stacklevel=3)
    pool_size = whole_number_or_none("pool_size", pool_size)
    window = whole_number_or_none("window", window)
    size = policy.batch_size if isinstance(policy, Buckets) else 1
    if pool_size and pool_size % size:
        raise ValueError(f"pool_size={pool_size} must be a multiple of the batch size, {size}")
    array = as_lengths(lengths) if window is None else unread_lengths(lengths)
    rules = Rules(**{name: as_keys(name, each, len(array)) for name, each in keys.items()})
    window = window and window + -window % size
    return Planner(array, policy, pool_size, window=window, rules=rules, **others)


def check_members(source: IndexSource, planner: Planner) -> None:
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
    # Another index sampler may draw only a part of each group.
    is_whole = isinstance(source.sampler, ShuffledSampler) and source.sampler.size == size
    if planner.rules.together and (is_whole or indices is not None):
        planner.check_groups(served[~skipped])


def shared(plans: Plans, ranks: int, rank: int, grid: Grid, concatenate: bool = False) -> Plans:
    """Return one rank's share of `plans`, whose batches then form steps by `grid`."""
    planner, rules = replace(plans.planner, grid=grid), plans.planner.rules
    one_of("tail", grid.tail, ("split", "drop", "uneven"))
    if (shards := plans.source.shard_count(whole=True)) > 1:
        raise ValueError(
            f"the index sampler is already sharded among {shards} ranks, so it would be sharded "
            "twice; let it yield all indices, as ShuffledSampler(len(dataset)) does"
        )
    if grid.size % ranks:
        raise ValueError(f"grid_size={grid.size} must be a multiple of num_replicas={ranks}")
    if grid.same_group and not rules.group_by:
        raise ValueError("same_group=True has no effect without group_by")
    if grid.same_group and grid.tail == "uneven":
        raise ValueError("same_group=True needs whole steps; use tail='split' or 'drop'")
    if concatenate and planner.limits.bound_lengths:
        raise ValueError(
            "concatenate=True would join batches past their budget; "
            "leave it off, and accumulate gradients over a step's batches"
        )
    if concatenate and (rules.apart or (rules.group_by and not grid.same_group)):
        rule = "apart" if rules.apart else "group_by (unless same_group=True)"
        raise ValueError(f"concatenate=True would join batches against {rule}; leave it off")
    share = Share(ranks, rank, grid.size // ranks, concatenate)
    return replace(plans, planner=planner, share=share, is_shared=True)
