import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from omniloader import (
    DatasetSchema,
    DictTensorDataset,
    DynamicCollator,
    FixedLength,
    LengthBucketBatchSampler,
    NativeLength,
    OmniLoader,
    RoundRobinStrategy,
    TensorSpec,
    unified_collate,
)

AUDIO = DatasetSchema(
    [TensorSpec("audio", 2, time_dim=512)], [TensorSpec("y", dtype="long", placeholder=-1)]
)
TEXT = DatasetSchema([TensorSpec("text", time_dim=512, dtype="long")])


def mixed(**options):
    audio = DictTensorDataset({"audio": [torch.ones(5, 2)], "y": torch.tensor([3])}, {"id": [17]})
    text = [{"text": [4, 0, 6], "text_mask": [1, 1, 0], "source": "web", "extra": torch.ones(1)}]
    return OmniLoader([audio, text], [AUDIO, TEXT], **options)


def test_every_sample_has_every_key():
    batch = unified_collate(list(mixed()))
    assert (batch["audio"].shape, batch["text"].shape) == ((2, 512, 2), (2, 512))
    assert (batch["audio_mask"].sum(1).tolist(), batch["text_mask"].sum(1).tolist()) == (
        [5, 0],
        [0, 2],
    )
    assert (batch["y"].tolist(), batch["y_mask"].tolist()) == ([3, -1], [True, False])
    assert (batch["id"], batch["source"]) == ([17, None], [None, "web"])
    assert "extra" not in batch


def test_an_absent_key_does_not_stretch_a_native_batch():
    data = mixed(pad_features=False)
    batch = DynamicCollator(data.schema, lengths=True)(list(data))
    assert (batch["audio"].shape, batch["text"].shape) == ((2, 5, 2), (2, 3))
    assert (batch["audio_lengths"].tolist(), batch["id"]) == ([5, 0], [17, None])


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(1, 4))
def test_the_fixed_regime_is_the_same_with_and_without_bucketing(lengths, batch_size):
    schema = DatasetSchema([TensorSpec("x", 2, time_dim=5, placeholder=9)])
    samples = [{"x": torch.full((n, 2), float(n)).tolist()} for n in lengths]
    fixed, native = (OmniLoader([samples], [schema], pad_features=pad) for pad in (True, False))
    assert fixed.sequence_lengths("x") == lengths
    collate = DynamicCollator(native.schema, regime=FixedLength())
    for sampler in (
        LengthBucketBatchSampler(range(len(lengths)), lengths, batch_size, pool)
        for pool in (1, None)
    ):
        for batch in sampler:
            expected = unified_collate([fixed[i] for i in batch])
            assert expected["x"].shape == (len(batch), 5, 2)
            torch.testing.assert_close(collate([native[i] for i in batch]), expected)


def test_an_absent_key_is_not_rounded_up_past_a_budget():
    data = mixed(pad_features=False)
    batch = DynamicCollator(data.schema, regime=NativeLength(128))([data[1], data[1]])
    assert (batch["audio"].shape, batch["text"].shape) == ((2, 1, 2), (2, 128))


def test_a_vector_is_not_padded_even_without_a_schema():
    data = OmniLoader([[{"x": [1, 2, 3]}]], [DatasetSchema([TensorSpec("x", 3)])])
    batch = DynamicCollator(regime=NativeLength(4))(list(data))
    assert (batch["x"].shape, batch["x_mask"].shape) == ((1, 3), (1,))


def test_lengths_and_places(tmp_path):
    data = mixed()
    assert data.sequence_lengths("text") == [0, 3]
    for _ in range(2):
        assert data.sequence_lengths("audio", "text", num_workers=1, cache=tmp_path / "c.npy") == [
            [5, 0],
            [0, 3],
        ]
    assert (data.dataset_sizes, data.locate(1), data.locate(-2)) == ([1, 1], (1, 0), (0, 0))
    with pytest.raises(IndexError):
        data.locate(2)


def test_a_mix_runs_through_spawned_workers():
    data = mixed(pad_features=False)
    stream = data.make_sampler(RoundRobinStrategy(data.dataset_sizes, 3), epoch=2)
    sampler = LengthBucketBatchSampler(stream, data.sequence_lengths("audio", "text"), 3)
    loader = DataLoader(
        data,
        batch_sampler=sampler,
        collate_fn=DynamicCollator(data.schema),
        num_workers=1,
        multiprocessing_context="spawn",
    )
    assert sorted(batch["y"].tolist() for batch in loader) == [[-1] * 3, [3] * 3]


def one(sample):
    return OmniLoader([[sample]], [AUDIO])[0]


def test_none_is_an_absent_value():
    assert not one({"audio": None, "y": 1})["audio_mask"].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mixed().sequence_lengths("txet"), "among the sequences"),
        (lambda: mixed().sequence_lengths("y"), "among the sequences"),
        (lambda: mixed().make_sampler(RoundRobinStrategy([2])), "has sizes"),
        (lambda: mixed().make_sampler(RoundRobinStrategy([1, 1]), seed=4), "to the strategy"),
        (lambda: OmniLoader([[]], [AUDIO, TEXT]), "one schema for each"),
        (lambda: one({"audoi": [[1, 2]], "y": 1}), "declares 'audio'"),
        (
            lambda: one({"audio": [[1, 2, 3]], "y": 1}),
            r"'audio' in sample 0 of dataset 0 has shape \(1, 3\)",
        ),
        (lambda: one({"audio": [[1, 2], [3]], "y": 1}), "ragged"),
        (lambda: one({"audio": [[1, 2]], "y": 1.5}), "cannot represent"),
        (lambda: one({"audio": [[1, 2]], "audio_mask": [1, 1], "y": 1}), "audio_mask"),
        (lambda: DictTensorDataset({"a": torch.ones(2), "b": torch.ones(3)}), "same number"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
