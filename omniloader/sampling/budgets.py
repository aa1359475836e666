"""Batches under a limit, padded or packed: many short samples, or a few long ones."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from numpy.typing import ArrayLike
from typing_extensions import Unpack

from omniloader._core.costs import Cost
from omniloader._core.policies import Budget, Packs
from omniloader._core.regimes import NativeLength, Regime
from omniloader._indexed.order import SizedSampler
from omniloader.sampling.planned import PlannedBatchSampler, PlanOptions


class _LimitedBatchSampler(PlannedBatchSampler):
    """The arguments that budgets and packs share."""

    _policy: ClassVar[type[Budget | Packs]]

    def __init__(
        self,
        sampler: SizedSampler,
        lengths: ArrayLike,
        max_tokens: float | Sequence[float] | None = None,
        *,
        max_batch_size: int | None = None,
        regime: Regime | Sequence[Regime] = NativeLength(),
        oversize: Literal["error", "skip", "alone"] = "error",
        cost: Cost | None = None,
        max_cost: float | None = None,
        pool_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        **options: Unpack[PlanOptions],
    ) -> None:
        policy = self._policy(
            max_tokens,
            max_batch_size=max_batch_size,
            regime=regime,
            oversize=oversize,
            cost=cost,
            max_cost=max_cost,
        )
        super().__init__(
            sampler, lengths, policy, pool_size=pool_size, shuffle=shuffle, seed=seed, **options
        )


class TokenBudgetBatchSampler(_LimitedBatchSampler):
    """Make the fewest batches that hold at most `max_tokens` each, including their padding.

    The arguments are those of `PlannedBatchSampler` and `Budget`.

    Examples:
        >>> list(TokenBudgetBatchSampler(range(6), [2, 6, 2, 3, 5, 2], 12, shuffle=False))
        [[0, 2, 5, 3], [4, 1]]
    """

    _policy = Budget


class PackingBatchSampler(_LimitedBatchSampler):
    """Group samples into packs of at most `max_tokens`, which `PackedCollator` joins into rows.

    The arguments are those of `PlannedBatchSampler` and `Packs`.

    Examples:
        >>> sorted(PackingBatchSampler(range(5), [7, 5, 3, 3, 2], 10))
        [[0, 2], [1, 3, 4]]
    """

    _policy = Packs
