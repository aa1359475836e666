"""What commit 0d6ffe8 served and saved, for what it added: rules, windows and changes.

Users' checkpoints depend on `state_format_2.json`. It was written by running this file against that
commit. Never record it again from later code: add a migration instead.
"""

import json
from itertools import islice
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest

import omniloader as ol
from tests.helpers import spread_copies_in

RECORD = Path(__file__).parent.parent / "fixtures/state_format_2.json"
LENGTHS = np.random.RandomState(0).randint(1, 21, 300)
KEYS = np.random.RandomState(1).zipf(1.6, 300)


def sampler(policy, stream=None, grid=None, **options):
    stream = stream or ol.ShuffledSampler(300, lazy="window" in options)
    inner = ol.PlannedBatchSampler(stream, LENGTHS, policy, **options)
    return inner if grid is None else ol.DistributedBatchSampler(inner, 2, 1, **grid)


def changed():
    before, after = sampler(ol.Buckets(3), window=30), sampler(ol.Packs(50), grid={}, window=40)
    list(islice(before, 14))
    after.load_state_dict(before.state_dict(), replan=True)
    return after


CASES = {
    "together": lambda: sampler(ol.Buckets(6), together=np.arange(300) // 2),
    "together, packs": lambda: sampler(ol.Packs(70), grid={}, together=np.arange(300) % 100),
    "apart": lambda: sampler(ol.Budget(80), apart=np.arange(300) % 20),
    "copies": lambda: sampler(ol.Buckets(4), [*range(300), *range(8), *range(8)]),
    "windows": lambda: sampler(ol.Budget(60), window=25),
    "windows, grid": lambda: sampler(ol.Buckets(3), grid={"grid_size": 4}, window=30),
    "windows, same group": lambda: sampler(
        ol.Budget(40), grid={"same_group": True, "tail": "drop"}, window=30, group_by=KEYS
    ),
    "changed": changed,
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def digest(batches):
    return f"{len(batches)}:{crc32(json.dumps(batches).encode()):08x}"


def record(build):
    saving = build()
    batches = iter(saving)
    list(islice(batches, 9))
    middle, rest = saving.state_dict(), list(batches)
    saving.set_epoch(1)
    following = list(saving)
    members = digest(list(map(sorted, following)))
    return {"middle": middle, "rest": digest(rest), "next": digest(following), "members": members}


@pytest.mark.parametrize("name", CASES)
def test_states_open_and_orders_hold(name):
    saved, loading = json.loads(RECORD.read_text())[name], CASES[name]()
    loading.load_state_dict(saved["middle"])
    assert digest(list(loading)) == saved["rest"]
    loading.set_epoch(1)
    following = list(loading)
    assert digest(list(map(sorted, following))) == saved["members"]
    # Planner 3 puts a together group in the dataset's order.
    assert (digest(following) == saved["next"]) != name.startswith("together")


def test_an_epoch_that_began_without_spreading_copies_ends_so():
    saved, loading = json.loads(RECORD.read_text())["copies"], CASES["copies"]()
    spread_copies_in(loading)
    loading.load_state_dict(saved["middle"])
    assert digest(list(loading)) == saved["rest"]
    assert all(len(set(batch)) == len(batch) for batch in loading)


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(record(build))}" for name, build in CASES.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
