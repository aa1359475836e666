"""One lane: the samples that it holds from round to round."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import field_sum
from omniloader._run.feed import Job
from omniloader._state.stream_tables import LENGTHS, PART, PUT_BACK, Progress, repeats, stacked
from omniloader.data.lengths import as_array
from omniloader.streaming._batching import Batches
from omniloader.streaming._checking import sample_checks, still_needed, verify
from omniloader.streaming._mixing import Mixer
from omniloader.streaming._place import Report
from omniloader.streaming._reading import Chunk
from omniloader.streaming._setup import Setup
from omniloader.streaming._windows import NAME, Window

_MOST_LEFT_OUT = 1_000_000  # of a lane's first samples; an endless source might never give a batch


class Lane:
    """Each round, call `read` and `cut` until the lanes can agree on steps, and then `serve`.

    Attributes:
        totals: The lane's rows of the rank's table.
        notices: What the user should hear of the samples that were left out, by their kind.
    """

    def __init__(self, setup: Setup, mixer: Mixer, progress: Progress) -> None:
        self.mixer, self.totals = mixer, progress.totals
        self.number = int(self.totals["lane"][0])
        self.notices: dict[str, str] = {}
        self._setup, self._read_at_first = setup, 0
        self._checks = still_needed(progress.checks, progress.held, progress.parts)
        self._window = self._fitting(self._read_again(progress))

    def __len__(self) -> int:
        return int(np.count_nonzero(self._window.rows["age"] != PUT_BACK))

    @property
    def held_tokens(self) -> float:
        tokens, ages = self._window.tokens(self._setup), self._window.rows["age"]
        return float(tokens[ages != PUT_BACK].sum())

    def put_back(self, served: float) -> None:
        """Take all samples out of the window, and draw anew as if `served` tokens had been."""
        self.mixer.drawn, self._window.rows["age"] = served, PUT_BACK

    def read(self, most: int, least: int, served: float) -> None:
        """Add samples. After `least`, stop where a schedule moves on from `served`."""
        chunk = self.mixer.take(max(most, 0), least, served, self.held_tokens, self._returned())
        if None in chunk.lengths:
            names = zip(*chunk[:3], chunk.lengths, strict=True)
            self._count_unreadable([name for *name, length in names if length is None])
        new = Window.of(chunk)
        self._checks = stacked([self._checks, sample_checks(new, self.number, self._setup)])
        self._window += self._fitting(new)
        if self.totals["cycle"].max() < 0:  # it is the epoch's first round
            self._check_beginning(chunk)

    def cut(self, seed: int | None) -> Batches:
        batches = Batches(self._window, self._setup, seed, self.mixer.is_exhausted)
        self._note_skipped(batches.pieces.cropped.sum())
        return batches

    def left_out(self, batches: Batches) -> int:
        """Return at least how many samples go unserved if the epoch ends with this round."""
        if self.mixer.is_exhausted:
            return sum(int(plan.sizes.sum()) for plan in batches.plans.values())
        return len(self) + len(self.mixer.take(1, 1, 0, 0, {}).samples)

    def serve(
        self, batches: Batches, first: int, steps: int, is_last: bool
    ) -> tuple[Report, list[Job]]:
        """Return the lane's report on the round, and the jobs of its batches. Hold the rest."""
        held = self._window.rows
        jobs, rows, self._window = batches.serve(self.number, first, steps)
        if is_last:  # the rest is dropped, and counts as skipped with the last step
            rest = np.flatnonzero((rows["step"] == steps) & (rows["age"] != PUT_BACK))
            rows["skipped"][rest] += rows["tokens"][rest]
            rows["step"][rest], rows["tokens"][rest], rows["samples"][rest] = steps - 1, 0, 0
        parts = np.array(self.mixer.write(self.totals), PART)
        self._checks = still_needed(self._checks, held, parts)
        return Report(self.totals.copy(), parts, rows, self._checks), jobs

    def _check_beginning(self, chunk: Chunk) -> None:
        """Refuse short rows that may be meant as fields, and a source of nothing to serve."""
        if callable(self._setup.length):
            as_array(chunk.lengths)
        self._read_at_first += len(chunk.samples)
        if self._read_at_first > _MOST_LEFT_OUT and not self._window:
            raise ValueError(
                f"a lane's first {_MOST_LEFT_OUT:,} samples were all left out: "
                f"{' '.join(self.notices.values())} If that is meant, leave them out in `read`."
            )

    def _returned(self) -> dict[int, Iterator[float]]:
        """Return the tokens of each source's samples that were put back. Each is drawn by asking.

        What was begun is drawn first, and a sample's second copy only after all first ones.
        """
        rows, tokens = self._window.rows, self._window.tokens(self._setup)

        def drawn(own: Array) -> Iterator[float]:
            some, each = rows[own], np.arange(len(own))
            copies = each - np.maximum.accumulate(each * ~repeats(some, *NAME))
            for at in own[np.lexsort((some["position"], copies, some["start"] == 0))].tolist():
                rows["age"][at] = 0
                yield tokens[at].item()

        back = np.flatnonzero(rows["age"] == PUT_BACK)
        sources = rows["source"][back]
        return {source: drawn(back[sources == source]) for source in set(sources.tolist())}

    def _read_again(self, progress: Progress) -> Window:
        """Return the held samples, but for those that a change which was accepted has removed."""
        held, checked = progress.held, self._checks[NAME].tolist()
        names = held[NAME].tolist()
        read = Window.of(self.mixer.read_again(names + checked))
        rows = {name: at for at, name in enumerate(read.rows[NAME].tolist())}
        at = np.array([rows.get(name, -1) for name in names], np.int64)
        wholes = np.append(field_sum(read.wholes), -1)[at]
        exists = wholes >= np.maximum(held["start"] + (held["start"] > 0), held["stop"])
        window = replace(read[at[exists]], rows=held[exists])
        checks = stacked([self._checks, progress.checks[progress.checks["position"] == LENGTHS]])
        others = read[np.array([rows[name] for name in checked if name in rows], np.int64)]
        verify(checks, window, others, self._setup)
        self._count_unreadable(held[~exists][NAME].tolist())
        return window

    def _fitting(self, window: Window) -> Window:
        if not (window and (too_long := window.too_long(self._setup)).any()):
            return window
        tokens = field_sum(window.lengths[too_long])
        np.add.at(self.totals["skipped"], window.rows["source"][too_long], tokens)
        self._note_skipped(tokens.sum())
        return window[np.flatnonzero(~too_long)]

    def _note_skipped(self, tokens: float) -> None:
        if tokens:
            limits = self._setup.limits
            self.notices["skipped"] = (
                f"oversize={limits.oversize!r} has left out {tokens:g} tokens of samples over "
                f"{limits}; loader.counts has the total so far as 'skipped'."
            )

    def _count_unreadable(self, names: Sequence[Sequence[int]]) -> None:
        np.add.at(self.totals["unreadable"], [name[0] for name in names], 1)
        if names and "unreadable" not in self.notices:
            self.notices["unreadable"] = (
                f"the sample at {self._setup.where(*names[0])} is None, or has no length; such "
                "samples are left out, and loader.counts has their number."
            )
