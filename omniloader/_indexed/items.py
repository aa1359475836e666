"""The items of indexed data: its samples, or the pieces that long ones were cut into."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from omniloader._checks import Array, as_indices
from omniloader._core.costs import Pricing
from omniloader._core.epochs import Order
from omniloader._core.pieces import split_lengths
from omniloader._core.plan import Plan, checksum, field_sum, offsets_of, ranges, widened
from omniloader._core.planner import Planner
from omniloader._core.rules import Rules
from omniloader._core.seeding import epoch_seed, permutation
from omniloader._indexed.order import IndexSource
from omniloader._indexed.plans import Plans
from omniloader._pieces import read_piece
from omniloader._run.feed import Job
from omniloader._samples import read_samples
from omniloader._state.indexed import State

COUNTS = ("samples", "tokens", "skipped", "padding")
_READ_WHOLE = 1 << 22


class DatasetReader:
    """The `Fetch` of indexed data. It takes indices, or pieces as (index, whole, start, stop).

    The samples at the `withheld` indices are read as `None`.
    """

    def __init__(self, dataset: Any, withheld: frozenset[int] = frozenset()) -> None:
        self.dataset, self._withheld = dataset, withheld
        # A subclass may augment, so it does not inherit the mark.
        self.is_pure = type(dataset) in (list, tuple) or "_is_pure" in vars(type(dataset))
        self._epoch: int | None = None

    def __call__(self, samples: list[Any], epoch: int | None) -> list[Any]:
        # Another loader may share the dataset, and have set its own epoch in the meantime.
        if epoch is not None and not self._epoch == getattr(self.dataset, "epoch", epoch) == epoch:
            self.set_epoch(epoch)
        if isinstance(samples[0], tuple):
            return list(self._pieces(samples))
        found = zip(samples, read_samples(self.dataset, samples), strict=True)
        return [None if index in self._withheld else sample for index, sample in found]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def where(self, index: int) -> str:
        return f"index {index}"

    def _pieces(self, pieces: list[tuple[Any, ...]]) -> Iterator[Any]:
        # Of a long Hugging Face row, `read_piece` decodes only the piece.
        is_sliced = hasattr(self.dataset, "column_names")
        wholes = [i for i, whole, start, stop in pieces if stop - start == whole or not is_sliced]
        samples = iter(self(wholes, None) if wholes else ())
        for index, *span in pieces:
            data = {index: next(samples)} if index in wholes else self.dataset
            yield read_piece(data, index, *map(int, span))


class Cut(NamedTuple):
    """Samples are cut into pieces of at most `longest`. With `truncate`, only the first is kept."""

    longest: int
    truncate: bool


class Spans(NamedTuple):
    """For each item: its sample's index and length, and the token at which it starts."""

    owners: Array
    wholes: Array
    starts: Array


@dataclass(frozen=True, eq=False)
class Items:
    """What is planned: how to read the items, and their plans.

    Attributes:
        digest: What a state knows the data by, if other data is to be refused.
        is_shuffled: Whether the order is a plain shuffle, so that pieces are shuffled one by one.
        earlier: If these are what is left of an epoch, the states that have left them.
    """

    reader: DatasetReader
    plans: Plans
    digest: str | None = None
    is_shuffled: bool = False
    spans: Spans | None = None
    cut: Cut | None = None
    earlier: tuple[State, ...] = ()

    @property
    def planner(self) -> Planner:
        return self.plans.planner

    def fingerprint(self) -> dict[str, str]:
        """Return checksums of what a planner's settings only say is there."""
        planner, some = self.planner, probes(len(self.planner.lengths))
        room = planner.room(some)
        found = {"the regime": room, "the cost": planner.limits.pricing.of_samples(room)}
        found |= {f"the keys of {name}": keys for name, keys in planner.rules.at(some).items()}
        return {name: checksum("<f8", values) for name, values in found.items()}

    def needed_cut(self) -> Cut | None:
        """Return the cut that the policy asks for, if any item is too long."""
        limits = self.planner.limits
        if limits.oversize not in ("split", "truncate"):
            return None
        cut = Cut(limits.longest_piece(), limits.oversize == "truncate")
        return cut if self.planner.lengths.max(initial=0) > cut.longest else None

    def pieces(self, cut: Cut | None) -> "Items":
        """Return these items under `cut`."""
        if cut is None:
            return self
        lengths, source = self.planner.lengths.astype(np.int64), self.plans.source
        pieces = split_lengths(lengths, cut.longest, truncate=cut.truncate)
        if not cut.truncate:
            source = _PieceSource(source, np.bincount(pieces[0]), self.is_shuffled)
        return replace(self._taken(source, *pieces), cut=cut)

    def only(self, items: Array, shuffle: bool) -> "Items":
        """Return some of the items, with what truncation took from them."""
        lengths, spans = self.planner.lengths[items], self.spans
        if spans and self.cut and self.cut.truncate:
            lengths = (spans.wholes - spans.starts)[items]
        source = _PieceSource(IndexSource(range(len(items))), np.ones(len(items), int), shuffle)
        return replace(self._taken(source, items, 0, lengths), cut=None)

    def job(self, number: int, items: list[int], is_repeat: bool = False) -> Job:
        at, together = np.array(items, np.int64), self.planner.rules.together
        lengths = self.planner.lengths[at]
        indices = items if self.spans is None else self.spans.owners[at].tolist()
        samples: list[Any] = indices
        if self.spans and (wholes := self.spans.wholes[at].tolist()) != lengths.tolist():
            starts = self.spans.starts[at]
            stops = (starts + lengths).tolist()
            samples = list(zip(indices, wholes, starts.tolist(), stops, strict=True))
        groups = together.at(at).tolist() if together else None
        return Job(number, indices, samples, float(lengths.sum()), groups, is_repeat)

    def counts(self, plan: Plan) -> Array:
        """Return a row of `COUNTS` for each stored batch. A sample counts with its first piece."""
        items, firsts, limits = plan.indices, plan.offsets[:-1], self.planner.limits
        if not len(items):
            return np.zeros((0, len(COUNTS)))
        lengths = self.planner.lengths[items]
        tokens = np.add.reduceat(field_sum(widened(lengths)), firsts)
        padded = Pricing(limits.pricing.packed).of_batches(limits.room(lengths), plan.offsets)
        samples, skipped = np.diff(plan.offsets), np.zeros(len(firsts))
        if self.spans:
            starts = self.spans.starts[items]
            samples = np.add.reduceat(starts == 0, firsts, dtype=np.int64)
            if self.cut and self.cut.truncate:
                skipped = np.add.reduceat(self.spans.wholes[items] - starts - lengths, firsts)
        return np.column_stack([samples, tokens, skipped, np.maximum(padded - tokens, 0)])

    def left_out(self, items: Array) -> Array:
        """Return the row of `COUNTS` for items that are not served."""
        tokens = widened(self.planner.lengths[items.astype(np.int64)]).sum()
        return (np.array(COUNTS) == "skipped") * tokens

    def _taken(
        self, source: IndexSource, items: Array, offsets: Array | int, lengths: Array
    ) -> "Items":
        """Return `lengths` tokens of each of `items`, from `offsets` on, under the items' rules."""
        planner = self.planner
        if self.spans:
            owners, wholes, starts = (column[items] for column in self.spans)
        else:
            owners, wholes, starts = items, planner.lengths[items], np.zeros(len(items), np.int64)
        rules = {
            name: keys
            if keys is None or keys.codes is None
            else replace(keys, codes=keys.at(items))
            for name, keys in vars(planner.rules).items()
        }
        planner = replace(planner, lengths=lengths, rules=Rules(**rules))
        plans = replace(self.plans, source=source, planner=planner)
        return replace(self, plans=plans, spans=Spans(owners, wholes, starts + offsets))


def probes(size: int) -> Array:
    """Return the indices that a checksum reads: all, or of huge data some runs spread evenly."""
    if size <= _READ_WHOLE:
        return np.arange(size)
    return ranges(np.linspace(0, size - 1024, 64, dtype=np.int64), np.full(64, 1024))


class _PieceSource(IndexSource):
    """The pieces of what `whole` draws, where each item has `counts` of them."""

    def __init__(self, whole: IndexSource, counts: Array, is_shuffled: bool) -> None:
        super().__init__(whole.sampler)
        self._whole, self._firsts, self._is_shuffled = whole, offsets_of(counts), is_shuffled

    @override
    def draw(self, seed: int, epoch: int, torch_seed: int | None, whole: bool) -> Order:
        firsts = self._firsts
        if self._is_shuffled:
            return permutation(int(firsts[-1]), epoch_seed(seed, epoch, "shuffle"))
        drawn = self._whole.draw(seed, epoch, torch_seed, whole)[:]
        items = as_indices("sampler", drawn, len(firsts) - 1)
        return ranges(firsts[items], firsts[items + 1] - firsts[items])
