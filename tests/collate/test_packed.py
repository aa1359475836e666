import pickle

import numpy as np
import pytest
import torch

from omniloader import PackedCollator


def packed(samples, **options):
    batch = pickle.loads(pickle.dumps(PackedCollator(**options)))(samples)
    return {
        key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()
    }


def test_the_whole_row():
    samples = [
        {
            "input_ids": [5, 6, 7],
            "labels": [1, -100, 3],
            "attention_mask": [1] * 3,
            "w": [2] * 3,
            "id": "a",
        },
        {"input_ids": [8, 9], "labels": [4, 5], "attention_mask": [1] * 2, "w": [3] * 2, "id": "b"},
    ]
    assert packed(samples, pad_to=9, pad_value=1, position_start=2) == {
        "input_ids": [[5, 6, 7, 8, 9, 1, 1, 1, 1]],
        "labels": [[-100, -100, 3, -100, 5, -100, -100, -100, -100]],
        "position_ids": [[2, 3, 4, 2, 3, 2, 3, 4, 5]],
        "w": [[2, 2, 2, 3, 3, 0, 0, 0, 0]],
        "id": ["a", "b"],
        "cu_seq_lens_q": [0, 3, 5, 9],
        "cu_seq_lens_k": [0, 3, 5, 9],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
    }


def test_masked_labels_are_ignored():
    sample = {"input_ids": [5, 6, 7], "labels": [5, 0, 7], "labels_mask": [True, False, True]}
    assert packed([sample])["labels"] == [[-100, -100, 7]]


def test_no_segment_is_empty():
    samples = [{"input_ids": [1] * n} for n in (3, 0, 5)]
    assert packed(samples, pad_to=8)["cu_seq_lens_q"] == [0, 3, 8]
    assert packed(samples[1:2])["cu_seq_lens_q"] == [0]


def test_dtypes_and_unchanged_input():
    tokens = np.array([5, 6], np.uint16)
    batch = PackedCollator()([{"input_ids": tokens}])
    assert (batch["labels"].dtype, batch["cu_seq_lens_q"].dtype) == (torch.int64, torch.int32)
    own = torch.tensor([5, 6])
    assert (
        PackedCollator()([{"input_ids": own}])["input_ids"].tolist() == [own.tolist()] == [[5, 6]]
    )


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"input_ids": [1] * 5}, "5 tokens, more than pad_to=4"),
        ({"input_ids": [1, 0], "input_ids_mask": [1, 0]}, "without padding"),
        ({"input_ids": [[1, 2]]}, "batch axis"),
        ({"tokens": [1]}, "lacks the key 'input_ids'"),
        ({"input_ids": [1], "labels": [1, 2]}, "'labels' has 2 entries in sample 0"),
        ({"input_ids": [1], "labels": 1}, "'labels' is a scalar"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "without padding"),
    ],
)
def test_bad_batches_are_named(sample, message):
    with pytest.raises(ValueError, match=message):
        PackedCollator(pad_to=4)([sample])
