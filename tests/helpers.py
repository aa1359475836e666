"""Streams, samplers, oracles and process launchers that several test files use."""

import os
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from omniloader import (
    DistributedBatchSampler,
    LengthBucketBatchSampler,
    OmniSampler,
    PackingBatchSampler,
    ShuffledSampler,
    TemperatureStrategy,
    TokenBudgetBatchSampler,
)
from omniloader._state.planners import of_version

ROOT = Path(__file__).parent.parent

STREAMS = {
    "shuffled": ShuffledSampler,
    "range": range,
    "random": lambda n: RandomSampler(range(n), generator=torch.Generator().manual_seed(5)),
    "weighted": lambda n: WeightedRandomSampler(range(1, n + 1), n, generator=torch.Generator()),
    "subset": lambda n: SubsetRandomSampler(range(0, n, 2), generator=torch.Generator()),
    "omni": lambda n: OmniSampler(TemperatureStrategy([n - n // 4, n // 4] if n > 3 else [n])),
}
SAMPLERS = {
    "bucket": lambda stream, lengths, **kw: LengthBucketBatchSampler(stream, lengths, 4, 3, **kw),
    "budget": lambda stream, lengths, **kw: TokenBudgetBatchSampler(stream, lengths, 48, **kw),
    "packing": lambda stream, lengths, **kw: PackingBatchSampler(stream, lengths, 40, **kw),
    "distributed": lambda stream, lengths, **kw: DistributedBatchSampler(
        LengthBucketBatchSampler(stream, lengths, 4, 3, **kw), 1, 0, grid_size=2
    ),
}

copies_may_meet = pytest.mark.filterwarnings("ignore:copies of an oversampled index")
streams = st.sampled_from(list(STREAMS.values()))
whole_lengths = st.integers(0, 20)
float_lengths = st.integers(0, 2000).map(lambda hundredths: hundredths / 100)


def length_lists(max_size):
    kinds = (whole_lengths, float_lengths)
    return st.one_of(*(st.lists(kind, min_size=1, max_size=max_size) for kind in kinds))


def some_lengths(size, seed=0, longest=20):
    return np.random.RandomState(seed).randint(1, longest + 1, size)


def flat(batches):
    return list(chain.from_iterable(batches))


def at_epoch(sampler, epoch):
    sampler.set_epoch(epoch)
    return list(sampler)


def seek_planner_1(sampler, epoch):
    sampler._cursor.replan(of_version(sampler._cursor.feed.planner, 1))
    sampler._cursor.seek(sampler._cursor.feed.first_place(epoch))


def spread_copies_in(sampler):
    """Plan as a Loader does."""
    sampler._cursor.replan(replace(sampler._cursor.feed.planner, spread_copies=True))


def drawn(stream, lengths):
    """The stream's first epoch as a batch sampler reads it: batches of one, left in order."""
    return flat(LengthBucketBatchSampler(stream, lengths, 1, 1, shuffle=False))


def padded_size(batches, lengths):
    lengths = np.asarray(lengths)
    return sum(len(batch) * lengths[batch].max(axis=0).sum() for batch in batches)


def chunks(items, size):
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def partitions(items):
    """Every way to split `items` into groups: the brute-force oracles search all of them."""
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [[items[0]], *rest]
        for i, group in enumerate(rest):
            yield [*rest[:i], [items[0], *group], *rest[i + 1 :]]


def python(*args, ranks=0, check=True, cwd=None):
    """Run Python, under torchrun on loopback if `ranks` is given."""
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests/rank_startup")))
    env = os.environ | {"PYTHONPATH": paths, "ACCELERATE_USE_CPU": "1"}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    launch = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    )
    command = [sys.executable, *(launch.split() if ranks else []), *map(str, args)]
    done = subprocess.run(command, env=env, cwd=cwd, text=True, capture_output=True, timeout=900)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def run_script(path, *args):
    """Run a script in this process, which has imported torch already, and return its output."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(StringIO()) as printed:
        patch.setattr(sys, "argv", [str(path), *map(str, args)])
        runpy.run_path(str(path), run_name="__main__")
    return printed.getvalue()


def run_page(page):
    """Run a page's Python blocks as one program. A `text` block after one is what it prints."""
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    names = {"__name__": "page"}
    for (kind, code), (next_kind, expected) in zip(blocks, [*blocks[1:], ("", "")], strict=False):
        if kind == "python":
            with redirect_stdout(StringIO()) as printed:
                exec(compile(code, str(page), "exec"), names)
            if next_kind == "text":
                assert printed.getvalue() == expected
