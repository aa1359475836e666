"""Optimizer steps as runs of an epoch's order, which is how random batching draws them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from omniloader._checks import Array, as_indices
from omniloader._core.epochs import Order
from omniloader._core.plan import checksum, field_sum, widened
from omniloader._core.planner import Planner

_AT_ONCE = 1 << 14
_NEAR = 256


class StepSize(NamedTuple):
    """A step is so many `samples`, or else as many as have at most so many `tokens`."""

    samples: int | None
    tokens: float | None


class DrawnStep(NamedTuple):
    indices: Array
    skipped: Array  # those between them that are too long for the policy
    stop: int  # the place in the order after it
    is_full: bool  # only an epoch's last step may not be


def draw_steps(planner: Planner, order: Order, start: int, size: StepSize) -> Iterator[DrawnStep]:
    """Yield the steps from position `start` of `order` on. It reads little more than they hold."""
    span = len(order) if planner.rules.together else _AT_ONCE  # a group is judged whole
    while start < len(order):
        indices = as_indices("sampler", order[start : start + span], len(planner.lengths))
        is_last, is_skipped = start + span >= len(order), planner.skipped(indices)
        kept = np.flatnonzero(~is_skipped)
        samples, first, done = indices[kept], 0, 0
        for end, is_full in _ends(planner, samples, size):
            if end == len(kept) and not is_last:  # more samples may belong to this step
                break
            stop = int(kept[end]) if end < len(kept) else len(indices)
            skipped = indices[done:stop][is_skipped[done:stop]]
            yield DrawnStep(samples[first:end], skipped, start + stop, is_full)
            first, done = end, stop
        if is_last:
            return
        start, span = start + done, span if done else 2 * span


def _ends(planner: Planner, samples: Array, size: StepSize) -> Iterator[tuple[int, bool]]:
    """Yield where each step of `samples` ends, and whether it is full."""
    count, first, guess = len(samples), 0, 64
    may_end = np.arange(1, count + 1)
    if planner.rules.together:
        may_end = np.append(np.flatnonzero(np.diff(planner.rules.together.at(samples))) + 1, count)
    while size.samples and first < count:
        end = int(may_end[may_end.searchsorted(min(first + size.samples, count))])
        yield end, end - first >= size.samples
        first = end
    tokens = field_sum(widened(planner.lengths[samples[first:]]))
    while size.tokens and first < count:
        # Summing from the step's own start rounds floats alike, wherever a run resumes.
        sums = tokens[first : first + guess].cumsum()
        if sums[-1] <= size.tokens and first + guess < count:
            guess *= 2
            continue
        fit = first + int(sums.searchsorted(size.tokens, "right"))
        after, within = may_end.searchsorted([first, fit], "right").tolist()
        first = int(may_end[max(after, within - 1)])
        yield first, first < count or sums[-1] >= size.tokens


def step_order(planner: Planner, order: Order) -> Order:
    """Return `order` with each `together` group side by side, in the dataset's order.

    A group stands where its lowest index did. At its first member, large groups would come early.
    """
    if not planner.rules.together:
        return order
    indices = as_indices("sampler", order[:], len(planner.lengths))
    planner.check_groups(indices[~planner.skipped(indices)])
    keys = planner.rules.together.at(indices)
    by_key = np.lexsort((indices, keys))
    starts = np.flatnonzero(np.diff(keys[by_key], prepend=keys[by_key][:1] - 1))
    places = np.repeat(by_key[starts], np.diff(starts, append=len(keys)))
    return indices[by_key[np.argsort(places, kind="stable")]]


def order_digest(planner: Planner, order: Order, at: int) -> str:
    """Return what a state knows an order by: its size, and the indices near position `at`."""
    near = as_indices("sampler", order[max(at - _NEAR, 0) : at + _NEAR], len(planner.lengths))
    return f"{checksum('<i8', near)} of {len(order)}"
