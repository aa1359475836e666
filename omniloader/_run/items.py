"""The items of indexed data: its samples, or the pieces that long ones were cut into."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from omniloader._checks import Array, as_indices
from omniloader._core.costs import Pricing
from omniloader._core.epochs import Order
from omniloader._core.plan import Plan, checksum, field_sum, offsets_of, ranges, widened
from omniloader._core.planner import Planner
from omniloader._core.rules import Rules
from omniloader._core.seeding import epoch_seed, permutation
from omniloader._pieces import cut_piece
from omniloader._run.feed import Job
from omniloader._run.indices import IndexSource
from omniloader._samples import read_samples

COUNTS = ("samples", "tokens", "skipped", "padding")
_READ_WHOLE = 1 << 22
_told: dict[int, int] = {}  # each dataset's latest epoch, since two loaders may share one


class DatasetReader:
    """The `Fetch` of indexed data. It takes indices, or pieces as (index, whole, start, stop)."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        # A subclass may augment, so it does not inherit the mark.
        self.is_pure = type(dataset) in (list, tuple) or "_is_pure" in vars(type(dataset))
        self._epoch: int | None = None

    def __call__(self, samples: list[Any], epoch: int | None) -> list[Any]:
        if epoch is not None and hasattr(self.dataset, "set_epoch"):
            self._tell(epoch)
        if not (samples and isinstance(samples[0], tuple)):
            return list(read_samples(self.dataset, samples)) if samples else []
        wholes = read_samples(self.dataset, [piece[0] for piece in samples])
        return [_piece(whole, *piece) for whole, piece in zip(wholes, samples, strict=True)]

    def where(self, index: int) -> str:
        return f"index {index}"

    def _tell(self, epoch: int) -> None:
        if not self._epoch == _told.get(id(self.dataset)) == epoch:
            self.dataset.set_epoch(epoch)
            self._epoch = _told[id(self.dataset)] = epoch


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
    """What is planned: how to read the items, their order in each epoch, and their planner.

    Attributes:
        digest: What a state knows the data by, if other data is to be refused.
        is_shuffled: Whether the order is a plain shuffle, so that pieces are shuffled one by one.
    """

    reader: DatasetReader
    source: IndexSource
    planner: Planner
    digest: str | None = None
    is_shuffled: bool = False
    spans: Spans | None = None
    cut: Cut | None = None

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
        lengths = self.planner.lengths.astype(np.int64)
        counts = (-(-lengths // cut.longest)).clip(1, 1 if cut.truncate else None)
        parents = np.repeat(np.arange(len(lengths)), counts)
        before = ranges(np.zeros_like(counts), counts) * cut.longest
        taken = self._taken(parents, before, np.minimum(lengths[parents] - before, cut.longest))
        source = (
            self.source if cut.truncate else _PieceSource(self.source, counts, self.is_shuffled)
        )
        return replace(taken, source=source, cut=cut)

    def only(self, items: Array, shuffle: bool) -> "Items":
        """Return some of the items, with what truncation took from them."""
        lengths, spans = self.planner.lengths[items], self.spans
        if spans and self.cut and self.cut.truncate:
            lengths = (spans.wholes - spans.starts)[items]
        source = _PieceSource(IndexSource(range(len(items))), np.ones(len(items), int), shuffle)
        return replace(self._taken(items, 0, lengths), source=source, cut=None)

    def job(self, number: int, items: list[int]) -> Job:
        lengths = self.planner.lengths[at := np.array(items, np.int64)]
        tokens = float(lengths.sum())
        if self.spans is None:
            return Job(number, items, items, tokens)
        owners, wholes = self.spans.owners[at].tolist(), self.spans.wholes[at].tolist()
        if wholes == lengths.tolist():  # nothing in this batch is cut
            return Job(number, owners, owners, tokens)
        starts = self.spans.starts[at]
        pieces = zip(owners, wholes, starts.tolist(), (starts + lengths).tolist(), strict=True)
        return Job(number, owners, list(pieces), tokens)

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

    def _taken(self, items: Array, offsets: Array | int, lengths: Array) -> "Items":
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
        return replace(self, planner=planner, spans=Spans(owners, wholes, starts + offsets))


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


def _piece(sample: Any, index: int, whole: Any, start: Any, stop: Any) -> Any:
    if sample is None or (start, stop) == (0, whole):
        return sample
    try:
        return cut_piece(sample, int(whole), int(start), int(stop))
    except ValueError as error:
        raise ValueError(f"at index {index}, {error}; measure the lengths again") from None
