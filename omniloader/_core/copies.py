"""The copies of an oversampled index. They have one length, so sorting puts them in one batch."""

import numpy as np

from omniloader._checks import Array
from omniloader._core.cutting import cut_samples, small_keys
from omniloader._core.plan import Plan, offsets_of, run_numbers
from omniloader._core.policies import Buckets, Policy, has_own_cut, limits_of
from omniloader._core.sorting import runs_of

# The most that spreading may add, as shares of the number of batches.
_MORE_BATCHES = 0.25
_MORE_LONE_SAMPLES = 0.01
_COMMON = 0.25  # an index with copies for this share of the batches
_MANY_MEETINGS = 20
_FAR_MORE_OFTEN = 5
_SAMPLES_TO_CHECK = 50_000


def spread_copies(
    policy: Policy,
    lengths: Array,
    pool_size: int | None,
    groups: Array | None,
    indices: Array,
    plain: tuple[Array, Array],
) -> tuple[Array, Array]:
    """Return a cut like the `plain` one, in which few copies of an index share a batch.

    The copies are dealt into sets that have no more members than there are batches, and each set
    is kept apart. If that takes too many batches or leaves copies crowded, the sets are halved.
    """
    (order, offsets), keys = plain, small_keys(indices)
    best, fewest = plain, _meetings(keys[order], offsets)
    members, runs = runs_of(keys)
    own_run, place = np.empty((2, len(keys)), np.int64)
    own_run[members], place[members] = run_numbers(runs), np.arange(len(keys))
    firsts, copies = runs[own_run], np.diff(runs)[own_run]
    own_group = np.zeros_like(keys) if groups is None else small_keys(groups)
    batches = np.bincount(own_group[order[offsets[:-1]]])[own_group]
    if isinstance(policy, Buckets) and not has_own_cut(policy):
        lengths = _blended(lengths, copies > np.maximum(2, _COMMON * batches))
    most = batches.clip(max=copies.max())
    while fewest and most.max() > 1:
        sets = firsts + (place - firsts) % -(-copies // most)
        cut = cut_samples(policy, lengths, pool_size=pool_size, group_by=groups, apart=sets)
        cut = _topped_up(policy, lengths, pool_size, groups, *cut)
        meetings = _meetings(keys[cut[0]], cut[1])
        if _is_affordable(np.diff(cut[1]), np.diff(offsets)) and meetings < fewest:
            best, fewest = cut, meetings
        elif best is not plain:
            break
        most = -(-most // 2)
    return best


def _is_affordable(sizes: Array, before: Array) -> bool:
    more, lone = len(sizes) - len(before), np.sum(sizes == 1) - np.sum(before == 1)
    return bool(more <= _MORE_BATCHES * len(before) and lone <= _MORE_LONE_SAMPLES * len(before))


def _blended(lengths: Array, is_common: Array) -> Array:
    """Lend very common copies the others' lengths, so that they sort into all batches alike."""
    others, blended = lengths[~is_common], np.zeros_like(lengths)
    if len(others):
        blended[~is_common] = others
        blended[is_common] = others[np.arange(np.count_nonzero(is_common)) % len(others)]
    return blended


def _topped_up(
    policy: Policy,
    lengths: Array,
    pool_size: int | None,
    groups: Array | None,
    order: Array,
    offsets: Array,
) -> tuple[Array, Array]:
    """Cut the samples of underfull batches again, and let copies meet. Buckets then are whole."""
    limits = limits_of(policy)
    if has_own_cut(policy):  # only it knows what is full
        return order, offsets
    fullness = limits.fullness(limits.room(lengths[order]), offsets)
    is_short = fullness < (1 if isinstance(policy, Buckets) else 0.5)
    goes = is_short[run_numbers(offsets)]
    again = np.sort(order[goes])
    group_by = None if groups is None else groups[again]
    new_order, more = cut_samples(policy, lengths[again], pool_size=pool_size, group_by=group_by)
    sizes = np.append(np.diff(offsets)[~is_short], np.diff(more))
    return np.append(order[~goes], again[new_order]), offsets_of(sizes)


def extra_copies(indices: Array) -> int:
    """Return how many of `indices` repeat an earlier one."""
    size = int(indices.max(initial=0)) + 1
    if size > 16 * len(indices):
        return int(np.count_nonzero(np.diff(np.sort(indices)) == 0))
    seen = np.zeros(size, bool)
    seen[indices] = True
    return len(indices) - int(np.count_nonzero(seen))


def copies_crowd(plan: Plan) -> bool:
    """Say whether copies of an index share a batch far more often than in random batches."""

    size = len(plan.indices)
    # Most epochs have no copies, and some of the batches are enough to see that.
    some = plan.serving(plan.order[:: 1 + size // _SAMPLES_TO_CHECK]).joined()
    if extra_copies(some.indices) < _MANY_MEETINGS:
        return False
    keys, whole = small_keys(plan.indices), np.array([0, size])
    met = _meetings(keys, plan.offsets)
    by_chance = _meetings(keys, whole) * _pairs(np.diff(plan.offsets)) / _pairs(whole[1:])
    return met >= _MANY_MEETINGS and met > _FAR_MORE_OFTEN * by_chance


def _meetings(keys: Array, offsets: Array) -> float:
    """Return how many pairs of equal small `keys` share a batch."""
    pairs = run_numbers(offsets) * (int(keys.max()) + 1) + keys
    return _pairs(np.unique(pairs, return_counts=True)[1])


def _pairs(counts: Array) -> float:
    return float((counts * (counts - 1.0)).sum() / 2)
