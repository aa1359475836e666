"""A stream's state as plain data."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from omniloader._state import stream_old
from omniloader._state.format import Format
from omniloader._state.stream_old import Source
from omniloader._state.stream_tables import (
    CHECK,
    HELD,
    PART,
    TOTAL,
    Listing,
    Progress,
    Saved,
    pack,
    unpack,
)

_HEAD = {
    "epoch": (int,),
    "step": (int,),
    "finished": (bool,),
    "rank": (int,),
    "num_replicas": (int,),
}
_FORMAT = Format(
    "a stream loader", "omniloader_stream_format", 3, "place", _HEAD | {"settings": (str,)}
)


def write_state(saved: Saved) -> dict[str, Any]:
    place = {
        "lanes": saved.lanes,
        "within": saved.within,
        "redraw": saved.redraw,
        "sources": _text(zlib.compress(json.dumps(saved.listings).encode())),
        "progress": _text(pack(saved.progress)),
        "replay": saved.replay and [saved.replay[0], _text(pack(saved.replay[1]))],
    }
    head = {name: getattr(saved, name) for name in _HEAD}
    return _FORMAT.write(head | {"settings": json.dumps(saved.settings), "place": place})


def read_states(
    states: Sequence[Any], todays: Iterable[tuple[Any, Any, Listing]], rank: int
) -> tuple[list[Saved], list[Any]]:
    """Return states of any format by rank, and the shards of each source as they number them."""
    first, sources = _FORMAT.read(states[0]), list(map(Source._make, todays))
    if first["num_replicas"] == 1 and all(state == states[0] for state in states):
        states = states[:1]  # ranks that talk all save the same
    every = [_read(_FORMAT.read(state), sources, rank) for state in states]
    if first[_FORMAT.key] == 1:
        every = stream_old.in_one_cycle(every, sources)
    return sorted(every, key=lambda saved: saved.rank), [each.readable() for each in sources]


def _read(fields: Mapping[str, Any], sources: Sequence[Source], rank: int) -> Saved:
    version, place = fields[_FORMAT.key], fields["place"]

    def progress(text: str) -> Progress:
        if version == 2:
            return stream_old.progress_of_format_2(b64decode(text))
        return Progress(*unpack(b64decode(text), (TOTAL, PART, HELD, CHECK)))

    try:
        head = [*(fields[name] for name in _HEAD), json.loads(fields["settings"])]
        if version == 1:
            return stream_old.from_format_1(head, place, sources, rank)
        listings = [
            Listing(name, tuple(shards), sizes and tuple(sizes))
            for name, shards, sizes in json.loads(zlib.decompress(b64decode(place["sources"])))
        ]
        tables = progress(place["backlog" if version == 2 else "progress"])
        replay = place["replay"] and (place["replay"][0], progress(place["replay"][1]))
        rest = place["lanes"], listings, tables, place["within"], replay, place.get("redraw", False)
        saved = Saved._make([*head, *rest])
    except (json.JSONDecodeError, TypeError, LookupError, zlib.error) as error:
        raise ValueError(f"state is damaged: it cannot be read ({error!r})") from None
    return stream_old.with_todays_listings(saved, sources) if version == 2 else saved


def _text(data: bytes) -> str:
    return b64encode(data).decode()
