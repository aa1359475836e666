import copy
import pickle
from math import inf

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from omniloader import (
    DatasetSchema,
    DynamicCollator,
    FixedLength,
    NativeLength,
    OmniLoader,
    TensorSpec,
    TieredLength,
    pad_collate,
    unified_collate,
)

FORMS = {
    "tensor": lambda value: value,
    "bfloat16": lambda value: value.bfloat16(),
    "int16 array": lambda value: value.numpy().astype(np.int16),
    "reversed array": lambda value: value.flip(0).numpy()[::-1],
    "list": lambda value: value.tolist(),
    "float list": lambda value: value.float().tolist(),
}


def collated(samples, **options):
    batch = DynamicCollator(**options)(samples)
    return {
        key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()
    }


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=5),
    st.sampled_from([(), (3,), (2, 400)]),
    st.sampled_from(list(FORMS.values())),
    st.sampled_from(["left", "right"]),
    st.sampled_from([NativeLength(), NativeLength(4), FixedLength(5), TieredLength([2, 9])]),
)
def test_unpadding_returns_the_samples(lengths, step, form, side, regime):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randint(5, (n, *step), generator=generator) for n in lengths]
    collate = DynamicCollator(regime=regime, side=side, pad_values={"x": -7}, lengths=True)
    batch = collate([{"x": form(value)} for value in values])
    width = regime.padded_length(max(lengths))
    assert batch["x"].shape[:2] == batch["x_mask"].shape == (len(lengths), width)
    assert (batch["x"][~batch["x_mask"]] == -7).all()
    for value, row, mask, length in zip(
        values, batch["x"], batch["x_mask"], batch["x_lengths"], strict=True
    ):
        assert row[mask].tolist() == value[:width].tolist()
        assert length == min(len(value), width)
        assert mask.tolist() == sorted(mask.tolist(), reverse=side == "right")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", [(900, 901, 901), (5000, 905), (5000, 904)])
def test_long_rows_equal_pad_sequence_with_any_fill_in_turn(lengths, side):
    for dtype, fill in [(torch.int64, 0), (torch.int64, 7), (torch.int32, 7), (torch.half, -inf)]:
        rows = [(torch.arange(n) % 5).to(dtype) for n in lengths]
        flips = [-1] if side == "left" else []
        expected = pad_sequence([row.flip(flips) for row in rows], True, fill).flip(flips)
        collate = DynamicCollator(pad_values={"x": fill}, side=side)
        for _ in range(2):  # writing to a batch must not change the next one's padding
            padded = collate([{"x": row} for row in rows])["x"]
            torch.testing.assert_close(padded, expected)
            padded.fill_(9)


def test_a_long_sample_with_another_number_of_axes_is_named():
    with pytest.raises(ValueError, match=r"shape \(900, 2\) in sample 1"):
        DynamicCollator()([{"x": torch.ones(900)}, {"x": torch.ones(900, 2)}])


def test_masks_never_come_from_values():
    batch = collated([{"x": [7, 8, 2]}, {"x": [9, 2]}], pad_values={"x": 2})
    assert batch == {"x": [[7, 8, 2], [9, 2, 2]], "x_mask": [[1, 1, 1], [1, 1, 0]]}


def test_supplied_masks_are_combined_and_never_masked():
    samples = [
        {"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1], "labels": [1, 2, 3]},
        {"input_ids": [4, 0], "attention_mask": [1, 0], "labels": [4, 5]},
    ]
    assert collated(samples, masks={"input_ids": "attention_mask"}) == {
        "input_ids": [[1, 2, 3], [4, 0, 0]],
        "attention_mask": [[1, 0, 1], [1, 0, 0]],
        "labels": [[1, 2, 3], [4, 5, -100]],
    }
    assert collated(samples).keys() == {*samples[0], "input_ids_mask", "labels_mask"}
    assert collated(samples, masks=False).keys() == samples[0].keys()
    own = [{"x": [1, 2], "x_mask": [True, False]}, {"x": [3], "x_mask": False}, {"x": [4]}]
    batch = collated(own, lengths=True, side="left")
    assert (batch["x_mask"], batch["x_lengths"]) == ([[1, 0], [0, 0], [0, 1]], [1, 0, 1])


def test_which_fill_wins():
    def fill(value, **options):
        return collated([{"labels": value}, {"labels": value[:1]}], **options)["labels"][1][1]

    schema = DatasetSchema(targets=[TensorSpec("labels", time_dim=4, placeholder=-1)])
    assert fill([1, 2], schema=schema, pad_values={"labels": 9}) == 9
    assert fill([1, 2], schema=schema) == -1
    assert fill([1, 2]) == fill(np.array([1, 2], np.uint16)) == -100
    assert fill([1.0, 2.0]) == 0


def test_dtypes_are_kept_or_promoted_but_never_truncated():
    def dtype(*values):
        return DynamicCollator()([{"x": value} for value in values])["x"].dtype

    assert dtype([1], []) == dtype([], torch.tensor([1])) == dtype([], []) == torch.int64
    assert dtype([1, 2], [3, 0.5]) == dtype(torch.ones(5000).int(), torch.ones(2)) == torch.float32
    assert dtype(np.ones(2), np.ones(1)) == torch.float64
    assert dtype([True], [False]) == torch.bool


def test_scalars_are_stacked_and_the_rest_listed():
    samples = [
        {"x": [1], "y": 1, "image": torch.ones(2), "id": "a", "words": ["u"], "ids": [1, 2]},
        {"x": [2], "y": 2, "image": torch.zeros(2), "words": [], "ids": [3]},
    ]
    batch = DynamicCollator(keys=["x"], masks=False)(samples)
    assert (batch["y"].tolist(), batch["image"].shape) == ([1, 2], (2, 2))
    assert (batch["id"], batch["words"], batch["ids"]) == (["a", None], [["u"], []], [[1, 2], [3]])
    assert DynamicCollator()(samples)["words"] == [["u"], []]


def test_a_regime_for_each_key():
    schema = DatasetSchema(
        [TensorSpec("a", time_dim=6), TensorSpec("b", time_dim=7), TensorSpec("c", time_dim=8)]
    )
    collate = DynamicCollator(schema, regime={"a": FixedLength(), "b": NativeLength(4)})
    batch = collate([{"a": [1], "b": [1], "c": [1]}])
    assert [batch[key].shape[1] for key in "abc"] == [6, 4, 1]


@pytest.mark.parametrize("size", [3, 5000])
def test_collators_pickle_and_share_no_memory(size):
    samples = [{"x": torch.ones(size), "x_mask": torch.ones(size).bool(), "y": torch.tensor(1)}]
    before = copy.deepcopy(samples)
    collate = pickle.loads(pickle.dumps(DynamicCollator(regime=NativeLength(1))))
    first, second = collate(samples), collate(samples)
    for value in second.values():
        value.zero_()
    assert all(value.all() for value in first.values())
    torch.testing.assert_close(samples, before)


def test_gradients_pass_through():
    value = torch.ones(2, requires_grad=True)
    DynamicCollator()([{"x": value}, {"x": torch.ones(3)}])["x"].sum().backward()
    assert value.grad.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "empty batch"),
        (
            [{"x": torch.ones(2, 3)}, {"x": torch.ones(2, 4)}],
            {},
            r"'x' has shape \(2, 4\) in sample 1",
        ),
        ([{"x": [[1, 2]]}, {"x": [[1, 2], [3]]}], {}, "'x' in sample 1 .* ragged"),
        ([{"x": [1]}, {"x": [1, "a"]}], {}, "'x' in sample 1"),
        ([{"x": [1]}, {"x": 2}], {}, "'x' is a scalar in sample 1"),
        ([{"x": [1]}, {}], {}, "sample 1 lacks the key 'x'"),
        ([{"y": 1}, {}], {}, "sample 1 lacks the key 'y'"),
        ([{"y": 1}, {"y": [1, 2]}], {}, "'y' .*sample 1"),
        ([{"x": [1]}], {"keys": ["z"]}, "lacks the key 'z'"),
        ([{"x": [1]}], {"pad_values": {"z": 1}}, "pad_values names 'z'"),
        ([{"x": [1]}], {"masks": {"z": "m"}}, "masks names 'z'"),
        ([{"x": [1]}], {"pad_values": {"x": 0.5}}, "cannot hold"),
        ([{"x": [1], "x_mask": [1, 1]}], {}, "'x_mask' in sample 0"),
        ([{"x": [1, 2]}], {"regime": TieredLength([1])}, "'x': length 2 is beyond"),
        ([{"x": [1]}], {"regime": FixedLength()}, "time_dim"),
        ([{"x": [1]}], {"side": "top"}, "side"),
        ([{"x": [[1]]}], {"schema": DatasetSchema([TensorSpec("x", 2, time_dim=4)])}, "its spec"),
    ],
)
def test_mismatches_name_the_key_and_the_sample(samples, options, message):
    with pytest.raises(ValueError, match=message):
        DynamicCollator(**options)(samples)


def test_unified_collate_refuses_unequal_shapes():
    with pytest.raises(ValueError, match=r"'x' has shape \(3,\) in sample 1"):
        unified_collate([{"x": torch.ones(2)}, {"x": torch.ones(3)}])


@pytest.mark.parametrize("key", ["labels", "shift_labels"])
@pytest.mark.parametrize("dtype", ["int64", "int16", "uint8"])
def test_padding_never_becomes_a_target_unasked(key, dtype):
    schema = DatasetSchema(targets=[TensorSpec(key, time_dim=2, dtype=dtype)])
    samples, expected = [{key: [1, 2]}, {key: [3]}], [[1, 2], [3, -100]]
    assert collated(samples)[key] == collated(samples, schema=schema)[key] == expected
    data = OmniLoader([[*samples, {key: None}]], [schema])
    assert unified_collate(list(data))[key].tolist() == [*expected, [-100, -100]]
    asked = DatasetSchema(targets=[TensorSpec(key, time_dim=2, dtype=dtype, placeholder=0)])
    assert collated(samples, schema=asked)[key] == [[1, 2], [3, 0]]


@pytest.mark.parametrize("labels", [np.int32(1), np.ones(2, np.int32), torch.ones(2).short()])
def test_integer_labels_reach_the_loss_as_int64(labels):
    samples = [{"x": np.ones(2, np.int32), "labels": labels}] * 2
    for collate in (DynamicCollator(), DynamicCollator(keys=["x"])):
        batch = collate(samples)
        assert (batch["labels"].dtype, batch["x"].dtype) == (torch.int64, torch.int32)
    assert DynamicCollator(keys=[])([{"label": labels}])["label"].dtype == torch.int64
    assert pad_collate([([1], labels)])[3].dtype == torch.int64


def test_nothing_overwrites_a_mask_or_lengths():
    masks = {"a": "mask", "b": "mask"}
    equal = [{"a": [1, 2], "b": [3, 4], "mask": [0, 1]}]
    assert collated(equal, masks=masks)["mask"] == [[0, 1]]
    with pytest.raises(ValueError, match="two different values under 'mask'"):
        collated([{"a": [1, 2], "b": [3]}, {"a": [1], "b": [3, 4]}], masks=masks)
    with pytest.raises(ValueError, match="which is a sequence"):
        DynamicCollator(masks={"a": "a"})
    cropped = collated([{"a": [1, 2], "a_lengths": 2}], lengths=True, regime=FixedLength(1))
    assert cropped["a_lengths"] == [1]
    with pytest.raises(ValueError, match="a_lengths=1, which lengths=True would replace with 2"):
        collated([{"a": [1, 0], "a_lengths": 1}], lengths=True)


@pytest.mark.parametrize("words", [[[], []], [[[]], [[]]], [[[], ["a"]], []], [[], None]])
def test_a_column_of_strings_stays_a_list_when_its_lists_are_empty(words):
    batch = DynamicCollator()([{"x": [1], "words": each} for each in words])
    assert (batch["words"], list(batch)) == (words, ["x", "x_mask", "words"])


def test_empty_lists_are_padded_where_they_are_known_to_be_numbers():
    batch = DynamicCollator(pad_values={"y": 1})([{"x": [1], "y": [], "labels": []}])
    assert batch["y"].shape == batch["labels"].shape == (1, 0)


def test_positions_count_real_tokens_on_either_side():
    def positions(samples, **options):
        return collated(samples, position_ids=True, **options)["position_ids"]

    samples = [{"input_ids": [7, 8, 9]}, {"input_ids": [5, 0]}]
    assert positions(samples, masks=False) == [[0, 1, 2], [0, 1, 0]]
    assert positions(samples, side="left") == [[0, 1, 2], [0, 0, 1]]
    assert positions([{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}]) == [[0, 0, 1]]
    assert positions([{"input_ids": [5, 6], "position_ids": [8, 9]}]) == [[8, 9]]
    with pytest.raises(ValueError, match="the sequence 'input_ids'"):
        positions([{"tokens": [1]}])


def test_unreadable_samples_are_left_out_only_if_asked():
    samples = [{"x": [1]}, None, {"x": [2, 3]}]
    assert collated(samples, skip_none=True)["x"] == [[1, 0], [2, 3]]
    assert DynamicCollator(skip_none=True)([None, None]) is None
    with pytest.raises(TypeError, match=r"sample 1 is None.*skip_none=True"):
        collated(samples)
