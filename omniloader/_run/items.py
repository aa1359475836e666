"""The items of indexed data: its samples, or the pieces that long ones were cut into."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from omniloader._checks import Array
from omniloader._core.costs import Pricing
from omniloader._core.limits import Limits
from omniloader._core.plan import Plan, field_sum, widened
from omniloader._run.feed import Job
from omniloader._samples import read_samples

COUNTS = ("samples", "tokens", "skipped", "padding")


class DatasetReader:
    """The `Fetch` of indexed data. It tells `told`, the user's own dataset, of each new epoch."""

    def __init__(self, dataset: Any, told: Any) -> None:
        self._dataset, self._told = dataset, told
        self._epoch: int | None = None

    def __call__(self, samples: list[int], epoch: int | None) -> list[Any]:
        if epoch not in (None, self._epoch) and hasattr(self._told, "set_epoch"):
            self._told.set_epoch(epoch)
            self._epoch = epoch
        return read_samples(self._dataset, samples) if samples else []

    def where(self, index: int) -> str:
        return f"index {index}"


@dataclass(frozen=True, eq=False)
class Items:
    """What a planner's indices stand for.

    Attributes:
        reader: Gets the items.
        lengths: The length of each.
        digest: What a state knows the data by, if other data is to be refused.
        owners: For pieces, the index of each one's sample.
        cut_off: For pieces, the tokens that truncation has taken from each.
    """

    reader: DatasetReader
    lengths: Array
    digest: str | None = None
    owners: Array | None = None
    cut_off: Array | None = None

    def job(self, number: int, items: list[int]) -> Job:
        indices = items if self.owners is None else self.owners[items].tolist()
        return Job(number, indices, items, float(self.lengths[items].sum()))

    def counts(self, plan: Plan, limits: Limits) -> Array:
        """Return a row of `COUNTS` for each stored batch. A sample counts with its first piece."""
        items, starts = plan.indices, plan.offsets[:-1]
        if not len(items):
            return np.zeros((0, len(COUNTS)))
        lengths = self.lengths[items]
        tokens = np.add.reduceat(field_sum(widened(lengths)), starts)
        padded = Pricing(limits.pricing.packed).of_batches(limits.room(lengths), plan.offsets)
        samples, skipped = np.diff(plan.offsets), np.zeros(len(starts))
        if self.owners is not None:
            is_first = (items == 0) | (self.owners[items] != self.owners[items - 1])
            samples = np.add.reduceat(is_first, starts, dtype=np.int64)
        if self.cut_off is not None:
            skipped = np.add.reduceat(self.cut_off[items], starts)
        return np.column_stack([samples, tokens, skipped, np.maximum(padded - tokens, 0)])

    def left_out(self, items: Array) -> Array:
        """Return the row of `COUNTS` for items that are not served."""
        return (np.array(COUNTS) == "skipped") * widened(self.lengths[items]).sum()
