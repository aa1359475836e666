"""From a `Loader`'s settings to the feed of indexed data."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from omniloader._checks import unread_lengths
from omniloader._core.drawing import StepSize
from omniloader._core.plan import checksum
from omniloader._core.planner import Grid, Planner
from omniloader._core.policies import Buckets
from omniloader._indexed.batched import BatchFeed
from omniloader._indexed.drawn import StepFeed
from omniloader._indexed.items import DatasetReader, Items, probes
from omniloader._indexed.order import SamplerView, ShuffledSampler
from omniloader._indexed.planning import check_members, new_planner, shared
from omniloader._indexed.plans import Plans
from omniloader._run.feed import Feed
from omniloader._run.ranks import World
from omniloader._run.settings import Settings

_POOL_BATCHES = 100  # as LengthBucketBatchSampler pools


def indexed_feed(
    settings: Settings, reader: DatasetReader, lengths: Any, keys: Mapping[str, Any]
) -> Callable[[World], Feed]:
    """Return what makes a rank's feed of the data. `keys` has each rule's."""
    lengths, size = unread_lengths(lengths), len(reader.dataset)
    if len(lengths) != size:
        raise ValueError(f"got {len(lengths)} lengths for {size} samples")
    policy, window, sampler = settings.policy, settings.window, settings.sampler
    is_shuffled = sampler is None and settings.shuffle
    if sampler is None:
        lazy = window is not None
        sampler = ShuffledSampler(size, settings.seed, lazy=lazy) if is_shuffled else range(size)
    source, pool_size = SamplerView.source_of(sampler), None
    if isinstance(policy, Buckets) and (window is None or window < len(sampler)):
        pool_size = _POOL_BATCHES * policy.batch_size
    if window and window >= len(sampler) and keys["together"] is not None:
        window = None  # no group can fall into two windows
    order = {"shuffle": settings.shuffle, "seed": settings.seed, "spread_copies": True}
    planner = new_planner(lengths, policy, keys, pool_size, window, **order)
    check_members(source, _as_if_cut(planner))
    known = checksum("<f8", lengths if window is None else lengths[probes(size)])
    digest = f"{size} samples with checksum {known}"
    samples = Items(reader, Plans(source, planner), digest, is_shuffled)
    return partial(_step_feed if settings.has_step_size else _batch_feed, settings, samples)


def _batch_feed(settings: Settings, samples: Items, world: World) -> Feed:
    size = settings.grid_size or world.num_replicas
    grid = Grid(size, size > 1, settings.tail, settings.same_group)
    plans = shared(samples.plans, world.num_replicas, world.rank, grid)
    return BatchFeed(replace(samples, plans=plans), world, settings.timeout)


def _step_feed(settings: Settings, samples: Items, world: World) -> Feed:
    conflicts = {
        "grid_size": settings.grid_size is not None,
        "same_group=True": settings.same_group,
        "tail='uneven'": settings.tail == "uneven",
        "drop_last=True (tail='drop' leaves out a smaller last step)": samples.planner.drops_last,
    }
    for name in filter(conflicts.__getitem__, conflicts):
        raise ValueError(
            f"with step_size or step_tokens, a step is the next samples of the epoch, shared by "
            f"all ranks; leave out {name}"
        )
    samples = replace(samples, plans=shared(samples.plans, 1, 0, Grid(tail=settings.tail)))
    size = StepSize(settings.step_size, settings.step_tokens)
    return StepFeed(samples, world, settings.timeout, size)


def _as_if_cut(planner: Planner) -> Planner:
    """Return the planner with each sample's first piece in its place, if long ones are cut."""
    lengths, limits = planner.lengths, planner.limits
    if limits.oversize not in ("split", "truncate"):
        return planner
    if lengths.ndim > 1 or (lengths.dtype.kind == "f" and (lengths % 1).any()):
        raise ValueError(
            f"oversize={limits.oversize!r} needs one whole number for each sample's length: that "
            "of the sequence to cut"
        )
    if not (longest := limits.longest_piece()):
        raise ValueError(f"not even one token fits in {planner.policy!r}; raise its limit")
    fitted = np.minimum(lengths, np.int64(longest))
    if limits.oversize == "truncate" and (count := np.count_nonzero(fitted < lengths)):
        warnings.warn(f"truncating {count} samples to {longest} tokens", stacklevel=6)
    return replace(planner, lengths=fitted)
