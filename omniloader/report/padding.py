"""How much of a set of batches is padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from omniloader._checks import Array, as_indices, as_lengths
from omniloader._core.costs import Cost, Pricing
from omniloader._core.limits import Limits
from omniloader._core.plan import Plan, chained, field_sum, offsets_of, widened
from omniloader._core.regimes import (
    FixedLength,
    NativeLength,
    Regime,
    field_regimes,
    padded_lengths,
)
from omniloader._core.spread import spread_offsets
from omniloader.sampling.front import plans_of, whole_epoch
from omniloader.sampling.planned import PlannedBatchSampler

__all__ = ["PaddingReport", "padding_report"]


@dataclass(frozen=True)
class PaddingReport:
    """The padding of one epoch. Sizes are in the unit of the lengths, summed over the fields.

    Attributes:
        real: The size of the data in the batches.
        padded: The size of the batches, including their padding.
        waste: The share of `padded` that is padding. With a `cost`, it is the share of
            `padded_cost`.
        num_batches: The number of batches.
        num_shapes: The number of different batch shapes. A compiler may compile each one.
        costliest: The indices of the batch that costs most. Without a `cost`, it is the largest.
        costliest_size: The padded size of that batch.
        least_waste: The lowest waste that any batches of this size could have. It is `None` for
            packs, for several fields, and for batches whose sizes vary.
        cropped: The size of the data that the regime cuts off.
        packed: Whether the batches were counted as packs.
        fixed: Whether the regime pads to a fixed length, so that bucketing changes nothing.
        real_cost: What the samples would cost without padding, or `None` without a `cost`.
        padded_cost: What the batches cost, or `None` without a `cost`.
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
    real_cost: float | None = None
    padded_cost: float | None = None

    def __str__(self) -> str:
        least = "" if self.least_waste is None else f" (least possible: {self.least_waste:.2%})"
        rows = {
            "packs" if self.packed else "batches": f"{self.num_batches:,}",
            "shapes": f"{self.num_shapes:,}",
            "real": amount(self.real),
            "padded": amount(self.padded),
            "waste": f"{self.waste:.2%}{least}",
            "costliest": f"{amount(self.costliest_size)} in a batch of {len(self.costliest):,}",
        }
        if self.real_cost is not None and self.padded_cost is not None:
            rows["real"] += f", which costs {amount(self.real_cost)}"
            rows["padded"] += f", which costs {amount(self.padded_cost)}"
            rows["waste"] = f"{self.waste:.2%} of the cost{least}"
        if self.cropped or self.fixed:
            share = self.cropped / (self.real + self.cropped or 1)
            rows["cropped"] = f"{amount(self.cropped)} ({share:.2%} of the data)"
        if self.fixed and not self.packed:
            rows["note"] = "time_dim is fixed, so bucketing changes nothing"
        return "\n".join(f"{name:<10} {value}" for name, value in rows.items())


def padding_report(
    batches: Iterable[Sequence[int]],
    lengths: ArrayLike,
    regime: Regime | Sequence[Regime] = NativeLength(),
    *,
    packed: bool | None = None,
    cost: Cost | None = None,
) -> PaddingReport:
    """Measure how much of `batches` is padding, without loading any data.

    Args:
        batches: Any iterable of index lists. For an omniloader sampler, the report covers this
            rank's whole current epoch, and the sampler does not advance.
        lengths: Each sample's length by dataset index, of shape `(n,)` or `(n, fields)`.
        regime: How the collator pads. Give one regime, or one for each field. For packs it pads
            the whole row, after the sampler's own `regime` has rounded each sample.
        packed: Whether each batch is one row of samples, joined end to end. The default is the
            sampler's own setting, so pass it only for a plain list of packs.
        cost: Maps an array of lengths to their costs. The default is the sampler's own `cost`.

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
        share, limits = plans_of(batches).share, plans_of(batches).planner.limits
        plan = chained([share.of(part).joined() for part in whole_epoch(batches)])
    else:
        plan, limits = _plan_of(batches), Limits()
    if cost is not None and not callable(cost):
        raise TypeError(f"cost must be a function of an array of lengths, got {cost!r}")
    packed = limits.pricing.packed if packed is None else bool(packed)
    pricing = Pricing(packed, cost or limits.pricing.cost)
    samples = widened(array[as_indices("batches", plan.indices, len(array))])
    starts, sizes = plan.offsets[:-1], np.diff(plan.offsets)

    if packed:
        rounding = Limits(regime=limits.regime) if limits.pricing.packed else Limits()
        room = rounding.room(samples)
        rows, uncropped = np.add.reduceat(room, starts), np.minimum(samples, room)
        counts, widths = np.ones_like(sizes), padded_lengths(rows, regimes)
        costs = pricing.of_batches(room, plan.offsets) + _filler_costs(pricing, widths - rows)
        whole, kept = np.add.reduceat(samples, starts), np.add.reduceat(uncropped, starts)
        kept = np.minimum(kept, widths)
    else:
        counts, widths = sizes, padded_lengths(np.maximum.reduceat(samples, starts), regimes)
        costs = pricing.of_samples(widths) * counts
        whole = samples
        kept = uncropped = np.minimum(samples, np.repeat(widths, counts, axis=0))

    padded_sizes = field_sum(widths) * counts
    real, padded = kept.sum().item(), padded_sizes.sum().item()
    costs = costs if pricing.cost else padded_sizes
    useful = pricing.of_samples(uncropped).sum().item() if pricing.cost else real
    spent = costs.sum().item()
    least = None if packed else _least_cost(samples, sizes, regimes, pricing)
    worst = np.argsort(-costs, kind="stable")[:1]
    return PaddingReport(
        real=real,
        padded=padded,
        waste=wasted_share(useful, spent),
        num_batches=len(plan),
        num_shapes=len(np.unique(np.column_stack([counts, widths]), axis=0)),
        costliest=next(plan.serving(worst).batches(), []),
        costliest_size=padded_sizes[worst].sum().item(),
        # Sums of floats differ in their last bit, so the least could exceed what was spent.
        least_waste=None if least is None else wasted_share(useful, min(least, spent)),
        cropped=(whole - kept).sum().item(),
        packed=packed,
        fixed=all(isinstance(each, FixedLength) for each in regimes),
        real_cost=useful if pricing.cost else None,
        padded_cost=spent if pricing.cost else None,
    )


def wasted_share(useful: float, spent: float) -> float:
    return max(0.0, 1 - useful / spent) if spent else 0.0


def amount(size: float) -> str:
    return f"{size:,.2f}".removesuffix(".00")


def _filler_costs(pricing: Pricing, gaps: Array) -> Array:
    """Return the cost of filling each pack's gap. The filler counts as one more sample."""
    gaps = np.maximum(gaps, 0)
    return pricing.of_samples(gaps) * (field_sum(gaps) > 0)


def _least_cost(
    samples: Array, sizes: Array, regimes: list[Regime], pricing: Pricing
) -> float | None:
    """Return the lowest cost of as many padded batches of this size, where it can be computed."""
    if not len(sizes) or samples.ndim > 1 or len(samples) <= (len(sizes) - 1) * sizes.max():
        return None
    costs = np.sort(pricing.of_samples(padded_lengths(samples, regimes)))
    return Pricing().of_batches(costs, spread_offsets(costs, int(sizes.max()))).sum().item()


def _plan_of(batches: Iterable[Sequence[int]]) -> Plan:
    if hasattr(batches, "batch_sampler") and hasattr(batches, "dataset"):
        raise TypeError("batches must yield indices, not data; pass the loader's batch_sampler")
    try:
        lists = [list(batch) for batch in batches]
    except TypeError:
        raise TypeError("batches must yield index lists, as a batch sampler does") from None
    sizes = [len(batch) for batch in lists]
    if 0 in sizes:
        raise ValueError(f"batch {sizes.index(0)} is empty")
    indices: Array = np.array(list(chain.from_iterable(lists)))
    return Plan(indices, offsets_of(sizes), np.arange(len(sizes)))
