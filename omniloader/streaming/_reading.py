"""Reading and measuring the samples of a part: the work that reader processes can take over."""

import os
import reprlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import field_sum
from omniloader.streaming._catalog import Catalog, failure
from omniloader.streaming._dealing import Part, Span
from omniloader.streaming._tables import UNEQUAL_FIELDS, Pieces

Key: TypeAlias = str | int | Callable[[Any], Any]

_END = object()
_CHANGED = (
    "read must yield the same samples each time, and with seek=True must skip the first `start`; "
    "if the shard has changed, restore it or start a new epoch"
)


@dataclass(frozen=True)
class Reading:
    """How parts are read: in chunks of `chunk_size` samples, each with its length and its key."""

    catalog: Catalog
    length: Key
    group_by: Key | None
    chunk_size: int

    def chunks(self, source: int, part: Part) -> Iterator[Pieces]:
        """Yield the part's pieces. Each still holds its whole sample."""
        shard, spans, start, stride = part
        samples = self._samples(source, shard, spans[0][0] if spans else start or 0)
        yield from self._chunks_of_spans(source, shard, spans, samples)
        if start is None:
            return
        turns = islice(samples, start - spans[-1][0] - 1 if spans else 0, None, stride)
        while found := list(islice(turns, self.chunk_size)):
            yield self._measured(source, shard, start + stride * np.arange(len(found)), found)
            start += stride * len(found)

    def _chunks_of_spans(
        self, source: int, shard: int, spans: Sequence[Span], samples: Iterator[Any]
    ) -> Iterator[Pieces]:
        """Yield the spans' pieces, from `samples` that begin with the first span's."""
        last = None
        for at in range(0, len(spans), self.chunk_size):
            positions, wholes, starts, lengths = zip(*spans[at : at + self.chunk_size], strict=True)
            found = []
            for position in positions:
                if position != last:  # else it is another piece of the same sample
                    gap = 0 if last is None else position - last - 1
                    sample, last = next(islice(samples, gap, None), _END), position
                if sample is _END:
                    place = self.catalog.where(source, shard, position)
                    raise ValueError(f"there is no longer a sample at {place}; {_CHANGED}")
                found.append(sample)
            chunk = self._measured(source, shard, np.array(positions), found)
            for (_, _, position, now, _, _), before in zip(chunk.rows(), wholes, strict=True):
                if now != before:
                    place = self.catalog.where(source, shard, position)
                    raise ValueError(f"{place} had length {before} and now has {now}; {_CHANGED}")
            chunk.names["start"], chunk.names["length"] = starts, lengths
            yield chunk

    def _samples(self, source: int, shard: int, first: int) -> Iterator[Any]:
        """Yield a shard's samples from position `first` on."""
        shards = self.catalog.sources[source]
        name, position = shards.shards[shard], first if shards.seek else 0
        try:
            for sample in shards.read(name, first) if shards.seek else shards.read(name):
                if position >= first:
                    yield sample
                position += 1
        except Exception as error:
            raise failure("read", self.catalog.where(source, shard, position), error) from error

    def _measured(self, source: int, shard: int, positions: Array, samples: list[Any]) -> Pieces:
        def each(what: str, function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
            results = []
            try:
                for value in values:
                    results.append(function(value))
            except Exception as error:
                place = self.catalog.where(source, shard, positions[len(results)])
                raise failure(what, place, error) from error
            return results

        if self.length is len and isinstance(samples[0], Mapping):
            raise ValueError(
                "length=len would count each sample's keys; give the key to measure instead, one "
                f"of {list(samples[0])}"
            )
        values = each("length", _getter(self.length), samples)
        if not set(map(type, values)) <= {int, float}:
            values = each("length", _fields if callable(self.length) else _size, values)
        try:
            lengths = np.array(values, float)
        except ValueError:
            raise ValueError(UNEQUAL_FIELDS) from None
        for at in np.flatnonzero(field_sum(~np.isfinite(lengths) | (lengths < 0))):
            raise ValueError(
                f"{self.catalog.where(source, shard, positions[at])} has length {values[at]}, "
                "but a length must be finite and not negative"
            )
        chunk = Pieces.named(source, shard, positions, lengths, 0, lengths)
        chunk.samples[:] = np.fromiter(samples, object, len(samples))
        if self.group_by is not None:
            keys = each("group_by", _hashable, each("group_by", _getter(self.group_by), samples))
            chunk.keys[:] = np.fromiter(keys, object, len(keys))
        return chunk


def _getter(key: Key) -> Callable[[Any], Any]:
    return key if callable(key) else partial(_look_up, key)


def _look_up(key: str | int, sample: Any) -> Any:
    try:
        return sample[key]
    except (LookupError, TypeError):
        if isinstance(sample, Mapping):
            raise ValueError(f"the sample has no key {key!r}; it has keys {list(sample)}") from None
        hint = "; to read files, pass Shards(paths, read)" * isinstance(sample, str | os.PathLike)
        raise ValueError(f"the sample {reprlib.repr(sample)} has no key {key!r}{hint}") from None


def _size(value: Any) -> float:
    """Return the length that a key names: that of a sequence, or a number."""
    return len(value) if type(value) is list or _is_sequence(value) else _number(value)


def _fields(value: Any) -> float | list[float]:
    """Return the length that a function gave: a number, or one for each field."""
    if not _is_sequence(value) or isinstance(value, str | bytes):
        return _number(value)
    fields = list(map(_number, value))
    return fields if len(fields) > 1 else fields[0]


def _is_sequence(value: Any) -> bool:
    has_items = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return has_items and not isinstance(value, Mapping)


def _number(value: Any) -> float:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, int | float):
        raise TypeError(f"a length must be a number, got {reprlib.repr(value)}")
    return value


def _hashable(key: Any) -> Hashable:
    key = key.item() if hasattr(key, "item") else key  # a tensor hashes by its address
    hash(key)
    return key
