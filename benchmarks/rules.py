"""Costs, rules and `balance` on real lengths.

The folder holds lengths/{clippy_code,gsm8k,librispeech_100}.txt and banking77.{txt,tsv}, as the
docs describe. Without it, generated lengths of about those shapes stand in.
"""

import argparse
import heapq
import warnings
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from common import best_times, drain, header, lognormal, row

import omniloader as ol


def attention(lengths):
    return lengths + lengths**2 / 24576


def area(lengths):
    return lengths[:, 0] * lengths[:, 1]


def sampler(lengths, policy, stream=None, **options):
    stream = stream or ol.ShuffledSampler(len(lengths))
    return ol.PlannedBatchSampler(stream, lengths, policy, **options)


def world(inner, size):
    return [ol.DistributedBatchSampler(inner, size, rank) for rank in range(size)]


def idle(ranks, cost):
    costs = np.array([[cost(batch) for batch in rank] for rank in ranks])
    return 1 - costs.mean(axis=0).sum() / costs.max(axis=0).sum()


def long_documents(lengths):
    columns = "files", "balanced by", "packs", "compute idle"
    header("Code files in packs of 32,768 on 8 ranks", *columns)
    for files in (lengths, np.random.RandomState(0).choice(lengths, 20_000)):
        pieces = ol.ChunkedDataset(files, files, 32_768).lengths
        for name, cost in (("tokens", None), ("n + n**2 / 24576", attention)):
            ranks = world(sampler(pieces, ol.Packs(32_768, cost=cost)), 8)
            lost = idle(ranks, lambda pack, pieces=pieces: attention(pieces[pack]).sum())
            row(f"{len(files):,}", name, f"{8 * len(ranks[0]):,}", f"{lost:.1%}")

    header("Code files in packs of 2,048", "method", "tokens lost", "packs", "lower bound")
    pieces = ol.ChunkedDataset(lengths, lengths, 2048).lengths
    for name, each in (("oversize='skip'", lengths), ("ChunkedDataset", pieces)):
        packs = list(sampler(each, ol.Packs(2048, oversize="skip")))
        served = sum(each[pack].sum() for pack in packs)
        row(name, f"{1 - served / lengths.sum():.1%}", len(packs), -(-served // 2048))


def transducer(seconds):
    """Frames at 25 a second, and 2.5 to 4.5 tokens a second."""
    rates = np.random.RandomState(0).uniform(2.5, 4.5, len(seconds))
    lengths = np.ceil(np.column_stack([seconds * 25, seconds * rates])).astype(int)
    limits = 8 * lengths.max(axis=0)
    max_cost = 8 * lengths.max(axis=0).prod()

    def greedy(keys):
        count, size, longest = 1, 0, (0, 0)
        for pair in lengths[np.argsort(keys, kind="stable")].tolist():
            size, longest = size + 1, tuple(map(max, longest, pair))
            if size * longest[0] * longest[1] > max_cost:
                count, size, longest = count + 1, 1, pair
        return count

    header(f"A transducer's budget of {max_cost:,} frames x tokens", "method", "batches")
    row("a limit for each field", len(sampler(lengths, ol.Budget(limits))))
    for name, keys in zip(("frames", "tokens", "cost"), (*lengths.T, area(lengths)), strict=True):
        row(f"greedy after sorting by {name}", greedy(keys))
    batches = list(sampler(lengths, ol.Budget(cost=area, max_cost=max_cost)))
    assert all(len(batch) * lengths[batch].max(axis=0).prod() <= max_cost for batch in batches)
    row("max_cost", len(batches))


def karmarkar_karp(costs, count):
    """Return the ranks' totals by the largest differencing method."""
    heap = [(-cost, [cost] + [0] * (count - 1)) for cost in costs]
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, first), (_, second) = heapq.heappop(heap), heapq.heappop(heap)
        merged = sorted(map(sum, zip(first, reversed(second), strict=True)), reverse=True)
        heapq.heappush(heap, (merged[-1] - merged[0], merged))
    return heap[0][1]


def rollouts():
    header("512 rollouts on 8 ranks, worst of 20 draws", "method", "slowest over mean", "time")
    draws = np.random.RandomState(0).lognormal(6.5, 0.8, (20, 512)).clip(1, 8192).astype(int)

    def balanced(policy, lengths):
        def cost(batch):
            costs = attention(lengths[batch])
            return costs.sum() if policy.packed else len(batch) * costs.max()

        return [sum(map(cost, share)) for share in ol.balance(lengths, 8, policy)]

    methods = {
        "in turn": lambda lengths: attention(lengths).reshape(-1, 8).sum(axis=0),
        "Karmarkar-Karp, no micro-batches": lambda n: karmarkar_karp(attention(n).tolist(), 8),
        "balance, packs of 16,384": partial(balanced, ol.Packs(16_384, cost=attention)),
        "balance, budget of 16,384": partial(balanced, ol.Budget(16_384, cost=attention)),
    }
    for name, method in methods.items():
        worst = max(np.max(totals) / np.mean(totals) for totals in map(method, draws))
        (time,) = best_times(lambda method=method: list(map(method, draws)), rounds=2)
        row(name, f"{worst:.4f}x", f"{time / len(draws) * 1000:.1f} ms")


def kept_apart(title, lengths, keys, apart, stream=None):
    header(title, "batches of 32", "count", "with a key twice", "padding saved")
    build = partial(sampler, lengths, ol.Buckets(32), stream)
    kinds = {
        "random": build(pool_size=32),
        "bucketed": build(pool_size=3200),
        "apart": build(pool_size=3200, apart=apart),
        "apart, whole epoch": build(apart=apart),
    }
    if stream:
        kinds["spread, as by Loader"] = each = build(pool_size=3200)
        each._cursor.replan(replace(each._cursor.feed.planner, spread_copies=True))
    padded = {name: ol.padding_report(each, lengths).padded for name, each in kinds.items()}
    for name, each in kinds.items():
        saved = (padded["random"] - padded[name]) / (padded["random"] - padded["bucketed"])
        clashes = [len(set(keys[batch])) < len(batch) for batch in each]
        row(name, len(clashes), sum(clashes), f"{saved:.0%}")


def fewer_ranks(lengths):
    def padded(batch):
        return len(batch) * lengths[batch].max()

    columns = "fresh on 7", "after 10% on 8", "after 50%", "after 90%"
    header("Compute lost to waiting, from 8 ranks to 7", "policy", *columns)
    for policy in (ol.Buckets(8), ol.Budget(4848)):
        make = partial(sampler, lengths, policy, pool_size=800 if policy == ol.Buckets(8) else None)
        losses = [idle(world(make(), 7), padded)]
        for share in (0.1, 0.5, 0.9):
            before, ranks = world(make(), 8)[0], world(make(), 7)
            drain(islice(before, int(share * len(before))))
            for rank in ranks:
                rank.load_state_dict(before.state_dict())
            losses.append(idle(ranks, padded))
        name = "buckets of 8" if policy == ol.Buckets(8) else "budget of 4,848"
        row(name, *(f"{loss:.1%}" for loss in losses))


def speed(size=1_000_000):
    header(f"Planning {size:,} samples, over plain bucketing", "rule", "buckets", "budget", "packs")
    lengths, random = lognormal(size).clip(max=4096), np.random.RandomState(1)
    mix = ol.OmniSampler(ol.TemperatureStrategy([size - size // 50, size // 50], 3))
    rules = {
        "none": {},
        "group_by, 100 keys": {"group_by": random.randint(100, size=size)},
        "together, groups of 4": {"together": random.permutation(size) // 4},
        "apart, 1,000 keys": {"apart": random.randint(1000, size=size)},
        "apart='copies'": {"apart": "copies", "stream": mix},
        "cost": {},
    }

    def epoch(policy, **options):
        return lambda: drain(sampler(lengths, policy, **options))

    for name, options in rules.items():
        costed = {"cost": attention, "max_cost": 17_000} if name == "cost" else {}
        plain, *times = best_times(
            epoch(ol.Buckets(32), pool_size=3200),
            epoch(ol.Buckets(32, cost=costed.get("cost")), pool_size=3200, **options),
            epoch(ol.Budget(16_384, **costed), **options),
            epoch(ol.Packs(16_384, **costed), **options),
            rounds=3,
        )
        row(name, *(f"{time / plain:.1f}x" for time in times))


def rare_keys():
    header("same_group with Zipf keys, windows of 2,000, 4 ranks", "samples", "time a sample")

    def epoch(size):
        keys = np.random.RandomState(0).zipf(1.3, size)
        inner = sampler(lognormal(size).clip(max=800), ol.Budget(1600), group_by=keys, window=2000)
        return lambda: drain(ol.DistributedBatchSampler(inner, 4, 0, same_group=True, tail="drop"))

    sizes = np.array([10_000, 100_000])
    times = best_times(*map(epoch, sizes.tolist()), rounds=2) / sizes
    for size, time in zip(sizes, times, strict=True):
        row(f"{size:,}", f"{time / times[0]:.2f}x")


def data_sets(folder):
    if folder is None:
        random = np.random.RandomState(0)
        seconds = (17 - random.exponential(4, 28_539)).clip(1.4).round(2)
        code = random.lognormal(6.8, 1.3, 2342).astype(int) + 1
        return (
            code,
            lognormal(7473).clip(max=434),
            seconds,
            lognormal(10_003) // 12,
            random.randint(77, size=10_003),
        )
    code, maths, queries = (
        np.loadtxt(folder / f"lengths/{name}.txt", int)
        for name in ("clippy_code", "gsm8k", "banking77")
    )
    labels = [line.split("\t")[0] for line in (folder / "banking77.tsv").read_text().splitlines()]
    return (
        code,
        maths,
        np.loadtxt(folder / "lengths/librispeech_100.txt"),
        queries,
        np.array(labels),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    code, maths, seconds, queries, labels = data_sets(parser.parse_args().folder)
    warnings.simplefilter("ignore")
    long_documents(code)
    transducer(seconds)
    rollouts()
    mix = ol.OmniSampler(ol.TemperatureStrategy([28_000, 539], 3))
    kept_apart("Speech, oversampled: copies", seconds, np.arange(len(seconds)), "copies", mix)
    kept_apart("Queries: labels", queries, labels, labels)
    fewer_ranks(maths)
    rare_keys()
    speed()
