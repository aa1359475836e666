"""Packing under several limits at once, and with keys that must stay apart."""

import numpy as np

from omniloader._checks import Array
from omniloader._core.packs import pack_lengths
from omniloader._core.plan import offsets_of, run_numbers
from omniloader._core.sorting import runs_of, sort_pools

_TRIES = 8  # a sample that so many packs turn down waits for new ones
_CLOSE_ENOUGH = 1.005


def pack_loads(loads: Array, limits: Array, apart: Array | None = None) -> tuple[Array, Array]:
    """Return the order and offsets of few packs whose summed `loads` stay within `limits`.

    `loads` has a column for each limit. The tightest one is packed alone, which is done best,
    and the packs that then break another limit or a rule are dealt out again.
    """
    needs = np.minimum(loads, limits).sum(axis=0) / limits
    tightest = int(needs.argmax())
    order, offsets = pack_lengths(loads[:, tightest], limits[tightest].item())
    if len(limits) == 1 and apart is None:
        return order, offsets
    pack_of = np.empty(len(order), np.int64)
    pack_of[order] = run_numbers(offsets)
    broken: Array = np.any(np.add.reduceat(loads[order], offsets[:-1]) > limits, axis=1)
    if apart is not None:
        broken[pack_of[met_before(pack_of, apart)]] = True
    if not broken.any():
        return order, offsets

    def dealt(packs: Array) -> tuple[Array, Array]:
        again, kept = np.flatnonzero(packs[pack_of]), ~packs[pack_of[order]]
        new_order, new_offsets = _deal(
            loads[again], limits, None if apart is None else apart[again]
        )
        sizes = np.append(np.diff(offsets)[~packs], np.diff(new_offsets))
        return np.append(order[kept], again[new_order]), offsets_of(sizes)

    mended = dealt(broken)
    if broken.all() or len(mended[1]) <= _CLOSE_ENOUGH * len(offsets):
        return mended
    return min(mended, dealt(np.ones_like(broken)), key=lambda cut: len(cut[1]))


def met_before(batch_of: Array, keys: Array) -> Array:
    """Return the positions of samples whose key an earlier sample of their batch has."""
    pairs = batch_of * (int(keys.max()) + 1) + keys
    if np.diff(np.sort(pairs)).all():  # far quicker than finding out which they are
        return np.arange(0)
    order = np.argsort(pairs, kind="stable")
    return order[1:][np.diff(pairs[order]) == 0]


def where_commonest(keys: Array) -> Array:
    """Return the positions of the key that occurs most often."""
    by_key, runs = runs_of(keys)
    longest = np.diff(runs).argmax()
    return by_key[runs[longest] : runs[longest + 1]]


def _deal(loads: Array, limits: Array, apart: Array | None) -> tuple[Array, Array]:
    """Open as many packs as the lower bound asks, fill them, and repeat with what is left."""
    shares = (loads / limits).max(axis=1)
    waiting = _roughly_sorted(1 - shares.clip(max=1))
    alone = (loads[waiting] > limits).any(axis=1)
    samples, packs = [waiting[alone]], [np.arange(alone.sum())]
    waiting, opened = waiting[~alone], int(alone.sum())
    while len(waiting):
        count = max(1, int(np.ceil((loads[waiting].sum(axis=0) / limits).max())))
        if apart is not None:
            first = where_commonest(apart[waiting])
            count = max(count, len(first))
            if 2 * len(first) > count:
                # Dealt later, this key would be turned down by most packs, which hold it already.
                waiting = np.append(waiting[first], np.delete(waiting, first))
        keys = None if apart is None else apart[waiting] * count
        placed, places = _fill(loads[waiting], limits, keys, count)
        samples.append(waiting[placed])
        packs.append(opened + places)
        waiting, opened = np.delete(waiting, placed), opened + count
    order, offsets = runs_of(np.concatenate(packs))
    return np.concatenate(samples)[order], offsets


def _fill(loads: Array, limits: Array, keys: Array | None, count: int) -> tuple[Array, Array]:
    """Deal samples, largest first, to the emptiest of `count` packs. Return who went where."""
    used, fullness = np.zeros((count, len(limits)), loads.dtype), np.zeros(count)
    tries = np.zeros(len(loads), np.int64)
    # Which key is in which pack. Two pairs that share an entry only cost a sample one more try.
    pairs = 0 if keys is None else int(keys.max()) + count
    taken = np.zeros(min(pairs, 32 * len(loads) + 65_537), bool)
    placed, places, refused, dealt = [], [], np.arange(0), 0
    while dealt < len(loads) or len(refused):
        # One round serves every pack that dealing one by one would reach before any comes twice.
        largest = (loads[refused[0] if len(refused) else dealt] / limits).max()
        near = int(np.count_nonzero(fullness <= fullness.min() + largest))
        wanted = min(max(near, _TRIES), count) - len(refused)
        fresh = np.arange(dealt, min(dealt + max(wanted, 0), len(loads)))
        hand, dealt = np.append(refused, fresh), dealt + len(fresh)
        packs = _roughly_sorted(fullness)[: max(len(hand), _TRIES)]
        # Turning the packs round shows a refused sample another one each time.
        packs = np.roll(packs, -tries[hand[0]])[: len(hand)]
        if len(limits) > 1 and len(fresh):
            theirs = packs[len(refused) :]
            theirs[:] = theirs[_opposites(loads[fresh] / limits, used[theirs] / limits)]
        fits = (used[packs] + loads[hand] <= limits).all(axis=1)
        if keys is not None:
            seats = (keys[hand] + packs) % len(taken)
            fits &= ~taken[seats]
            taken[seats[fits]] = True
        packs = packs[fits]
        used[packs] += loads[hand[fits]]
        fullness[packs] = (used[packs] / limits).max(axis=1)
        placed.append(hand[fits])
        places.append(packs)
        tries[hand] += 1
        refused = hand[~fits & (tries[hand] < _TRIES)]
    return np.concatenate(placed), np.concatenate(places)


def _roughly_sorted(shares: Array) -> Array:
    """Return the order of `shares` from 0 to 1, to 16 bits, which sort several times faster."""
    return sort_pools((shares * 0xFFFF).astype(np.uint16))


def _opposites(shares: Array, used: Array) -> Array:
    """Return a pack for each sample: one that leans towards the other of two limits."""
    second, first = np.argsort(shares.sum(axis=0), kind="stable")[-2:]
    by_lean = np.argsort(used[:, second] - used[:, first], kind="stable")
    matched = np.empty_like(by_lean)
    matched[np.argsort(shares[:, first] - shares[:, second], kind="stable")] = by_lean
    return matched
