"""Lengths, timing and tables for the benchmarks."""

import argparse
import ast
import sysconfig
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch


def lognormal(size, seed=0):
    """Token counts with a median near 150 and a long tail."""
    return np.maximum(1, np.random.RandomState(seed).lognormal(5, 0.8, size)).astype(np.int64)


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("files", nargs="*", type=Path, help="lengths: a sample a line")
    parser.add_argument("--sizes", nargs="*", type=int, default=[1_000_000, 10_000_000])
    return parser.parse_args()


def length_sets(files):
    """Yield a name and lengths for each file, or for generated lengths if there is none."""
    if not files:
        yield "generated", lognormal(20_000)
    for file in files:
        lengths = np.loadtxt(file)
        yield file.stem, lengths if (lengths % 1).any() else lengths.astype(np.int64)


def one_field(lengths):
    """The peers take one length a sample: of several, the longest."""
    return lengths if lengths.ndim == 1 else lengths.max(axis=1)


def best_times(*functions, rounds=5, calls=1, clock=time.perf_counter):
    """Return each function's best time. They take turns, so that noise falls on all alike."""
    times = np.empty((rounds, len(functions)))
    for row in times:
        for i, function in enumerate(functions):
            start = clock()
            for _ in range(calls):
                function()
            row[i] = (clock() - start) / calls
    return times.min(axis=0)


def peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def peak_megabytes(function):
    """Return the most memory that torch allocates at once during `function`."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return np.cumsum([size for _, size in changes]).max() / 1e6


def drain(batches):
    for _ in batches:
        pass


def header(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def docstrings():
    """Return real text that every Python has: the docstrings of its standard library, each once."""
    texts, root = {}, Path(sysconfig.get_path("stdlib"))
    for file in sorted(root.rglob("*.py")):
        if {"site-packages", "test", "tests", "idle_test"}.isdisjoint(file.relative_to(root).parts):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    texts[ast.get_docstring(node)] = None
    return list(filter(None, texts))
