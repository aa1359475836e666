"""The least-padding split of sorted lengths into `ceil(n / batch_size)` batches.

The batches have `slack` (fewer than `batch_size`) empty seats between them. A dynamic programme
walks the batches, keeping the least cost for each number of seats left empty so far. A batch
gains by ending early only where the length changes, so all other batches are added up in bulk:
with integer lengths, that is nearly all of them.
"""

import numpy as np

from omniloader._checks import Array

_DENSE = 1 << 14  # below this many pairs, trying them all beats halving the search


def spread_offsets(lengths: Array, batch_size: int) -> Array:
    """Return the offsets of that split. `lengths` must be sorted and not empty."""
    count = -(-len(lengths) // batch_size)
    if count == 1:  # a huge batch_size must not cost memory
        return np.array([0, len(lengths)])
    slack = count * batch_size - len(lengths)
    filled = np.append(lengths, np.full(slack + 1, np.inf))
    # [b, e]: the longest of batch b, and the sample after it, when it ends with e seats empty.
    longest = filled[:-1].reshape(count, batch_size)[:, ::-1][:, : slack + 1]
    following = filled[1:].reshape(count, batch_size)[:, ::-1][:, : slack + 1]
    may_end = longest < following

    cost = np.append(0.0, np.full(slack, np.inf))
    choices, done = [], 0
    for batch in np.flatnonzero(may_end.any(axis=1)).tolist():
        if batch > done:
            cost += batch_size * longest[done:batch].sum(axis=0)
        ends = np.flatnonzero(may_end[batch])
        width = longest[batch, ends]
        before = _best_before(cost, ends, width, 0, slack)
        shortened = cost[before] + (batch_size - ends + before) * width
        cost += batch_size * longest[batch]
        cost[ends] = shortened
        choice = np.arange(slack + 1, dtype=np.min_scalar_type(slack))
        choice[ends] = before
        choices.append((batch, choice))
        done = batch + 1

    sizes, empty = np.full(count, batch_size), slack
    for batch, choice in reversed(choices):
        sizes[batch] -= empty - int(choice[empty])
        empty = int(choice[empty])
    return np.concatenate([[0], np.cumsum(sizes)])


def _best_before(cost: Array, ends: Array, width: Array, low: int, high: int) -> Array:
    """For each of `ends`, return the best number of seats, `low` to `high`, to empty earlier."""
    high = min(high, int(ends[-1]))
    if len(ends) < 3 or len(ends) * (high - low) <= _DENSE:
        before = np.arange(low, high + 1)
        options = cost[low : high + 1] + before * width[:, None]
        options[before > ends[:, None]] = np.inf
        return low + options.argmin(axis=1)
    # The answer never falls as `ends` rises, so the middle one bounds both halves.
    half = len(ends) // 2
    pivot = _best_before(cost, ends[half : half + 1], width[half : half + 1], low, high)
    left = _best_before(cost, ends[:half], width[:half], low, int(pivot[0]))
    right = _best_before(cost, ends[half + 1 :], width[half + 1 :], int(pivot[0]), high)
    return np.concatenate([left, pivot, right])
