"""StreamLoader against whole-epoch plans, Lhotse's sampler, and datasets' streams with TRL's packs.

python benchmarks/streams.py [lengths ...]
"""

import json
import math
import tempfile
import time
import warnings
from functools import partial
from itertools import chain, islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist
from common import arguments, best_times, drain, header, length_sets, one_field, peak_bytes, row
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler
from torch.multiprocessing import start_processes
from trl import pack_dataset

from omniloader import Buckets, Budget, Mix, Packs, Shards, StreamLoader

SIZE, WINDOW, RANKS = 100_000, 10_000, 8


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


def rank_costs(rank, sets, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for name, whole in sets.items():
        lengths = resampled(whole, 2 * SIZE)
        # Shards of random sizes, so that ranks run out at different times and hand batches over.
        parts = np.split(lengths, np.sort(np.random.RandomState(0).choice(len(lengths), 63)))
        source = Shards(range(len(parts)), lambda i, parts=parts: parts[i].tolist())
        costs = [len(batch) * max(batch) for batch in StreamLoader(source, Buckets(8), float)]
        np.save(f"{folder}/{name}-{rank}.npy", costs)
    dist.barrier()
    dist.destroy_process_group()


def waiting(sets):
    def idle(costs):
        return f"{1 - costs.mean() / costs.max(axis=0).mean():.1%}"

    title = f"Compute lost to waiting, buckets of 8 on {RANKS} gloo ranks"
    header(title, "set", "the same batches in any order", "omniloader")
    with tempfile.TemporaryDirectory() as folder:
        start_processes(rank_costs, (sets, folder), RANKS, start_method="fork")
        for name in sets:
            costs = np.array([np.load(f"{folder}/{name}-{rank}.npy") for rank in range(RANKS)])
            row(name, idle(np.random.default_rng(0).permuted(costs, axis=1)), idle(costs))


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


def shares(sets):
    sources = {name: sharded(resampled(each)) for name, each in sets.items() if each.dtype == int}
    sources.setdefault("short", sharded(np.arange(1, 17)))
    weights = np.arange(1, len(sources) + 1) / sum(range(len(sources) + 1))
    loader = StreamLoader(Mix(sources, weights), Packs(2048, oversize="split"), "n")
    errors = []  # from the end of the 20th window to the end of the 21st
    for _ in loader:
        samples, tokens, _ = np.array([list(each.values()) for each in loader.counts.values()]).T
        if samples.sum() >= 20 * WINDOW:
            errors.append(100 * abs(tokens / tokens.sum() - weights))
        if samples.sum() >= 21 * WINDOW:
            break
    header("Token shares of a Mix during its 21st window", "source", "weight", "largest error")
    for name, weight, error in zip(sources, weights, np.max(errors, axis=0), strict=True):
        row(name, f"{weight:.1%}", f"{error:.3f} points")


def footprint(whole):
    def run(shards, sizes):
        source = Shards(range(shards), lambda _: ({"n": bytes(n)} for n in lengths))
        loader = StreamLoader(source, Budget(limit(whole, 32), oversize="split"), "n")
        for step, _ in enumerate(loader):
            if step % 1000 == 0:
                sizes.append(len(json.dumps(loader.state_dict())))

    lengths = resampled(whole, 5000).tolist()
    run(1, [])  # so that what the first use imports is not counted
    header("Memory and state", "samples", "peak of Python's allocations", "largest state")
    for shards in (10, 100):
        sizes = []
        peak = peak_bytes(partial(run, shards, sizes))
        row(f"{shards * len(lengths):,}", f"{peak / 1e6:.1f} MB", f"{max(sizes) / 1e3:.0f} kB")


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


def write_parquet(lengths, folder):
    """Write documents in which every token is a different number, so that each can be traced."""
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.arange(offsets[-1]))})
    files, rows = [f"{folder}/{i}.parquet" for i in range(8)], -(-len(table) // 8)
    for i, file in enumerate(files):
        pq.write_table(table.slice(i * rows, rows), file)
    return files


def against_datasets(name, whole, folder):
    lengths, capacity = resampled(whole, int(6e6 / whole.mean())), limit(whole, 8)
    files, total = write_parquet(lengths, folder), lengths.sum()

    def rows():
        options = {"split": "train", "streaming": True, "cache_dir": folder}
        return datasets.load_dataset("parquet", data_files=files, **options)

    def with_trl(strategy):
        return pack_dataset(rows().shuffle(seed=0, buffer_size=1000), capacity, strategy)

    def join(pack):
        return {"input_ids": list(chain.from_iterable(piece["input_ids"] for piece in pack))}

    def read(file):
        for some in pq.read_table(file).to_batches(1024):
            yield from some.to_pylist()

    def with_ours(source):
        policy = Packs(capacity, oversize="split")
        return StreamLoader(source(), policy, "input_ids", window=1000, collate_fn=join)

    def times_served(packs):
        tokens = np.concatenate([pack["input_ids"] for pack in packs])
        return np.bincount(tokens, minlength=total)

    for label, make in [
        *((f"TRL {each}", partial(with_trl, each)) for each in ("bfd", "bfd_split")),
        ("omniloader on the dataset", partial(with_ours, rows)),
        ("omniloader on Shards", partial(with_ours, partial(Shards, files, read))),
    ]:
        (seconds,) = best_times(lambda make=make: drain(make()), rounds=2, clock=time.process_time)
        unbroken = times_served(make())
        first, second, half = make(), make(), total // capacity // 2
        served = times_served(islice(first, half))
        second.load_state_dict(first.state_dict())
        served += times_served(second)
        shares = (unbroken == 0, served < unbroken, served > 1)
        rate = f"{unbroken.sum() / seconds / 1e6:.2f} M"
        row(name, label, rate, *(f"{each.mean():.1%}" for each in shares))


def main():
    sets = dict(length_sets(arguments(__doc__).files))
    name = "gsm8k" if "gsm8k" in sets else next(iter(sets))
    waiting(sets)  # first, because it forks
    stalls(sets[name])
    quality(sets)
    speed(name, one_field(sets[name]))
    shares(sets)
    footprint(one_field(sets[name]))
    datasets.disable_progress_bars()
    datasets.config.HF_HUB_OFFLINE = True  # else even loading local files sends a request
    columns = ("tokens a CPU second", "tokens lost", "lost by a resume", "repeated by a resume")
    header("Packing Parquet files, with a buffer of 1,000", "set", "packer", *columns)
    for each in sorted({name, "clippy_code"} & set(sets)):
        with tempfile.TemporaryDirectory() as folder:
            against_datasets(each, one_field(sets[each]), folder)


if __name__ == "__main__":
    main()
