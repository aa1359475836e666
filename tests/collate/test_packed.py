import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omniloader import Concat, DynamicCollator, Keep, PackedCollator, Pad, Stack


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
        "position_ids": [[2, 3, 4, 2, 3, 2, 3, 4, 2]],
        "w": [[2, 2, 2, 3, 3, 0, 0, 0, 0]],
        "id": ["a", "b"],
        "cu_seq_lens_q": [0, 3, 5, 9],
        "cu_seq_lens_k": [0, 3, 5, 9],
        "max_length_q": 4,
        "max_length_k": 4,
        "pack_boundaries": [0, 3, 5, *[9] * 7],
        "use_cache": False,
    }


def test_masked_labels_are_ignored():
    sample = {"input_ids": [5, 6, 7], "labels": [5, 0, 7], "labels_mask": [True, False, True]}
    assert packed([sample])["labels"] == [[-100, -100, 7]]


def test_float_labels_are_hidden_too():
    sample = {"input_ids": [5, 6], "labels": [[0.5, 1.0]] * 2, "completion_mask": [0, 1]}
    assert packed([sample], causal=False)["labels"] == [[[-100, -100], [0.5, 1]]]


def test_no_segment_is_empty():
    samples = [{"input_ids": [1] * n} for n in (3, 0, 5)]
    assert packed(samples, pad_to=8)["cu_seq_lens_q"] == [0, 3, 8]
    assert packed(samples[1:2])["cu_seq_lens_q"] == [0]


def test_dtypes_and_unchanged_input():
    tokens = np.array([5, 6], np.uint16)
    batch = PackedCollator()([{"input_ids": tokens}])
    assert (batch["labels"].dtype, batch["cu_seq_lens_q"].dtype) == (torch.int64, torch.int32)
    assert batch["input_ids"].dtype == torch.int64
    assert DynamicCollator()([{"input_ids": tokens}])["input_ids"].dtype == torch.int64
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
        ({"input_ids": [1], "labels": 1}, "for a classifier, pass causal=False"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "without padding"),
    ],
)
def test_bad_batches_are_named(sample, message):
    with pytest.raises(ValueError, match=message):
        PackedCollator(pad_to=4)([sample])


@given(
    st.lists(st.lists(st.booleans(), max_size=6), min_size=1, max_size=5),
    st.integers(1, 4),
    st.sampled_from([None, 48]),
    st.sampled_from(["completion_mask", "assistant_masks", "labels_mask"]),
    st.booleans(),
)
def test_a_row_equals_one_built_token_by_token(masks, multiple_of, pad_to, name, own_positions):
    samples, segments = [], []
    for i, mask in enumerate(masks):
        ids = list(range(10 * i + 1, 10 * i + 1 + len(mask)))
        first = 50 if own_positions and i % 2 else 2
        sample = {"input_ids": ids, name: mask, "shift_labels": [n + 1 for n in ids]}
        samples.append(
            sample | ({"position_ids": [*range(50, 50 + len(ids))]} if first > 2 else {})
        )
        cells = [
            (n, n if t and mask[t] else -100, n + 1 if [*mask, True][t + 1] else -100, first + t)
            for t, n in enumerate(ids)
        ]
        while len(cells) % multiple_of:
            cells.append((0, -100, -100, first + len(cells)))
        segments.append(cells)
    rest = (pad_to or 0) - sum(map(len, segments))
    known = range(2, max((cell[3] for cells in segments for cell in cells), default=2) + 1)
    tail = [(0, -100, -100, known[t % len(known)]) for t in range(rest)]
    segments = [each for each in (*segments, tail) if each]
    options = {"multiple_of": multiple_of, "pad_to": pad_to, "position_start": 2}
    batch = packed(samples, seq_idx=True, block_mask=True, **options)

    for i, key in enumerate(("input_ids", "labels", "shift_labels", "position_ids")):
        assert batch[key] == [[cell[i] for cells in segments for cell in cells]]
    owner = [i for i, cells in enumerate(segments) for _ in cells]
    assert batch["seq_idx"] == [owner]
    assert batch["cu_seq_lens_q"] == np.cumsum([0, *map(len, segments)]).tolist()
    assert batch["max_length_k"] == max(map(len, segments), default=0)
    low = torch.finfo(torch.float32).min
    assert batch["attention_mask"][0][0] == [
        [0 if k <= q and key == query else low for k, key in enumerate(owner)]
        for q, query in enumerate(owner)
    ]


def test_prompts_are_not_trained_on():
    chat = {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}
    assert packed([chat])["labels"] == [[-100, -100, 7, 8]]
    assert packed([chat])["completion_mask"] == [[0, 0, 1, 1]]
    assert packed([chat], loss_masks=())["labels"] == [[-100, 6, 7, 8]]
    assert packed([chat | {"assistant_masks": [1, 1, 1, 0]}])["labels"] == [[-100, -100, 7, -100]]
    assert packed([chat, {"input_ids": [1, 2]}])["labels"] == [[-100, -100, 7, 8, -100, 2]]
    own = chat | {"mine": [1, 1, 0, 1]}
    assert packed([own], loss_masks=["mine"])["labels"] == [[-100, 6, -100, 8]]


def test_samples_are_aligned():
    samples = [{"input_ids": [1] * 3}, {"input_ids": [1] * 6}]
    assert packed(samples, multiple_of=4)["cu_seq_lens_q"] == [0, 4, 12]
    with pytest.raises(ValueError, match=r"12 tokens.*regime=NativeLength\(4\)"):
        packed(samples, multiple_of=4, pad_to=8)


def test_an_encoders_pack_keeps_first_labels_and_hides_its_padding():
    samples = [{"input_ids": [5, 6, 7], "labels": [1, 2, 3]}, {"input_ids": [8], "labels": [4]}]
    batch = packed(samples, causal=False, multiple_of=2, block_mask=torch.bfloat16)
    assert batch["labels"] == [[1, 2, 3, -100, 4, -100]]
    assert batch["cu_seq_lens_q"] == [0, 3, 4, 5, 6]
    assert batch["attention_mask"][0][0][0] == [0, 0, 0, *[torch.finfo(torch.bfloat16).min] * 3]
    assert "labels" not in packed([{"input_ids": [5]}], causal=False)


@pytest.mark.parametrize("shape", [(3, 3), (3, 1, 3)])
def test_positions_with_several_axes_are_joined_along_the_last(shape):
    image = {"input_ids": [5, 6, 7], "position_ids": torch.arange(9).view(shape)}
    batch = packed([image, {"input_ids": [8, 9]}], pad_to=6)
    assert batch["position_ids"] == [[[n, n + 1, n + 2, 0, 1, 0]] for n in (0, 3, 6)]
    with pytest.raises(ValueError, match="needs its own position_ids"):
        packed(
            [{"input_ids": [5], "image_grid_thw": [[1, 2, 2]]}], rules={"image_grid_thw": Concat()}
        )


def test_rules_take_what_is_not_one_for_each_token():
    samples = [
        {"input_ids": [1, 2], "patches": [[7]], "labels": 1, "tags": [], "to": {"ids": [3]}},
        None,
        {"input_ids": [4], "labels": 0, "tags": [], "to": {"ids": [5, 6]}, "box": [1, 2]},
    ]
    rules = {"patches": Concat(), "labels": Stack(), "to": {"ids": Pad(value=9)}, "box": Keep()}
    batch = packed(samples, rules=rules, skip_none=True)
    assert (batch["patches"], batch["labels"], batch["box"]) == ([[7]], [1, 0], [None, [1, 2]])
    assert (batch["to"]["ids"].tolist(), batch["tags"]) == ([[3, 9], [5, 6]], [[], []])
    assert PackedCollator(skip_none=True)([None]) is None
    text_only = packed([{"input_ids": [1]}], rules={"patches": Concat()})
    assert text_only == packed([{"input_ids": [1]}])


def test_tuples_are_packed_by_position_or_field():
    batch = packed([([5, 6], "a"), ([7], "b")], key=0)
    assert (batch[0], batch[1], batch["labels"]) == ([[5, 6, 7]], ["a", "b"], [[-100, 6, -100]])
    chat = namedtuple("Chat", "input_ids completion_mask")([5, 6, 7], [0, 0, 1])
    assert packed([chat]) == packed([chat._asdict()])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pad_to": 6, "multiple_of": 4}, ValueError, "must be a multiple"),
        ({"multiple_of": 0}, ValueError, "multiple_of must be at least 1"),
        ({"loss_masks": "completion_mask"}, TypeError, "must list keys"),
        ({"loss_masks": ["completoin_mask"]}, ValueError, "loss_masks names"),
        ({"rules": {"input_ids": Pad()}}, ValueError, "leave it out"),
        ({"rules": {"y": Stack()}}, ValueError, "lacks the key 'y'"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        PackedCollator(**options)([{"input_ids": [1], "completion_mask": [0]}])


def test_positions_that_would_join_two_samples_are_refused():
    halves = [{"input_ids": [5, 6], "position_ids": [first, first + 1]} for first in (0, 2)]
    with pytest.raises(ValueError, match="read the two as one"):
        PackedCollator()(halves)
    assert PackedCollator()(halves[::-1])["position_ids"].tolist() == [[2, 3, 0, 1]]
    assert PackedCollator(block_mask=True)(halves)["position_ids"].tolist() == [[0, 1, 2, 3]]
