"""Kinds of model that need more of the Trainer than a causal language model does."""

import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from torch.nn.functional import cross_entropy

from omniloader import Buckets, Budget, DynamicCollator, Keep, Loader, Pad, Shards
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.integrations.trainers import (
    ONE_STEP,
    ROWS,
    arguments,
    assert_same_gradient,
    budget,
    gradient_from,
    gradient_of,
    on_processes,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("ignore")

SCORED = [{"input_ids": row, "label": 0} for row in ROWS if 49 not in row]


def scorer(folder, collator, batches):
    model = tiny_model("gpt2", hf.AutoModelForSequenceClassification, pad_token_id=49)
    return BatchSamplerTrainer(model, arguments(folder), collator, eval_batch_sampler=batches)


@pytest.mark.parametrize(
    ("collator", "batches"),
    [
        (DynamicCollator(), budget),
        (DynamicCollator(masks={"input_ids": "attention_mask"}), None),
        (None, Budget(30)),
        (None, lambda data: Loader(data, batch_size=8)),
    ],
)
def test_a_classifier_finds_the_last_token_by_its_pad_id(tmp_path, collator, batches):
    trainer = scorer(tmp_path, collator, batches)
    alone = torch.cat([trainer.model(torch.tensor([row["input_ids"]])).logits for row in SCORED])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "padding changes")
        logits = trainer.predict(SCORED, ["past_key_values"]).predictions
    np.testing.assert_allclose(logits, alone.detach(), atol=1e-4)


def test_another_pad_id_is_noticed(tmp_path):
    trainer = scorer(tmp_path, None, lambda data: Loader(data, batch_size=8, pad_id=0))
    with pytest.warns(UserWarning, match="pad_token_id, 49, and not with 0"):
        trainer.evaluate(SCORED)


def recognizer(folder, norm, policy, processor=None, **options):
    layers = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "feat_extract_norm": norm}
    model = tiny_model("wav2vec2", hf.AutoModelForCTC, **layers, **options)
    return BatchSamplerTrainer(
        model,
        arguments(folder),
        processing_class=processor,
        eval_batch_sampler=lambda clips: Loader(clips, policy, "input_values"),
    )


CLIPS = [
    {"input_values": 1 + torch.arange(8.0 * len(row)).square().sin(), "labels": row}
    for row in ROWS[:9]
]


def losses_alone(model):
    pairs = ((clip["input_values"][None], torch.tensor([clip["labels"]])) for clip in CLIPS)
    return torch.stack([model(audio, labels=text).loss for audio, text in pairs])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("norm", "policy"), [("layer", Budget(240)), ("group", Buckets(1))])
def test_eval_loss_of_a_ctc_model(tmp_path, norm, policy, reduction):
    trainer = recognizer(tmp_path, norm, policy, ctc_loss_reduction=reduction)
    expected = getattr(losses_alone(trainer.model), reduction)().item()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "padding changes")
        assert trainer.evaluate(CLIPS)["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("norm", "wanted"), [("group", None), ("layer", False)])
def test_a_model_that_reads_its_padding_gets_no_mask_and_a_warning(tmp_path, norm, wanted):
    processor = (
        None if wanted is None else hf.Wav2Vec2FeatureExtractor(return_attention_mask=wanted)
    )
    trainer, keys = recognizer(tmp_path, norm, Budget(240), processor), set()
    trainer.model.register_forward_pre_hook(
        lambda _, __, given: keys.update(given), with_kwargs=True
    )
    with pytest.warns(UserWarning, match="padding changes the outputs of Wav2Vec2ForCTC"):
        trainer.evaluate(CLIPS)
    assert not [key for key in keys if key.endswith("mask")]


def test_padding_is_checked_on_a_stream_too(tmp_path):
    trainer = recognizer(tmp_path, "group", Budget(240))
    with pytest.warns(UserWarning, match="padding changes the outputs of Wav2Vec2ForCTC"):
        trainer.evaluate(Loader(Shards([CLIPS], iter), Budget(240), "input_values"))


def test_augmentation_is_not_taken_for_padding(tmp_path):
    def with_noise(clips):
        batch = DynamicCollator(masks={"input_values": "attention_mask"})(clips)
        return batch | {"input_values": torch.normal(batch["input_values"])}

    trainer = recognizer(tmp_path, "layer", Budget(240))
    trainer.data_collator = with_noise
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "padding changes")
        assert trainer.evaluate(CLIPS)["eval_loss"] > 0


class Seq2Seq(BatchSamplerTrainer, hf.Seq2SeqTrainer):
    pass


PAIRS = [{"input_ids": row, "labels": row[::-2]} for row in ROWS]


def translator(name):
    torch.manual_seed(0)
    shared = {"vocab_size": 50, "d_model": 8, "decoder_start_token_id": 2}
    if name == "t5":
        sizes = {"d_kv": 4, "d_ff": 8, "num_layers": 1, "dropout_rate": 0.0}
    else:  # it has no prepare_decoder_input_ids_from_labels
        parts = {"layers": 1, "attention_heads": 2, "ffn_dim": 8, "layerdrop": 0.0}
        sizes = {f"{side}_{key}": parts[key] for side in ("encoder", "decoder") for key in parts}
        sizes |= {"dropout": 0.0, "attention_dropout": 0.0, "init_std": 0.5}
    return hf.AutoModelForSeq2SeqLM.from_config(hf.AutoConfig.for_model(name, **shared, **sizes))


@pytest.mark.parametrize("name", ["t5", "m2m_100"])
@pytest.mark.parametrize(("collator", "batches"), [(DynamicCollator(), budget), (None, Budget(30))])
def test_label_smoothing_and_generation(tmp_path, name, collator, batches):
    model = translator(name)
    tensors = [{key: torch.tensor([pair[key]]) for key in pair} for pair in PAIRS]
    logits = torch.cat([model(**pair).logits[0] for pair in tensors])
    labels = torch.cat([pair["labels"][0] for pair in tensors])
    loss = cross_entropy(logits, labels, label_smoothing=0.1)
    options = {"label_smoothing_factor": 0.1, "predict_with_generate": True}
    args = arguments(tmp_path, hf.Seq2SeqTrainingArguments, **ONE_STEP, **options)
    args.gradient_accumulation_steps = 50
    trainer = Seq2Seq(
        model, args, collator, PAIRS, train_batch_sampler=batches, eval_batch_sampler=batches
    )
    assert trainer.evaluate(PAIRS)["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    labelled = trainer.predict(PAIRS, max_length=4)
    assert labelled.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert labelled.label_ids[:, 0].tolist() == [row[-1] for row in ROWS]
    unlabelled = trainer.predict([{"input_ids": row} for row in ROWS], max_length=4)
    assert unlabelled.label_ids is None
    assert "test_loss" not in unlabelled.metrics
    for pair, *rows in zip(tensors, labelled.predictions, unlabelled.predictions, strict=True):
        alone = model.generate(pair["input_ids"], max_length=4)[0].tolist()
        assert [row[: len(alone)].tolist() for row in rows] == [alone, alone]
    expected = gradient_of(loss, model)
    assert_same_gradient(gradient_from(trainer), expected)


def detection_is_evaluated(folder):
    torch.manual_seed(0)
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    sizes = {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    old = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
    config = hf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **sizes, **old)
    config.auxiliary_loss = True
    model = hf.DetrForObjectDetection(config).eval()
    images = [
        {
            "pixel_values": torch.randn(3, 16 + 8 * (i % 2), 16),
            "labels": {"class_labels": torch.tensor([0] * (1 + i)), "boxes": torch.rand(1 + i, 4)},
        }
        for i in range(5)
    ]
    alone = torch.cat([model(image["pixel_values"][None]).pred_boxes for image in images]).detach()

    def by_height(data):
        heights = [image["pixel_values"].shape[1] for image in data]
        return Loader(data, length=heights, batch_size=2, group_by=heights)

    def metrics(gathered):
        return {"images": len(gathered.label_ids)}

    collator = DynamicCollator(rules={"pixel_values": Pad(axis=(1, 2)), "labels": Keep()})
    for is_joined, own in ((True, collator), (False, collator), (True, None)):
        args = arguments(folder, eval_do_concat_batches=is_joined)
        trainer = BatchSamplerTrainer(
            model, args, own, compute_metrics=metrics, eval_batch_sampler=by_height
        )
        predictions, labels, found = trainer.predict(images)
        boxes = predictions[2] if is_joined else np.concatenate([each[2] for each in predictions])
        labels = labels if is_joined else [label for batch in labels for label in batch]
        np.testing.assert_allclose(boxes, alone, atol=1e-4)
        assert [len(label["boxes"]) for label in labels] == [1, 2, 3, 4, 5]
        assert found["test_images"] == 5
        assert found["test_loss"] > 0


@pytest.mark.parametrize("size", [1, 2])
def test_a_detector_has_a_list_of_dicts_as_labels(tmp_path, size):
    pytest.importorskip("scipy")
    on_processes(size, detection_is_evaluated, tmp_path)
