"""Which samples an epoch holds, who shares a batch, and which rank takes it."""

from omniloader.sampling.bucketing import LengthBucketBatchSampler
from omniloader.sampling.budgets import TokenBudgetBatchSampler
from omniloader.sampling.canonical import (
    CanonicalGroupBatchSampler,
    build_canonical_group_batch_sampler,
    build_canonical_mimo_data_loader,
    canonical_grid_size,
    covered_canonical_groups,
)
from omniloader.sampling.distributed import DistributedBatchSampler
from omniloader.sampling.mixing import (
    AnnealedTemperatureStrategy,
    FixedWeightStrategy,
    MixingStrategy,
    ProportionalStrategy,
    RoundRobinStrategy,
    TemperatureStrategy,
)
from omniloader.sampling.packing import PackingBatchSampler
from omniloader.sampling.planned import PlannedBatchSampler
from omniloader.sampling.seeding import epoch_seed
from omniloader.sampling.streams import OmniSampler, ShuffledSampler, SizedSampler
from omniloader.sampling.subsampling import ExhaustionPolicy, SubsampleConfig

__all__ = [
    "AnnealedTemperatureStrategy",
    "CanonicalGroupBatchSampler",
    "DistributedBatchSampler",
    "ExhaustionPolicy",
    "FixedWeightStrategy",
    "LengthBucketBatchSampler",
    "MixingStrategy",
    "OmniSampler",
    "PackingBatchSampler",
    "PlannedBatchSampler",
    "ProportionalStrategy",
    "RoundRobinStrategy",
    "ShuffledSampler",
    "SizedSampler",
    "SubsampleConfig",
    "TemperatureStrategy",
    "TokenBudgetBatchSampler",
    "build_canonical_group_batch_sampler",
    "build_canonical_mimo_data_loader",
    "canonical_grid_size",
    "covered_canonical_groups",
    "epoch_seed",
]
