"""Index streams: which samples an epoch holds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import numpy as np
from torch.utils.data import Sampler
from typing_extensions import override

from omniloader._checks import Array, whole_number
from omniloader.sampling._ranks import resolve_rank
from omniloader.sampling.mixing import MixingStrategy
from omniloader.sampling.seeding import _permutation, epoch_seed

__all__ = ["OmniSampler", "ShuffledSampler", "SizedSampler"]


@runtime_checkable
class SizedSampler(Protocol):
    """Anything that yields dataset indices and has a length: a torch sampler, a list, a `range`.

    A stream may repeat indices or cover a subset. If it has an `epoch` attribute, that is the
    epoch of the batch sampler over it.
    """

    def __iter__(self) -> Iterator[int]: ...

    def __len__(self) -> int: ...


class _ArrayStream(Sampler[int], ABC):
    """A stream that is a function of the epoch, and hands that epoch over as one array."""

    def __init__(self, epoch: int) -> None:
        self.epoch = whole_number("epoch", epoch, 0)
        self._requests = 0  # lets a batch sampler see a set_epoch that changed nothing

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next pass yields."""
        self.epoch = whole_number("epoch", epoch, 0)
        self._requests += 1

    @abstractmethod
    def _indices(self, epoch: int) -> Array: ...

    @override
    def __iter__(self) -> Iterator[int]:
        return iter(self._indices(self.epoch).tolist())


class ShuffledSampler(_ArrayStream):
    """A permutation of `range(size)` for each epoch. It never shards.

    Examples:
        >>> sampler = ShuffledSampler(5)
        >>> sampler.set_epoch(3)
        >>> sorted(sampler)
        [0, 1, 2, 3, 4]
    """

    def __init__(self, size: int, seed: int = 0) -> None:
        super().__init__(0)
        self.size = whole_number("size", size, 0)
        self.seed = whole_number("seed", seed, 0)

    def __len__(self) -> int:
        return self.size

    @override
    def _indices(self, epoch: int) -> Array:
        return _permutation(self.size, epoch_seed(self.seed, epoch, "shuffle"))


class OmniSampler(_ArrayStream):
    """The indices that a mixing strategy draws from concatenated datasets.

    Like `DistributedSampler`, it takes its rank from an initialised process group, and gives
    each rank an equal share. `DistributedBatchSampler` reads it whole, unless a rank was given.

    Args:
        strategy: The mix.
        epoch: The first epoch.
        num_replicas: The number of ranks.
        rank: This process's rank.
        drop_last: Make shares equal by trimming the epoch, instead of wrapping round.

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

    def __len__(self) -> int:
        total = sum(self.strategy._counts(self.epoch))
        return total // self.num_replicas if self.drop_last else -(-total // self.num_replicas)

    @override
    def _indices(self, epoch: int) -> Array:
        indices = self.strategy._indices(epoch)
        excess = len(indices) % self.num_replicas
        if excess:
            size = len(indices) - excess + (0 if self.drop_last else self.num_replicas)
            indices = np.resize(indices, size)
        return indices[self.rank :: self.num_replicas]
