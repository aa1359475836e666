"""sequence_lengths on a Hugging Face dataset, beside a loop over its rows."""

import datasets
import numpy as np
import pyarrow as pa
from common import best_times, header, row

from omniloader import sequence_lengths


def main(size=1_000_000):
    datasets.disable_progress_bars()
    offsets = np.append(0, np.cumsum(np.random.RandomState(0).randint(1, 32, size)))
    tokens = pa.ListArray.from_arrays(offsets.astype(np.int32), np.zeros(offsets[-1], np.int32))
    whole = datasets.Dataset(pa.table({"input_ids": tokens}), fingerprint="lengths")
    header(f"Measuring {size:,} rows", "dataset", "row loop", "omniloader", "speed-up")
    for name, dataset in {
        "as stored": whole,
        "after select": whole.select(np.arange(0, size, 2)),
        "after shuffle": whole.shuffle(seed=0),
        "after filter": whole.filter(lambda sample: len(sample["input_ids"]) > 8),
    }.items():
        (loop,) = best_times(lambda d=dataset: [len(each["input_ids"]) for each in d], rounds=1)
        (own,) = best_times(lambda d=dataset: sequence_lengths(d, "input_ids"))
        row(name, f"{loop:.1f} s", f"{own * 1000:.0f} ms", f"{loop / own:,.0f}x")


if __name__ == "__main__":
    main()
