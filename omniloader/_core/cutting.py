"""Cutting samples into batches by any policy, under the rules for who may share one."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from omniloader._checks import Array, as_indices
from omniloader._core.budgets import couples_fields
from omniloader._core.dealing import met_before, pack_loads
from omniloader._core.fitting import fit_units
from omniloader._core.plan import (
    each_part,
    even_offsets,
    field_sum,
    offsets_of,
    ranges,
    run_numbers,
    widened,
)
from omniloader._core.policies import Policy, cut_pools, has_own_cut, limits_of
from omniloader._core.sorting import runs_of, sort_pools

Cut: TypeAlias = Callable[[Array], tuple[ArrayLike, ArrayLike]]


class UnitTooLargeError(ValueError):
    """The samples whose `together` key is `args[0]` do not fit one batch."""


def cut_samples(
    policy: Policy,
    lengths: Array,
    *,
    pool_size: int | None = None,
    group_by: Array | None = None,
    together: Array | None = None,
    apart: Array | None = None,
    own_cut: Cut | None = None,
) -> tuple[Array, Array]:
    """Return the order and offsets of the batches of `lengths`. Nothing is left out.

    Each rule gives an integer key for each sample. `own_cut` is a sampler's method that stands in
    for the policy's: it gets the rounded lengths of all pools at once.
    """
    cutter = _Cutter(policy, pool_size, own_cut)

    def cut(part: Array | slice) -> tuple[Array, Array]:
        if together is None and apart is None:
            return cutter.plain(lengths[part])
        rules = (None if keys is None else keys[part] for keys in (together, apart))
        return cutter.by_rules(lengths[part], *rules)

    if not len(lengths):
        return np.arange(0), np.arange(1)
    if group_by is None:
        return cut(slice(None))
    members, groups = runs_of(group_by)
    order, offsets = each_part(groups, lambda group: cut(members[group]))
    return members[order], offsets


def cut_by_policy(policy: Policy, room: Array, pool_size: int | None) -> tuple[Array, Array]:
    """Cut each run of `pool_size` samples, under no rules."""
    if not has_own_cut(policy):
        return cut_pools(policy, room, pool_size)
    pools = even_offsets(len(room), pool_size)
    return each_part(pools, lambda pool: _checked(policy.cut, widened(room[pool])))


def units_of(together: Array) -> tuple[Array, Array]:
    """Return the order that makes equal keys neighbours, by first appearance, and its offsets."""
    members, offsets = runs_of(together)
    firsts = runs_of(members[offsets[:-1]])[0]
    counts = np.diff(offsets)[firsts]
    return members[ranges(offsets[firsts], counts)], offsets_of(counts)


def small_keys(keys: Array) -> Array:
    """Return keys that are equal where `keys` are, and small enough to index a table."""
    if 0 <= keys.min() <= keys.max() < 4 * len(keys):
        return keys.astype(np.int64, copy=False)
    return np.unique(keys, return_inverse=True)[1]


@dataclass(frozen=True)
class _Cutter:
    """A unit is one sample, or the samples that must stay together."""

    policy: Policy
    pool_size: int | None
    own_cut: Cut | None

    def plain(self, lengths: Array) -> tuple[Array, Array]:
        # A policy's own `cut` rounds for itself, if only by calling the one that it inherits.
        room = lengths if has_own_cut(self.policy) else limits_of(self.policy).room(lengths)
        if self.own_cut:
            return _checked(self.own_cut, widened(room))
        return cut_by_policy(self.policy, room, self.pool_size)

    def by_rules(
        self, lengths: Array, together: Array | None, apart: Array | None
    ) -> tuple[Array, Array]:
        """Cut, take out the units that break a rule, and cut those again until none is left.

        So every batch is part of one that the policy allows, whatever the policy is.
        """
        left, bounds = np.arange(len(lengths)), np.arange(len(lengths) + 1)
        if together is not None:
            left, bounds = units_of(together)
        names = np.arange(len(lengths)) if together is None else together
        apart = None if apart is None else small_keys(apart)
        orders, sizes = [], []
        while len(left):
            keys = None if apart is None else apart[left]
            order, offsets = self._attempt(lengths[left], bounds, keys, names[left[bounds[:-1]]])
            batch_of = np.empty(len(left), np.int64)
            batch_of[order] = run_numbers(offsets)
            broken = _broken_units(batch_of, bounds, keys)
            if broken.all():  # the policy parts every unit, so each must be a batch of its own
                units = [left[start:stop] for start, stop in pairwise(bounds)]
                _refuse([names[unit[0]] for unit in units if len(self.plain(lengths[unit])[1]) > 2])
                batch_of, broken = run_numbers(bounds), ~broken
            again = np.repeat(broken, np.diff(bounds))
            kept, offsets = runs_of(batch_of[~again])  # which leaves a unit's samples side by side
            orders.append(left[~again][kept])
            sizes.append(np.diff(offsets))
            left, bounds = left[again], offsets_of(np.diff(bounds)[broken])
        return np.concatenate(orders), offsets_of(np.concatenate(sizes))

    def _attempt(
        self, lengths: Array, bounds: Array, apart: Array | None, names: Array
    ) -> tuple[Array, Array]:
        """Cut the samples, and keep the rules as well as the policy's known limits allow."""
        limits, starts, counts = limits_of(self.policy), bounds[:-1], np.diff(bounds)
        packed = limits.pricing.packed
        is_own = self.own_cut or has_own_cut(self.policy)
        if is_own or (couples_fields(lengths, limits) and not packed):
            # Only the policy knows what fits. Equal lengths keep a unit's samples side by side.
            if apart is not None and len(starts) == len(lengths):
                return self._in_layers(lengths, apart)
            longest = np.repeat(np.maximum.reduceat(lengths, starts), counts, axis=0)
            return self.plain(lengths if packed else longest)
        room, pools = limits.room(lengths), starts // (self.pool_size or len(lengths))
        keys = None if apart is None else apart[starts]
        if packed:
            loads, most = limits.loads(room)
            loads = np.add.reduceat(loads, starts)
            _refuse(names[(loads > most).any(axis=1) & (counts > 1)])
            order, offsets = each_part(
                runs_of(pools)[1],
                lambda pool: pack_loads(loads[pool], most, None if keys is None else keys[pool]),
            )
        else:
            longest = np.maximum.reduceat(room, starts)
            capacity = limits.capacities(longest, len(room))
            _refuse(names[counts > capacity])
            costs = limits.pricing.of_samples(longest)
            order, offsets = fit_units(costs, capacity, counts, keys, pools)
        return ranges(starts[order], counts[order]), offsets_of(counts[order])[offsets]

    def _in_layers(self, lengths: Array, keys: Array) -> tuple[Array, Array]:
        """Cut the samples. Part those of batches with a key twice into layers, and cut each."""
        order, offsets = self.plain(lengths)
        batches = run_numbers(offsets)
        broken = np.zeros(len(offsets) - 1, bool)
        broken[batches[met_before(batches, keys[order])]] = True
        kept, again = order[~broken[batches]], np.sort(order[broken[batches]])
        if not len(again):
            return order, offsets
        members, layers = runs_of(_layers(field_sum(widened(lengths[again])), keys[again]))
        again = again[members]
        order, more = each_part(layers, lambda layer: self.plain(lengths[again[layer]]))
        return np.append(kept, again[order]), offsets_of(
            np.append(np.diff(offsets)[~broken], np.diff(more))
        )


def _layers(lengths: Array, keys: Array) -> Array:
    """Return a layer for each sample. A layer has no key twice, and its lengths are similar."""
    rising = sort_pools(lengths)
    by_key, runs = runs_of(keys[rising])
    counts = np.diff(runs)
    most, places = counts.max(), np.arange(len(keys)) - np.repeat(runs[:-1], counts)
    # Each key's samples are spread evenly over the layers. Longer ones start in a later layer.
    shifts = np.repeat(by_key[runs[:-1]] * most // len(keys), counts)
    layers = np.empty(len(keys), np.int64)
    layers[rising[by_key]] = (places * most + shifts) // np.repeat(counts, counts)
    return layers


def _broken_units(batch_of: Array, bounds: Array, apart: Array | None) -> Array:
    """Return which units span several batches, or bring a key that their batch has already."""
    starts = bounds[:-1]
    faults = batch_of != np.repeat(batch_of[starts], np.diff(bounds))
    if apart is not None:
        faults[met_before(batch_of, apart)] = True
    return np.logical_or.reduceat(faults, starts)


def _refuse(keys: ArrayLike) -> None:
    for key in np.asarray(keys):
        raise UnitTooLargeError(int(key))


def _checked(cut: Cut, lengths: Array) -> tuple[Array, Array]:
    """Return a user's cut of `lengths`, unless it loses or repeats a sample."""
    size = len(lengths)
    result = tuple(cut(lengths))
    if len(result) != 2:
        raise ValueError(f"cut() must return two arrays, an order and offsets, got {len(result)}")
    order, offsets = map(np.asarray, result)
    seen = np.zeros(size, bool)
    if order.shape == (size,):
        seen[as_indices("the order from cut()", order, size)] = True
    if not seen.all():
        raise ValueError(f"cut() must order each of the {size} positions exactly once")
    spans = offsets.ndim == 1 and offsets.size and (offsets[0], offsets[-1]) == (0, size)
    if not spans or offsets.dtype.kind not in "iu" or (offsets[1:] <= offsets[:-1]).any():
        raise ValueError(f"cut() must return integer offsets that rise from 0 to {size}")
    return order.astype(np.int64), offsets.astype(np.int64)
