"""What Loader costs beside its own parts in a plain DataLoader: for a batch, and at a billion."""

import argparse
import tempfile
from functools import partial
from itertools import islice

import torch
from common import best_times, drain, header, lognormal, peak_bytes, row
from scale import POLICIES, WINDOW, build, first_batch, mapped_lengths
from torch.utils.data import DataLoader, Subset

import omniloader as ol


def each_batch(size):
    columns = "policy", "workers", "DataLoader", "Loader", "ratio", "more"
    header("Time for a batch", *columns)
    lengths = lognormal(size).clip(max=2048)
    samples = [{"input_ids": torch.ones(n, dtype=torch.int64), "labels": 1} for n in lengths]
    data = Subset(samples, range(size))  # a plain list would be spared the seeding of each batch
    collate = ol.DynamicCollator(masks={"input_ids": "attention_mask"})
    for name, policy, pool in [
        ("buckets of 8", ol.Buckets(8), 800),
        ("buckets of 32", ol.Buckets(32), 3200),
        ("budget of 4,096", ol.Budget(4096), None),
    ]:
        for workers in (0, 2):
            order = ol.ShuffledSampler(size)
            sampler = ol.PlannedBatchSampler(order, lengths, policy, pool_size=pool)
            options = {"collate_fn": collate, "num_workers": workers}
            plain = DataLoader(data, batch_sampler=sampler, **options)
            ours = ol.Loader(data, policy, lengths, **options)

            def next_epoch(sampler=sampler, plain=plain):
                sampler.set_epoch(sampler.epoch + 1)
                drain(plain)

            theirs, own = best_times(next_epoch, partial(drain, ours), rounds=3) / len(ours) * 1e6
            times = f"{theirs:.0f} µs", f"{own:.0f} µs", f"{own / theirs:.2f}x"
            row(name, workers, *times, f"{own - theirs:.0f} µs")


def loader_of(lengths, name, **options):
    data, policy = range(len(lengths)), POLICIES[name][0]
    return ol.Loader(data, policy, lengths, window=WINDOW, collate_fn=list, **options)


def at_scale(lengths):
    columns = "policy", "sampler's", "Loader's", "ratio", "sampler's memory", "Loader's"
    header(f"The first batch of {len(lengths):,} samples, and peak memory", *columns)
    for name in POLICIES:
        makers = partial(build, lengths, name), partial(loader_of, lengths, name)
        theirs, own = best_times(*(partial(first_batch, make) for make in makers), rounds=3)
        count = int(2.5 * WINDOW) // len(first_batch(makers[0]))
        peaks = [peak_bytes(lambda m=make, n=count: drain(islice(m(), n))) for make in makers]
        times = f"{theirs:.2f} s", f"{own:.2f} s", f"{own / theirs:.2f}x"
        row(name, *times, *(f"{peak / 1e6:.0f} MB" for peak in peaks))

    def first_step():
        return next(loader_of(lengths, "budget of 16,384", step_size=256).steps("samples"))

    (seconds,), peak = best_times(first_step, rounds=3), peak_bytes(first_step)
    row("steps of 256", "", f"{seconds:.3f} s", "", "", f"{peak / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20_000)
    parser.add_argument("--size", type=int, default=1_000_000_000, help="0 leaves that table out")
    args = parser.parse_args()
    each_batch(args.samples)
    if args.size:
        with tempfile.TemporaryDirectory() as folder:
            at_scale(mapped_lengths(folder, args.size))
