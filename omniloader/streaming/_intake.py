"""Filling a window from one source, or from a mix of them."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from omniloader._checks import Array
from omniloader.streaming._dealing import Part
from omniloader.streaming._interleaving import Interleaver
from omniloader.streaming._place import Progress, parts_of
from omniloader.streaming._setup import Setup
from omniloader.streaming._tables import Pieces
from omniloader.streaming.mix import Mix


class Intake:
    """Reads this rank's samples. Their order depends only on `progress`, so it can be resumed."""

    def __init__(
        self, setup: Setup, progress: Progress, open_part: Callable[[int, Part], Iterator[Pieces]]
    ) -> None:
        self._setup, self._owed, self._tokens = setup, list(progress.owed), progress.tokens
        self._sources = [
            Interleaver(
                setup.dealer(i), progress.cursors[i], each.interleave, partial(open_part, i)
            )
            for i, each in enumerate(setup.catalog.sources)
        ]
        self._mix_sources = [_MixSource(setup, i, source) for i, source in enumerate(self._sources)]

    def progress(self) -> Progress:
        cursors = tuple(source.cursor() for source in self._sources)
        return Progress(cursors, tuple(self._owed), self._tokens)

    def read(self, count: int) -> tuple[Pieces, Array]:
        """Return the pieces of `count` more samples, and the tokens skipped in each source."""
        mix, fitting = self._setup.mix, self._setup.fitting
        read = self._mixed(mix, count) if mix else self._sources[0].take(count)
        skipped = read.tokens - fitting.kept(read)[1]
        return fitting.fit(read), np.bincount(read.names["source"], skipped, len(self._sources))

    def read_again(self, held: Pieces) -> Pieces:
        """Read the pieces that a saved place names from their shards again."""
        names = held.rows()
        read = Pieces.joined(
            chunk
            for i, source in enumerate(self._sources)
            for chunk in source.read_again(parts_of(set(names), i))
        )
        found = self._setup.fitting.fit(read)
        index = {name: i for i, name in enumerate(found.rows())}
        if index.keys() != set(names):
            raise ValueError(
                "this policy splits or skips samples differently from the one that the state was "
                "saved with; resume with that policy"
            )
        return found[np.array([index[name] for name in names], np.intp)]

    def _mixed(self, mix: Mix, count: int) -> Pieces:
        """Always read from the source that is furthest behind its share."""
        picks: list[int] = []
        for _ in range(count):
            if not picks or callable(mix.weights):
                shares = {i: share for i, share in enumerate(mix.shares(self._tokens)) if share}
            picks.append(max(shares, key=self._owed.__getitem__))
            amount, tokens = self._mix_sources[picks[-1]].draw()
            for i, share in shares.items():
                self._owed[i] += share * amount
            self._owed[picks[-1]] -= amount
            self._tokens += tokens * self._setup.num_replicas
        by_source = Pieces.joined(each.drawn() for each in self._mix_sources)
        return by_source[np.argsort(np.argsort(picks, kind="stable"))]


class _MixSource:
    """One source of a mix. It gives a sample at a time, and starts again when it runs out."""

    def __init__(self, setup: Setup, source: int, interleaver: Interleaver) -> None:
        self._setup, self._source, self._interleaver = setup, source, interleaver
        self._last_lap_with_tokens = interleaver.lap
        self._taken: list[Pieces] = []
        self._ahead: Iterator[tuple[float, float]] = iter(())
        self._used = 0  # samples that were drawn, and are not yet taken from the interleaver

    def draw(self) -> tuple[float, float]:
        """Draw a sample. Return how much it counts towards the source's share, and its tokens."""
        amount, tokens = next(self._ahead, None) or self._look_ahead()
        self._used += 1
        if amount:
            self._last_lap_with_tokens = self._interleaver.lap
        return amount, tokens

    def drawn(self) -> Pieces:
        """Return the samples drawn since the last call."""
        self._take()
        taken, self._taken = self._taken, []
        return Pieces.joined(taken)

    def _take(self) -> None:
        self._taken.append(self._interleaver.take(self._used))
        self._ahead, self._used = iter(()), 0

    def _look_ahead(self) -> tuple[float, float]:
        setup, interleaver = self._setup, self._interleaver
        self._take()
        while not (ahead := interleaver.ahead()):
            dealer = setup.dealer(self._source)
            # A rank's share of a lap may be empty by chance, but not this many times in a row.
            if interleaver.lap - self._last_lap_with_tokens > 30 * (dealer.ranks - 1):
                raise ValueError(
                    f"source {setup.catalog.names[self._source]!r} of the Mix yields no tokens: "
                    "it is empty, or all its samples are skipped"
                )
            interleaver.move_to(dealer.begin(interleaver.lap + 1, setup.source_rank))
        samples, tokens = setup.fitting.kept(ahead)
        amounts = samples if setup.mix and setup.mix.by == "samples" else tokens
        self._ahead = zip(amounts.tolist(), tokens.tolist(), strict=True)
        return next(self._ahead)
