"""One task and one set of checks for all the frameworks."""

import json
import multiprocessing
import sys
from itertools import product

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, RandomSampler

from omniloader import (
    Budget,
    DistributedBatchSampler,
    DynamicCollator,
    LengthBucketBatchSampler,
    Loader,
    Mix,
    PackingBatchSampler,
    Shards,
    ShuffledSampler,
    StreamLoader,
    TokenBudgetBatchSampler,
)
from tests.helpers import at_epoch, flat, some_lengths
from tests.ranks import on_ranks

SIZE = 27
LENGTHS = some_lengths(SIZE)
DATASET = [{"tokens": torch.ones(n), "labels": index} for index, n in enumerate(LENGTHS)]
SAMPLERS = {
    "bucket": lambda: LengthBucketBatchSampler(RandomSampler(range(SIZE)), LENGTHS, 6, 2),
    "budget": lambda: TokenBudgetBatchSampler(ShuffledSampler(SIZE), LENGTHS, 72),
    "packing": lambda: PackingBatchSampler(range(SIZE), LENGTHS, 60),
}


def varying(**options):
    """A sampler whose batch count differs between its first epochs, on one rank and on two."""
    return TokenBudgetBatchSampler(ShuffledSampler(SIZE), LENGTHS, 30, pool_size=6, **options)


def loader_of(batch_sampler, workers=0):
    collate = DynamicCollator(masks=False)
    return DataLoader(DATASET, batch_sampler=batch_sampler, collate_fn=collate, num_workers=workers)


def read_rows(rows):
    return (DATASET[index] for index in rows)


def source_of(endless=False, **options):
    """`DATASET` in shards of unequal size, so that ranks run dry apart."""
    source = Shards([range(15), range(15, 19), range(19, SIZE)], read_rows)
    options = {"window": 8, "collate_fn": DynamicCollator(masks=False)} | options
    return StreamLoader(Mix([source], [1]) if endless else source, Budget(50), "tokens", **options)


def indexed(data=DATASET, max_tokens=40, **options):
    """A `Loader` whose batch count differs between its first epochs."""
    collate = DynamicCollator(masks=False)
    return Loader(data, Budget(max_tokens), LENGTHS, window=9, collate_fn=collate, **options)


LOADERS = {
    "varying": lambda: loader_of(varying()),
    "loader": indexed,
    "grid": lambda: loader_of(DistributedBatchSampler(varying(), grid_size=2)),
    "stream": source_of,
}


class EpochDataset:
    """Each sample's label is the epoch that the dataset was last told."""

    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return DATASET[index] | {"labels": self.epoch}


def epoch_loader(workers=0):
    return DataLoader(
        EpochDataset(),
        batch_sampler=SAMPLERS["bucket"](),
        collate_fn=DynamicCollator(masks=False),
        num_workers=workers,
        persistent_workers=workers > 0,
    )


def on_warm_ranks(size, function, *args):
    """Ranks fork from a server. It imports the collected tests, so that no rank has to."""
    tests = [name for name in sys.modules if name.startswith("tests.integrations.")]
    multiprocessing.set_forkserver_preload(["torch._dynamo", *tests])
    return on_ranks(size, function, *args)


def from_all_ranks(value):
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def check_run(seen, build, epochs):
    """`seen` is this rank's batches. Each epoch must hold each sample once, in its own order."""
    shares = from_all_ranks(seen)
    planned = []
    for rank, share in enumerate(shares):
        sampler = DistributedBatchSampler(build(), len(shares), rank)
        planned.append([at_epoch(sampler, epoch) for epoch in range(epochs)])
        assert share == flat(planned[-1])
    for by_rank in zip(*planned, strict=True):
        assert sorted(flat(flat(by_rank))) == list(range(SIZE))
        assert len(set(map(len, by_rank))) == 1
    assert planned[0][0] != planned[0][1]
    return [len(epoch) for epoch in planned[0]]


def check_whole(seen, epochs):
    """`seen` is an epoch and a batch for each step of this rank. Each epoch must be complete."""
    shares = from_all_ranks(seen)
    assert all([step[0] for step in share] == [step[0] for step in seen] for share in shares)
    check_complete(flat(shares), epochs)


def check_complete(steps, epochs):
    served = [(epoch, index) for epoch, batch in steps for index in batch]
    assert sorted(served) == list(product(range(epochs), range(SIZE)))


def save_steps(seen, path):
    """Record what all ranks trained on, for a run on other ranks to compare with."""
    shares = from_all_ranks(seen)
    if not dist.is_initialized() or not dist.get_rank():
        path.write_text(json.dumps(shares))


def step_of_epoch_1(path):
    """Return the number of batches after which the run at `path` was 2 batches into epoch 1."""
    return sum(epoch == 0 for epoch, _ in json.loads(path.read_text())[0]) + 2


def check_continues(path, count, seen, epochs):
    """With the first `count` steps of the run at `path`, `seen` must complete every epoch."""
    shares = from_all_ranks(seen)
    assert len(set(map(len, shares))) == 1
    before = [share[:count] for share in json.loads(path.read_text())]
    assert len(before) != len(shares)
    check_complete(flat(before + shares), epochs)
