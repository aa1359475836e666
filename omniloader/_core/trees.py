"""Rows of tokens laid out in one row, in which a prefix that they share stands once.

Each row is a **branch**: it takes its first `shared` tokens from the branch before it, and the rest
are its own. Own tokens stand end to end, between `boundaries`. In a pack, `shared` is all zeros.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from omniloader._checks import Array

_SHORTEST_PREFIX = 4  # a start token alone is not worth gathering its row's keys for
_MOST_GROUPS = 8
_CALL_COST = 512  # of one more kernel call, in pairs of a query and a key


class Tree(NamedTuple):
    """The layout of a padded batch. A cell is an index into the flattened batch."""

    boundaries: Array
    shared: Array
    cells: Array  # for each token of the row, the cell that it comes from
    tokens: Array  # for each cell, its token in the row, or 0 if it is padding


def lay_out(real: Array, identities: Array | None = None) -> Tree:
    """Lay out the cells that are `real`, sharing the prefixes whose `identities` are equal.

    Args:
        real: A boolean array, `[rows, width]`.
        identities: Integers that tell tokens apart, `[rows, width, any]`. `None` shares nothing.

    Examples:
        >>> ids = np.array([[1, 2, 3, 4, 5, 0], [1, 2, 3, 4, 6, 7]])
        >>> lay_out(ids > 0, ids[..., None]).tokens.reshape(2, 6).tolist()
        [[0, 1, 2, 3, 4, 0], [0, 1, 2, 3, 5, 6]]
    """
    order, shared = np.arange(len(real)), np.zeros(len(real), np.int64)
    if identities is not None:
        rows = [row[mask] for row, mask in zip(identities, real, strict=True)]
        # Once the rows are sorted, the longest prefix that one shares is with its neighbour.
        order = np.array(sorted(order, key=lambda i: rows[i].tobytes()))
        shared[1:] = [_common_length(rows[a], rows[b]) for a, b in pairwise(order)]
        shared[shared < _SHORTEST_PREFIX] = 0
    boundaries = np.append(0, np.cumsum(real.sum(1)[order] - shared))
    cells = np.arange(real.size).reshape(real.shape)[order]
    tokens = np.zeros(real.size, np.int64)
    tokens[cells[real[order]]] = branch_tokens(boundaries, shared)
    is_own = real[order] & (real[order].cumsum(1) > shared[:, None])
    return Tree(boundaries, shared, cells[is_own], tokens)


def _common_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    return int(np.append((first[:length] != second[:length]).any(1), True).argmax())


def branch_tokens(boundaries: Array, shared: Array) -> Array:
    """Return all the tokens of each branch, shared and own, one branch after another."""
    if not shared.any():
        return np.arange(boundaries[-1])
    branches = [np.arange(0)]
    for count, (start, end) in zip(shared, pairwise(boundaries), strict=True):
        branches.append(np.append(branches[-1][:count], np.arange(start, end)))
    return np.concatenate(branches)


def padded_groups(queries: Array, keys: Array) -> list[Array]:
    """Divide the branches into a few groups that need little padding, and return their indices.

    A branch has so many `queries` and `keys`. A group costs its size times the most of each.
    """
    order = np.lexsort((keys, queries, queries == keys))
    shapes = np.stack([queries, keys])[:, order]
    cuts = np.flatnonzero(np.diff(shapes, prepend=-1, append=-1).any(0))
    # Entry [i, j] is for the group that begins at cut i and ends at cut j + 1.
    is_group = np.triu(np.ones((len(cuts) - 1,) * 2, bool))
    pairs = np.maximum.accumulate(shapes[:, None, cuts[:-1]] * is_group, axis=2).prod(0)
    costs = np.where(is_group, (cuts[1:] - cuts[:-1, None]) * pairs + _CALL_COST, np.inf)
    least, choices = np.append(0, np.full(len(costs), np.inf)), []
    for _ in range(_MOST_GROUPS):  # the least cost up to each cut, with one more group each time
        totals = least[:-1, None] + costs
        least[1:] = totals.min(0)
        choices.append(totals.argmin(0))
    groups, end = [], len(costs)
    while end:
        start = choices.pop()[end - 1]
        groups.append(order[cuts[start] : cuts[end]])
        end = start
    return groups
