"""From a `Loader`'s arguments to the feed of indexed data."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from omniloader._checks import Array, positive_number, unread_lengths, whole_number
from omniloader._core.drawing import StepSize
from omniloader._core.plan import checksum
from omniloader._core.planner import Grid
from omniloader._core.policies import Buckets, Policy, limits_of
from omniloader._run.batched import BatchFeed
from omniloader._run.drawn import StepFeed
from omniloader._run.feed import Feed
from omniloader._run.items import DatasetReader, Items, probes
from omniloader._run.ranks import World
from omniloader.sampling import DistributedBatchSampler, PlannedBatchSampler, ShuffledSampler

_POOL_BATCHES = 100  # as LengthBucketBatchSampler pools


def indexed_feed(
    dataset: Any,
    policy: Policy,
    lengths: Any,
    *,
    sampler: Any,
    shuffle: bool,
    seed: int,
    window: int | None,
    step_size: int | None,
    step_tokens: float | None,
    grid_size: int | None,
    same_group: bool,
    tail: str,
    timeout: float,
    **keys: Any,
) -> Callable[[World], Feed]:
    """Check the arguments as the samplers do, and return what makes a rank's feed of them."""
    lengths = unread_lengths(lengths)
    if len(lengths) != len(dataset):
        raise ValueError(f"got {len(lengths)} lengths for {len(dataset)} samples")
    is_shuffled = sampler is None and bool(shuffle)
    if sampler is None:
        shuffled = ShuffledSampler(len(dataset), seed, lazy=window is not None)
        sampler = shuffled if shuffle else range(len(dataset))
    pool_size = _POOL_BATCHES * policy.batch_size if isinstance(policy, Buckets) else None
    whole_policy, fitted = _as_if_cut(policy, lengths)
    options: dict[str, Any] = {"window": window, "shuffle": shuffle, "seed": seed, **keys}
    batches = PlannedBatchSampler(sampler, fitted, whole_policy, pool_size=pool_size, **options)
    planner = replace(batches.runner.planner, lengths=lengths, policy=policy, spread_copies=True)
    known = checksum("<f8", lengths if window is None else lengths[probes(len(lengths))])
    digest = f"{len(lengths)} samples with checksum {known}"
    samples = Items(DatasetReader(dataset), batches.runner.source, planner, digest, is_shuffled)
    grid = {"grid_size": grid_size, "tail": tail, "same_group": same_group}
    if step_size is None and step_tokens is None:
        return partial(_batch_feed, samples, batches, grid, timeout)
    size = _step_size(step_size, step_tokens)
    _check_steps(planner.drops_last, **grid)  # type: ignore[arg-type]
    DistributedBatchSampler(batches, 1, 0, tail=tail)  # type: ignore[arg-type]
    samples = replace(samples, planner=replace(planner, grid=Grid(tail=tail)))
    return partial(StepFeed, samples, timeout=timeout, size=size)


def _batch_feed(
    samples: Items, batches: PlannedBatchSampler, grid: dict[str, Any], timeout: float, world: World
) -> Feed:
    balance = max(world.num_replicas, grid["grid_size"] or 1) > 1
    shared = DistributedBatchSampler(batches, *world[:2], balance=balance, **grid).runner
    planner = replace(samples.planner, grid=shared.planner.grid)
    return BatchFeed(replace(samples, planner=planner), world, timeout, shared.share)


def _as_if_cut(policy: Any, lengths: Array) -> tuple[Policy, Array]:
    """Return a policy and lengths that a sampler takes, where the policy would cut long samples."""
    limits = limits_of(policy)
    if limits.oversize not in ("split", "truncate"):
        return policy, lengths
    if lengths.ndim > 1 or (lengths.dtype.kind == "f" and (lengths % 1).any()):
        raise ValueError(
            f"oversize={limits.oversize!r} needs one whole number for each sample's length: that "
            "of the sequence to cut"
        )
    if not (longest := limits.longest_piece()):
        raise ValueError(f"not even one token fits in {policy!r}; raise its limit")
    fitted = np.minimum(lengths, np.int64(longest))
    if limits.oversize == "truncate" and (count := np.count_nonzero(fitted < lengths)):
        warnings.warn(f"truncating {count} samples to {longest} tokens", stacklevel=4)
    return replace(policy, oversize="error"), fitted


def _step_size(samples: int | None, tokens: float | None) -> StepSize:
    if tokens is None:
        return StepSize(whole_number("step_size", samples), None)
    if samples is not None:
        raise ValueError("give step_size or step_tokens, not both")
    return StepSize(None, positive_number("step_tokens", tokens))


def _check_steps(drops_last: bool, grid_size: int | None, tail: str, same_group: bool) -> None:
    conflicts = {
        "grid_size": grid_size is not None,
        "same_group=True": same_group,
        "tail='uneven'": tail == "uneven",
        "drop_last=True (tail='drop' leaves out a smaller last step)": drops_last,
    }
    for name in filter(conflicts.__getitem__, conflicts):
        raise ValueError(
            f"with step_size or step_tokens, a step is the next samples of the epoch, shared by "
            f"all ranks; leave out {name}"
        )
