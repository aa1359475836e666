"""A loader's sources by number, and their names in errors."""

import reprlib
from collections.abc import Mapping
from typing import Any

from omniloader.streaming.sources import Shards


class Catalog:
    def __init__(self, sources: Mapping[Any, Shards]) -> None:
        self.names, self.sources = tuple(sources), tuple(sources.values())
        self.where = Labels(sources)
        self.open_at_once = sum(min(each.interleave, len(each.shards)) for each in self.sources)


class Labels:
    """Describes a shard or a sample for an error. It holds only text, so it can be pickled."""

    def __init__(self, sources: Mapping[Any, Shards]) -> None:
        self._shards = [list(map(_label, source.shards)) for source in sources.values()]
        self._sources = [f" of source {name!r}" if len(sources) > 1 else "" for name in sources]

    def __call__(self, source: int, shard: int, position: int | None = None) -> str:
        place = f"shard {self._shards[source][shard]}{self._sources[source]}"
        return place if position is None else f"position {position} of {place}"


def failure(what: str, place: str, error: Exception) -> RuntimeError:
    return RuntimeError(f"{what} failed at {place}: {type(error).__name__}: {error}")


def _label(shard: Any) -> str:
    # A shard that is a list may hold the samples themselves, so shorten it.
    return reprlib.repr(shard) if isinstance(shard, list) else str(shard)[:500]
