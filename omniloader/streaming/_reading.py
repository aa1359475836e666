"""Reading and measuring the samples of a part: the work that reader processes can take over."""

import os
import reprlib
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import field_sum
from omniloader._samples import default_key, look_up, plain_key
from omniloader.data.lengths import length_of
from omniloader.streaming._dealing import Part
from omniloader.streaming._setup import Setup

UNEQUAL_FIELDS = "length must give as many numbers for every sample, one for each field"


class Chunk(NamedTuple):
    """Samples as they were read, in columns. An object for each would take longer than reading."""

    sources: list[int]
    shards: list[int]
    positions: list[int]
    lengths: list[Any]  # a number, a tuple with one for each field, or `None` if it is unreadable
    tokens: list[Any]  # in a `Mix`, how many will be served, or `None` if the sample will not be
    keys: list[Any]
    samples: list[Any]

    @staticmethod
    def empty() -> "Chunk":
        return Chunk._make([] for _ in Chunk._fields)

    def extend(self, other: "Chunk") -> None:
        for column, more in zip(self, other, strict=True):
            column.extend(more)

    def pop(self, count: int) -> "Chunk":
        """Remove and return the first `count` samples."""
        first = Chunk._make(column[:count] for column in self)
        for column in self:
            del column[:count]
        return first

    def take(self, which: Sequence[int]) -> "Chunk":
        return Chunk._make([column[at] for at in which] for column in self)


class Reading:
    """Reads parts in chunks."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        # Each open part is read up to two chunks ahead. Keep all that to a quarter of a window,
        # unless so many parts are open that the chunks' overhead would show.
        self._size = max(1, min(512, setup.window // (8 * min(sum(setup.widths), 64))))
        self._default_keys: dict[int, Any] = {}

    def chunks(self, part: Part, again: Sequence[int] = ()) -> Iterator[Chunk]:
        """Yield the samples at the positions `again`, which precede the part, and then the part's.

        A chunk may be empty, so that the caller sees progress while samples are passed over.
        """
        shards, is_needed = self.setup.sources[part.source], set(again).__contains__
        at = min([*again[:1], part.start]) if shards.seek else 0
        wanted = (lambda n: part.has(n) or is_needed(n)) if again or part.is_shared else None
        samples = shards.samples(part.shard, at, wanted)
        while at < part.start or part.low < part.high:
            size = min(self._size, part.start - at) if at < part.start else self._size
            positions: Sequence[int] = range(at, at + size)
            if not (block := self._listed("read", part, positions, islice(samples, size))):
                return
            first, at = at, at + len(block)
            if first < part.start:
                positions = again[bisect_left(again, first) : bisect_left(again, at)]
            elif part.is_shared:
                positions = (first + np.flatnonzero(part.has(np.arange(first, at)))).tolist()
            if len(positions) < len(block):
                block = [block[position - first] for position in positions]
            yield self._chunk(part, list(positions[: len(block)]), block)

    def _chunk(self, part: Part, positions: list[int], samples: list[Any]) -> Chunk:
        setup, size = self.setup, len(samples)
        lengths, keys = self._lengths(part, positions, samples), [None] * size
        if setup.group_by is not None:
            found = (
                None if length is None else _hashable(look_up(setup.group_by, sample))
                for length, sample in zip(lengths, samples, strict=True)
            )
            keys = self._listed("group_by", part, positions, found)
        tokens = _served_tokens(lengths, setup) if setup.mix else lengths
        names = [part.source] * size, [part.shard] * size, positions
        return Chunk(*names, lengths, tokens, keys, samples)

    def _lengths(self, part: Part, positions: list[int], samples: list[Any]) -> list[Any]:
        at = next((at for at, sample in enumerate(samples) if sample is not None), None)
        if at is None:
            return [None] * len(samples)
        key, first, where = self.setup.length, samples[at], partial(self.setup.where, *part[1:3])
        if key is len and isinstance(first, Mapping):
            raise ValueError(
                "length=len would count each sample's keys; give the key to measure instead, one "
                f"of {list(first)}"
            )
        if isinstance(first, str | os.PathLike) and isinstance(key, str):
            raise ValueError(
                f"{where(positions[at])} is {reprlib.repr(first)}, which has no key {key!r}; to "
                "read files, pass Shards(paths)"
            )
        if key is None:
            if part.source not in self._default_keys:
                found = self._listed("length", part, positions[at:], map(default_key, [first]))
                self._default_keys[part.source] = found[0]
            key = self._default_keys[part.source]
        # The commonest values need no call of `length_of` each, which would give the same.
        if callable(key):
            values = (sample if sample is None else key(sample) for sample in samples)
            lengths = self._listed("length", part, positions, values)
            if not set(map(type, lengths)) <= {int, float}:
                values = (length_of(lambda value: value, each) for each in lengths)
                lengths = self._listed("length", part, positions, values)
        else:
            with suppress(LookupError, TypeError):
                found = samples if key is None else list(map(itemgetter(key), samples))
                if set(map(type, found)) <= {list, np.ndarray}:
                    return list(map(len, found))
            lengths = self._listed("length", part, positions, map(partial(length_of, key), samples))
        array = as_floats(lengths)
        for at in np.flatnonzero(field_sum(~np.isfinite(array) | (array < 0))).tolist():
            raise ValueError(
                f"{where(positions[at])} has length {lengths[at]}, but a length must be finite and "
                "not negative"
            )
        return lengths

    def _listed(
        self, what: str, part: Part, positions: Sequence[int], values: Iterable[Any]
    ) -> list[Any]:
        """Return `values`, of which there is one for each position. An error names its own."""
        done: list[Any] = []
        try:
            done.extend(values)
        except Exception as error:
            place = self.setup.where(part.source, part.shard, positions[len(done)])
            cause = f"{type(error).__name__}: {error}"
            raise RuntimeError(f"{what} failed at {place}: {cause}") from error
        return done


def as_floats(lengths: list[Any]) -> Array:
    """Return a chunk's lengths as an array, with 0 for `None`."""
    if None in lengths:
        blank = np.zeros_like(next((each for each in lengths if each is not None), 0))
        lengths = [blank if each is None else each for each in lengths]
    try:
        return np.array(lengths, float)
    except ValueError:
        raise ValueError(UNEQUAL_FIELDS) from None


def _served_tokens(lengths: list[Any], setup: Setup) -> list[Any]:
    if setup.limits.oversize not in ("skip", "truncate") and tuple not in set(map(type, lengths)):
        return lengths
    array, limits = as_floats(lengths), setup.limits
    tokens = field_sum(array)
    if limits.oversize == "truncate":
        tokens = np.minimum(tokens, setup.longest or 0)
    is_left_out = np.array([length is None for length in lengths], bool)
    if limits.oversize == "skip" and not is_left_out.all():
        is_left_out |= limits.too_long(limits.room(array))
    return np.where(is_left_out, np.array(None), tokens).tolist()


def _hashable(key: Any) -> Hashable:
    key = tuple(map(_hashable, key)) if isinstance(key, tuple) else plain_key(key)
    if key != key:
        raise ValueError("the key is NaN, which equals no other; give missing keys a value")
    hash(key)
    return key
