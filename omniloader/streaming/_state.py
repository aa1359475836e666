"""A place as plain data, and what a saved state means for the loader that loads it."""

import json
import warnings
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from omniloader._run.ranks import World
from omniloader._state.format import Format
from omniloader.streaming import _format1
from omniloader.streaming._backlog import Backlog, pack
from omniloader.streaming._changes import carry_over
from omniloader.streaming._dealing import Dealer, Listing
from omniloader.streaming._place import RoundStart, Start
from omniloader.streaming._setup import Lanes, Setup

_FORMAT = Format(
    "a stream loader",
    "omniloader_stream_format",
    2,
    "place",
    dict.fromkeys(("epoch", "step", "rank", "num_replicas"), (int,))
    | {"finished": (bool,), "settings": (str,)},
)


class _Saved(NamedTuple):
    """A state of either format, taken apart. The whole job's counts as that of rank 0 of 1."""

    rank: int
    ranks: int
    epoch: int
    step: int
    finished: bool
    settings: dict[str, Any]
    lanes: int
    listings: list[Listing] | None  # format 1 has only their checksums, in its settings
    backlog: Backlog
    within: Sequence[int] = (0, 0)  # the batches that each rank has served of a step, of how many
    replay: RoundStart | None = None


def save(start: Start, setup: Setup, lanes: Lanes, world: World) -> dict[str, Any]:
    if start.released:
        return dict(start.released)
    step, within = divmod(start.position, len(lanes.own))
    is_whole = len(start.backlog.lanes) == lanes.total
    replay = start.replay
    place = {
        "lanes": lanes.total,
        "within": [within, within and len(lanes.own)],
        "sources": _text(zlib.compress(json.dumps(_listings(setup, lanes.total)).encode())),
        "backlog": _text(pack(start.backlog)),
        "replay": replay and [replay.step, _text(pack(replay.backlog))],
    }
    return _FORMAT.write(
        {
            "epoch": start.epoch,
            "step": step,
            "finished": start.finished,
            "rank": 0 if is_whole else world.rank,
            "num_replicas": 1 if is_whole else world.num_replicas,
            "settings": json.dumps(_settings(setup, world)),
            "place": place,
        }
    )


def restore(state: Any, setup: Setup, lanes: Lanes, world: World, data_changed: bool) -> Start:
    """Return the place that a state, or a list of every rank's, means for this rank."""
    is_list = isinstance(state, list | tuple)
    saved = _merged(state, setup, lanes, world) if is_list else _read(state)
    settings, width = json.loads(json.dumps(_settings(setup, world))), len(lanes.own)
    finished = saved.finished and not _goes_further(saved.settings, setup)
    is_idle = finished or saved.backlog.tallies["lap"].max() < 0  # between two epochs
    _check_settings(saved.settings, settings, finished)

    listings = _listings(setup, lanes.total)
    if saved.listings is None:
        shards = _format1.shards_of(saved.settings, setup)
        saved = saved._replace(backlog=_format1.renumbered(saved.backlog, shards))
    elif not data_changed:
        _check_data(saved, listings, setup)
    is_same = saved.lanes == lanes.total and saved.listings in (None, listings)
    if setup.presharded and not is_idle:
        _check_presharded(saved, setup, lanes, is_same)

    backlog, known = saved.backlog, saved.backlog.lanes
    if len(known) < saved.lanes and not (is_same and known == list(lanes.own)):
        if not is_idle:
            raise ValueError(
                f"state is that of rank {saved.rank} of {saved.ranks} alone, and this is rank "
                f"{world.rank} of {world.num_replicas}; load this rank's own with the same lanes "
                "and data, or pass a list of every rank's state"
            )
        others = sorted(set(range(saved.lanes)) - set(known))
        blank = Backlog.blank(others, len(backlog.tallies) // len(known))
        backlog = Backlog.joined([backlog, blank])
    is_whole = len(backlog.lanes) == saved.lanes
    has_old_laps = saved.listings is None and setup.mix is not None
    if has_old_laps and is_whole:
        backlog = _format1.complete_laps(backlog, setup, saved.settings, saved.lanes)
    if not is_same:
        backlog = _carried_over(saved._replace(backlog=backlog), listings, setup, lanes)

    served, of = saved.within
    can_replay = is_same and known == list(lanes.party) and saved.settings == settings
    if saved.replay and can_replay and of in (0, width):
        return Start(saved.epoch, saved.step * width + served, False, backlog, saved.replay)
    released = dict(state) if has_old_laps and not (is_whole or is_list) else None
    return Start(
        saved.epoch, (saved.step + (served > 0)) * width, finished, backlog, None, released
    )


def _read(state: Any) -> _Saved:
    fields = _FORMAT.read(state)
    head = fields["rank"], fields["num_replicas"], fields["epoch"], fields["step"]
    saved = partial(_Saved, *head, fields["finished"])
    place = fields["place"]
    try:
        if fields[_FORMAT.key] == 1:
            settings = _format1.settings_of(fields)
            backlog = _format1.backlog_of(fields, settings)
            return saved(settings, fields["num_replicas"], None, backlog)
        listings = [
            Listing(name, tuple(shards), sizes and tuple(sizes))
            for name, shards, sizes in json.loads(zlib.decompress(b64decode(place["sources"])))
        ]
        replay = place["replay"] and RoundStart(place["replay"][0], _backlog(place["replay"][1]))
        rest = listings, _backlog(place["backlog"]), place["within"], replay
        return saved(json.loads(fields["settings"]), place["lanes"], *rest)
    except (ValueError, TypeError, LookupError, zlib.error) as error:
        raise ValueError(f"state is damaged: it cannot be read ({error!r})") from None


def _merged(states: Sequence[Any], setup: Setup, lanes: Lanes, world: World) -> _Saved:
    """Return the states of all ranks as one. Where the ranks talked, they are all the same."""
    is_uniform = states and all(state == states[0] for state in states)
    if is_uniform and (first := _read(states[0])).ranks == 1:
        return first
    every = sorted(map(_read, states), key=lambda saved: saved.rank)
    is_uneven = every and every[0].settings["tail"] == "uneven"
    for name in ("epoch",) if is_uneven else ("epoch", "step"):
        if len(set(values := [getattr(saved, name) for saved in every])) > 1:
            raise ValueError(
                f"the states are from different {name}s, {values}; save every rank's at one step"
            )
    found = [(saved.rank, saved.ranks) for saved in every]
    if not every or found != [(rank, len(every)) for rank in range(len(every))]:
        has = ", ".join(f"rank {rank} of {size}" for rank, size in found) or "nothing"
        raise ValueError(f"the list must hold every rank's state once, but it has {has}")

    own = every[world.rank if len(every) == world.num_replicas else 0]
    finished = all(saved.finished for saved in every)
    if any(saved.listings != own.listings for saved in every):
        raise ValueError("the states are of different data; pass those of one checkpoint")
    is_own_enough = own.backlog.lanes == list(lanes.party) and own.lanes == lanes.total
    if is_own_enough and own.listings == _listings(setup, lanes.total):
        # A rank that had finished stays in the epoch that the others are still in.
        return own._replace(finished=finished)
    backlog = Backlog.joined(saved.backlog for saved in every)
    step = max(saved.step + (saved.within[0] > 0) for saved in every)
    return _Saved(0, 1, own.epoch, step, finished, own.settings, own.lanes, own.listings, backlog)


def _goes_further(settings: Mapping[str, Any], setup: Setup) -> bool:
    """Return whether a mix that had ended now has more tokens to serve."""
    before = settings.get("total_tokens")
    now = setup.mix and setup.mix.total_tokens
    return setup.endless or bool(before and now and now > before)


def _check_settings(before: Mapping[str, Any], now: Mapping[str, Any], finished: bool) -> None:
    for name in ("presharded",) if finished else ("presharded", "seed", "shuffle"):
        if before[name] != now[name]:
            advice = "" if name == "presharded" else "; that can change only between epochs"
            raise ValueError(
                f"state does not match: {name} was {before[name]} and is now {now[name]}{advice}"
            )


def _check_data(saved: _Saved, listings: Sequence[Listing], setup: Setup) -> None:
    assert saved.listings is not None
    changes = [
        f"{_summary(names)} {what}"
        for what, names in (
            ("gone", _only_in(saved.listings, listings)),
            ("new", _only_in(listings, saved.listings)),
        )
        if names
    ]
    if (saved.settings["by"] is None) != (setup.mix is None):
        changes.append("only one of them is a Mix")
    if changes:
        raise ValueError(
            f"state is for other data: {'; '.join(changes)}. To go on with the data as it is now, "
            "pass data_changed=True"
        )


def _check_presharded(saved: _Saved, setup: Setup, lanes: Lanes, is_same: bool) -> None:
    if not is_same or saved.settings.get("ranks", saved.lanes) != lanes.total // len(lanes.own):
        raise ValueError(
            f"a presharded stream saved in {saved.lanes} lanes cannot go on with other lanes, "
            "ranks or sources: only the source knows which samples each rank would get"
        )
    tallies = saved.backlog.of(lanes.own).tallies
    for source, digest in tallies[["source", "digest"]].tolist():
        if digest not in (0, setup.digests[source]):
            raise ValueError(
                "state is for other data: this rank's shards have changed, which a presharded "
                "stream allows only between epochs"
            )


def _carried_over(saved: _Saved, listings: list[Listing], setup: Setup, lanes: Lanes) -> Backlog:
    before = saved.listings or listings
    seed = saved.settings["seed"] if saved.settings["shuffle"] else None
    old = Dealer(before, range(saved.lanes), seed, saved.epoch)
    new = Dealer(listings, range(lanes.total), seed, saved.epoch)
    backlog, lost = carry_over(saved.backlog, old, new)
    if gone := _only_in(before, listings):
        warnings.warn(
            f"{_summary(gone)} gone, so whatever was unserved of that is dropped, including {lost} "
            "samples that had been read",
            stacklevel=5,
        )
    return backlog


def _settings(setup: Setup, world: World) -> dict[str, Any]:
    return setup.settings() | (
        {"ranks": world.num_replicas, "interleave": None} if setup.presharded else {}
    )


def _listings(setup: Setup, lanes: int) -> list[Listing]:
    """Return what a state says of the sources. Presharded shards differ from rank to rank."""
    listings = setup.listings(lanes)
    return [Listing(each.name, (), None) for each in listings] if setup.presharded else listings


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


def _text(data: bytes) -> str:
    return b64encode(data).decode()


def _backlog(text: str) -> Backlog:
    return Backlog.unpacked(b64decode(text))
