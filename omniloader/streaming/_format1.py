"""Reading states of format 1, in which each rank was a lane and had a state of its own."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omniloader._core.seeding import epoch_seed, permutation
from omniloader.streaming._backlog import COUNTS, PART, PIECE, Backlog, held_of
from omniloader.streaming._changes import level_laps
from omniloader.streaming._dealing import Part
from omniloader.streaming._setup import Setup


def settings_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state's three groups of settings as one."""
    groups = json.loads(state["settings"])
    return {**groups["data"], **groups["order"], **groups["batching"]}


def shards_of(settings: Mapping[str, Any], setup: Setup) -> list[range]:
    """Return today's numbers of each source's shards in the state, or refuse other data."""
    found = []
    for saved, name, own, former in zip(
        settings["shards"], setup.names, setup.sources, setup.former, strict=False
    ):
        if saved == [str(name), own.digest]:
            found.append(range(len(own.shards)))
        elif former and saved == [str(name), former.digest]:
            found.append(range(len(own.shards), len(own.shards) + len(former.shards)))
    is_complete = len(found) == len(settings["shards"]) == len(setup.sources)
    if not is_complete or settings["endless"] != (setup.mix is not None):
        raise ValueError(
            f"state is for other data, {settings['shards']}, and is too old to name its shards; "
            "load it with the same shards in the same order, and save it again to change them"
        )
    return found


def renumbered(backlog: Backlog, shards: Sequence[range]) -> Backlog:
    """Return what `backlog_of` gave, with its shards under their numbers in `shards`."""
    firsts = np.array([each.start for each in shards])
    parts, held = backlog.parts.copy(), backlog.held.copy()
    for table in (parts, held):
        table["shard"] += firsts[table["source"]]
    return Backlog(backlog.tallies, parts, held)


def backlog_of(state: Mapping[str, Any], settings: Mapping[str, Any]) -> Backlog:
    """Return the backlog of the rank that saved `state`."""
    place, lane = state["place"], state["rank"]
    cursors, owed, tokens = place["progress"]
    tallies = Backlog.blank([lane], len(cursors)).tallies
    tallies["lap"], tallies["owed"] = [lap for lap, _, _ in cursors], owed
    tallies["read"][0] = tokens / state["num_replicas"]
    for name, column in zip(COUNTS[:3], np.transpose(place["counts"]), strict=True):
        tallies[name] = column

    # A span is a source, shard, position, the sample's length, a start and its own length.
    tables = place["due"][-1], place["surplus"][-1], place["waiting"]
    spans = [span for columns in tables for span in zip(*columns, strict=True)]
    parts, ranks = [], 1 if settings["presharded"] else state["num_replicas"]
    for source, (lap, unread, begun) in enumerate(cursors):
        for shard, some, start, stride in begun:
            spans += [(source, shard, *span) for span in some]
            if start is not None:
                parts.append(Part(lane, source, shard, start, stride))
        shards = int(settings["shards"][source][1].split()[0])
        order = _order(settings["seed"] if settings["shuffle"] else None, source, lap, shards)
        parts += [Part(lane, source, shard) for shard in order[unread::ranks]]

    pieces = np.zeros(len(spans), PIECE)
    pieces["lane"] = lane
    for row, (*sample, whole, start, length) in zip(pieces, spans, strict=True):
        row["source"], row["shard"], row["position"] = sample
        row["start"], row["tokens"] = start, np.sum(length)
        row["after"] = np.sum(whole) - start - np.sum(length)
    pieces.sort(order=["source", "shard", "position", "start"])
    return Backlog(tallies, np.array(parts, PART), held_of(pieces)[0])


def complete_laps(
    backlog: Backlog, setup: Setup, settings: Mapping[str, Any], ranks: int
) -> Backlog:
    """Deal the laps that only some ranks had begun as format 1 did, since later ones differ."""
    numbers = shards_of(settings, setup)

    def lap(source: int, number: int) -> list[Part]:
        shards = len(numbers[source])
        order = _order(setup.seed if setup.shuffle else None, source, number, shards)
        parts = []
        for turn in range(max(shards, ranks)):  # with too few shards, ranks took samples in turn
            start, at = divmod(turn, shards)
            stride = max(1, len(range(at, ranks, shards)))
            parts.append(
                Part((turn - number) % ranks, source, numbers[source][order[at]], start, stride)
            )
        return parts

    return level_laps(backlog, lap, () if setup.presharded else range(len(setup.sources)))


def _order(seed: int | None, source: int, lap: int, shards: int) -> Sequence[int]:
    if seed is None:
        return range(shards)
    return permutation(shards, epoch_seed(seed, lap, f"shards {source}")).tolist()
