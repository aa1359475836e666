"""What `Loader` served and saved at commit 3fcf406, with planner 3.

Users' checkpoints depend on `loader_planner_3.json`. It was written by running this file against
that commit. Never record it again from later code: add a migration instead.
"""

import json
import warnings
from itertools import islice
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest

from omniloader import Buckets, Budget, Loader, Packs

RECORD = Path(__file__).parent.parent / "fixtures/loader_planner_3.json"
LENGTHS = np.random.RandomState(0).randint(1, 21, 301).tolist()
DATA = [[100 * index + at for at in range(length)] for index, length in enumerate(LENGTHS)]
PAIRS = np.arange(301) // 2

# Each case has the settings of one run after another. The last is the one that saves.
CASES = {
    "buckets": [{"policy": Buckets(4)}],
    "ranks": [{"policy": Budget(60), "grid_size": 4, "num_replicas": 2, "rank": 1}],
    "windows": [{"policy": Packs(50), "window": 40, "num_replicas": 3, "rank": 2}],
    "a window that covers the data": [{"policy": Buckets(2), "window": 301}],
    "pieces": [{"policy": Packs(9, oversize="split")}],
    "steps": [{"policy": Budget(30), "step_size": 8}],
    "steps of pairs": [{"policy": Packs(45), "step_tokens": 90, "together": PAIRS}],
    "half a pair": [{"policy": Budget(40, oversize="skip"), "together": PAIRS, "long": 7}],
    "another policy": [{"policy": Buckets(4)}, {"policy": Packs(50), "grid_size": 2}],
    "steps, and then pieces": [
        {"policy": Budget(30), "step_size": 8},
        {"policy": Packs(9, oversize="split")},
    ],
}

pytestmark = pytest.mark.filterwarnings("ignore:skipping")


def build(long=None, **options):
    data = [[0] * 50 if long and index % long == 0 else each for index, each in enumerate(DATA)]
    return Loader(data, collate_fn=list, **options)


def items(loader):
    if not (loader.arguments["step_size"] or loader.arguments["step_tokens"]):
        return iter(loader)
    return (list(step) for step in loader.steps("samples"))


def digest(loader):
    served = list(items(loader))
    return f"{len(served)}:{crc32(json.dumps(served).encode()):08x}"


def record(runs):
    state = None
    for options in runs:
        loader = build(**options)
        if state:
            loader.load_state_dict(state)
        list(islice(items(loader), 5))
        state = loader.state_dict()
    loader.load_state_dict(state)
    rest, finished, counts = digest(loader), loader.state_dict(), loader.counts[0]
    return {
        "middle": state,
        "rest": rest,
        "counts": counts,
        "end": finished,
        "next": digest(loader),
    }


@pytest.mark.parametrize("name", CASES)
def test_states_open_and_orders_hold(name):
    saved, loader = json.loads(RECORD.read_text())[name], build(**CASES[name][-1])
    loader.load_state_dict(saved["middle"])
    loader.load_state_dict(loader.state_dict())  # saved again, it still ends as it began
    assert (digest(loader), loader.counts[0]) == (saved["rest"], saved["counts"])
    loader.load_state_dict(saved["end"])
    planner_4_differs = name in ("a window that covers the data", "half a pair")
    assert (loader.epoch, digest(loader) != saved["next"]) == (1, planner_4_differs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = (f"{json.dumps(name)}: {json.dumps(record(runs))}" for name, runs in CASES.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
