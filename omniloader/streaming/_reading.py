"""Reading and measuring the samples of a part: the work that reader processes can take over."""

import math
import reprlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from omniloader.streaming._dealing import Length, Part, Span
from omniloader.streaming.sources import Shards

Key: TypeAlias = str | int | Callable[[Any], Any]
Chunk: TypeAlias = list[tuple[Span, Any]]  # the spans that are wanted, each with its whole sample

_CHANGED = "a shard must yield the same samples each time, so restore it or start a new epoch"


class Labels:
    """Names shards and samples for errors. It holds only text, so any process can be sent it."""

    def __init__(self, sources: Mapping[Any, Shards]) -> None:
        self._shards = [list(map(_label, source.shards)) for source in sources.values()]
        self._sources = [f" of source {name!r}" if len(sources) > 1 else "" for name in sources]

    def __call__(self, source: int, shard: int, position: int | None = None) -> str:
        place = f"shard {self._shards[source][shard]}{self._sources[source]}"
        return place if position is None else f"position {position} of {place}"


def _label(shard: Any) -> str:
    # A list may be the samples themselves.
    return reprlib.repr(shard) if isinstance(shard, list) else str(shard)[:500]


class Catalog:
    """A loader's sources, by number."""

    def __init__(self, sources: Mapping[Any, Shards]) -> None:
        self.names, self.sources = tuple(sources), tuple(sources.values())
        self.where = Labels(sources)


@dataclass(frozen=True)
class Reading:
    """How parts are read: in chunks of `chunk_size` samples, each measured by `length`."""

    catalog: Catalog
    length: Key
    chunk_size: int

    def chunks(self, source: int, part: Part) -> Iterator[Chunk]:
        wanted = self._wanted(source, part)
        while chunk := list(islice(wanted, self.chunk_size)):
            yield chunk

    def _wanted(self, source: int, part: Part) -> Iterator[tuple[Span, Any]]:
        spans, turn = deque(part.spans), part.start
        for position, sample in self._samples(source, part):
            if position == turn or (spans and position == spans[0][0]):
                try:
                    length = measure(self.length, sample)
                except Exception as error:
                    place = self.catalog.where(source, part.shard, position)
                    raise failure("length", place, error) from error
                while spans and position == spans[0][0]:
                    if length != spans[0][1]:
                        raise ValueError(
                            f"{self.catalog.where(source, part.shard, position)} had length "
                            f"{spans[0][1]} and now has {length}; {_CHANGED}"
                        )
                    yield spans.popleft(), sample
                if position == turn:
                    turn += part.stride
                    yield (position, length, 0, length), sample
                elif turn is None and not spans:
                    return
        if spans:
            place = self.catalog.where(source, part.shard, spans[0][0])
            raise ValueError(f"there is no longer a sample at {place}; {_CHANGED}")

    def _samples(self, source: int, part: Part) -> Iterator[tuple[int, Any]]:
        shards = self.catalog.sources[source]
        shard = shards.shards[part.shard]
        first = part.spans[0][0] if part.spans else part.start or 0
        position = first if shards.seek else 0
        try:
            for sample in shards.read(shard, first) if shards.seek else shards.read(shard):
                yield position, sample
                position += 1
        except Exception as error:
            place = self.catalog.where(source, part.shard, position)
            raise failure("read", place, error) from error


def failure(what: str, place: str, error: Exception) -> RuntimeError:
    return RuntimeError(f"{what} failed at {place}: {type(error).__name__}: {error}")


def look_up(key: Key, sample: Any) -> Any:
    if callable(key):
        return key(sample)
    try:
        return sample[key]
    except (LookupError, TypeError):
        has = f"keys {list(sample)}" if isinstance(sample, Mapping) else reprlib.repr(sample)
        raise ValueError(f"the sample has no key {key!r}; it has {has}") from None


def measure(key: Key, sample: Any) -> Length:
    """Return a sample's length. A key names a sequence or a number, a function gives numbers."""
    value = look_up(key, sample)
    if not callable(key):
        return len(value) if type(value) is list or _is_sequence(value) else _number(value)
    if type(value) is int or not _is_sequence(value) or isinstance(value, str | bytes):
        return _number(value)
    fields = tuple(map(_number, value))
    return fields if len(fields) > 1 else fields[0]


def _is_sequence(value: Any) -> bool:
    has_items = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return has_items and not isinstance(value, Mapping)


def _number(value: Any) -> float:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, int | float):
        raise TypeError(f"a length must be a number, got {reprlib.repr(value)}")
    if not 0 <= value < math.inf:
        raise ValueError(f"a length must be finite and not negative, got {value}")
    return value
