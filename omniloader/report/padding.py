"""What a set of batches spends on padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from omniloader._checks import Array, as_indices, as_lengths
from omniloader._core.costs import Pricing
from omniloader._core.plan import Plan, chained, field_sum, offsets_of, widened
from omniloader._core.regimes import (
    FixedLength,
    NativeLength,
    Regime,
    field_regimes,
    padded_lengths,
)
from omniloader._core.spread import spread_offsets
from omniloader.sampling.planned import PlannedBatchSampler

__all__ = ["PaddingReport", "padding_report"]


@dataclass(frozen=True)
class PaddingReport:
    """The padding of one epoch. Sizes are in the unit of the lengths, summed over fields.

    Attributes:
        real: The size of the data that the batches hold.
        padded: The size of the batches, with their padding.
        waste: The share of `padded` that is padding.
        num_batches: The number of batches.
        num_shapes: The number of distinct batch shapes, each of which a compiler may compile.
        costliest: The indices of the largest batch.
        costliest_size: That batch's padded size.
        least_waste: The least waste of any split of these samples at this batch size. `None` for
            packs, several fields, or batches that have no one size.
        cropped: The size of the data that the regime cuts off.
        packed: Whether batches were counted as packs.
        fixed: Whether the regime fixes the length, so that bucketing changes nothing.
    """

    real: float
    padded: float
    waste: float
    num_batches: int
    num_shapes: int
    costliest: list[int]
    costliest_size: float
    least_waste: float | None
    cropped: float
    packed: bool
    fixed: bool

    def __str__(self) -> str:
        least = "" if self.least_waste is None else f" (least possible: {self.least_waste:.2%})"
        rows = {
            "packs" if self.packed else "batches": f"{self.num_batches:,}",
            "shapes": f"{self.num_shapes:,}",
            "real": _amount(self.real),
            "padded": _amount(self.padded),
            "waste": f"{self.waste:.2%}{least}",
            "costliest": f"{_amount(self.costliest_size)} in a batch of {len(self.costliest):,}",
        }
        if self.cropped or self.fixed:
            share = self.cropped / (self.real + self.cropped or 1)
            rows["cropped"] = f"{_amount(self.cropped)} ({share:.2%} of the data)"
        if self.fixed and not self.packed:
            rows["note"] = "time_dim is fixed, so bucketing changes nothing"
        return "\n".join(f"{name:<10} {value}" for name, value in rows.items())


def padding_report(
    batches: Iterable[Sequence[int]],
    lengths: ArrayLike,
    regime: Regime | Sequence[Regime] = NativeLength(),
    *,
    packed: bool | None = None,
) -> PaddingReport:
    """Measure the padding of `batches` from lengths alone.

    Args:
        batches: Any iterable of index lists. One of this package's samplers is measured at its
            coming epoch, and does not advance.
        lengths: Each sample's length by dataset index, of shape `(n,)` or `(n, fields)`.
        regime: How the collator pads; one, or one for each field. For packs it pads the row.
        packed: Count each batch as one row of samples end to end. By default, true for a
            `PackingBatchSampler`, sharded or not; a plain list of its packs needs telling.

    Examples:
        >>> print(padding_report([[0, 1], [2, 3]], [2, 10, 4, 8]))
        batches    2
        shapes     2
        real       24
        padded     36
        waste      33.33% (least possible: 14.29%)
        costliest  20 in a batch of 2
    """
    array = as_lengths(lengths)
    regimes = field_regimes(regime, array)
    if isinstance(batches, PlannedBatchSampler):
        this = batches.runner.this_pass()
        plan = chained([this.share.of(each.plan).joined() for each in this.course.stretches()])
        packed = batches.runner.planner.policy.packed if packed is None else packed
    else:
        plan = _plan_of(batches)
    samples = widened(array[as_indices("batches", plan.indices, len(array))])
    starts, sizes = plan.offsets[:-1], np.diff(plan.offsets)
    # A pack is a batch of one row.
    rows = np.add.reduceat(samples, starts) if packed else samples
    counts = np.ones_like(sizes) if packed else sizes
    widths = padded_lengths(rows if packed else np.maximum.reduceat(rows, starts), regimes)
    costs = field_sum(widths) * counts
    kept = np.minimum(rows, np.repeat(widths, counts, axis=0))
    real, padded = kept.sum().item(), costs.sum().item()

    least = None
    if (
        len(plan)
        and not packed
        and array.ndim == 1
        and len(samples) > (len(plan) - 1) * sizes.max()
    ):
        room = np.sort(padded_lengths(samples, regimes))
        least_padded = (
            Pricing().of_batches(room, spread_offsets(room, int(sizes.max()))).sum().item()
        )
        least = _waste(real, min(least_padded, padded))  # min: float sums differ in their last bit
    worst = np.argsort(-costs, kind="stable")[:1]
    return PaddingReport(
        real=real,
        padded=padded,
        waste=_waste(real, padded),
        num_batches=len(plan),
        num_shapes=len(np.unique(np.column_stack([counts, widths]), axis=0)),
        costliest=next(plan.serving(worst).batches(), []),
        costliest_size=costs.max(initial=0).item(),
        least_waste=least,
        cropped=(rows - kept).sum().item(),
        packed=bool(packed),
        fixed=all(isinstance(each, FixedLength) for each in regimes),
    )


def _plan_of(batches: Iterable[Sequence[int]]) -> Plan:
    if hasattr(batches, "batch_sampler") and hasattr(batches, "dataset"):
        raise TypeError("batches must yield indices, not data; pass the loader's batch_sampler")
    try:
        lists = [list(batch) for batch in batches]
    except TypeError:
        raise TypeError("batches must be an iterable of index lists: a batch sampler") from None
    sizes = [len(batch) for batch in lists]
    if 0 in sizes:
        raise ValueError(f"batch {sizes.index(0)} is empty")
    indices: Array = np.array(list(chain.from_iterable(lists)))
    return Plan(indices, offsets_of(sizes), np.arange(len(sizes)))


def _waste(real: float, padded: float) -> float:
    return max(0.0, 1 - real / padded) if padded else 0.0


def _amount(size: float) -> str:
    return f"{size:,.2f}".removesuffix(".00")
