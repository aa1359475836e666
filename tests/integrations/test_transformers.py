"""What the Trainer computes from omniloader's batches: inputs, gradients, losses and predictions.

The checks in `ON_ANY_RANKS` run in pytest's process, and again on two when torchrun starts this
file.
"""

import re
import time
from itertools import product

import numpy as np
import pytest
import torch
import transformers as hf
from datasets import Dataset
from torch.nn.functional import cross_entropy

from omniloader import (
    Budget,
    DistributedBatchSampler,
    DynamicCollator,
    LengthBucketBatchSampler,
    Mix,
    PackedCollator,
    Packs,
    Shards,
    StreamLoader,
    TokenBudgetBatchSampler,
)
from omniloader.integrations.transformers import BatchSamplerTrainer, check_packing
from tests.helpers import ROOT, python, run_page
from tests.integrations.common import DATASET, SAMPLERS, SIZE
from tests.integrations.trainers import (
    IS_RECENT,
    ROWS,
    TEXTS,
    WHOLE_EPOCH,
    arguments,
    assert_passed,
    assert_same_gradient,
    buckets,
    budget,
    gradient_from,
    gradient_of,
    inputs_of,
    over_tokens,
    packs,
    recording,
    run_apart,
    run_as_rank,
    tiny_model,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore")

singles = over_tokens(LengthBucketBatchSampler, 1)


def trainer_of(
    folder, model, collator, batches, dataset=TEXTS, kind=BatchSamplerTrainer, **options
):
    return kind(
        model,
        arguments(folder, **options),
        collator,
        dataset,
        dataset,
        train_batch_sampler=batches,
        eval_batch_sampler=batches,
    )


def streamed(policy, **options):
    def build(dataset):
        rows = list(dataset)
        shards = Shards([range(3), range(3, len(ROWS))], lambda own: rows[own.start : own.stop])
        return StreamLoader(shards, policy, "input_ids", window=10, **options)

    return build


def classifier():
    auto = hf.AutoModelForSequenceClassification
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return tiny_model("bert", auto, num_labels=3, **dropout)


CLASSES = Dataset.from_dict({"input_ids": ROWS, "label": [len(row) % 3 for row in ROWS]})


def class_loss(model):
    logits = torch.cat([model(torch.tensor([row])).logits for row in ROWS])
    return cross_entropy(logits, torch.tensor(list(CLASSES["label"])))


def eval_loss_is_that_of_the_whole_set(folder):
    model = tiny_model()
    cases = [
        (DynamicCollator(), buckets),
        (DynamicCollator(), budget),
        (DynamicCollator(), singles),
        (DynamicCollator(), streamed(Budget(30))),
        (PackedCollator(), packs),
        (PackedCollator(), streamed(Packs(32), tail="uneven")),
    ]
    # With 23 samples, or one, some rank runs out of batches first.
    for (collator, batches), size in product(cases, (23, 1)):
        trainer = trainer_of(folder, model, collator, batches, TEXTS.select(range(size)))
        expected = run_apart(model, ROWS[:size])[1].item()
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    model = classifier()
    loss = trainer_of(folder, model, DynamicCollator(), budget, CLASSES).evaluate()["eval_loss"]
    assert loss == pytest.approx(class_loss(model).item(), rel=1e-5)


def predictions_are_in_dataset_order(folder):
    model, rows = tiny_model(), ROWS[:23]
    logits = [each.detach() for each in run_apart(model, rows)[0]]
    cases = [
        (DynamicCollator(), singles),
        (DynamicCollator(), lambda dataset: DistributedBatchSampler(budget(dataset))),
        (DynamicCollator(), lambda dataset: DistributedBatchSampler(budget(dataset), 1, 0)),
        (DynamicCollator(), lambda data: DistributedBatchSampler(budget(data), grid_size=4)),
        (PackedCollator(pad_to=32), packs),
        (PackedCollator(multiple_of=4), packs),
    ]

    def metrics(gathered):
        for row, own in zip(gathered.inputs, rows, strict=True):
            assert row[: len(own)].tolist() == own
        return {"losses": len(gathered.losses)}

    for collator, batches in cases:
        trainer = trainer_of(
            folder, model, collator, batches, include_for_metrics=["inputs", "loss"]
        )
        trainer.compute_metrics = metrics
        output = trainer.predict(TEXTS.select(range(23)))
        assert output.metrics["test_losses"] == 23
        for predicted, labels, own, row in zip(*output[:2], logits, rows, strict=True):
            np.testing.assert_allclose(predicted[: len(own)], own, atol=1e-4)
            assert labels[labels >= 0].tolist()[-len(row) + 1 :] == row[1:]


def a_stream_predicts_each_sample_once(folder):
    trainer = recording(folder, None)
    output = trainer.predict(StreamLoader(DATASET, Budget(40), "tokens", window=8))
    assert sorted(output.label_ids) == list(range(SIZE))
    assert output.predictions.tolist() == (10 * output.label_ids).tolist()


def a_step_has_the_gradient_of_one_batch(folder):
    cases = [(PackedCollator(), packs), (PackedCollator(), streamed(Packs(32)))]
    for collator, batches in [*cases, (DynamicCollator(), budget)]:
        model = tiny_model()
        expected = gradient_of(run_apart(model)[1], model)
        if isinstance(collator, DynamicCollator) and not IS_RECENT:
            # That Trainer divides by a count that includes each padded row's first token.
            expected *= 1 - len(ROWS) / sum(map(len, ROWS))
        trainer = trainer_of(folder, model, collator, batches, **WHOLE_EPOCH)
        assert_same_gradient(gradient_from(trainer), expected)


class OwnLoss(BatchSamplerTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("label")
        return cross_entropy(model(inputs["input_ids"], inputs["attention_mask"]).logits, labels)


def a_mean_loss_is_weighed_by_its_batch(folder):
    for kind in (BatchSamplerTrainer, OwnLoss):
        model = classifier()
        loss = class_loss(model)
        expected = gradient_of(loss, model)
        trainer = trainer_of(folder, model, DynamicCollator(), budget, CLASSES, kind, **WHOLE_EPOCH)
        trainer.args.logging_strategy, trainer.args.logging_steps = "steps", 1
        assert_same_gradient(gradient_from(trainer), expected)
        assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)


ON_ANY_RANKS = [
    eval_loss_is_that_of_the_whole_set,
    predictions_are_in_dataset_order,
    a_stream_predicts_each_sample_once,
    a_step_has_the_gradient_of_one_batch,
    a_mean_loss_is_weighed_by_its_batch,
]


@pytest.mark.parametrize("check", ON_ANY_RANKS)
def test_one_process(check, tmp_path):
    check(tmp_path)


def a_leak_stops_every_rank(folder):
    with pytest.raises(ValueError, match="see each other"):
        trainer_of(folder, tiny_model("mpt"), PackedCollator(), packs).train()


def training_after_an_evaluation_is_distributed(folder):
    model = tiny_model()
    expected = gradient_of(run_apart(model)[1], model)
    trainer = trainer_of(folder, model, PackedCollator(), packs, **WHOLE_EPOCH)
    trainer.evaluate()
    assert_same_gradient(gradient_from(trainer), expected)


ON_TWO = [*ON_ANY_RANKS, a_leak_stops_every_rank, training_after_an_evaluation_is_distributed]


def test_two_processes(tmp_path):
    assert_passed(python(__file__, tmp_path, ranks=2), ON_TWO, 2)


@pytest.mark.parametrize("as_dataset", [list, Dataset.from_list])
@pytest.mark.parametrize("name", ["labels_mask", "completion_mask", "assistant_masks"])
@pytest.mark.parametrize(
    ("collator", "batches"), [(DynamicCollator, budget), (PackedCollator, packs)]
)
def test_loss_masks_reach_the_collator(tmp_path, as_dataset, name, collator, batches):
    samples = [
        {"input_ids": row, "labels": row, name: [False] * (len(row) - 1) + [True], "note": "x"}
        for row in ROWS
    ]
    model = tiny_model()
    trainer = trainer_of(tmp_path, model, collator(), batches, as_dataset(samples), **WHOLE_EPOCH)
    with inputs_of(model) as seen:
        trainer.train()
    targets = torch.cat([batch["labels"][batch["labels"] >= 0] for batch in seen])
    assert sorted(targets.tolist()) == sorted(row[-1] for row in ROWS)
    assert not {name, "note"} & seen[0].keys()


def test_a_batch_without_targets_adds_nothing(tmp_path):
    model = tiny_model(
        "bert",
        hf.AutoModelForTokenClassification,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    tagged = [
        {"input_ids": row, "labels": [i or -100] * len(row)} for i, row in enumerate(ROWS[:2])
    ]
    loss = model(**{key: torch.tensor([own]) for key, own in tagged[1].items()}).loss
    expected = gradient_of(loss, model)
    trainer = trainer_of(tmp_path, model, DynamicCollator(), singles, tagged, **WHOLE_EPOCH)
    trainer.args.logging_nan_inf_filter = False
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item())
    assert_same_gradient(gradient_from(trainer), expected)
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(loss.item())


def test_the_trainers_own_batches_get_the_models_names_too(tmp_path):
    model = classifier()
    trainer = trainer_of(tmp_path, model, DynamicCollator(), None, CLASSES)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(class_loss(model).item(), rel=1e-5)


def test_a_model_that_names_our_mask_gets_it(tmp_path):
    class Counter(torch.nn.Linear):
        def forward(self, tokens, tokens_mask, labels):
            return {"loss": self.weight.sum(), "logits": tokens_mask.sum(1)}

    trainer = BatchSamplerTrainer(
        Counter(1, 1),
        arguments(tmp_path),
        DynamicCollator(),
        eval_batch_sampler=lambda dataset: SAMPLERS["budget"](),
    )
    assert trainer.predict(DATASET).predictions.tolist() == [len(s["tokens"]) for s in DATASET]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_eval_loss_of_a_ctc_model(tmp_path, reduction):
    layers = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "feat_extract_norm": "layer"}
    model = tiny_model("wav2vec2", hf.AutoModelForCTC, ctc_loss_reduction=reduction, **layers)
    clips = [{"input_values": torch.randn(8 * len(row)), "labels": row} for row in ROWS[:9]]
    alone = [
        model(clip["input_values"][None], labels=torch.tensor([clip["labels"]])) for clip in clips
    ]
    expected = getattr(torch.stack([each.loss for each in alone]), reduction)().item()
    trainer = trainer_of(
        tmp_path, model, DynamicCollator(), lambda data: budget(TEXTS.select(range(9))), clips
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)


class SlowStart(list):
    def __getitem__(self, index):
        time.sleep(0.5 * (index == 0))
        return super().__getitem__(index)


@pytest.mark.skipif(not IS_RECENT, reason="transformers 4 has no dataloader_in_order")
def test_predictions_stay_in_order_when_workers_may_overtake(tmp_path):
    trainer = recording(tmp_path, None, dataloader_num_workers=2, dataloader_in_order=False)
    trainer.eval_batch_sampler = lambda data: LengthBucketBatchSampler(
        range(SIZE), [1] * SIZE, 3, shuffle=False
    )
    with pytest.warns(UserWarning, match="dataloader_in_order=False has no effect"):
        assert trainer.predict(SlowStart(DATASET)).label_ids.tolist() == list(range(SIZE))


@pytest.mark.parametrize(("scale", "dtype"), [(0.02, torch.float32), (0.5, torch.bfloat16)])
@pytest.mark.parametrize(
    ("name", "options", "leaks"),
    [
        ("llama", {}, False),
        ("llama", {"multiple_of": 4, "pad_to": 8, "position_start": 2}, False),
        ("gpt2", {}, False),
        ("mixtral", {}, False),
        pytest.param("bloom", {}, True, marks=pytest.mark.skipif(not IS_RECENT, reason="no packs")),
        ("mpt", {}, True),
        ("lfm2", {}, True),
    ],
    ids=str,
)
def test_check_packing(name, options, leaks, scale, dtype):
    layers = {"layer_types": ["conv", "full_attention"]} if name == "lfm2" else {}
    model = tiny_model(name, initializer_range=scale, **layers).to(dtype).train()
    before, generator = weights(model), torch.get_rng_state()
    if leaks:
        with pytest.raises(ValueError, match=r"see each other.*DynamicCollator"):
            check_packing(model, PackedCollator(**options))
    else:
        check_packing(model, PackedCollator(**options))
    assert model.training
    assert torch.equal(weights(model), before)
    assert torch.equal(torch.get_rng_state(), generator)


def test_check_packing_finds_a_collators_faults():
    with pytest.raises(ValueError, match="position_start"):
        check_packing(tiny_model("gpt2"), PackedCollator(position_start=2))
    with pytest.raises(ValueError, match="see each other"):
        check_packing(tiny_model(), lambda rows: PackedCollator()(rows) | {"use_cache": True})
    with pytest.raises(ValueError, match="does not pack"):
        check_packing(tiny_model(), DynamicCollator())


def test_the_trainer_checks_packing_once(tmp_path):
    for collator in (PackedCollator(), lambda rows: PackedCollator()(rows)):
        trainer = trainer_of(tmp_path, tiny_model("mpt"), collator, packs, max_steps=1)
        for start in (trainer.train, trainer.evaluate):
            with pytest.raises(ValueError, match=r"in MptForCausalLM.*check_packing=False"):
                start()
    trainer = trainer_of(tmp_path, tiny_model("mpt"), PackedCollator(), packs, max_steps=1)
    trainer.check_packing = False
    assert trainer.train().global_step == 1

    trainer = trainer_of(tmp_path, tiny_model(), PackedCollator(), packs, max_steps=1)
    calls = []
    trainer.model.register_forward_hook(lambda *args: calls.append(None))
    trainer.train()
    calls.clear()
    trainer.train()
    assert len(calls) == 1


def test_a_collator_that_cannot_be_checked_gets_a_warning(tmp_path):
    def collate(rows):
        return PackedCollator()([{"input_ids": row["labels"]} for row in rows])

    trainer = trainer_of(tmp_path, tiny_model(), collate, packs, max_steps=1)
    with pytest.warns(UserWarning, match="could not check.*KeyError"):
        assert trainer.train().global_step == 1


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("pad_to", [None, 60])
def test_packed_logits_and_loss_equal_those_of_the_samples_apart(name, attention, pad_to):
    model = tiny_model(name, attention=attention)
    logits, loss = run_apart(model, ROWS[:6])
    expected = torch.cat(logits)
    batch = PackedCollator(pad_to=pad_to)([{"input_ids": row} for row in ROWS[:6]])
    output = model(**batch)
    torch.testing.assert_close(output.logits[0, : len(expected)], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(output.loss, loss)
    for spoiler in ({"use_cache": True}, {"attention_mask": torch.ones_like(batch["input_ids"])}):
        assert (model(**batch | spoiler).logits[0, : len(expected)] - expected).abs().max() > 0.1


def test_padded_rows_go_straight_into_a_model():
    model = tiny_model()
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in ROWS]
    batch = DynamicCollator(masks={"input_ids": "attention_mask"})(list(Dataset.from_list(rows)))
    torch.testing.assert_close(model(**batch).loss, run_apart(model)[1])


def test_it_combines_with_a_subclass_of_trainer(tmp_path):
    class Mine(BatchSamplerTrainer, hf.Seq2SeqTrainer):
        pass

    config = hf.T5Config(
        vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    trainer = Mine(
        hf.T5ForConditionalGeneration(config),
        arguments(tmp_path, hf.Seq2SeqTrainingArguments, predict_with_generate=True),
        DynamicCollator(masks={"input_ids": "attention_mask"}),
        TEXTS,
        train_batch_sampler=buckets(TEXTS),
        eval_batch_sampler=buckets,
    )
    assert trainer.train().global_step == 15
    output = trainer.predict(TEXTS)
    assert output.predictions.ndim == 2  # generated tokens, not logits
    assert [row[0] for row in output.label_ids] == [row[0] for row in ROWS]
    whole = DynamicCollator(masks={"input_ids": "attention_mask"})(
        list(TEXTS.remove_columns("note"))
    )
    assert output.metrics["test_loss"] == pytest.approx(
        trainer.model(**whole).loss.item(), rel=1e-5
    )


def test_mistakes_are_refused(tmp_path):
    def evaluate(batches, collator=None, **options):
        trainer_of(
            tmp_path, tiny_model(), collator or DynamicCollator(), batches, **options
        ).evaluate()

    with pytest.raises(ValueError, match="every sample once"):
        evaluate(over_tokens(LengthBucketBatchSampler, 5, drop_last=True))
    with pytest.raises(ValueError, match="neither a Mix nor"):
        evaluate(lambda data: StreamLoader(Mix([ROWS], [1]), Budget(30), len))
    with pytest.raises(ValueError, match="batch_eval_metrics"):
        evaluate(budget, eval_do_concat_batches=False)
    with pytest.raises(TypeError, match="must be a function"):
        evaluate(TokenBudgetBatchSampler(range(2), [1, 1], 4))
    with pytest.warns(UserWarning, match="DynamicCollator pads them"):
        evaluate(packs)


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/frameworks/transformers.md")


def test_the_example():
    out = python(ROOT / "examples/with_trainer.py", "--steps", 6).stdout
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", out).groups())
    assert after < before


if __name__ == "__main__":
    run_as_rank(ON_TWO, __file__)
