"""The batches that commit 996ecf4 made from samples of every form that it took.

`released_batches.json` was written by running this file against that commit. Never record it again
from later code. The samples avoid the results that have been corrected since, such as int32 labels.
"""

import json
from itertools import product
from zlib import crc32

import numpy as np
import pytest
import torch

import omniloader as ol
from tests.helpers import ROOT

RECORD = ROOT / "tests/fixtures/released_batches.json"
FORMS = {
    "list": np.ndarray.tolist,
    "tuple": lambda array: tuple(array.tolist()),
    "array": np.asarray,
    "tensor": torch.from_numpy,
}
SIZES = [(1,), (5, 3, 8), (4, 4), (0, 2), (0, 0), (4500, 4400)]
SCHEMA = ol.DatasetSchema(
    [ol.TensorSpec("input_ids", time_dim=6, dtype="int32"), ol.TensorSpec("audio", 2, time_dim=7)],
    [ol.TensorSpec("labels", time_dim=6, dtype="int64", placeholder=-1), ol.TensorSpec("score")],
)


def through_omniloader(collate, **options):
    text = ol.DatasetSchema(SCHEMA.features[:1], SCHEMA.targets)
    return lambda rows: collate(list(ol.OmniLoader([rows, rows], [SCHEMA, text], **options)))


COLLATORS = {
    "default": ol.DynamicCollator(),
    "left": ol.DynamicCollator(side="left", lengths=True, pad_values={"audio": -0.5}),
    "named masks": ol.DynamicCollator(masks={"input_ids": "attention_mask"}),
    "no masks": ol.DynamicCollator(masks=False, lengths=True),
    "keys": ol.DynamicCollator(keys=["input_ids", "labels", "attention_mask", "audio"]),
    "rounded": ol.DynamicCollator(regime=ol.NativeLength(8), lengths=True),
    "cropped": ol.DynamicCollator(regime=ol.FixedLength(4), side="left", lengths=True),
    "tiered": ol.DynamicCollator(regime={"audio": ol.TieredLength([4, 5000])}),
    "schema": ol.DynamicCollator(
        SCHEMA, regime=ol.FixedLength(), masks={"input_ids": "attention_mask"}
    ),
    "omni": through_omniloader(ol.DynamicCollator(SCHEMA, lengths=True), pad_features=False),
    "omni, no schema": through_omniloader(ol.DynamicCollator(), pad_features=False),
    "unified": through_omniloader(ol.unified_collate),
    "pairs": lambda rows: ol.pad_collate([(row["input_ids"], len(row["id"])) for row in rows]),
    "packed": ol.PackedCollator(),
    "packed audio": ol.PackedCollator("audio"),
}


def samples(form, sizes):
    random = np.random.RandomState(0)
    return [
        {
            "id": "a" * i,
            "input_ids": form(random.randint(50, size=n)),
            "attention_mask": form(np.ones(n, np.int64)),
            "labels": form(random.randint(50, size=n)),
            "labels_mask": form(random.rand(n) < 0.7),
            "audio": form(random.rand(n, 2)) if n else np.ones((0, 2)),
            "score": i / 4,
            "meta": {"n": n},
        }
        for i, n in enumerate(sizes)
    ]


def digest(batch):
    def plain(tensor):
        return str(tensor.dtype), tensor.shape, crc32(tensor.contiguous().numpy().tobytes())

    return crc32(json.dumps(batch, default=plain).encode())


def digests(collate):
    cases = product(FORMS.values(), SIZES)
    return [digest(collate(samples(form, sizes))) for form, sizes in cases]


@pytest.mark.parametrize("name", COLLATORS)
def test_keys_order_dtypes_and_values_are_unchanged(name):
    assert digests(COLLATORS[name]) == json.loads(RECORD.read_text())[name]


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {digests(each)}" for name, each in COLLATORS.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
