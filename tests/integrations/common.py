"""One task and one set of checks for all three frameworks.

Each test file has `scenarios(folder)`, which runs on one process in pytest, and on two when
torchrun starts the file. So only one pair of processes has to import the framework.
"""

import multiprocessing
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, RandomSampler

from omniloader import (
    DistributedBatchSampler,
    DynamicCollator,
    LengthBucketBatchSampler,
    PackingBatchSampler,
    ShuffledSampler,
    TokenBudgetBatchSampler,
)
from tests.helpers import at_epoch, flat, some_lengths

SIZE = 27
LENGTHS = some_lengths(SIZE)
DATASET = [{"tokens": torch.ones(n), "labels": index} for index, n in enumerate(LENGTHS)]
SAMPLERS = {
    "bucket": lambda: LengthBucketBatchSampler(RandomSampler(range(SIZE)), LENGTHS, 6, 2),
    "budget": lambda: TokenBudgetBatchSampler(ShuffledSampler(SIZE), LENGTHS, 72),
    "packing": lambda: PackingBatchSampler(range(SIZE), LENGTHS, 60),
}
SETUPS = list(product(SAMPLERS.values(), (0, 2)))


def varying(**options):
    """A sampler whose batch count differs between its first epochs, on one rank and on two."""
    return TokenBudgetBatchSampler(ShuffledSampler(SIZE), LENGTHS, 30, pool_size=6, **options)


def loader_of(batch_sampler, workers=0):
    collate = DynamicCollator(masks=False)
    return DataLoader(DATASET, batch_sampler=batch_sampler, collate_fn=collate, num_workers=workers)


def start_workers_from_a_server(test_module):
    """Forking while a gloo thread runs can deadlock the child inside os.fork(), now and then."""
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload([f"tests.integrations.{Path(test_module).stem}"])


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
