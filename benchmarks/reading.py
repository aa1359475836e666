"""read_lengths on a CSV file beside a bare csv.reader loop, and its memory on a .npy file."""

import csv
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import best_times, drain, header, lognormal, peak_bytes, row

from omniloader import read_lengths


def bare_loop(path):
    with path.open(newline="") as file:
        drain(csv.reader(file))


def tables(folder, size=1_000_000):
    seconds = np.random.RandomState(0).lognormal(2, 0.6, size).tolist()
    header(f"Reading a CSV of {size:,} floats", "columns", "csv.reader", "read_lengths", "ratio")
    for name, (names, line) in {
        "one, 2 decimals": ("duration", "{1:.2f}"),
        "one, 17 digits": ("duration", "{1!r}"),
        "id and duration": ("id,duration", "utt{0},{1:.3f}"),
        "id, quoted text and duration": ("id,text,duration", 'utt{0},"Go, he said",{1!r}'),
    }.items():
        path = folder / "lengths.csv"
        path.write_text("\n".join([names, *(line.format(*each) for each in enumerate(seconds))]))
        assert np.allclose(read_lengths(path, "duration"), seconds, atol=0.006)
        bare, own = best_times(partial(bare_loop, path), partial(read_lengths, path, "duration"))
        row(name, f"{bare:.2f} s", f"{own:.2f} s", f"{own / bare:.1f}x")


def arrays(folder, size=100_000_000):
    header(f"Reading a .npy of {size:,} lengths", "stored as", "result", "peak allocated")
    for dtype in ("int32", "float32"):
        path = folder / "lengths.npy"
        np.save(path, np.tile(lognormal(size // 100).astype(dtype), 100))
        peak = peak_bytes(partial(read_lengths, path))
        row(dtype, f"{size * 8 / 1e6:.0f} MB", f"{peak / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        tables(Path(name))
        arrays(Path(name))
