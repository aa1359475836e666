"""Small streams whose every token says where it is from."""

import json
import multiprocessing
import threading
from collections import Counter
from itertools import islice

import numpy as np

from omniloader import Buckets, Budget, Loader, Mix, Packs, Shards
from omniloader._run.loader import cursor_of
from tests.helpers import flat

POLICIES = {
    "buckets": Buckets(3),
    "budget": Budget(40),
    "packs": Packs(24),
    "split": Packs(8, oversize="split"),
}


def read(shard, start=0):
    """A shard is a number below 100 and a size. Its samples have 1 to 20 tokens."""
    number, size = shard
    lengths = np.random.RandomState(number).randint(1, 21, size).tolist()
    for position in range(start, size):
        name = number * 10_000 + position
        tokens = list(range(name * 100, name * 100 + lengths[position]))
        yield {"id": name, "ids": tokens, "kind": name % 3}


def broken(shard):
    """Read as `read` does, but fail at position 30 of shard 1."""
    for sample in read(shard):
        if sample["id"] == 10_030:
            raise OSError("bad checksum")
        yield sample


def failing(sample):
    """Fail for the sample at position 30 of shard 1."""
    return 1 / (sample["id"] - 10_030)


def shards(*sizes, first=0, read=read, **options):
    return Shards(list(enumerate(sizes, first)), read, **options)


def mix(weights=(2, 1), **options):
    return Mix({"a": shards(9, 4, 0, 6, 3), "b": shards(11, first=10)}, weights, **options)


class Iterable:
    """A list that `Loader` cannot index, and so reads as a stream."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def in_lists(source, policy, length=None, **options):
    """Return a loader whose batches are lists of samples."""
    source = Iterable(source) if isinstance(source, list | range) else source
    return Loader(source, policy, length, **{"collate_fn": list} | options)


def stream(source, policy="budget", **options):
    policy = POLICIES[policy] if isinstance(policy, str) else policy
    return in_lists(source, policy, "ids", **{"window": 12} | options)


def counted(loader, *names, source=0):
    """Return a source's counts of samples, tokens and skipped tokens, and of some more."""
    return [loader.counts[source][name] for name in ("samples", "tokens", "skipped", *names)]


def tokens(batches):
    return sorted(flat(sample["ids"] for sample in flat(batches)))


def all_tokens(source):
    return tokens(map(read, source.shards))


def ids(batches):
    return [[sample["id"] for sample in batch] for batch in batches]


def with_states(loader):
    """Yield each batch with the state after it, as it comes back from a JSON file."""
    for batch in loader:
        yield batch, json.loads(json.dumps(loader.state_dict()))


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


def taken(loader, count):
    """Return the next batches, and make them count even if there is only one."""
    batches = iter(loader)
    served = list(islice(batches, count))
    if (cursor := cursor_of(loader)).running:
        cursor.keep(cursor.running[-1])
    return served


def state_after(loader, count=2):
    taken(loader, count)
    return loader.state_dict()


def assert_whole_cycles(source, state, served):
    """Go on in one lane until it has caught up. All tokens must then have come equally often."""
    loader = resumed(stream(source, Buckets(60), window=60), state)
    counts = Counter(served + tokens(taken(loader, 12)))
    assert sorted(counts) == all_tokens(source.sources[0])
    assert max(counts.values()) - min(counts.values()) <= 1


def is_quiet():
    """Whether no loader has left a process or its planning thread behind."""
    threads = [thread for thread in threading.enumerate() if thread.name == "omniloader"]
    return not threads and not multiprocessing.active_children()
