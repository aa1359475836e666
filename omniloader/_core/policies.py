"""Policies: who shares a batch, decided from lengths alone."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from omniloader._checks import (
    Array,
    as_lengths,
    one_of,
    positive_number,
    whole_number,
    whole_number_or_none,
)
from omniloader._core.buckets import cut_buckets
from omniloader._core.budgets import cut_budgets
from omniloader._core.costs import Cost, Pricing
from omniloader._core.dealing import pack_loads
from omniloader._core.limits import Limits
from omniloader._core.plan import each_part, even_offsets
from omniloader._core.regimes import NativeLength, Regime, as_regimes

Oversize: TypeAlias = Literal["error", "skip", "alone", "split", "truncate"]


class Policy(ABC):
    """Decides which samples share a batch. Subclass it and write `cut`.

    A policy knows nothing of epochs, ranks or files. A batch that it makes may be split later, to
    even out the ranks or to keep a rule.

    Attributes:
        cost: An attribute or method that maps an array of lengths to their costs. By default a
            sample costs its length.
        packed: Whether a batch costs the sum over its samples, and not its count times its longest.
    """

    cost: Cost | None = None
    packed: ClassVar[bool] = False

    @abstractmethod
    def cut(self, lengths: Array) -> tuple[ArrayLike, ArrayLike]:
        """Cut one pool of samples into batches.

        Args:
            lengths: The pool's lengths in the epoch's order, as int64 or float64; never empty.

        Returns:
            `order`, a permutation of the positions in `lengths`, and `offsets`, rising from 0 to
                `len(lengths)`. Batch `b` holds the samples at `order[offsets[b]:offsets[b + 1]]`.
        """


class _BuiltIn(Policy):
    @override
    def cut(self, lengths: ArrayLike) -> tuple[Array, Array]:
        return cut_pools(self, limits_of(self).room(as_lengths(lengths)), None)

    def _set(self, **checked: Any) -> None:
        if self.cost is not None and not callable(self.cost):
            raise TypeError(f"cost must be a function of an array of lengths, got {self.cost!r}")
        vars(self).update(checked)


@dataclass(frozen=True)
class Buckets(_BuiltIn):
    """Batches of `batch_size` samples with similar lengths.

    Attributes:
        batch_size: The number of samples in a full batch.
        remainder: What to do when `batch_size` does not divide the epoch. `"single"` makes one
            short batch where that saves most padding. `"spread"` lets any batch of the last pool
            be short, which pads less still.
        drop_last: Leave out the epoch's last `n % batch_size` samples instead.
        cost: Maps an array of lengths to their costs, for balancing ranks.

    Examples:
        >>> Buckets(2).cut([9, 1, 8, 2])
        (array([1, 3, 2, 0]), array([0, 2, 4]))
    """

    batch_size: int
    _: KW_ONLY
    remainder: Literal["single", "spread"] = "single"
    drop_last: bool = False
    cost: Cost | None = None

    def __post_init__(self) -> None:
        if one_of("remainder", self.remainder, ("single", "spread")) == "spread" and self.drop_last:
            warnings.warn("remainder='spread' has no effect with drop_last=True", stacklevel=3)
        self._set(
            batch_size=whole_number("batch_size", self.batch_size),
            remainder="single" if self.drop_last else self.remainder,
            drop_last=bool(self.drop_last),
        )


@dataclass(frozen=True)
class _Limited(_BuiltIn):
    max_tokens: float | Sequence[float] | None = None
    _: KW_ONLY
    max_batch_size: int | None = None
    regime: Regime | Sequence[Regime] = NativeLength()
    oversize: Oversize = "error"
    cost: Cost | None = None
    max_cost: float | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is None and self.max_cost is None:
            raise TypeError(f"{type(self).__name__} needs a limit: give max_tokens or max_cost")
        one_of("oversize", self.oversize, ("error", "skip", "alone", "split", "truncate"))
        self._set(
            max_tokens=None if self.max_tokens is None else as_token_limits(self.max_tokens),
            max_batch_size=whole_number_or_none("max_batch_size", self.max_batch_size),
            regime=as_regimes(self.regime),
            max_cost=None if self.max_cost is None else positive_number("max_cost", self.max_cost),
        )


@dataclass(frozen=True)
class Budget(_Limited):
    """The fewest padded batches that stay within a limit: many short samples, or a few long ones.

    Attributes:
        max_tokens: The limit on `count * padded length`, in the unit of the lengths. For several
            fields, give one limit for each.
        max_batch_size: The most samples in a batch.
        regime: How the collator will pad, so that its padding counts. Give one, or one per field.
        oversize: What happens to a sample over the limit. It is an `"error"`, is left out with one
            warning (`"skip"`), or is a batch of its own (`"alone"`). A loader can also
            `"split"` or `"truncate"` it, and counts what it skips instead of warning.
        cost: Maps an array of lengths, `(n,)` or `(n, fields)`, to `n` costs. It must never fall
            as a length grows.
        max_cost: The limit on `count * cost(padded lengths)`.

    Examples:
        >>> Budget(12).cut([2, 6, 2, 3, 5, 2])
        (array([0, 2, 5, 3, 4, 1]), array([0, 4, 6]))
    """


@dataclass(frozen=True)
class Packs(_Limited):
    """Few batches whose lengths sum to at most `max_tokens`, for `PackedCollator` to join.

    It takes the arguments of `Budget`. Here `regime` rounds each sample up, and `max_cost` limits
    the sum of the samples' costs.

    Under one limit, there are never more packs than best-fit decreasing makes of the same pool.
    Whole lengths are also packed by an exact search, which often finds the fewest packs.

    Examples:
        >>> Packs(10).cut([7, 5, 3, 3, 2])
        (array([0, 2, 1, 3, 4]), array([0, 2, 5]))
    """

    packed: ClassVar[bool] = True


def limits_of(policy: Policy) -> Limits:
    """Return what is known of the batches that `policy` allows."""
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy such as Budget(4096), got {policy!r}")
    pricing = Pricing(bool(policy.packed), policy.cost)
    if isinstance(policy, _Limited):
        fields: dict[str, Any] = vars(policy)
        names = ("max_batch_size", "max_tokens", "max_cost", "regime", "oversize")
        return Limits(pricing, **{name: fields[name] for name in names})
    return Limits(pricing, policy.batch_size if isinstance(policy, Buckets) else None)


def check_indexed(policy: Policy) -> Policy:
    """Refuse a policy that would cut samples, where batches are only lists of indices."""
    if (oversize := limits_of(policy).oversize) in ("split", "truncate"):
        raise ValueError(
            f"oversize={oversize!r} changes samples, which only a Loader can do; use one, or "
            "wrap the dataset in ChunkedDataset, and pass its lengths"
        )
    return policy


def has_own_cut(policy: Policy) -> bool:
    return type(policy).cut is not _BuiltIn.cut


def cut_pools(policy: Policy, room: Array, pool_size: int | None) -> tuple[Array, Array]:
    """Cut each run of `pool_size` samples as a built-in policy does. `room` is rounded already."""
    limits = limits_of(policy)
    if not len(room):
        return np.arange(0), np.arange(1)
    if isinstance(policy, Buckets):
        spread = policy.remainder == "spread"
        return cut_buckets(room, policy.batch_size, pool_size, spread, limits.pricing)
    if isinstance(policy, Budget):
        return cut_budgets(room, limits, pool_size)
    loads, most = limits.loads(room)
    return each_part(even_offsets(len(room), pool_size), lambda pool: pack_loads(loads[pool], most))


def as_token_limits(max_tokens: float | Sequence[float]) -> float | tuple[float, ...]:
    limits = np.asarray(max_tokens)
    if limits.dtype.kind not in "iuf" or not limits.size:
        raise TypeError(f"max_tokens must be a number, or one for each field, got {max_tokens!r}")
    checked = tuple(positive_number("max_tokens", limit) for limit in limits.ravel().tolist())
    return checked if len(checked) > 1 else checked[0]
