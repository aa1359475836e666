"""Comparing batching settings on a dataset's lengths, before any training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from omniloader._checks import (
    Array,
    as_lengths,
    positive_number,
    whole_number,
    whole_number_or_none,
)
from omniloader._core.plan import Plan, widened
from omniloader.report.padding import _amount, _waste
from omniloader.sampling.bucketing import LengthBucketBatchSampler
from omniloader.sampling.budgets import TokenBudgetBatchSampler
from omniloader.sampling.distributed import DistributedBatchSampler
from omniloader.sampling.packing import PackingBatchSampler
from omniloader.sampling.planned import PlannedBatchSampler
from omniloader.sampling.streams import ShuffledSampler

__all__ = ["Trial", "TuneResult", "tune"]

_POOLS = (2, 5, 10, 20, 50, 100, 200, 500, 1000, 10_000)  # in batches
_BUDGET_POOLS = (10, 30, 100, 1000)
_TOLERANCE = 0.03
_SAMPLERS: dict[str, Any] = {
    "random": LengthBucketBatchSampler,
    "bucket": LengthBucketBatchSampler,
    "budget": TokenBudgetBatchSampler,
    "packing": PackingBatchSampler,
}


@dataclass(frozen=True)
class Trial:
    """One setting, and how it does. Shares are fractions.

    Attributes:
        kind: `"random"`, `"bucket"`, `"budget"` or `"packing"`.
        options: The sampler's arguments, after the stream and the lengths.
        num_batches: The number of batches in an epoch, over all ranks.
        largest_batch: The padded size of the costliest batch.
        waste: The share of the padded size that is padding; for packs, of their capacity.
        repeat_rate: The share of pairs of batch-mates that meet again in the next epoch.
        wait: The share of time that ranks wait for a step's slowest; `None` without ranks.
    """

    kind: str
    options: dict[str, Any]
    num_batches: int
    largest_batch: float
    waste: float
    repeat_rate: float
    wait: float | None

    @property
    def lost(self) -> float:
        """The share of compute that goes to padding or waiting."""
        return 1 - (1 - self.waste) * (1 - (self.wait or 0))

    @property
    def name(self) -> str:
        """The setting in a few words."""
        pool = {"bucket": "bucket_multiplier", "budget": "pool_size"}.get(self.kind)
        return f"{self.kind}, {pool}={self.options[pool]}" if pool else self.kind


@dataclass(frozen=True)
class TuneResult:
    """Every trial, and the one to use. It prints as a table.

    Attributes:
        num_samples: The number of lengths.
        oversize: How many of them exceed `max_tokens`.
        trials: Every setting tried, random batches first.
        recommended: The trial that `rule` picks.
        rule: How it was picked.
        code: Python that builds it as `batch_sampler`, given `lengths`.
    """

    num_samples: int
    oversize: int
    trials: list[Trial]
    recommended: Trial
    rule: str
    code: str

    def __str__(self) -> str:
        ranked = self.recommended.wait is not None
        table = [["  setting", "batches", "largest", "waste", "repeats", *["wait"] * ranked]]
        for trial in self.trials:
            shares = (trial.waste, trial.repeat_rate, trial.wait)
            table.append(
                [
                    f"{'*' if trial is self.recommended else ' '} {trial.name}",
                    f"{trial.num_batches:,}",
                    _amount(trial.largest_batch),
                    *(f"{share:.1%}" for share in shares if share is not None),
                ]
            )
        first, *widths = (max(map(len, column)) + 2 for column in zip(*table, strict=True))
        lines = [f"{self.num_samples:,} samples", ""]
        lines += [name.ljust(first) + "".join(map(str.rjust, row, widths)) for name, *row in table]
        lines += [
            "",
            "largest: the padded size of the costliest batch",
            "waste:   the share of the batches that is padding",
            "repeats: how often two batch-mates meet again in the next epoch",
            *["wait:    the share of time that ranks wait for the slowest"] * ranked,
        ]
        if self.oversize:
            lines.append(f"{self.oversize:,} samples exceed max_tokens; each is a batch alone.")
        return "\n".join(
            [*lines, "", f"Recommended (*): {self.recommended.name}", self.rule, "", self.code]
        )


def tune(
    lengths: ArrayLike,
    batch_size: int,
    *,
    max_tokens: float | None = None,
    ranks: int | None = None,
    seed: int = 0,
) -> TuneResult:
    """Compare random batches, bucketing at many pool sizes and, if asked, budgets and packing.

    The result is the same for the same input. Slow work shows a progress bar.

    Args:
        lengths: The length of each sample.
        batch_size: The number of samples in one rank's batch.
        max_tokens: Also try token budgets and packing with this limit, and recommend a budget.
        ranks: Also measure how long this many ranks wait for each other.
        seed: Seeds the epochs that are measured.

    Examples:
        >>> tune(range(1, 1001), batch_size=8).recommended.name
        'bucket, bucket_multiplier=50'
    """
    array = widened(as_lengths(lengths))
    if array.ndim != 1 or not len(array):
        raise ValueError(f"lengths must hold one number for each sample, got shape {array.shape}")
    ranks = whole_number_or_none("ranks", ranks)
    batches = -(-len(array) // whole_number("batch_size", batch_size))
    if ranks and batches + -batches % ranks > len(array):
        raise ValueError(
            f"{len(array)} samples in batches of {batch_size} make no equal steps on {ranks} ranks"
        )
    limit = None if max_tokens is None else positive_number("max_tokens", max_tokens)
    oversize = int((array > limit).sum()) if limit else 0
    settings = list(_settings(array, int(batch_size), limit, oversize))
    trials = [
        _try(kind, options, array, ranks, seed)
        for kind, options in tqdm(settings, "Trying settings", leave=False, delay=2)
    ]
    # Packing is never picked: only its user can know whether the model takes packed rows.
    kinds = ("budget",) if limit else ("random", "bucket")
    eligible = [trial for trial in trials if trial.kind in kinds]
    least = min(trial.lost for trial in eligible)
    close = [trial for trial in eligible if trial.lost <= least + _TOLERANCE]
    best = min(close, key=lambda trial: trial.repeat_rate)
    rule = (
        f"Rule: the fewest repeats among the {'budgets' if limit else 'settings'} whose "
        f"{'waste and wait are' if ranks else 'waste is'} within {_TOLERANCE * 100:g} points of "
        "the least."
    )
    if limit:
        rule += "\nPacking is left to you: it needs a model that takes packed rows."
    return TuneResult(len(array), oversize, trials, best, rule, _code(best, ranks, seed))


def _settings(
    lengths: Array, batch_size: int, limit: float | None, oversize: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    pools = [pool for pool in _POOLS if pool * batch_size < len(lengths)]
    for pool in (1, *pools, None):
        kind = "random" if pool == 1 else "bucket"
        yield kind, {"batch_size": batch_size, "bucket_multiplier": pool}
    if limit:
        common = {"max_tokens": limit} | ({"oversize": "alone"} if oversize else {})
        typical = max(1, limit / (lengths.mean() or 1))
        sizes = [int(float(f"{pool * typical:.2g}")) for pool in _BUDGET_POOLS]
        for size in (*(size for size in sizes if size < len(lengths)), None):
            yield "budget", common | {"pool_size": size}
        yield "packing", common


def _build(kind: str, options: dict[str, Any], lengths: Array, seed: int) -> PlannedBatchSampler:
    return _SAMPLERS[kind](ShuffledSampler(len(lengths), seed), lengths, **options, seed=seed)


def _try(kind: str, options: dict[str, Any], lengths: Array, ranks: int | None, seed: int) -> Trial:
    sampler: Any = _build(kind, options, lengths, seed)
    if ranks:
        sampler = DistributedBatchSampler(sampler, ranks, 0)
    plan = sampler.runner.coming_pass().course.stretch.plan
    sampler.set_epoch(1)
    following = sampler.runner.coming_pass().course.stretch.plan
    costs = sampler.runner.planner.costs(plan)[plan.order]
    if sampler.runner.planner.policy.packed:
        costs = np.maximum(costs, options["max_tokens"])
    padded = costs.sum().item()
    wait = None
    if ranks:
        wait = _waste(padded, ranks * costs.reshape(-1, ranks).max(axis=1).sum().item())
    waste = _waste(lengths.sum().item(), padded)
    repeats = _repeat_rate(plan, following)
    return Trial(kind, options, len(plan), costs.max().item(), waste, repeats, wait)


def _repeat_rate(plan: Plan, following: Plan) -> float:
    def pairs(sizes: Array) -> int:
        return int((sizes * (sizes - 1) // 2).sum())

    def batch_ids(plan: Plan) -> Array:
        return np.repeat(np.arange(len(plan)), np.diff(plan.offsets))

    next_batch = np.empty(len(plan.indices), np.int64)
    next_batch[following.indices] = batch_ids(following)
    both = batch_ids(plan) * len(following) + next_batch[plan.indices]
    return pairs(np.unique(both, return_counts=True)[1]) / max(pairs(np.diff(plan.offsets)), 1)


def _code(trial: Trial, ranks: int | None, seed: int) -> str:
    name, seeded = _SAMPLERS[trial.kind].__name__, f", seed={seed}" if seed else ""
    imports = sorted([name, "ShuffledSampler", *["DistributedBatchSampler"] * bool(ranks)])
    options = ", ".join(f"{option}={value!r}" for option, value in trial.options.items())
    lines = [
        f"from omniloader import {', '.join(imports)}",
        "",
        f"batch_sampler = {name}(",
        f"    ShuffledSampler(len(lengths){seeded}), lengths, {options}{seeded}",
        ")",
        *["batch_sampler = DistributedBatchSampler(batch_sampler)"] * bool(ranks),
        "# Give it to DataLoader as batch_sampler=, and call set_epoch(epoch) before each pass.",
    ]
    return "\n".join(lines)
