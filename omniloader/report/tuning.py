"""Compare batching settings on a dataset's lengths, before any training."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from omniloader._checks import Array
from omniloader._core.costs import Pricing
from omniloader._core.limits import Limits
from omniloader._core.plan import Plan, run_numbers
from omniloader.report._code import Data, python_for, stand_in
from omniloader.report._results import Trial, TuneResult
from omniloader.report._workload import Setting, Workload
from omniloader.report.padding import wasted_share

__all__ = ["Trial", "TuneResult", "tune"]

_WHOLE_BATCH = (
    "If your loss looks at a batch as a whole, as in-batch negatives, DPO and GRPO do, keep your\n"
    "batches, and call omniloader.integrations.transformers.unpad(model) instead."
)


def tune(
    lengths: ArrayLike,
    batch_size: int,
    *,
    max_tokens: float | Sequence[float] | None = None,
    step_size: int | None = None,
    ranks: int | None = None,
    seed: int = 0,
    quadratic: float | None = None,
    window: int | None = None,
    estimate_from: int | None = None,
) -> TuneResult:
    """Compare random batches with steps, bucketing, token budgets and packing, and recommend one.

    Print the result to see a table, and the recommended `Loader`: steps, or for a stream its whole
    window. The same input always gives the same result.

    Args:
        lengths: Each sample's length, of shape `(n,)` or `(n, fields)`.
        batch_size: The number of samples in one rank's batch.
        max_tokens: The limit of a step's batches, and of the budgets and packs that it adds. For
            several fields, give one limit for all or one for each.
        step_size: The samples in a step, over all ranks. The default is `batch_size * ranks`.
        ranks: Also measure how long this many ranks wait for each other.
        seed: The seed of the epochs that are measured.
        quadratic: Count attention too: a length `n` then costs `n + n**2 / quadratic`.
        window: Estimate the figures of a stream with this window, instead of indexed data.
        estimate_from: With more lengths than this, measure a random sample of about this many.
            The default is 2,000,000. For a stream it is 100,000, or two windows for each rank.

    Examples:
        >>> tune(range(1, 1001), batch_size=8).recommended.name
        'steps, step_size=8'
    """
    workload = Workload(
        lengths, batch_size, max_tokens, step_size, ranks, seed, quadratic, window, estimate_from
    )
    line = "# lengths is what you passed to tune()."
    return compare(workload, stand_in(line, [], bool(window), workload.lengths.ndim > 1))


def compare(workload: Workload, data: Data) -> TuneResult:
    """Try every setting. The printed code begins with `data`."""
    bar = tqdm(list(workload.settings()), "Trying settings", leave=False, delay=2, disable=None)
    trials = [_trial(setting, workload) for setting in bar]
    best, rule = _choose(trials, workload)
    return TuneResult(
        num_samples=workload.num_samples,
        oversize=workload.oversize,
        trials=trials,
        recommended=best,
        rule=rule,
        code=python_for(Setting(best.kind, best.options), workload, data),
        estimated_from=len(workload.lengths) if workload.is_sampled else None,
        quadratic=workload.quadratic,
        window=workload.window,
        stored_padding=data.padding,
    )


def _trial(setting: Setting, workload: Workload) -> Trial:
    (plan, turns), ranks = workload.epoch(setting, 0), workload.ranks or 1
    pricing = Pricing(setting.kind == "packing", workload.cost)
    lengths = workload.lengths[plan.indices]
    costs = pricing.of_batches(lengths, plan.offsets)
    useful, spent = pricing.of_samples(lengths).sum().item(), costs.sum().item()
    if pricing.packed:  # a pack has no padding, so its waste is the room that it leaves empty
        fullness = Limits(pricing, max_tokens=workload.max_tokens).fullness(lengths, plan.offsets)
        useful, spent = fullness.sum().item(), np.maximum(fullness, 1).sum().item()
    steps = int(turns[-1]) // ranks + 1
    slowest = np.bincount(turns, costs, steps * ranks).reshape(steps, ranks).max(axis=1)
    wait = wasted_share(costs.sum().item(), ranks * slowest.sum().item())

    # What was measured may be a part of the data, which may also lack the longest sample.
    scale = max(1, workload.num_samples / len(lengths))
    largest = Pricing(pricing.packed).of_batches(lengths, plan.offsets).max().item()
    if scale > 1:
        largest = max(largest, workload.longest.sum().item() * setting.options.get("batch_size", 1))
    if size := setting.options.get("step_size"):
        steps, batches = -(-workload.num_samples // size), round(len(plan) * scale)
        repeats = min(1, (size - 1) / max(workload.num_samples - 1, 1))  # sharing a step is chance
    else:
        steps = ceil(round(steps * scale, 6))
        batches = steps * ranks
        repeats = _repeat_rate(plan, workload.epoch(setting, 1).plan) / scale
    return Trial(
        *setting,
        num_batches=batches,
        largest_batch=largest,
        waste=wasted_share(useful, spent),
        repeat_rate=repeats,
        wait=wait if workload.ranks else None,
        num_steps=steps,
    )


def _repeat_rate(plan: Plan, following: Plan) -> float:
    def pairs(sizes: Array) -> int:
        return int((sizes * (sizes - 1) // 2).sum())

    next_batch = np.empty(len(plan.indices), np.int64)
    next_batch[following.indices] = run_numbers(following.offsets)
    both = run_numbers(plan.offsets) * len(following) + next_batch[plan.indices]
    return pairs(np.unique(both, return_counts=True)[1]) / max(pairs(np.diff(plan.offsets)), 1)


def _choose(trials: list[Trial], workload: Workload) -> tuple[Trial, str]:
    """Return the trial to recommend, and the reason in words."""
    if workload.window:
        best = [trial for trial in trials if trial.kind != "packing"][-1]
        rule = "It uses your window. A smaller one would only save memory."
    else:
        best = trials[1]
        rule = (
            "If your loss is a mean over samples or tokens, the model learns exactly what random\n"
            "batches would teach it. Raise max_tokens until memory is nearly full."
        )
    packs = "If your model takes packed rows, Packs in place of the policy pads nothing."
    return best, "\n".join([rule, packs, _WHOLE_BATCH])
