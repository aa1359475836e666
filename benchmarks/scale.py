"""A billion samples: windows over a lazy order and a memmap, beside planning the whole epoch.

It writes a file of two bytes a sample to a temporary folder.
"""

import argparse
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from common import best_times, drain, header, lognormal, peak_bytes, row

import omniloader as ol

WINDOW, SMALL = 1_000_000, 10_000_000
POLICIES = {
    "buckets of 32": (ol.Buckets(32), {"pool_size": 3200}),
    "budget of 16,384": (ol.Budget(16_384), {}),
    "packs of 4,096": (ol.Packs(4096), {}),
}


def mapped_lengths(folder, size):
    block, path = lognormal(SMALL).clip(max=4096).astype(np.uint16), Path(folder, f"{size}")
    with path.open("wb") as file:
        for start in range(0, size, SMALL):
            block[: size - start].tofile(file)
    return np.memmap(path, np.uint16, "r")


def build(lengths, name, ranks=1, window=WINDOW):
    policy, options = POLICIES[name]
    stream = ol.ShuffledSampler(len(lengths), lazy=window is not None)
    sampler = ol.PlannedBatchSampler(stream, lengths, policy, window=window, **options)
    return ol.DistributedBatchSampler(sampler, ranks, 500) if ranks > 1 else sampler


def first_batch(make, state=None):
    sampler = make()
    if state:
        sampler.load_state_dict(state)
    return next(iter(sampler))


def state_after(sampler, samples):
    """Run until all ranks have served about so many samples. This rank stands for the others."""
    for batch in sampler:
        samples -= len(batch) * getattr(sampler, "num_replicas", 1)
        if samples <= 0:
            return sampler.state_dict()


def starting(small, large):
    columns = "at 10M", "at the large size", "ratio", "resuming at 90%", "ratio", "peak memory"
    header(f"Time to the first batch, for {len(large):,} samples", "policy", "ranks", *columns)
    # Buckets get there quickest. Each policy takes over from them, and runs three more windows.
    far = state_after(build(large, "buckets of 32", 1024), 0.9 * len(large))
    for name in POLICIES:
        for ranks in (1, 1024):
            few, many = (partial(build, lengths, name, ranks) for lengths in (small, large))
            (sampler := many()).load_state_dict(far, replan=True)
            state = state_after(sampler, 3 * WINDOW)
            runs = (partial(first_batch, *each) for each in ((few,), (many,), (many, state)))
            base, first, resume = best_times(*runs, rounds=3)
            batches = 3 * WINDOW // ranks // len(first_batch(many))
            peak = peak_bytes(lambda many=many, count=batches: drain(islice(many(), count)))
            times = f"{base:.2f} s", f"{first:.2f} s", f"{first / base:.1f}x", f"{resume:.2f} s"
            row(name, ranks, *times, f"{resume / first:.1f}x", f"{peak / 1e6:.0f} MB")


def against_the_whole_epoch(small, large):
    columns = "batches", "whole epoch's", "padding", "whole epoch's", "speed", "at the large size"
    header("Windows beside planning the whole epoch, at 10M", "policy", *columns)
    for name in POLICIES:
        windows, whole = (partial(build, small, name, window=size) for size in (WINDOW, None))
        ours, theirs = (ol.padding_report(make(), small) for make in (windows, whole))
        own, far, peer = best_times(
            lambda make=windows: drain(make()),
            lambda name=name, count=ours.num_batches: drain(islice(build(large, name), count)),
            lambda make=whole: drain(make()),
            rounds=2,
        )
        counts = f"{ours.num_batches:,}", f"{theirs.num_batches:,}"
        speeds = f"{peer / own:.2f}x", f"{peer / far:.2f}x"
        row(name, *counts, f"{ours.waste:.3%}", f"{theirs.waste:.3%}", *speeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000_000)
    size = parser.parse_args().size
    with tempfile.TemporaryDirectory() as folder:
        small, large = mapped_lengths(folder, SMALL), mapped_lengths(folder, size)
        against_the_whole_epoch(small, large)
        starting(small, large)
