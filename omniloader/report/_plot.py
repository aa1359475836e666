"""The tuner's picture. Importing it needs matplotlib."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from omniloader._checks import Array
from omniloader._core.plan import field_sum
from omniloader.report._results import Trial, TuneResult
from omniloader.report._workload import Setting, Workload

_DATA, _PADDING, _BUDGET, _PACKING = "#2f6f9f", "#f2c9a0", "#3f9b6d", "#8a5fa8"
_STEPS = "#d1662b"
_BATCHES_SHOWN = 10


def draw(result: TuneResult, workload: Workload) -> Figure:
    """Draw the lengths, waste against repeats, and some batches before and after."""
    figure = Figure(figsize=(11, 7), layout="constrained")
    (spread, trade), (before, after) = figure.subplots(2, 2)
    after.sharex(before)
    _draw_lengths(spread, field_sum(workload.lengths))
    _draw_trade(trade, result)
    for axes, trial, title in (
        (before, result.trials[0], "Before"),
        (after, result.recommended, "After"),
    ):
        axes.set_title(f"{title}: {trial.name} ({trial.waste:.1%} waste)")
        _draw_batches(axes, trial, workload)
    after.legend(["padding", "data"], loc="lower right", frameon=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_lengths(axes: Axes, lengths: Array) -> None:
    edges = np.histogram_bin_edges(lengths, 60)
    if lengths.dtype.kind != "f":  # bins that hold unequal numbers of integers would look jagged
        step = np.ceil(edges[1] - edges[0])
        edges = np.arange(lengths.min() - 0.5, lengths.max() + step, step)
    axes.hist(lengths, edges.tolist(), color=_DATA)
    axes.set(title=f"Lengths of {len(lengths):,} samples", xlabel="length", ylabel="samples")


def _draw_trade(axes: Axes, result: TuneResult) -> None:
    for label, kinds, color in (
        ("bucketing (window)", ("random", "bucket"), _DATA),
        ("steps", ("steps",), _STEPS),
        ("token budgets", ("budget",), _BUDGET),
        ("packing", ("packing",), _PACKING),
    ):
        points = [(t.repeat_rate, t.waste) for t in result.trials if t.kind in kinds]
        if points:
            axes.plot(*zip(*points, strict=True), "o-", color=color, label=label)
    for trial in result.trials:
        if trial.kind in ("random", "bucket"):
            text = "random" if trial.kind == "random" else trial.options.get("window", "")
            point = (trial.repeat_rate, trial.waste)
            axes.annotate(str(text), point, (2, 9), textcoords="offset points", fontsize=8)
    best = result.recommended
    axes.plot(best.repeat_rate, best.waste, "o", ms=14, mfc="none", mec="k", label="recommended")
    if all(trial.repeat_rate for trial in result.trials):
        axes.set_xscale("log")
    axes.xaxis.set_major_formatter(lambda share, _: f"{share * 100:g}%")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(title="Waste against randomness", xlabel="repeats in the next epoch", ylabel="waste")
    axes.legend(frameon=False)


def _draw_batches(axes: Axes, trial: Trial, workload: Workload) -> None:
    batches = workload.epoch(Setting(trial.kind, trial.options), 0).plan.batches()
    for row, batch in zip(range(_BATCHES_SHOWN), batches, strict=False):
        lengths = workload.lengths[batch]
        own = np.sort(field_sum(lengths))[::-1]
        edges = row + 0.6 + 0.8 * np.linspace(0, 1, len(own) + 1)
        bars = partial(axes.stairs, edges=edges, orientation="horizontal", fill=True)
        bars(np.full(len(own), lengths.max(axis=0).sum()), color=_PADDING)
        bars(own, color=_DATA)
    axes.set(xlabel="length", ylabel="the epoch's first batches", yticks=[])
    axes.invert_yaxis()
