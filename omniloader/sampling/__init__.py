"""Which samples an epoch holds, who shares a batch, and which rank takes it."""

from omniloader._core.balancing import balance
from omniloader._core.policies import Buckets, Budget, Packs, Policy
from omniloader._core.seeding import epoch_seed
from omniloader._indexed.order import ShuffledSampler, SizedSampler
from omniloader.sampling.bucketing import LengthBucketBatchSampler
from omniloader.sampling.budgets import PackingBatchSampler, TokenBudgetBatchSampler
from omniloader.sampling.canonical import (
    CanonicalGroupBatchSampler,
    build_canonical_group_batch_sampler,
    build_canonical_mimo_data_loader,
    canonical_grid_size,
    covered_canonical_groups,
)
from omniloader.sampling.distributed import DistributedBatchSampler
from omniloader.sampling.indices import OmniSampler
from omniloader.sampling.mixing import (
    AnnealedTemperatureStrategy,
    FixedWeightStrategy,
    MixingStrategy,
    ProportionalStrategy,
    RoundRobinStrategy,
    TemperatureStrategy,
)
from omniloader.sampling.planned import PlannedBatchSampler
from omniloader.sampling.subsampling import ExhaustionPolicy, SubsampleConfig

__all__ = [
    "AnnealedTemperatureStrategy",
    "Buckets",
    "Budget",
    "CanonicalGroupBatchSampler",
    "DistributedBatchSampler",
    "ExhaustionPolicy",
    "FixedWeightStrategy",
    "LengthBucketBatchSampler",
    "MixingStrategy",
    "OmniSampler",
    "PackingBatchSampler",
    "Packs",
    "PlannedBatchSampler",
    "Policy",
    "ProportionalStrategy",
    "RoundRobinStrategy",
    "ShuffledSampler",
    "SizedSampler",
    "SubsampleConfig",
    "TemperatureStrategy",
    "TokenBudgetBatchSampler",
    "balance",
    "build_canonical_group_batch_sampler",
    "build_canonical_mimo_data_loader",
    "canonical_grid_size",
    "covered_canonical_groups",
    "epoch_seed",
]
