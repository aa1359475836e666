"""DistributedBatchSampler beside transformers' distributed samplers: compute lost, and time."""

import numpy as np
from common import arguments, best_times, header, length_sets, lognormal, one_field, row
from torch.utils.data import BatchSampler, DistributedSampler
from transformers.trainer_pt_utils import BatchRebalanceSampler, DistributedLengthGroupedSampler

from omniloader import DistributedBatchSampler, LengthBucketBatchSampler, ShuffledSampler

RANKS, BATCH = 8, 8


def bucketed(lengths, **options):
    return LengthBucketBatchSampler(ShuffledSampler(len(lengths)), lengths, BATCH, **options)


def grouped(lengths, rank):
    sampler = DistributedLengthGroupedSampler(BATCH, None, RANKS, rank, lengths=lengths.tolist())
    return BatchSampler(sampler, BATCH, drop_last=False)


def rebalanced(lengths, rank):
    return BatchRebalanceSampler(
        lengths.tolist(), RANKS * BATCH, RANKS, 1, rank=rank, drop_last=False
    )


def own_shard(lengths, rank):
    """At its best: one pool a shard, and one seed, so that the ranks' batch orders agree."""
    return LengthBucketBatchSampler(
        DistributedSampler(lengths, RANKS, rank), lengths, BATCH, None, remainder="spread"
    )


def ours(lengths, rank):
    return DistributedBatchSampler(bucketed(lengths), RANKS, rank)


def ours_whole(lengths, rank):
    return DistributedBatchSampler(bucketed(lengths, bucket_multiplier=None), RANKS, rank)


def compute_lost(build, lengths):
    """1 - real tokens / (ranks x the sum over steps of the slowest rank's padded size)."""
    shares = [list(build(lengths, rank)) for rank in range(RANKS)]
    costs = np.array([[len(batch) * lengths[batch].max() for batch in share] for share in shares])
    return 1 - lengths.sum() / (RANKS * costs.max(axis=0).sum())


def planning(size):
    lengths = lognormal(size)

    def sharded():
        return DistributedBatchSampler(bucketed(lengths), 1024, 0)

    def resume():
        sampler = sharded()
        sampler.load_state_dict(state)
        next(iter(sampler))

    saver = sharded()
    state = saver.state_dict(consumed=int(0.9 * len(list(saver))))
    plain, ranked, resumed = best_times(
        lambda: next(iter(bucketed(lengths))), lambda: next(iter(sharded())), resume
    )
    row(f"{size:,}", f"{plain:.2f} s", f"{ranked / plain:.2f}x", f"{resumed / plain:.2f}x")


if __name__ == "__main__":
    args = arguments(__doc__)
    builds = {
        "DistributedLengthGroupedSampler": grouped,
        "BatchRebalanceSampler": rebalanced,
        "bucketing each shard": own_shard,
        "omniloader": ours,
        "omniloader, whole epoch": ours_whole,
    }
    header(f"Compute lost on {RANKS} ranks of {BATCH} samples", "set", *builds)
    for name, lengths in length_sets(args.files):
        row(name, *(f"{compute_lost(build, one_field(lengths)):.1%}" for build in builds.values()))
    header("Time to the first batch", "samples", "plain", "1,024 ranks", "resumed at 90%")
    for size in args.sizes:
        planning(size)
