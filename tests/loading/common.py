import random

import numpy as np
import torch

from omniloader import Buckets, Budget, Packs, Shards
from tests.helpers import some_lengths

POLICIES = {"buckets": Buckets(4), "budget": Budget(48), "packs": Packs(40)}


def rows(size, longest=20):
    lengths = some_lengths(size, longest=longest).tolist()
    return [{"id": i, "input_ids": [i + 1] * n} for i, n in enumerate(lengths)]


def read_part(shard):
    size, start, stop = shard
    return rows(size)[start:stop]


def shards(size):
    """The same samples as `rows`, in three unequal shards."""
    return Shards(
        [(size, 0, size - 9), (size, size - 9, size - 2), (size, size - 2, size)], read_part
    )


def augmented(sample):
    return sample | {"noise": (random.random(), np.random.rand(), torch.rand(()).item())}


def ids(samples):
    return [sample["id"] for sample in samples]
