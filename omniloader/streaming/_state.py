"""Saving a place as plain data, and checking a state before it is loaded."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any, TypeAlias

import numpy as np

from omniloader._core.plan import offsets_of
from omniloader.streaming._dealing import Cursor, Part
from omniloader.streaming._place import Due, Place, Progress, redealt
from omniloader.streaming._setup import Setup
from omniloader.streaming._tables import Batches, Pieces

State: TypeAlias = Mapping[str, Any]

FORMAT = 1
_VERSION = "omniloader_stream_format"
_TYPES = {
    "epoch": int,
    "step": int,
    "finished": bool,
    "rank": int,
    "num_replicas": int,
    "settings": str,
    "place": str,
}
_SHOWN = ("epoch", "step", "finished")  # the rest of a place is one JSON string
_ALL_STATES = "pass a list of every rank's state"


def saved(place: Place, setup: Setup) -> dict[str, Any]:
    steps, ranks, due = place.due
    fields = place._asdict() | {
        "counts": place.counts.tolist(),
        "due": [steps.tolist(), ranks.tolist(), due.sizes.tolist(), due.pieces.columns()],
        "surplus": [place.surplus.sizes.tolist(), place.surplus.pieces.columns()],
        "waiting": place.waiting.columns(),
        "prices": _prices(place, setup),
    }
    return {
        _VERSION: FORMAT,
        **{name: fields.pop(name) for name in _SHOWN},
        "rank": setup.rank,
        "num_replicas": setup.num_replicas,
        "settings": json.dumps(setup.settings()),
        "place": json.dumps(fields, separators=(",", ":")),
    }


def restored(states: State | Sequence[State], setup: Setup) -> Place:
    """Return this rank's place, from its own state or from a list of every rank's."""
    if isinstance(states, list | tuple):
        return _from_all([_checked(state) for state in states], setup)
    return _from_own(_checked(states), setup)


def _from_own(state: State, setup: Setup) -> Place:
    if (state["rank"], state["num_replicas"]) != (setup.rank, setup.num_replicas):
        raise ValueError(
            f"state is that of rank {state['rank']} of {state['num_replicas']}, but this is rank "
            f"{setup.rank} of {setup.num_replicas}; load this rank's own, or {_ALL_STATES}"
        )
    _check_same_data(state, setup)
    if state["finished"]:
        return _place(state)
    _check_same_order(state, setup)
    if changes := _changes(state, setup, "batching") or _price_change(state, setup):
        raise ValueError(f"state does not match: {changes}; to resume anyway, {_ALL_STATES}")
    return _place(state)


def _from_all(states: list[State], setup: Setup) -> Place:
    states = sorted(states, key=lambda state: state["rank"])
    found = [(state["rank"], state["num_replicas"]) for state in states]
    if not states or found != [(rank, len(states)) for rank in range(len(states))]:
        has = ", ".join(f"rank {rank} of {size}" for rank, size in found) or "nothing"
        raise ValueError(f"the list must hold every rank's state once, but it has {has}")
    has_same_ranks = len(states) == setup.num_replicas
    if setup.presharded and not has_same_ranks:
        raise ValueError(
            f"a presharded stream saved on {len(states)} ranks cannot go on with "
            f"{setup.num_replicas}: only the source knows which samples each rank would get"
        )
    comparable = [states[setup.rank]] if setup.presharded else states
    for state in comparable:
        _check_same_data(state, setup)
    is_uneven = _settings(states[0])["batching"]["tail"] == "uneven"
    for name in ("epoch",) if is_uneven else ("epoch", "step"):
        if len({state[name] for state in states}) > 1:
            raise ValueError(
                f"the states are from different {name}s, {[state[name] for state in states]}; "
                "save every rank's at the same step"
            )

    if all(state["finished"] for state in states):
        place = redealt(list(map(_place, states)), setup)
        return place._replace(last=True, finished=True)
    for state in comparable:
        _check_same_order(state, setup)
    # Every rank must take the same branch here, so the test does not depend on this rank's state.
    is_uniform = all(
        _settings(each)["batching"] == _settings(states[0])["batching"] for each in states
    )
    if has_same_ranks and is_uniform and not _changes(states[0], setup, "batching"):
        largest = max(states, key=lambda state: len(state["place"]))
        if not _price_change(largest, setup):
            # A rank that had finished stays in the epoch that the others are still in.
            return _place(states[setup.rank])._replace(finished=False)
    return redealt(list(map(_place, states)), setup)


def _checked(state: Any) -> State:
    if not isinstance(state, Mapping) or _VERSION not in state:
        found = f"keys {list(state)}" if isinstance(state, Mapping) else reprlib.repr(state)
        raise ValueError(
            f"state has no {_VERSION!r} (got {found}); "
            "pass what a StreamLoader's state_dict() returned"
        )
    if state[_VERSION] != FORMAT:
        raise ValueError(
            f"state has format version {state[_VERSION]!r}, but this release reads version "
            f"{FORMAT}; upgrade omniloader"
        )
    for name, kind in _TYPES.items():
        if type(state.get(name)) is not kind:
            raise ValueError(f"state is damaged: {name} is {reprlib.repr(state.get(name))}")
    return state


def _check_same_data(state: State, setup: Setup) -> None:
    if changes := _changes(state, setup, "data"):
        raise ValueError(f"state is for other data: {changes}; give the same shards, in order")


def _check_same_order(state: State, setup: Setup) -> None:
    if changes := _changes(state, setup, "order"):
        raise ValueError(f"state does not match: {changes}; that can change only between epochs")


def _changes(state: State, setup: Setup, group: str) -> str:
    theirs, ours = _settings(state)[group], json.loads(json.dumps(setup.settings()[group]))
    return "; ".join(
        f"{name} was {value!r} and is now {ours.get(name)!r}"
        for name, value in theirs.items()
        if ours.get(name) != value
    )


def _prices(place: Place, setup: Setup) -> list[float]:
    """Return the total padded length and the total cost of the unserved samples.

    A state cannot hold a regime or a cost function, so these sums show whether one has changed.
    """
    if not (held := place.held()):
        return [0, 0]
    room = setup.limits.room(held.lengths)
    return [
        float(np.sum(each, dtype=float)) for each in (room, setup.limits.pricing.of_samples(room))
    ]


def _price_change(state: State, setup: Setup) -> str:
    now, before = _prices(_place(state), setup), json.loads(state["place"]).get("prices", [0, 0])
    return "" if np.allclose(now, before) else "the policy's regime or cost has changed"


def _settings(state: State) -> Any:
    try:
        settings = json.loads(state["settings"])
        return {group: dict(settings[group]) for group in ("data", "order", "batching")}
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"state is damaged: its settings cannot be read ({error!r})") from None


def _place(state: State) -> Place:
    try:
        fields = json.loads(state["place"]) | {name: state[name] for name in _SHOWN}
        cursors, owed, tokens = _tuples(fields["progress"])
        cursors = [Cursor(lap, at, tuple(starmap(Part, parts))) for lap, at, parts in cursors]
        steps, ranks, *due = fields["due"]
        fields |= {
            "progress": Progress(tuple(cursors), owed, tokens),
            "counts": np.array(fields["counts"], float),
            "due": Due(np.array(steps, np.int64), np.array(ranks, np.int64), _batches(*due)),
            "surplus": _batches(*fields["surplus"]),
            "waiting": Pieces.named(*fields["waiting"]),
        }
        return Place(*(fields[name] for name in Place._fields))
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"state is damaged: its place cannot be read ({error!r})") from None


def _batches(sizes: list[int], columns: list[Any]) -> Batches:
    return Batches(Pieces.named(*columns), offsets_of(sizes))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
