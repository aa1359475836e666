"""Token budgets beside Lhotse, and packing beside TRL: quality, time and memory."""

import warnings

import datasets
import numpy as np
import pyarrow as pa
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
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler
from trl import pack_dataset

from omniloader import PackingBatchSampler, ShuffledSampler, TokenBudgetBatchSampler, padding_report

# For the public sets; any other gets 32 samples of mean length, and its 99th percentile doubled.
BUDGETS = {"gsm8k": 4848}
CAPACITIES = {"gsm8k": 512, "banking77": 64, "hh_rlhf_chat": 1024, "clippy_code": 8192}


def ours(sampler_class, lengths, limit):
    return sampler_class(ShuffledSampler(len(lengths)), lengths, limit)


def as_cuts(lengths):
    return CutSet.from_cuts(MonoCut(str(i), 0, n, 0) for i, n in enumerate(lengths.tolist()))


def lhotse(cuts, limit):
    return DynamicBucketingSampler(cuts, max_duration=limit, num_buckets=30, shuffle=True)


def as_dataset(lengths):
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    tokens = pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int32))
    return datasets.Dataset(pa.table({"input_ids": tokens}), fingerprint="lengths")


def budget_quality(files):
    header(
        "Budgets: batches, waste, batches over the limit", "set", "limit", "Lhotse", "omniloader"
    )
    for name, fields in length_sets(files):
        lengths = one_field(fields)
        limit = BUDGETS.get(name, int(32 * lengths.mean()))
        lengths = lengths[lengths <= limit]
        theirs = [[int(cut.id) for cut in cuts] for cuts in lhotse(as_cuts(lengths), limit)]
        cells = []
        for batches in (theirs, list(ours(TokenBudgetBatchSampler, lengths, limit))):
            over = sum(len(batch) * lengths[batch].max() > limit for batch in batches)
            cells.append(f"{len(batches):,}; {padding_report(batches, lengths).waste:.2%}; {over}")
        row(name, f"{limit:,}", *cells)


def packing_quality(files):
    columns = "set", "capacity", "TRL", "TRL in one pool", "omniloader", "lower bound"
    header("Packs, with oversize samples left out", *columns)
    for name, fields in length_sets(files):
        lengths = one_field(fields)
        if lengths.dtype.kind == "f":
            continue  # TRL packs tokens
        capacity = CAPACITIES.get(name, 2 * int(np.percentile(lengths, 99)))
        lengths = lengths[lengths <= capacity]
        dataset = as_dataset(lengths)
        counts = (
            len(pack_dataset(dataset, capacity)),
            len(pack_dataset(dataset, capacity, map_kwargs={"batch_size": None})),
            len(ours(PackingBatchSampler, lengths, capacity)),
            -(-lengths.sum() // capacity),
        )
        row(name, f"{capacity:,}", *(f"{count:,}" for count in counts))


def speed(title, sampler_class, limit, peer_of, sizes):
    header(title, "samples", "peer", "omniloader", "speed-up", "peak bytes a sample")
    for size in sizes:
        lengths = np.minimum(lognormal(size), 2048)

        def run(lengths=lengths):
            drain(ours(sampler_class, lengths[:9], limit))  # displaces the last epoch's packing
            drain(ours(sampler_class, lengths, limit))

        (own,) = best_times(run, rounds=3)
        cells = "not run", f"{own:.2f} s", ""
        if size == sizes[0]:  # beyond that, the peers take many minutes and gigabytes
            (peer,) = best_times(peer_of(lengths, limit), rounds=2)
            cells = f"{peer:.1f} s", f"{own:.2f} s", f"{peer / own:.0f}x"
        row(f"{size:,}", *cells, f"{peak_bytes(run) / size:.0f}")


def lhotse_epoch(lengths, limit):
    cuts = as_cuts(lengths)
    return lambda: drain(lhotse(cuts, limit))


def trl_epoch(lengths, capacity):
    dataset = as_dataset(lengths)
    return lambda: pack_dataset(dataset, capacity)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="lhotse")
    datasets.disable_progress_bars()
    args = arguments(__doc__)
    budget_quality(args.files)
    packing_quality(args.files)
    speed(
        "A budget of 8,192, beside Lhotse", TokenBudgetBatchSampler, 8192, lhotse_epoch, args.sizes
    )
    title = "Packing at 2,048, beside TRL (which also moves the tokens)"
    speed(title, PackingBatchSampler, 2048, trl_epoch, args.sizes)
