"""Batches of a fixed padded size: many short samples, or a few long ones."""

from collections.abc import Sequence
from typing import Literal

from numpy.typing import ArrayLike

from omniloader._core.costs import Cost
from omniloader._core.policies import Budget
from omniloader._core.regimes import NativeLength, Regime
from omniloader._indexed.order import SizedSampler
from omniloader.sampling.planned import ApartKeys, PlannedBatchSampler

__all__ = ["TokenBudgetBatchSampler"]


class TokenBudgetBatchSampler(PlannedBatchSampler):
    """Make the fewest batches that hold at most `max_tokens` each, including their padding.

    The arguments are those of `PlannedBatchSampler` and `Budget`.

    Examples:
        >>> list(TokenBudgetBatchSampler(range(6), [2, 6, 2, 3, 5, 2], 12, shuffle=False))
        [[0, 2, 5, 3], [4, 1]]
    """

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
        num_batches: int | None = None,
        window: int | None = None,
        group_by: ArrayLike | None = None,
        together: ArrayLike | None = None,
        apart: ApartKeys | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        policy = Budget(
            max_tokens,
            max_batch_size=max_batch_size,
            regime=regime,
            oversize=oversize,
            cost=cost,
            max_cost=max_cost,
        )
        super().__init__(
            sampler,
            lengths,
            policy,
            pool_size=pool_size,
            num_batches=num_batches,
            window=window,
            group_by=group_by,
            together=together,
            apart=apart,
            shuffle=shuffle,
            seed=seed,
        )
