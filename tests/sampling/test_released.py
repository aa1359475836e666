"""What commit 996ecf4 served and saved, for every stream, policy and rank option.

Users' checkpoints depend on `released.jsonl`. It was written by running this file against that
commit. Never record it again from later code: add a migration instead.
"""

import json
import warnings
from itertools import islice, product
from zlib import crc32

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import omniloader as ol
from tests.helpers import ROOT, at_epoch, seek_planner_1

RECORD = ROOT / "tests/fixtures/released.jsonl"
SIZE = 900  # enough for the exact search in packing, and for several pools of 100 batches
WHOLE = np.random.RandomState(0).lognormal(4.9, 0.35, SIZE).clip(40, 430).astype(int)
FLOATS = np.random.RandomState(1).lognormal(2, 0.5, SIZE).round(2)
PAIRS = np.column_stack([WHOLE, WHOLE[::-1] // 3])
EIGHT = np.random.RandomState(2).randint(1, 50, (SIZE, 8))


def mix(*configs, kind=ol.FixedWeightStrategy):
    return ol.OmniSampler(kind([SIZE - 50, 50], seed=3, subsample=configs or None))


def seeded():
    return torch.Generator().manual_seed(5)


class Alternating(ol.PlannedBatchSampler):
    def cut(self, lengths):
        order = np.argsort(lengths, kind="stable")
        return np.append(order[::2], order[1::2]), [*range(0, len(order), 7), len(order)]


STREAMS = {
    "shuffled": lambda: ol.ShuffledSampler(SIZE, 1),
    "range": lambda: range(SIZE),
    "tensor": lambda: torch.arange(SIZE).flip(0),
    "one repeat": lambda: [*range(SIZE), 4],
    "random": lambda: RandomSampler(range(SIZE), generator=seeded()),
    "weighted": lambda: WeightedRandomSampler(range(1, SIZE + 1), SIZE, generator=seeded()),
    "subset": lambda: SubsetRandomSampler(range(0, SIZE, 2), generator=seeded()),
    "torch shard": lambda: DistributedSampler(range(SIZE), 1, 0),
    "proportional": lambda: mix(kind=ol.ProportionalStrategy),
    "temperature": lambda: mix(kind=ol.TemperatureStrategy),
    "annealed": lambda: mix(kind=ol.AnnealedTemperatureStrategy),
    "round robin": lambda: ol.OmniSampler(ol.RoundRobinStrategy([SIZE - 50, 50], 400)),
    "exhaust": lambda: mix(*[ol.SubsampleConfig(policy="exhaust")] * 2),
    "replacement": lambda: mix(ol.SubsampleConfig(True), ol.SubsampleConfig(effective_size=20)),
    "sample weights": lambda: mix(None, ol.SubsampleConfig(sample_weights=range(50))),
}
BUCKETS, BUDGET = ol.LengthBucketBatchSampler, ol.TokenBudgetBatchSampler
PACKS = ol.PackingBatchSampler
POLICIES = {
    "buckets": lambda s: BUCKETS(s, WHOLE, 8, 10, seed=2),
    "buckets in order": lambda s: BUCKETS(s, WHOLE, 8, 10, shuffle=False),
    "buckets dropped": lambda s: BUCKETS(s, WHOLE, 7, drop_last=True),
    "buckets spread": lambda s: BUCKETS(s, FLOATS, 7, None, remainder="spread"),
    "buckets of pairs": lambda s: BUCKETS(s, PAIRS, 7, 20, remainder="spread"),
    "buckets of eight fields": lambda s: BUCKETS(s, EIGHT, 7),
    "budget": lambda s: BUDGET(s, WHOLE, 600),
    "budget rounded": lambda s: BUDGET(s, WHOLE, 900, regime=ol.NativeLength(16), max_batch_size=7),
    "budget of pairs": lambda s: BUDGET(s, PAIRS, (1500, 500), pool_size=200),
    "budget pinned": lambda s: BUDGET(s, FLOATS, 99.5, pool_size=70, num_batches=140),
    "budget skipping": lambda s: BUDGET(s, WHOLE, 300, oversize="skip"),
    "packs": lambda s: PACKS(s, WHOLE, 600),
    "packs of floats": lambda s: PACKS(s, FLOATS, 60.0),
    "packs pinned": lambda s: PACKS(s, WHOLE, 1000, pool_size=300, num_batches=190),
    "packs alone": lambda s: PACKS(s, WHOLE, 300, oversize="alone", shuffle=False),
    "own cut": lambda s: Alternating(s, WHOLE, seed=4),
}
RANKS = {
    "alone": None,
    "balanced": {},
    "grid": {"grid_size": 6},
    "joined": {"grid_size": 6, "concatenate": True},
    "unbalanced": {"balance": False},
    "drop": {"tail": "drop", "grid_size": 9},
    "uneven": {"tail": "uneven", "grid_size": 9},
}
CASES = [
    case
    for case in (
        *product(STREAMS, POLICIES, ["alone"]),
        *product(["shuffled", "temperature"], POLICIES, list(RANKS)[1:]),
    )
    if case[2] != "joined" or case[1].startswith(("buckets", "own"))
]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def build(stream, policy, ranks):
    sampler = POLICIES[policy](STREAMS[stream]())
    if RANKS[ranks] is None:
        return sampler
    return ol.DistributedBatchSampler(sampler, 3, 1, **RANKS[ranks])


def digest(batches):
    return f"{len(batches)}:{crc32(json.dumps(batches).encode()):08x}"


def record(case):
    sampler = build(*case)
    whole = at_epoch(sampler, 1)
    finished = sampler.state_dict()
    sampler.set_epoch(1)
    list(islice(sampler, 3))
    return {
        "case": case,
        "middle": sampler.state_dict(),
        "rest": digest(whole[3:]),
        "finished": finished,
        "next": digest(at_epoch(sampler, 2)),
    }


@pytest.fixture(scope="module")
def released():
    rows = map(json.loads, RECORD.read_text().splitlines())
    return {tuple(row["case"]): row for row in rows}


def planner_2_differs(stream, policy, ranks):
    """The orders that the changelog lists as changed."""
    pools_itself = policy.startswith(("budget", "packs")) and not policy.endswith(
        ("pairs", "pinned")
    )
    return ranks not in ("alone", "unbalanced") or (stream == "one repeat" and pools_itself)


@pytest.mark.parametrize("case", CASES, ids=", ".join)
def test_released_states_open_and_orders_hold(case, released):
    saved, sampler = released[case], build(*case)
    sampler.load_state_dict(saved["middle"])
    assert digest(list(sampler)) == saved["rest"]
    sampler.load_state_dict(saved["finished"])
    assert sampler.epoch == 2
    assert (digest(list(sampler)) == saved["next"]) != planner_2_differs(*case)
    seek_planner_1(sampler, 2)  # as the Trainer resumes a checkpoint without a state
    assert digest(list(sampler)) == saved["next"]


def test_released_orders_hold_where_the_arithmetic_works_in_blocks():
    floats, stream = (
        np.random.RandomState(0).lognormal(2, 0.5, (20_000, 3)),
        ol.ShuffledSampler(20_000),
    )
    samplers = (
        ol.LengthBucketBatchSampler(stream, (floats * 9).astype(int), 8),
        ol.TokenBudgetBatchSampler(stream, floats, (200, 200, 200)),
        ol.PackingBatchSampler(stream, floats[:, 0], 200),
    )
    checksums = [crc32(repr(list(sampler)).encode()) for sampler in samplers]
    assert checksums == [1403151043, 1643348924, 888705640]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = (json.dumps(record(case), separators=(",", ":")) + "\n" for case in CASES)
    RECORD.write_text("".join(lines))
