"""Filling a window from one source, or from a mix of them."""

from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from itertools import chain
from threading import Event

from omniloader.streaming._dealing import Part
from omniloader.streaming._fitting import Entry, Fitting, Name, Piece, names_of, tokens_of
from omniloader.streaming._interleaving import Interleaver
from omniloader.streaming._place import Progress, parts_of
from omniloader.streaming._readers import Readers
from omniloader.streaming._reading import Chunk
from omniloader.streaming._setup import Setup
from omniloader.streaming.sources import Mix


class Intake:
    """This rank's samples, in an order that depends on `progress` alone."""

    def __init__(self, setup: Setup, progress: Progress, readers: Readers, stopped: Event) -> None:
        self._setup, self._owed, self._tokens = setup, list(progress.owed), progress.tokens
        self._sources: list[Interleaver] = []
        for i, shards in enumerate(setup.catalog.sources):
            opener = partial(_open, setup.fitting, readers, stopped, i)
            self._sources.append(
                Interleaver(setup.dealer(i), progress.cursors[i], shards.interleave, opener)
            )
        self._fruitful_laps = [cursor.lap for cursor in progress.cursors]

    def progress(self) -> Progress:
        cursors = tuple(source.cursor() for source in self._sources)
        return Progress(cursors, tuple(self._owed), self._tokens)

    def read(self, count: int) -> tuple[list[Piece], list[float]]:
        """Return the pieces of `count` more samples, and the tokens skipped in each source."""
        pieces: list[Piece] = []
        skipped: list[float] = [0] * len(self._sources)
        mix = self._setup.mix
        for source, (span, kept) in self._mixed(mix) if mix else self._single():
            pieces += kept
            if len(kept) != 1 or kept[0].length != span[3]:
                skipped[source] += tokens_of(span[3]) - _tokens_in(kept)
            count -= bool(kept)
            if not count:
                break
        return pieces, skipped

    def read_again(self, names: Iterable[Name]) -> dict[Name, Piece]:
        """Return the pieces that a saved place holds, by name."""
        wanted = set(names)
        pieces: list[Piece] = []
        for i, source in enumerate(self._sources):
            for _, kept in source.read_again(parts_of(wanted, i)):
                pieces += kept
        found = dict(zip(names_of(pieces), pieces, strict=True))
        if found.keys() != wanted:
            raise ValueError(
                "the state holds samples that this policy cuts otherwise; to resume under other "
                "settings, pass a list of every rank's state"
            )
        return found

    def _single(self) -> Iterator[tuple[int, Entry]]:
        while entry := self._sources[0].take():
            yield 0, entry

    def _mixed(self, mix: Mix) -> Iterator[tuple[int, Entry]]:
        """Always read from the source that is furthest behind its share."""
        shares = mix.shares(self._tokens)
        while True:
            if callable(mix.weights):
                shares = mix.shares(self._tokens)
            source = max((i for i, share in enumerate(shares) if share), key=self._owed.__getitem__)
            entry = self._take_endlessly(source)
            tokens = _tokens_in(entry[1])
            amount = tokens if mix.by == "tokens" else bool(entry[1])
            if amount:
                self._fruitful_laps[source] = self._sources[source].lap
            for i, share in enumerate(shares):
                self._owed[i] += share * amount
            self._owed[source] -= amount
            self._tokens += tokens * self._setup.num_replicas
            yield source, entry

    def _take_endlessly(self, source: int) -> Entry:
        interleaver = self._sources[source]
        while not (entry := interleaver.take()):
            dealer = self._setup.dealer(source)
            # A rank's share of a lap may be empty by chance, but not this many times in a row.
            if interleaver.lap - self._fruitful_laps[source] > 30 * (dealer.ranks - 1):
                raise ValueError(
                    f"source {self._setup.catalog.names[source]!r} of the Mix yields no tokens: "
                    "it is empty, or all its samples are skipped"
                )
            interleaver.move_to(dealer.begin(interleaver.lap + 1, self._setup.seat))
        return entry


def _open(
    fitting: Fitting, readers: Readers, stopped: Event, source: int, part: Part
) -> Iterator[Entry]:
    def fit(chunk: Chunk) -> list[Entry]:
        if stopped.is_set():
            raise CancelledError
        return fitting.entries(source, part.shard, chunk)

    return chain.from_iterable(map(fit, readers.open(source, part)))


def _tokens_in(pieces: Iterable[Piece]) -> float:
    return sum([tokens_of(piece.length) for piece in pieces])
