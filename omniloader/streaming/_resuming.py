"""A place as a state, and what a saved state means for the loader that loads it."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from omniloader._state.stream import read_states, write_state
from omniloader._state.stream_tables import Listing, Progress, Saved
from omniloader.streaming._changes import carry_over
from omniloader.streaming._checking import ACCEPT_CHANGES
from omniloader.streaming._dealing import Dealer
from omniloader.streaming._place import Start
from omniloader.streaming._setup import Setup


def save(start: Start) -> dict[str, Any]:
    if start.own_state:
        return dict(start.own_state)
    setup, width = start.setup, len(start.setup.lanes.own)
    step, served = divmod(start.position, width)
    total, _, linked = setup.lanes
    head = start.epoch, step, start.finished, linked.start // width, total // len(linked)
    data = setup.settings(), total, setup.shared_listings, start.progress
    return write_state(Saved(*head, *data, (served, served and width), start.replay, start.redraw))


def restore(state: Any, setup: Setup, data_changed: bool, keeps_window: bool = False) -> Start:
    """Return the place that a state, or a list of every rank's, means for this rank."""
    is_list, lanes, listings = isinstance(state, list | tuple), setup.lanes, setup.shared_listings
    if is_list and not state:
        raise ValueError("the list must hold every rank's state once, but it has nothing")
    sources = zip(setup.given.values(), setup.sources, listings, strict=True)
    every, shards = read_states(state if is_list else [state], sources, lanes.rank)
    saved = _merged(every, setup) if is_list else every[0]
    window = saved.settings["window"] if keeps_window else setup.window
    setup = replace(setup, sources=tuple(shards), window=window)
    before, now = saved.settings, json.loads(json.dumps(setup.settings()))
    finished = saved.finished and not _goes_further(before, setup)
    is_idle = finished or saved.progress.totals["cycle"].max() < 0  # between two epochs
    is_same = saved.lanes == lanes.total and saved.listings == listings
    _check_settings(before, now, finished)
    if not data_changed:
        _check_data(saved, setup)
    if setup.presharded and not is_idle:
        _check_presharded(saved, setup, is_same and before["ranks"] == now["ranks"])

    progress, known = saved.progress, saved.progress.lanes
    others = sorted(set(range(saved.lanes)) - set(known))
    if others and not (is_idle or (is_same and known == list(lanes.own))):
        raise ValueError(
            f"state is that of rank {saved.rank} of {saved.num_replicas} alone, and this is rank "
            f"{lanes.rank} of {lanes.ranks}; load this rank's own with the same lanes and data, or "
            "pass a list of every rank's state"
        )
    progress = Progress.joined([progress, Progress.blank(others, len(saved.listings))])
    if not is_same:
        progress = _carried_over(saved._replace(progress=progress), setup)
    progress, replay = progress.of(lanes.linked), saved.replay
    if data_changed:
        progress, replay = progress.unchecked(), replay and (replay[0], replay[1].unchecked())

    (served, of), width = saved.within, len(lanes.own)
    if replay and is_same and known == list(lanes.linked) and before == now and of in (0, width):
        return Start(setup, saved.epoch, saved.step * width + served, False, progress, replay)
    redraw = saved.redraw or (setup.mix is not None and _draws_otherwise(saved, setup, now))
    own_state = dict(state) if others and lanes.talks and not is_idle else None
    position = (saved.step + (served > 0)) * width
    return Start(setup, saved.epoch, position, finished, progress, None, redraw, own_state)


def _merged(every: Sequence[Saved], setup: Setup) -> Saved:
    """Return the states of all ranks as one."""
    for name in ("epoch",) if every[0].settings["tail"] == "uneven" else ("epoch", "step"):
        if len(set(values := [getattr(saved, name) for saved in every])) > 1:
            raise ValueError(
                f"the states are from different {name}s, {values}; save every rank's at one step"
            )
    found = [(saved.rank, saved.num_replicas) for saved in every]
    if found != [(rank, len(every)) for rank in range(len(every))]:
        has = ", ".join(f"rank {rank} of {size}" for rank, size in found)
        raise ValueError(f"the list must hold every rank's state once, but it has {has}")
    if any(saved.listings != every[0].listings for saved in every):
        raise ValueError("the states are of different data; pass those of one checkpoint")

    # A rank that had finished stays in the epoch that the others are still in.
    finished, wanted = all(saved.finished for saved in every), list(setup.lanes.linked)
    for own in every:
        is_same = (own.lanes, own.listings) == (setup.lanes.total, setup.shared_listings)
        if len(every) == 1 or (is_same and own.progress.lanes == wanted):
            return own._replace(finished=finished)
    step = max(saved.step + (saved.within[0] > 0) for saved in every)
    progress = Progress.joined(saved.progress for saved in every)
    return own._replace(step=step, finished=finished, progress=progress, within=(0, 0), replay=None)


def _goes_further(settings: Mapping[str, Any], setup: Setup) -> bool:
    """Return whether a mix that had ended now has more tokens to serve."""
    before, now = settings["total_tokens"], setup.mix and setup.mix.total_tokens
    return setup.endless or bool(before and now and now > before)


def _draws_otherwise(saved: Saved, setup: Setup, now: Mapping[str, Any]) -> bool:
    """Return whether a mix might not draw the held samples. A schedule cannot be compared."""
    if now["weights"] == "a function" and (saved.replay or saved.lanes != setup.lanes.total):
        return True
    differs = any(saved.settings[name] != now[name] for name in ("weights", "by", "total_tokens"))
    return differs or bool(_only_in(setup.shared_listings, saved.listings))


def _check_settings(before: Mapping[str, Any], now: Mapping[str, Any], finished: bool) -> None:
    for name in ("presharded",) if finished else ("presharded", "seed", "shuffle"):
        if before[name] != now[name]:
            advice = "" if name == "presharded" else "; that can change only between epochs"
            raise ValueError(
                f"state does not match: {name} was {before[name]} and is now {now[name]}{advice}"
            )


def _check_data(saved: Saved, setup: Setup) -> None:
    listings = setup.shared_listings
    now = {each.name: _sizes(each) for each in listings}
    resized = [
        f"shard {shard} ({size:,} bytes, now {now[each.name][shard]:,})"
        for each in saved.listings
        for shard, size in _sizes(each).items()
        if now.get(each.name, {}).get(shard, size) != size
    ]
    gone, new = _only_in(saved.listings, listings), _only_in(listings, saved.listings)
    kinds = {"gone": gone, "new": new, "changed": resized}
    changes = [f"{_summary(names)} {kind}" for kind, names in kinds.items() if names]
    if (saved.settings["by"] is None) != (setup.mix is None):
        changes.append("only one of them is a Mix")
    if changes:
        raise ValueError(f"state is for other data: {'; '.join(changes)}; {ACCEPT_CHANGES}")


def _check_presharded(saved: Saved, setup: Setup, is_same: bool) -> None:
    if not is_same:
        raise ValueError(
            f"a presharded stream saved in {saved.lanes} lanes cannot go on with other lanes, "
            "ranks or sources: only the source knows which samples each rank would get"
        )
    for source, digest in saved.progress.of(setup.lanes.own).totals[["source", "digest"]].tolist():
        if digest not in (0, setup.digests[source]):
            raise ValueError(
                "state is for other data: this rank's shards have changed, which a presharded "
                "stream allows only between epochs"
            )


def _carried_over(saved: Saved, setup: Setup) -> Progress:
    seed = saved.settings["seed"] if saved.settings["shuffle"] else None
    old = Dealer(saved.listings, range(saved.lanes), seed, saved.epoch)
    new = Dealer(setup.shared_listings, range(setup.lanes.total), seed, saved.epoch)
    progress = carry_over(saved.progress, old, new)
    if gone := _only_in(old.listings, new.listings):
        warnings.warn(
            f"{_summary(gone)} gone, so whatever was unserved of that is dropped, including "
            f"{len(saved.progress.held) - len(progress.held)} samples that had been read",
            stacklevel=5,
        )
    return progress


def _sizes(listing: Listing) -> dict[str, int]:
    return dict(zip(listing.shards, listing.sizes or (), strict=False))


def _only_in(these: Sequence[Listing], those: Sequence[Listing]) -> list[str]:
    """Return the sources, and the shards of shared sources, that `those` lack."""
    theirs, names = {each.name: set(each.shards) for each in those}, []
    for name, shards, _ in these:
        if name not in theirs:
            names.append(f"source {name!r} with its {len(shards)} shards")
        else:
            names += [f"shard {shard}" for shard in shards if shard not in theirs[name]]
    return names


def _summary(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"{', '.join(names[:3])}{more} {'is' if len(names) == 1 else 'are'}"
