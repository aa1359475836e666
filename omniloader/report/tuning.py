"""Compare batching settings on a dataset's lengths, before any training."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from omniloader._checks import Array
from omniloader._core.costs import Pricing
from omniloader._core.limits import Limits
from omniloader._core.plan import Plan, run_numbers
from omniloader.report._code import File, python_for
from omniloader.report._job import Job, Setting
from omniloader.report._measures import wasted_share
from omniloader.report._results import Trial, TuneResult

__all__ = ["Trial", "TuneResult", "tune"]

_TOLERANCE = 0.03


def tune(
    lengths: ArrayLike,
    batch_size: int,
    *,
    max_tokens: float | Sequence[float] | None = None,
    ranks: int | None = None,
    seed: int = 0,
    quadratic: float | None = None,
    window: int | None = None,
    estimate_from: int | None = None,
) -> TuneResult:
    """Compare random batches with bucketing, token budgets and packing, and recommend a setting.

    Print the result to see a table, and the code for that setting. The same input always gives
    the same result.

    Args:
        lengths: Each sample's length, of shape `(n,)` or `(n, fields)`.
        batch_size: The number of samples in one rank's batch.
        max_tokens: Also try token budgets and packing with this limit, and recommend a budget.
            For several fields, give one limit for all or one for each.
        ranks: Also measure how long this many ranks wait for each other.
        seed: The seed of the epochs that are measured.
        quadratic: Count attention too: a length `n` then costs `n + n**2 / quadratic`.
        window: Measure a `StreamLoader` with this window, instead of the batch samplers.
        estimate_from: With more lengths than this, measure a random sample of about this many.
            The default is 2,000,000. For a stream it is 100,000, or two windows for each rank.

    Examples:
        >>> tune(range(1, 1001), batch_size=8).recommended.name
        'bucket, bucket_multiplier=50'
    """
    job = Job.of(lengths, batch_size, max_tokens, ranks, seed, quadratic, window, estimate_from)
    return compare(job)


def compare(job: Job, file: File | None = None) -> TuneResult:
    """Try every setting. The printed code reads its lengths from `file`, if there is one."""
    settings = tqdm(list(job.settings()), "Trying settings", leave=False, delay=2)
    trials = [_trial(setting, job) for setting in settings]
    best, rule = _choose(trials, job)
    return TuneResult(
        num_samples=job.num_samples,
        oversize=job.oversize,
        trials=trials,
        recommended=best,
        rule=rule,
        code=python_for(Setting(best.kind, best.options), job, file),
        estimated_from=len(job.lengths) if job.is_sampled else None,
        quadratic=job.quadratic,
        window=job.window,
    )


def _trial(setting: Setting, job: Job) -> Trial:
    plan, ranks = job.plan(setting, 0), job.ranks or 1
    pricing, lengths = Pricing(setting.kind == "packing", job.cost), job.lengths[plan.indices]
    costs = pricing.of_batches(lengths, plan.offsets)[plan.order]
    useful, spent = pricing.of_samples(lengths).sum().item(), costs.sum().item()
    if pricing.packed:  # a pack has no padding, so its waste is the room that it leaves empty
        fullness = Limits(pricing, max_tokens=job.max_tokens).fullness(lengths, plan.offsets)
        useful, spent = fullness.sum().item(), np.maximum(fullness, 1).sum().item()
    slowest = np.maximum.reduceat(costs, np.arange(0, len(costs), ranks))

    sizes = Pricing(pricing.packed).of_batches(lengths, plan.offsets)
    largest, batches = sizes.max().item(), len(plan)
    # Two samples share a pool less often in the whole dataset than in the sample.
    scale = job.num_samples / len(job.lengths)
    if job.is_sampled:
        batches = ranks * -(-batches * job.num_samples // (len(job.lengths) * ranks))
        # The sample may lack the longest length, which decides whether memory runs out.
        largest = max(largest, job.longest.sum().item() * setting.options.get("batch_size", 1))
    return Trial(
        *setting,
        num_batches=batches,
        largest_batch=largest,
        waste=wasted_share(useful, spent),
        repeat_rate=_repeat_rate(plan, job.plan(setting, 1)) / scale,
        wait=wasted_share(costs.sum().item(), ranks * slowest.sum().item()) if job.ranks else None,
    )


def _repeat_rate(plan: Plan, following: Plan) -> float:
    def pairs(sizes: Array) -> int:
        return int((sizes * (sizes - 1) // 2).sum())

    next_batch = np.empty(len(plan.indices), np.int64)
    next_batch[following.indices] = run_numbers(following.offsets)
    both = run_numbers(plan.offsets) * len(following) + next_batch[plan.indices]
    return pairs(np.unique(both, return_counts=True)[1]) / max(pairs(np.diff(plan.offsets)), 1)


def _choose(trials: list[Trial], job: Job) -> tuple[Trial, str]:
    """Return the trial to recommend, and the reason in words."""
    kinds = ("budget",) if job.max_tokens else ("random", "bucket")
    eligible = [trial for trial in trials if trial.kind in kinds]
    if job.window:
        best, rule = eligible[-1], "It uses your window. A smaller one would only save memory."
    else:
        least = min(trial.lost for trial in eligible)
        close = [trial for trial in eligible if trial.lost <= least + _TOLERANCE]
        best = min(close, key=lambda trial: trial.repeat_rate)
        rule = (
            f"It has the fewest repeats of the {'budgets' if job.max_tokens else 'settings'} whose "
            f"{'waste and wait are' if job.ranks else 'waste is'} within {_TOLERANCE * 100:g} "
            "points of the lowest."
        )
    if job.max_tokens:
        rule += "\nChoose packing instead if your model takes packed rows."
    return best, rule
