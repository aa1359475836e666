"""Index samplers: which samples an epoch holds."""

import copy
from typing import Any

import numpy as np
from typing_extensions import override

from omniloader._checks import Array
from omniloader._indexed.order import ArraySampler
from omniloader._run.ranks import group_size, resolve_rank
from omniloader.sampling import _guards
from omniloader.sampling.mixing import MixingStrategy


class OmniSampler(ArraySampler):
    """The indices that a mixing strategy draws from concatenated datasets.

    Like `DistributedSampler`, it takes its rank from an initialised process group, and gives
    each rank an equal share. Inside a `DistributedBatchSampler` it yields all indices instead,
    unless you pass `num_replicas` or `rank`.

    Args:
        strategy: Says how many samples each dataset contributes.
        epoch: The first epoch.
        num_replicas: The number of ranks.
        rank: This process's rank.
        drop_last: Make the ranks' shares equal by dropping indices, instead of repeating some.

    Examples:
        >>> from omniloader import RoundRobinStrategy
        >>> [index < 100 for index in OmniSampler(RoundRobinStrategy([100, 2]))]
        [True, False, True, False]
    """

    def __init__(
        self,
        strategy: MixingStrategy,
        epoch: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        drop_last: bool = False,
    ) -> None:
        if not isinstance(strategy, MixingStrategy):
            raise TypeError(f"strategy must be a MixingStrategy instance, got {strategy!r}")
        super().__init__(epoch)
        self.strategy = strategy
        self.num_replicas, self.rank = resolve_rank(num_replicas, rank)
        self.drop_last = drop_last
        self._rank_inferred = num_replicas is None and rank is None
        self._assumed_alone = num_replicas is None and not group_size()

    @override
    def set_epoch(self, epoch: int) -> None:
        # Under dispatch_batches=True, this is the only call that every process makes.
        _guards.check_dispatch(self.num_replicas)
        super().set_epoch(epoch)

    @override
    def check_ranks(self) -> None:
        _guards.check_omni_sampler(self.num_replicas, self._assumed_alone)

    def __len__(self) -> int:
        total = sum(self.strategy.counts_at(self.epoch))
        return total // self.num_replicas if self.drop_last else -(-total // self.num_replicas)

    @override
    def order_at(self, epoch: int) -> Array:
        indices = self.strategy.order_at(epoch)
        excess = len(indices) % self.num_replicas
        if excess:
            size = len(indices) - excess + (0 if self.drop_last else self.num_replicas)
            indices = np.resize(indices, size)
        return indices[self.rank :: self.num_replicas]

    @override
    def inputs_at(self, epoch: int) -> list[Any]:
        return [self.num_replicas, self.rank, self.drop_last, *self.strategy.inputs_at(epoch)]

    @override
    def unsharded(self) -> "OmniSampler":
        if not self._rank_inferred:
            return self
        whole = copy.copy(self)
        whole.num_replicas, whole.rank = 1, 0
        return whole
