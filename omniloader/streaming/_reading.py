"""Reading and measuring the samples of a part: the work that reader processes can take over."""

import os
import reprlib
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, repeat
from typing import Any, TypeAlias

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import field_sum
from omniloader._samples import default_key, look_up, plain_key, size_of
from omniloader._tensors import has_axis
from omniloader.streaming._dealing import Part
from omniloader.streaming._setup import Setup

# A sample as it was read. It is a plain tuple, since anything else takes longer to make than
# reading does: source, shard, position, length, kept, `group_by` key, sample. In a `Mix`, `kept` is
# the number of its tokens that will be served. It is `None` for a sample that will not be.
Record: TypeAlias = tuple[Any, ...]
POSITION, LENGTH, KEPT, SAMPLE = 2, 3, 4, 6

CHANGED = (
    "read must yield the same samples each time; restore the shard, or take it out of the source "
    "and load the state with data_changed=True"
)


class Reading:
    """Reads parts in chunks of records."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        # Each open part is read up to two chunks ahead. Keep all that to a quarter of a window,
        # unless so many parts are open that the chunks' overhead would show.
        self._size = max(1, min(512, setup.window // (8 * min(sum(setup.widths), 64))))
        self._default_keys: dict[int, Any] = {}
        self._can_seek: set[int] = set()

    def chunks(self, part: Part, again: Sequence[int] = ()) -> Iterator[list[Record]]:
        """Yield the samples at the positions `again`, which precede the part, and then the part's.

        A chunk may be empty, so that the caller sees progress while samples are passed over.
        """
        shards, anchor = self.setup.sources[part.source], part.start - part.stride
        needed = sorted({*again, anchor}) if part.anchor >= 0 else again
        at = min([*needed[:1], part.start]) if shards.seek else 0
        if at and part.source not in self._can_seek:
            self._check_seek(part, at)
        is_needed = set(needed).__contains__
        is_whole = not (needed or part.is_shared)
        samples = self.setup.samples(
            part.source, part.shard, at, None if is_whole else lambda n: part.has(n) or is_needed(n)
        )
        while at < part.start or part.low < part.high:
            size = min(self._size, part.start - at) if at < part.start else self._size
            block: list[Any] = []
            with self._naming("read", part, range(at, at + size + 1), block):
                block.extend(islice(samples, size))
            if not block:
                break
            first, at = at, at + len(block)
            positions: Sequence[int] = range(first, at)
            if first < part.start:
                positions = needed[bisect_left(needed, first) : bisect_left(needed, at)]
            elif part.is_shared:
                positions = (first + np.flatnonzero(part.has(np.arange(first, at)))).tolist()
            if len(positions) < len(block):
                block = [block[position - first] for position in positions]
            records = self._records(part, positions, block)
            if part.anchor >= 0 and first <= anchor < at:
                self._check_anchor(part, records[-1] if anchor in again else records.pop())
            yield records
        if needed and at <= needed[-1]:
            place = self.setup.where(part.source, part.shard, needed[-1])
            raise ValueError(f"there is no longer a sample at {place}; {CHANGED}")

    def _check_seek(self, part: Part, start: int) -> None:
        """Refuse a `read` that ignores `start`. Equal lengths would hide that from other checks."""

        def shown(start: int, passed_over: int = 0) -> str:
            samples = self.setup.samples(part.source, part.shard, start)
            with self._naming("read", part, [start + passed_over], []):
                return repr(next(islice(samples, passed_over, None), None))

        if (sought := shown(start)) != shown(0):
            self._can_seek.add(part.source)
        elif sought != shown(0, start):
            raise ValueError(
                f"read ignored start={start} for {self.setup.where(part.source, part.shard)}; with "
                "seek=True, read(shard, start) must leave out the first `start` samples"
            )

    def _check_anchor(self, part: Part, record: Record) -> None:
        if (now := tokens_of(record)) != part.anchor:
            place = self.setup.where(*record[:LENGTH])
            raise ValueError(f"{place} had length {part.anchor:g} and now has {now:g}; {CHANGED}")

    def _records(self, part: Part, positions: Sequence[int], samples: list[Any]) -> list[Record]:
        name = part.source, part.shard
        if type(None) in set(map(type, samples)):
            found = {
                at: each for at, each in zip(positions, samples, strict=True) if each is not None
            }
            sound = iter(self._records(part, list(found), list(found.values())))
            return [next(sound) if at in found else (*name, at, *[None] * 4) for at in positions]
        if not samples:
            return []

        def each(what: str, function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
            results: list[Any] = []
            with self._naming(what, part, positions, results):
                results.extend(map(function, values))
            return results

        setup, key = self.setup, self.setup.length
        if key is len and isinstance(samples[0], Mapping):
            raise ValueError(
                "length=len would count each sample's keys; give the key to measure instead, one "
                f"of {list(samples[0])}"
            )
        if isinstance(samples[0], str | os.PathLike) and isinstance(key, str):
            raise ValueError(
                f"{setup.where(*name, positions[0])} is {reprlib.repr(samples[0])}, which has no "
                f"key {key!r}; to read files, pass Shards(paths)"
            )
        if key is None:
            if part.source not in self._default_keys:
                (self._default_keys[part.source],) = each("length", default_key, samples[:1])
            key = self._default_keys[part.source]
        values = each("length", partial(look_up, key), samples)
        kinds = set(map(type, values))
        if not callable(key) and kinds <= {list, np.ndarray} and has_axis(values[0]):
            lengths = each("length", len, values)
        else:
            measure = _fields if callable(key) else size_of
            lengths = values if kinds <= {int, float} else each("length", measure, values)
            array = as_array(lengths)
            for at in np.flatnonzero(field_sum(~np.isfinite(array) | (array < 0))).tolist():
                raise ValueError(
                    f"{setup.where(*name, positions[at])} has length {lengths[at]}, but a length "
                    "must be finite and not negative"
                )
        keys: Any = repeat(None)
        if setup.group_by is not None:
            keys = each("group_by", lambda one: _hashable(look_up(setup.group_by, one)), samples)
        kept = self._kept(lengths) if setup.mix else repeat(None)
        return list(zip(*map(repeat, name), positions, lengths, kept, keys, samples, strict=False))

    def _kept(self, lengths: list[Any]) -> list[Any]:
        limits = self.setup.limits
        tokens = list(map(sum, lengths)) if type(lengths[0]) is tuple else lengths
        if limits.oversize == "skip":
            skipped = limits.too_long(limits.room(as_array(lengths))).tolist()
            return [None if skip else n for skip, n in zip(skipped, tokens, strict=True)]
        if limits.oversize == "truncate":
            return np.minimum(tokens, self.setup.longest or 0).tolist()
        return tokens

    @contextmanager
    def _naming(
        self, what: str, part: Part, positions: Sequence[int], done: list[Any]
    ) -> Iterator[None]:
        """Add to an error the place of the first sample that is not `done`."""
        try:
            yield
        except Exception as error:
            place = self.setup.where(part.source, part.shard, positions[len(done)])
            cause = f"{type(error).__name__}: {error}"
            raise RuntimeError(f"{what} failed at {place}: {cause}") from error


def tokens_of(record: Record) -> float:
    """Return a record's length, summed over its fields, or -1 if the sample is `None`."""
    length = record[LENGTH]
    return -1 if length is None else sum(length) if type(length) is tuple else length


def as_array(lengths: Sequence[Any]) -> Array:
    try:
        return np.array(lengths, float)
    except ValueError:
        raise unequal_fields() from None


def unequal_fields() -> ValueError:
    return ValueError(
        "length must give as many numbers for every sample, one for each field; "
        "to measure a sequence, return its len()"
    )


def _fields(value: Any) -> float | tuple[float, ...]:
    """Return the length that a function gave: a number, or one for each field."""
    has_fields = has_axis(value) or isinstance(value, tuple)
    fields = tuple(map(plain_key, value if has_fields else [value]))
    if not all(isinstance(field, int | float) for field in fields):
        raise TypeError(f"a length must be a number, got {reprlib.repr(value)}")
    return fields if len(fields) > 1 else fields[0]


def _hashable(key: Any) -> Hashable:
    key = tuple(map(_hashable, key)) if isinstance(key, tuple) else plain_key(key)
    if key != key:
        raise ValueError("the key is NaN, which equals no other; give missing keys a value")
    hash(key)
    return key
