"""Streams: their batches against whole-epoch plans, their speed, and their cost in many lanes.

python benchmarks/streams.py [lengths ...]
"""

import json
import math
import tempfile
import time
import warnings
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch.distributed as dist
from common import arguments, best_times, drain, header, length_sets, one_field, row
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler
from torch.multiprocessing import start_processes

from omniloader import Buckets, Budget, Mix, Packs, Shards, StreamLoader
from omniloader._run import peers

SIZE, WINDOW, RANKS = 100_000, 10_000, 2


def resampled(lengths, size=SIZE):
    return np.random.RandomState(0).choice(one_field(lengths), size)


def sharded(lengths, count=16):
    """Return shards of samples that can be split, or for seconds of samples that hold a number."""
    tokens = np.zeros(math.ceil(lengths.max()), np.int8) if lengths.dtype.kind == "i" else None
    parts = np.array_split(lengths, count)

    def read(shard):
        return ({"n": n if tokens is None else tokens[:n]} for n in parts[shard].tolist())

    return Shards(range(count), read)


def limit(lengths, samples):
    return int(samples * lengths.mean())


def quality(sets):
    columns = ("budget", "batches over the optimum", "capacity", "packs over the bound")
    header("Batches of a stream, against one plan of the whole epoch", "set", *columns)
    for name, whole in sets.items():
        lengths, budget, capacity = resampled(whole), *(limit(one_field(whole), n) for n in (32, 8))
        batches, packs = (
            sum(1 for _ in StreamLoader(sharded(lengths), policy, "n"))
            for policy in (Budget(budget, oversize="split"), Packs(capacity, oversize="split"))
        )
        full, rest = np.divmod(lengths, budget)
        optimum = full.sum() + len(Budget(budget).cut(rest[rest > 0])[1]) - 1
        bound = math.ceil(lengths.sum() / capacity)
        row(name, budget, f"{batches / optimum - 1:.2%}", capacity, f"{packs / bound - 1:.2%}")


def speed(name, whole):
    lengths, budget = resampled(whole), limit(whole, 32)
    cuts = [MonoCut(str(i), 0, n, 0) for i, n in enumerate(lengths.tolist())]
    cut_set, parts = CutSet.from_cuts(cuts), [cuts[at : at + 5000] for at in range(0, SIZE, 5000)]
    source = Shards(range(len(parts)), parts.__getitem__)
    # Both get samples that are in memory already, so that neither is timed for parsing.
    warnings.filterwarnings("ignore", ".*eagerly read CutSet")
    options = {"max_duration": budget, "num_buckets": 30, "shuffle": True, "buffer_size": WINDOW}
    theirs, ours = best_times(
        lambda: drain(DynamicBucketingSampler(cut_set, **options)),
        lambda: drain(StreamLoader(source, Budget(budget), lambda cut: cut.duration)),
        clock=time.process_time,  # which counts the loader's background thread too
    )
    header("The loader's own CPU time a sample", "set", "Lhotse", "omniloader", "ratio")
    row(name, *(f"{1e6 * t / SIZE:.1f} µs" for t in (theirs, ours)), f"{theirs / ours:.1f}x")


def many_sources(whole):
    lengths, tokens = resampled(whole, 500).tolist(), np.zeros(whole.max(), np.int8)

    def serve(sources):
        def read(_):
            return ({"n": tokens[:n]} for _ in range(1000 // sources) for n in lengths)

        mix = Mix([Shards(range(4), read)] * sources, [1] * sources, total_tokens=total)
        drain(StreamLoader(mix, Packs(limit(whole, 8), oversize="split"), "n"))

    samples = 3 * SIZE
    total = samples * np.mean(lengths)
    few, many = best_times(
        partial(serve, 4), partial(serve, 1000), rounds=2, clock=time.process_time
    )
    header("CPU time a sample in a Mix", "4 sources", "1,000 sources", "ratio")
    row(*(f"{1e6 * t / samples:.1f} µs" for t in (few, many)), f"{many / few:.2f}x")


class Counting:
    """A store that counts its calls and bytes."""

    counts: ClassVar = Counter()

    def __init__(self, prefix, store):
        self.store = dist.PrefixStore(prefix, getattr(store, "store", store))

    def __getattr__(self, name):
        def call(*args):
            result = getattr(self.store, name)(*args)
            self.counts["polls" if name == "check" else "calls"] += 1
            self.counts["written"] += len(args[1]) if name == "append" else 0
            self.counts["read"] += len(result) if name == "get" else 0
            self.counts["rounds"] += (name == "append") / 2  # of offers, and of reports
            return result

        return call


def four_sources(lengths, lanes):
    """Return a Mix whose samples are their own lengths, with two shards a source for each lane."""

    def read(shard):
        random = np.random.RandomState(shard)
        for _ in range(1000):
            yield from random.choice(lengths, 100).tolist()

    sources = [Shards(range(2 * lanes * i, 2 * lanes * (i + 1)), read) for i in range(4)]
    return Mix(sources, [4, 3, 2, 1])


def serve_lanes(rank, lengths, lanes, window, policy, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    peers._prefixed = Counting
    loader = StreamLoader(four_sources(lengths, lanes), policy, int, window=window, grid_size=lanes)
    width, costs, tokens, sizes, seconds = lanes // RANKS, [], 0, [], []
    steps = int(2.5 * window * lengths.mean() / limit(lengths, 8 if policy.packed else 32))
    for i, batch in enumerate(islice(loader, steps * width), 1):
        costs.append(sum(batch) if policy.packed else len(batch) * max(batch))
        tokens += sum(batch)
        if i % (steps // 12 * width) == 0 and rank == 0:
            began = time.thread_time()
            sizes.append(len(json.dumps(loader.state_dict())))
            seconds.append(time.thread_time() - began)
    result = {"costs": costs, "tokens": tokens, "sizes": sizes, "seconds": seconds}
    Path(folder, f"{rank}.json").write_text(json.dumps(result | Counting.counts))
    dist.barrier()
    dist.destroy_process_group()


def in_lanes(whole):
    columns = ("unused room", "waiting", "largest state", "saving it", "written a lane")
    columns += ("read a rank", "store calls a rank", "polls")
    header(
        "Lanes of a Mix of 4 sources; traffic is for a round", "lanes", "window", "policy", *columns
    )
    packs, budget = (
        Packs(limit(whole, 8), oversize="skip"),
        Budget(limit(whole, 32), oversize="skip"),
    )
    for lanes, window, policy in [(64, WINDOW, packs), (1024, 1000, budget)]:
        with tempfile.TemporaryDirectory() as folder:
            given = whole[whole <= policy.max_tokens], lanes, window, policy, folder
            start_processes(serve_lanes, given, RANKS, start_method="fork")
            ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]
        costs = np.hstack([np.reshape(each["costs"], (-1, lanes // RANKS)) for each in ranks])
        unused = 1 - sum(each["tokens"] for each in ranks) / costs.size / policy.max_tokens
        first = ranks[0]
        rounds = first["rounds"] - 1  # the two exchanges before the first round
        row(
            *(lanes, window, type(policy).__name__, f"{unused:.2%}"),
            f"{1 - costs.mean() / costs.max(axis=1).mean():.2%}",
            f"{max(first['sizes']) / 1e3:.0f} kB",
            f"{max(first['seconds']):.2f} s",
            f"{first['written'] / rounds / (lanes // RANKS) / 1e3:.1f} kB",
            f"{first['read'] / rounds / 1e6:.1f} MB",
            *(f"{first[name] / rounds:.0f}" for name in ("calls", "polls")),
        )


def stalls(whole):
    """Reading a window takes 1 s, and training on it 2 s."""

    def read(_):
        for i, n in enumerate(resampled(whole, WINDOW).tolist()):
            if i % 100 == 0:
                time.sleep(0.01)
            yield n

    columns = ("first batch", "median wait", "longest later wait", "longest at a window's edge")
    header("Waiting for a batch, with steps of 20 ms", "readers", "workers", *columns)
    for readers, workers in [(0, 0), (2, 2)]:
        options = {"num_readers": readers, "num_workers": workers}
        waits, began = [], time.perf_counter()
        for _ in StreamLoader(Shards(range(4), read), Buckets(100), float, **options):
            waits.append(time.perf_counter() - began)
            time.sleep(0.02)
            began = time.perf_counter()
        edges = [max(waits[at - 5 : at + 5]) for at in range(100, len(waits), 100)]
        figures = (waits[0], np.median(waits), max(waits[1:]), max(edges))
        row(readers, workers, *(f"{1e3 * each:.2f} ms" for each in figures))


def main():
    sets = dict(length_sets(arguments(__doc__).files))
    name = "gsm8k" if "gsm8k" in sets else next(iter(sets))
    lengths = np.ceil(one_field(sets[name])).astype(int)
    in_lanes(lengths)  # first, because it forks
    stalls(lengths)
    quality(sets)
    speed(name, lengths)
    many_sources(lengths)


if __name__ == "__main__":
    main()
