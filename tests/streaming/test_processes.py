"""Workers and readers: they change no batch, their errors name the sample, and they end."""

import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import IterableDataset, get_worker_info

from omniloader import Buckets, Packs, Shards
from tests.helpers import ROOT, flat
from tests.streaming.common import (
    broken,
    failing,
    in_lists,
    is_quiet,
    mix,
    read,
    resumed,
    shards,
    state_after,
    stream,
    with_states,
)

pytestmark = pytest.mark.processes

SOURCE = shards(30, 0, 7, 45, 12, 3)


@pytest.mark.parametrize(
    ("workers", "readers", "context"),
    [(3, 0, "fork"), (0, 3, "fork"), (2, 4, "fork"), (0, 1, "spawn")],
)
def test_batches_and_states_are_the_same_with_any_processes(workers, readers, context):
    options = {"num_workers": workers, "num_readers": readers, "multiprocessing_context": context}
    for source in [SOURCE] if context == "spawn" else [SOURCE, mix()]:
        plain = stream(source, "split", load=dict, collate_fn=tuple, grid_size=2)
        busy = plain.replace(**options)
        assert list(islice(with_states(busy), 50)) == list(islice(with_states(plain), 50))
    assert is_quiet()


@pytest.mark.parametrize("workers", [0, 3])
def test_a_state_saved_with_workers_resumes_with_other_workers(workers):
    unbroken = list(with_states(stream(SOURCE, num_workers=2)))
    loader = resumed(stream(SOURCE, num_workers=workers, num_readers=workers), unbroken[2][1])
    assert list(with_states(loader)) == unbroken[3:]


def test_persistent_workers_serve_each_epoch_also_after_a_break():
    plain = stream(SOURCE)
    busy = plain.replace(num_workers=2, persistent_workers=True)
    for steps in (None, 3, None):
        assert list(islice(busy, steps)) == list(islice(plain, steps))
    del busy
    assert is_quiet()


def test_the_work_runs_where_it_is_sent():
    loader = in_lists(
        Shards(range(4), lambda _: [os.getpid()] * 9),
        Buckets(2),
        lambda _: 1,
        load=lambda reader: (reader, os.getpid()),
        num_readers=2,
        num_workers=2,
    )
    readers, workers = map(set, zip(*flat(loader), strict=True))
    assert (len(readers), len(workers), len(readers | workers | {os.getpid()})) == (2, 2, 5)


@pytest.mark.parametrize(("source", "most"), [(SOURCE, 4), (shards(9, 9), 2), (mix(), 5)])
def test_readers_that_would_have_no_shard_are_warned_of(source, most):
    stream(source, num_readers=most)
    with pytest.warns(UserWarning, match=f"only {most} can start"):
        stream(source, num_readers=most + 1)


def test_a_reader_does_not_wait_for_a_tokenizers_threads(monkeypatch):
    tokenizers = pytest.importorskip("tokenizers")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    source = Shards([0], lambda _: ["a"] * 100, tokenize=tokenizer, eos=1)
    assert len(list(source)) == 100  # which starts the threads in this process
    loader = in_lists(source, Buckets(10), num_readers=1, multiprocessing_context="fork", timeout=9)
    assert len(flat(loader)) == 100


def test_a_source_that_splits_itself_among_workers_is_read_whole():
    class Splitting(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            return iter(range(info.id, 10, info.num_workers) if info else range(10))

    loader = in_lists(Splitting(), Buckets(2), int, num_workers=3, num_readers=1)
    assert sorted(flat(loader)) == list(range(10))


def test_a_window_is_served_whole_while_the_next_is_stuck():
    released = threading.Event()

    def stuck(_):
        yield from range(150)
        assert released.wait(30)

    loader = in_lists(Shards([0], stuck), Buckets(10), int, window=100, num_workers=2)
    batches = iter(loader)
    head = flat(islice(batches, 9))  # the last waits, to know whether it ends the epoch
    released.set()
    assert sorted(head + flat(batches)) == list(range(150))


@pytest.mark.parametrize("readers", [0, 1])
def test_a_stalled_read_times_out_and_a_slow_one_does_not(readers):
    def make(pauses):
        source = Shards(["a.tar"], lambda _: (time.sleep(pause) or 1 for pause in pauses))
        return in_lists(source, Buckets(8), int, window=8, num_readers=readers, timeout=0.8)

    assert flat(make([0.15] * 7)) == [1] * 7
    with pytest.raises(TimeoutError, match=r"shard a\.tar has stalled for 0\.8 s"):
        list(make([0, 1.5]))


@pytest.mark.parametrize("readers", [0, 1])
def test_a_source_is_told_the_epoch(readers):
    class Changing:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch])

    loader = in_lists(Changing(), Buckets(1), int, num_readers=readers)
    assert [flat(loader) for _ in range(3)] == [[0], [1], [2]]


def test_a_resume_sends_a_split_document_from_its_reader_once():
    def make(readers):
        source = Shards(range(4), lambda _: [{"ids": np.zeros(100_000, np.int8)}])
        return stream(source, Packs(1000, oversize="split"), num_readers=readers)

    loader = resumed(make(1), state_after(make(0))).replace(window=13)
    tracemalloc.start()
    size = sum(len(piece["ids"]) for piece in flat(loader))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 398_000
    assert peak < 10 * 400_000


def test_a_signal_handler_may_save_at_any_moment():
    loader, states = (
        stream(SOURCE, grid_size=2, load=lambda s: signal.raise_signal(number) or s),
        [],
    )
    number = signal.SIGUSR1
    before = signal.signal(number, lambda *_: states.append(loader.state_dict()))
    try:
        batches = list(loader)
    finally:
        signal.signal(number, before)
    assert list(resumed(stream(SOURCE, grid_size=2), states[-1])) == batches[-1:]


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize(
    ("what", "options"),
    [
        ("read", {"data": shards(50, 50, read=broken)}),
        ("length", {"length": lambda sample: failing(sample) and len(sample["ids"])}),
        ("group_by", {"group_by": lambda sample: failing(sample) > 0}),
        ("load", {"load": failing}),
    ],
)
def test_an_error_names_its_sample_and_leaves_a_state_that_loads(what, options, processes):
    loader = stream(shards(50, 50)).replace(num_workers=processes, num_readers=processes, **options)
    served = []
    with pytest.raises(RuntimeError, match=rf"{what} failed at position 30 of shard \[1, 50\]"):
        served.extend(loader)
    assert is_quiet()
    rest = list(resumed(stream(shards(50, 50)), [loader.state_dict()]))
    assert 0 < len(flat(served)) == 100 - len(flat(rest))


def test_a_reader_that_dies_is_reported():
    loader = stream(Shards(["a.tar"], lambda _: os._exit(7)), num_readers=1)
    with pytest.raises(RuntimeError, match=r"read shard a\.tar died with exit code 7"):
        list(loader)


@pytest.mark.parametrize("source", [shards(500, 500), mix()], ids=["shards", "mix"])
def test_a_break_leaves_no_process_behind(source):
    loader = stream(source, num_workers=2, num_readers=2)
    for _ in loader:
        assert not is_quiet()
        break
    assert is_quiet()


def test_a_break_closes_the_open_shards():
    closed = []

    def closing(shard):
        try:
            yield from read(shard)
        finally:
            closed.append(shard)

    loader = stream(shards(500, 500, read=closing))
    next(iter(loader))
    assert len(closed) == 2


HOLDER = """
import multiprocessing, sys
from tests.streaming.common import in_lists, mix, stream
batches = iter(stream(mix(), num_readers=2, num_workers=1))
next(batches)
print(*[child.pid for child in multiprocessing.active_children()], flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_killed", [False, True])
def test_no_process_outlives_a_program_that_ends_mid_pass(is_killed):
    def is_running(pid):
        try:
            return "zombie" not in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return False

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], cwd=ROOT, text=True, **pipes) as program:
        children = program.stdout.readline().split()
        assert sum(map(is_running, children)) == 3
        if is_killed:
            program.kill()
    assert program.returncode == (-signal.SIGKILL if is_killed else 0)
    deadline = time.monotonic() + 60
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
