"""What the Trainer computes from our batches: inputs, gradients, losses and predictions."""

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
    Loader,
    Mix,
    PackedCollator,
    Packs,
    Shards,
    StreamLoader,
    TokenBudgetBatchSampler,
)
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.helpers import ROOT, flat, python, run_page
from tests.integrations.common import DATASET, SAMPLERS, SIZE
from tests.integrations.trainers import (
    IS_RECENT,
    ROWS,
    TEXTS,
    WHOLE_EPOCH,
    arguments,
    assert_same_gradient,
    buckets,
    budget,
    cases,
    classifier,
    gradient_from,
    gradient_of,
    inputs_of,
    on_processes,
    over_tokens,
    packs,
    recording,
    run_apart,
    tiny_model,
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


CLASSES = Dataset.from_dict({"input_ids": ROWS, "label": [len(row) % 3 for row in ROWS]})


def class_loss(model):
    logits = torch.cat([model(torch.tensor([row])).logits for row in ROWS])
    return cross_entropy(logits, torch.tensor(list(CLASSES["label"])))


def eval_loss_is_that_of_the_whole_set(folder):
    model = tiny_model()
    setups = [
        (DynamicCollator(), buckets),
        (DynamicCollator(), budget),
        (None, Budget(30)),
        (None, lambda data: Loader(data, Packs(32), causal=True, step_size=4, tail="drop")),
        (DynamicCollator(), streamed(Budget(30))),
        (PackedCollator(), packs),
        (PackedCollator(), streamed(Packs(32), tail="uneven")),
    ]
    # With 23 samples, or one, some rank runs out of batches first.
    for (collator, batches), size in product(setups, (23, 1)):
        trainer = trainer_of(folder, model, collator, batches, TEXTS.select(range(size)))
        expected = run_apart(model, ROWS[:size])[1].item()
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    model = classifier()
    loss = trainer_of(folder, model, DynamicCollator(), budget, CLASSES).evaluate()["eval_loss"]
    assert loss == pytest.approx(class_loss(model).item(), rel=1e-5)


def predictions_are_in_dataset_order(folder):
    model, rows = tiny_model(use_cache=False), ROWS[:23]
    logits = [each.detach() for each in run_apart(model, rows)[0]]
    setups = [
        (DynamicCollator(), singles),
        (DynamicCollator(), lambda dataset: DistributedBatchSampler(budget(dataset))),
        (DynamicCollator(), lambda dataset: DistributedBatchSampler(budget(dataset), 1, 0)),
        (DynamicCollator(), lambda data: DistributedBatchSampler(budget(data), grid_size=4)),
        (None, Packs(32)),
        (hf.DataCollatorWithFlattening(), packs),
        (PackedCollator(pad_to=32), packs),
        (PackedCollator(multiple_of=4), packs),
    ]

    def metrics(gathered):
        for row, own in zip(gathered.inputs, rows, strict=True):
            assert row[: len(own)].tolist() == own
        return {"losses": len(gathered.losses)}

    for collator, batches in setups:
        trainer = trainer_of(
            folder, model, collator, batches, include_for_metrics=["inputs", "loss"]
        )
        trainer.compute_metrics = metrics
        output = trainer.predict(TEXTS.select(range(23)))
        assert output.metrics["test_losses"] == 23
        for predicted, labels, own, row in zip(*output[:2], logits, rows, strict=True):
            np.testing.assert_allclose(predicted[: len(own)], own, atol=1e-4)
            assert labels[labels >= 0].tolist()[-len(row) + 1 :] == row[1:]


def a_repeated_batch_is_scored_once(folder):
    def sharded(data):
        return DistributedBatchSampler(LengthBucketBatchSampler(range(4), [1] * 4, 1))

    trainer = recording(folder, None)
    trainer.eval_batch_sampler = sharded
    assert trainer.evaluate([DATASET[0], DATASET[2], DATASET[7], None])["eval_loss"] == 3


def metrics_can_be_computed_batch_by_batch(folder):
    def metrics(gathered, compute_result):
        calls.append((gathered.label_ids.tolist(), compute_result))
        assert gathered.predictions.equal(10.0 * gathered.label_ids)
        return {"calls": len(calls)}

    calls, loader = [], Loader(DATASET, Budget(40), "tokens")
    trainer = recording(folder, None, batch_eval_metrics=True)
    trainer.compute_metrics = metrics
    assert trainer.evaluate(loader)["eval_calls"] == len(calls) > 2
    assert sorted(flat(labels for labels, _ in calls)) == list(range(SIZE))
    assert [is_last for _, is_last in calls] == [False] * (len(calls) - 1) + [True]


def a_stream_predicts_each_sample_once(folder):
    trainer = recording(folder, None)
    output = trainer.predict(StreamLoader(DATASET, Budget(40), "tokens", window=8))
    assert sorted(output.label_ids) == list(range(SIZE))
    assert output.predictions.tolist() == (10 * output.label_ids).tolist()


def a_step_has_the_gradient_of_one_batch(folder):
    setups = [(PackedCollator(), packs), (PackedCollator(), streamed(Packs(32)))]
    for collator, batches in [*setups, (DynamicCollator(), budget)]:
        model = tiny_model()
        expected = gradient_of(run_apart(model)[1], model)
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
    metrics_can_be_computed_batch_by_batch,
    a_stream_predicts_each_sample_once,
    a_step_has_the_gradient_of_one_batch,
    a_mean_loss_is_weighed_by_its_batch,
]


def a_leak_stops_every_rank(folder):
    with pytest.raises(ValueError, match="see each other"):
        trainer_of(folder, tiny_model("mpt"), PackedCollator(), packs).train()


def training_after_an_evaluation_is_distributed(folder):
    model = tiny_model()
    expected = gradient_of(run_apart(model)[1], model)
    trainer = trainer_of(folder, model, PackedCollator(), packs, **WHOLE_EPOCH)
    trainer.evaluate()
    assert_same_gradient(gradient_from(trainer), expected)


ON_TWO = [
    a_leak_stops_every_rank,
    a_repeated_batch_is_scored_once,
    training_after_an_evaluation_is_distributed,
]


@pytest.mark.parametrize(("check", "size"), cases(ON_ANY_RANKS, 1, 2) + cases(ON_TWO, 2))
def test_on_processes(check, size, tmp_path):
    on_processes(size, check, tmp_path)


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
    assert trainer.predict(SlowStart(DATASET)).label_ids.tolist() == list(range(SIZE))
    trainer.train_batch_sampler, trainer.args.max_steps = SAMPLERS["bucket"](), 1
    with pytest.warns(UserWarning, match="dataloader_in_order=False has no effect"):
        trainer.train()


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


def test_packs_in_the_trainers_own_batches_are_refused_under_data_parallel(tmp_path):
    trainer = trainer_of(tmp_path, tiny_model(), PackedCollator(), None)
    trainer.args._n_gpu, trainer.check_packing = 2, False  # one process that sees two GPUs
    with pytest.raises(ValueError, match=r"nn\.DataParallel.*torchrun"):
        trainer.train()


def test_a_collator_that_cannot_be_checked_gets_a_warning(tmp_path):
    def collate(rows):
        return PackedCollator()([{"input_ids": row["labels"]} for row in rows])

    trainer = trainer_of(tmp_path, tiny_model(), collate, packs, max_steps=1)
    with pytest.warns(UserWarning, match="could not check.*KeyError"):
        assert trainer.train().global_step == 1


def test_padded_rows_go_straight_into_a_model():
    model = tiny_model()
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in ROWS]
    batch = DynamicCollator(masks={"input_ids": "attention_mask"})(list(Dataset.from_list(rows)))
    torch.testing.assert_close(model(**batch).loss, run_apart(model)[1])


def test_mistakes_are_refused(tmp_path):
    def evaluate(batches, collator=None, **options):
        trainer_of(
            tmp_path, tiny_model(), collator or DynamicCollator(), batches, **options
        ).evaluate()

    dropping = over_tokens(LengthBucketBatchSampler, 5, drop_last=True)
    with pytest.warns(UserWarning, match="served 20 samples, and not every sample once"):
        evaluate(dropping)
    with pytest.raises(ValueError, match="cannot be put in dataset order"):
        trainer_of(tmp_path, tiny_model(), DynamicCollator(), dropping).predict(TEXTS)
    with pytest.raises(ValueError, match="a Mix has no end"):
        evaluate(lambda data: StreamLoader(Mix([ROWS], [1]), Budget(30), len))
    with pytest.raises(TypeError, match="must be a function"):
        evaluate(TokenBudgetBatchSampler(range(2), [1, 1], 4))
    with pytest.warns(UserWarning, match="DynamicCollator pads them"):
        evaluate(packs)


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/frameworks/transformers.md")


def test_the_example():
    out = python(ROOT / "examples/with_trainer.py", "--steps", 2, "--max-length", 12).stdout
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", out).groups())
    assert after < before
