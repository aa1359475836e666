"""Bucketing beside transformers' LengthGroupedSampler: padding, time and memory."""

import warnings
from functools import partial

import numpy as np
import torch
from common import (
    arguments,
    best_times,
    drain,
    header,
    length_sets,
    lognormal,
    one_field,
    peak_bytes,
    row,
)
from torch.utils.data import BatchSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from omniloader import (
    FixedWeightStrategy,
    LengthBucketBatchSampler,
    OmniSampler,
    PackingBatchSampler,
    ShuffledSampler,
    TieredLength,
    padding_report,
    tune,
)


def ours(lengths, batch_size=32, **options):
    return LengthBucketBatchSampler(ShuffledSampler(len(lengths)), lengths, batch_size, **options)


def theirs(lengths):
    generator = torch.Generator().manual_seed(0)
    return BatchSampler(LengthGroupedSampler(32, lengths=lengths, generator=generator), 32, False)


def epoch(build, *args, **options):
    return lambda: drain(build(*args, **options))


def padding(files):
    header("Waste at batch 32", "set", "random", "transformers", "default", "whole epoch, spread")
    for name, lengths in length_sets(files):
        samplers = (
            ours(lengths, bucket_multiplier=1),
            theirs(one_field(lengths).tolist()),
            ours(lengths),
            ours(lengths, bucket_multiplier=None, remainder="spread"),
        )
        row(name, *(f"{padding_report(each, lengths).waste:.2%}" for each in samplers))


def speed(sizes):
    columns = "samples", "transformers", "omniloader", "speed-up", "peak bytes a sample"
    header("Planning and iterating an epoch at batch 32", *columns)
    for size in sizes:
        lengths = lognormal(size)
        peer, own = best_times(epoch(theirs, lengths.tolist()), epoch(ours, lengths), rounds=3)
        peak = peak_bytes(epoch(ours, lengths)) / size
        row(f"{size:,}", f"{peer:.2f} s", f"{own:.2f} s", f"{peer / own:.1f}x", f"{peak:.0f}")


def remainders(sizes):
    columns = "samples", "lengths", "batch", "single", "spread", "ratio"
    header("A whole-epoch pool whose last batch would hold one sample", *columns)
    for size in sizes:
        for kind in ("integers", "floats"):
            for batch_size in (32, 1024):
                count = size // batch_size * batch_size + 1  # the most work for "spread"
                floats = np.random.RandomState(0).lognormal(2, 0.5, count)
                lengths = floats if kind == "floats" else lognormal(count)
                run = partial(epoch, ours, lengths, batch_size, bucket_multiplier=None)
                rounds = 3 if size <= 10**6 else 1
                single, spread = best_times(run(), run(remainder="spread"), rounds=rounds)
                times = f"{single:.2f} s", f"{spread:.2f} s", f"{spread / single:.1f}x"
                row(f"{size:,}", kind, batch_size, *times)


def hard_inputs(size):
    header(
        f"Hard inputs, over plain bucketing of {size:,} lengths", "input", "time", "ratio", "peak"
    )
    lengths, random = lognormal(size), np.random.RandomState(0)
    floats, eight = random.lognormal(2, 0.5, size), random.randint(1, 512, (size, 8))
    mix = OmniSampler(FixedWeightStrategy([size - 5, 5]))
    spread = {"bucket_multiplier": None, "remainder": "spread"}
    runs = {
        "a tensor as the stream": epoch(
            LengthBucketBatchSampler, torch.randperm(size), lengths, 32
        ),
        "half the mix from 5 samples": epoch(LengthBucketBatchSampler, mix, lengths, 32),
        "packing float lengths": epoch(PackingBatchSampler, ShuffledSampler(size), floats, 200),
        "spread, floats, batch 3": epoch(ours, floats, 3, **spread),
        "the same, rounded to hundredths": epoch(ours, floats.round(2), 3, **spread),
        "eight fields": epoch(ours, eight),
        "six tiers fitted to a tenth as many floats": lambda: TieredLength.fit(floats[::10], 6),
    }
    for name, run in runs.items():
        plain, own = best_times(epoch(ours, lengths), run, rounds=3)
        row(name, f"{own:.2f} s", f"{own / plain:.1f}x", f"{peak_bytes(run) / 1e6:.0f} MB")


def tuning(size):
    header(f"tune() over {size:,} lengths", "options", "time", "in transformers epochs")
    lengths = lognormal(size)
    for options in ({}, {"max_tokens": 8192, "ranks": 8}):
        run = partial(tune, lengths, 32, **options)
        peer, own = best_times(epoch(theirs, lengths.tolist()), run, rounds=3)
        row(options or "none", f"{own:.1f} s", f"{own / peer:.1f}")


if __name__ == "__main__":
    args = arguments(__doc__)
    warnings.simplefilter("ignore")
    padding(args.files)
    if args.sizes:
        speed(args.sizes)
        remainders(args.sizes[:1])
        hard_inputs(args.sizes[0])
        tuning(args.sizes[0])
