"""The collator that a Loader chooses."""

import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch

from omniloader import (
    Buckets,
    Budget,
    DynamicCollator,
    FixedLength,
    NativeLength,
    Packs,
    Padded,
    TieredLength,
)
from omniloader.collate.default import default_collator

FOURS = Buckets(4)


def collated(samples, policy=FOURS, pad_id=None, causal=None, key=None):
    return pickle.loads(pickle.dumps(default_collator(policy, pad_id, causal, key)))(samples)


def lists(batch):
    return {
        key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()
    }


@pytest.mark.parametrize("policy", [Budget(16), Packs(16)])
def test_the_policy_does_not_change_the_labels(policy):
    sample = {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}
    assert collated([sample], policy, 0, True)["labels"].tolist() == [[-100, -100, 7, 8]]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("name", ["labels", "shift_labels", None])
@pytest.mark.parametrize("multiple_of", [1, 4])
def test_targets_match_a_plain_loop_under_both_policies(causal, name, multiple_of):
    rng = np.random.default_rng(0)
    for _ in range(20):
        samples, wanted = [], []
        for length in rng.integers(1, 7, 3):
            sample = {"input_ids": rng.integers(1, 50, length).tolist()}
            if name:
                sample[name] = rng.integers(50, 99, length).tolist()
            keep = np.ones(length + 1, bool)
            for mask in ("completion_mask", "assistant_masks"):
                if rng.random() < 0.5:
                    sample[mask] = rng.integers(0, 2, length).tolist()
                    keep[:-1] &= np.array(sample[mask], bool)
            keep[0] &= not causal
            keep = keep[1:] if name == "shift_labels" else keep[:-1]
            own = np.where(keep, sample[name or "input_ids"], -100).tolist()
            samples.append(sample)
            wanted.append(own + [-100] * (-length % multiple_of))
        regime = NativeLength(multiple_of)
        padded = collated(samples, Budget(99, regime=regime), 0, causal, "input_ids")
        packed = collated(samples, Packs(99, regime=regime), 0, causal, "input_ids")
        if not name and not causal:
            assert "labels" not in padded | packed
            continue
        width = max(map(len, wanted))
        key = name or "labels"
        assert padded[key].tolist() == [row + [-100] * (width - len(row)) for row in wanted]
        assert packed[key].tolist() == [[label for row in wanted for label in row]]


@pytest.mark.parametrize("kind", [list, tuple, torch.tensor, lambda ids: np.array(ids, np.uint16)])
def test_plain_tokens_become_input_ids(kind):
    samples = [kind([7, 8, 2]), kind([9, 2])]
    batch = collated(samples, pad_id=2)
    assert lists(batch) == {
        "input_ids": [[7, 8, 2], [9, 2, 2]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
    }
    pack = collated(samples, Packs(8), causal=True)
    assert {value.dtype for value in (*batch.values(), pack["input_ids"])} == {torch.int64}


def test_arrays_of_different_dtypes_or_read_only_are_joined_whole():
    stored = np.frombuffer(np.array([5, 60_000], np.uint16).tobytes(), np.uint16)
    for other in (stored[:0], stored[::-1], np.array([70_000]), [7]):
        pack = collated([stored, other], Packs(8), causal=True)
        assert pack["input_ids"].tolist() == [[5, 60_000, *other]]


def test_a_tokenizers_columns_and_a_label():
    def row(n, label):
        ones = {"attention_mask": [1] * n, "token_type_ids": [1] * n}
        return {"text": "a" * n, "label": label, "input_ids": [5] * n} | ones

    assert lists(collated([row(2, 1), row(1, 0)], pad_id=9)) == {
        "text": ["aa", "a"],
        "labels": [1, 0],
        "input_ids": [[5, 5], [5, 9]],
        "attention_mask": [[1, 1], [1, 0]],
        "token_type_ids": [[1, 1], [1, 0]],
    }
    assert collated([row(2, 1)], pad_id=9, causal=True)["labels"].tolist() == [[-100, 5]]


def test_padding_that_a_sample_brings_is_not_trained_on():
    sample = {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}
    assert collated([sample], pad_id=0, causal=True)["labels"].tolist() == [[-100, -100, 6, -100]]


def test_every_sequence_of_ids_gets_the_pad_id_and_its_own_mask():
    samples = [{"a_input_ids": [5] * n, "a_labels": [6] * n, "b_input_ids": [7]} for n in (1, 2)]
    assert lists(collated(samples, pad_id=9)) == {
        "a_input_ids": [[5, 9], [5, 5]],
        "a_attention_mask": [[1, 0], [1, 1]],
        "a_labels": [[6, -100], [6, 6]],
        "b_input_ids": [[7], [7]],
        "b_attention_mask": [[1], [1]],
    }


def test_the_regime_pads_what_was_measured_and_crops_nothing_else():
    sample = {"input_ids": [5, 6], "tags": [1, 2], "speaker": [0.5] * 6}
    batch = collated([sample], Budget(8, regime=FixedLength(4)), 0, key="input_ids")
    assert [batch[key].shape[1] for key in sample] == [4, 4, 6]
    pair = {"input_ids": [5] * 5, "labels": [6, 7]}
    batch = collated([pair], Budget((16, 16), regime=[NativeLength(4)] * 2), 0)
    assert [batch[key].shape[1] for key in pair] == [8, 4]


def test_audio_images_and_tuples():
    clips = [torch.ones(3), torch.ones(2)]
    assert collated(clips).lengths.tolist() == [3, 2]
    batch = collated([{"audio": clip, "label": 1} for clip in clips])
    assert list(batch) == ["audio", "audio_mask", "label"]
    images = [{"image": torch.ones(3, 4, 6)}, {"image": torch.ones(3, 5, 2)}]
    batch = collated(images, Budget(99, regime=NativeLength(8)))
    assert (batch["image"].shape, batch["image_mask"].shape) == ((2, 3, 5, 6), (2, 5, 6))
    pair = namedtuple("Pair", "ids label")
    for kind in (lambda *items: items, pair):
        ids, labels = collated([kind([5, 6], 1), kind([7], 0)], pad_id=9, key=0)
        assert isinstance(ids, Padded)
        assert (ids.values.tolist(), labels.tolist()) == ([[5, 6], [7, 9]], [1, 0])


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Packs(8), "packs need causal="),
        (Budget((8, 8), regime=[NativeLength(2), NativeLength(4)]), "a regime for each field"),
    ],
)
def test_policies_that_are_refused_at_once(policy, message):
    with pytest.raises(ValueError, match=message):
        default_collator(policy, 0, None)
    with pytest.raises(ValueError, match="cannot be padded by TieredLength"):
        default_collator(Packs(8, regime=TieredLength([4])), 0, True)


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        ({"input_ids": [5]}, {}, "needs pad_id"),
        ({"audio": [0.5]}, {"pad_id": 0}, "pad_id has no effect"),
        ({"audio": [0.5]}, {"causal": True}, "causal=True makes labels"),
        (([5, 6], 1), {"causal": True}, "causal=True makes labels"),
        ({"input_ids": [5], "labels": 1}, {"pad_id": 0, "causal": True}, "pass causal=False"),
    ],
)
def test_arguments_that_are_missing_or_cannot_apply(sample, options, message):
    with pytest.raises(ValueError, match=message):
        collated([sample], **options)


@pytest.mark.parametrize("regime", [NativeLength(8), FixedLength(2), TieredLength([8])], ids=str)
@pytest.mark.parametrize(
    ("lengths", "labels", "is_classes"),
    [
        ((3, 5), [0, 1, 0], True),
        ((4,), [True, True, False], True),
        ((3, 5), [0.0, 1.0, 1.0], True),
        ((3, 3), [0.0, 1.0, 0.0], True),
        ((3, 3), [0, 1, 0], False),  # tags
        ((3, 5), [7, 8, 1], False),  # a translation
    ],
    ids=str,
)
def test_class_labels_and_images_keep_their_width(regime, lengths, labels, is_classes):
    image = {"pixel_values": torch.ones(3, 2, 2)} if is_classes and 5 in lengths else {}
    samples = [{"input_ids": [5] * n, "labels": labels} | image for n in lengths]
    width = regime.padded_length(5)
    for batch in (
        DynamicCollator(regime=regime)(samples),
        collated(samples, Budget(99, regime=regime), 0, key="input_ids"),
    ):
        assert batch["input_ids"].shape[1] == width
        assert batch["labels"].shape[1] == (3 if is_classes else width)
        assert not image or batch["pixel_values"].shape[1] == 3


def test_several_classes_are_kept_beside_as_many_tokens():
    sample = {"input_ids": [5, 6, 7], "label": [1.0, 1.0, 0.0]}
    batch = collated([sample], Budget(8, regime=NativeLength(8)), 0, key="input_ids")
    assert batch["labels"].tolist() == [sample["label"]]


def test_a_text_column_does_not_claim_the_loss_mask():
    chat = {"completion": "yes", "input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}
    batch = collated([chat], Budget(8, regime=NativeLength(4)), 0, True, "input_ids")
    assert batch["labels"].tolist() == [[-100, -100, 7, -100]]


def test_a_mask_of_labels_hides_steps_but_leaves_a_class_vector_alone():
    pair = {"input_ids": [5], "labels": [6, 7], "labels_mask": [True, False]}
    assert collated([pair], pad_id=0)["labels"].tolist() == [[6, -100]]
    tasks = [
        {"input_ids": [5], "labels": torch.ones(2), "labels_mask": torch.tensor(has)}
        for has in (True, False)
    ]
    batch = lists(collated(tasks, pad_id=0))
    assert (batch["labels"], batch["labels_mask"]) == ([[1, 1], [1, 1]], [True, False])


def test_images_of_bytes_are_not_tokens():
    image = torch.ones(3, 2, 2, dtype=torch.uint8)
    assert (
        collated([image]).values.dtype == collated([{"image": image}])["image"].dtype == image.dtype
    )


@pytest.mark.parametrize("own_mask", [False, True])
@pytest.mark.parametrize(("key", "step"), [("input_values", ()), ("input_features", (5,))])
def test_audio_gets_the_mask_that_models_read(key, step, own_mask):
    clips = [{key: torch.ones(n, *step), "labels": [7]} for n in (3, 1)]
    if own_mask:
        clips = [clip | {"attention_mask": [1] * len(clip[key])} for clip in clips]
    batch = collated(clips, Budget(8, regime=NativeLength(4)), key=key)
    assert batch.keys() == {key, "attention_mask", "labels"}
    assert batch["attention_mask"].dtype == torch.int64
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 0, 0, 0]]


def test_spectrograms_of_one_size_keep_only_their_own_mask():
    clip = {"input_features": torch.ones(2, 3)}  # as for Whisper, time comes last
    assert collated([clip, clip]).keys() == clip.keys()
    assert collated([clip | {"attention_mask": [1, 1, 0]}])["attention_mask"].tolist() == [
        [1, 1, 0]
    ]
