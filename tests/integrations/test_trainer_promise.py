"""The Trainer wrapper gives the plain Trainer's result, or it refuses."""

import warnings

import pytest
import torch
import transformers as hf
from torch.nn.functional import cross_entropy

from omniloader import Buckets, Budget, Loader, Packs
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.integrations.trainers import (
    ONE_STEP,
    ROWS,
    SEVERAL_STEPS,
    TEXTS,
    Plain,
    arguments,
    assert_same_gradient,
    barrier,
    budget,
    classifier,
    gradient_from,
    on_processes,
    pad,
    processes,
    tiny_model,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore")

RARE = [{"input_ids": row, "labels": int(number == 20)} for number, row in enumerate(ROWS)]
EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


def pad_classes(samples):
    return pad(samples) | {"labels": torch.tensor([sample["labels"] for sample in samples])}


def with_loss(loss, base=BatchSamplerTrainer):
    class Own(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.model_accepts_loss_kwargs = False
            return loss(model(inputs["input_ids"], inputs["attention_mask"]).logits, inputs)

    return Own


def class_weighted(logits, inputs):
    # Before training, all samples have about the same loss, so only the gradient gives it away.
    logits = logits - logits.detach()
    return cross_entropy(logits, inputs["labels"], torch.tensor([1.0, 5.0, 1.0]))


def in_batch(logits, inputs):
    return cross_entropy(logits @ logits.flip(1).T, torch.arange(len(logits)))


def by_length(logits, inputs):
    lengths = inputs["attention_mask"].sum(1)
    return (
        cross_entropy(logits, inputs["labels"], reduction="none") * lengths
    ).sum() / lengths.sum()


def summed(logits, inputs):
    return cross_entropy(logits, inputs["labels"], reduction="sum")


@pytest.mark.parametrize("loss", [class_weighted, in_batch, by_length, summed])
def test_a_loss_that_changes_when_a_batch_is_cut_is_refused(tmp_path, loss):
    def train(data, batches=None):
        args = arguments(tmp_path, **ONE_STEP)
        trainer = with_loss(loss)(
            classifier(), args, pad_classes, data, train_batch_sampler=batches
        )
        return trainer.train()

    for given in ((RARE, Budget(30)), (Loader(RARE, Budget(30), step_size=8),)):
        with pytest.raises(ValueError, match=r"(?s)count_targets.*unpad"):
            train(*given)
    assert train(Loader(RARE, batch_size=4)).global_step == 1  # these batches are not cut


def test_the_loss_may_be_inside_the_model(tmp_path):
    class Weighted(hf.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            logits = super().forward(input_ids, attention_mask).logits
            return {"loss": class_weighted(logits, {"labels": labels})}

    model, args = Weighted(classifier().config), arguments(tmp_path, **ONE_STEP)
    trainer = BatchSamplerTrainer(model, args, pad_classes, RARE, train_batch_sampler=Budget(30))
    with pytest.raises(ValueError, match="count_targets"):
        trainer.train()
    assert all(each.requires_grad and each.grad is None for each in model.parameters())


def count_targets_makes_it_right(folder):
    for loss, count, accumulation in (
        (by_length, lambda inputs: inputs["attention_mask"].sum(), 1),
        (summed, lambda inputs: 1, 1),
        (summed, lambda inputs: 1, 5),  # the epoch's last step is smaller
    ):
        if loss is by_length and processes() > 1:
            continue  # the plain Trainer would take a mean of the ranks' means
        options = SEVERAL_STEPS | {"gradient_accumulation_steps": accumulation}
        given = arguments(folder, **options | {"learning_rate": 1e-3, "max_grad_norm": 0.0})
        plain = with_loss(loss, Plain)(classifier(), given, pad_classes, RARE)
        plain.model_accepts_loss_kwargs = False
        trainer = with_loss(loss)(
            classifier(), given, pad_classes, RARE, train_batch_sampler=Budget(14)
        )
        trainer.count_targets = count
        assert_same_gradient(gradient_from(trainer), gradient_from(plain))


@pytest.mark.parametrize("size", [1, 2])
def test_count_targets_makes_it_right(tmp_path, size):
    on_processes(size, count_targets_makes_it_right, tmp_path)


def test_a_loss_function_divides_by_the_plain_trainers_count(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return (outputs.logits - labels).square().sum() / num_items_in_batch

    data = [{"input_ids": row, "labels": [0.5, len(row), 0.0]} for row in ROWS]
    given = arguments(tmp_path, **ONE_STEP, gradient_accumulation_steps=2), pad_classes, data
    plain = Plain(classifier(), *given, compute_loss_func=loss)
    trainer = BatchSamplerTrainer(
        classifier(), *given, compute_loss_func=loss, train_batch_sampler=Budget(30)
    )
    assert_same_gradient(gradient_from(trainer), gradient_from(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mean_passes_without_a_word_and_a_random_loss_with_one(tmp_path, dtype):
    def train(loss):
        model, args = classifier().to(dtype), arguments(tmp_path, **ONE_STEP)
        with_loss(loss)(model, args, pad_classes, RARE, train_batch_sampler=Budget(30)).train()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "could not check")
        train(lambda logits, inputs: cross_entropy(logits, inputs["labels"]))
    with pytest.warns(UserWarning, match="could not check.*random"):
        train(lambda logits, _: (logits - torch.randn_like(logits)).square().mean())


def trainer_of(folder, batches, data=TEXTS, kind=BatchSamplerTrainer, **options):
    args = arguments(folder, **ONE_STEP | options)
    return kind(tiny_model(), args, train_dataset=data, train_batch_sampler=batches)


def test_batch_normalisation_is_not_cut(tmp_path):
    trainer = trainer_of(tmp_path, Budget(30))
    trainer.model.unused = torch.nn.BatchNorm1d(2)
    with pytest.raises(ValueError, match="batch normalisation"):
        trainer.train()


def test_a_subclass_is_not_overruled_in_silence(tmp_path):
    class OwnOrder(BatchSamplerTrainer, Plain):
        def get_test_dataloader(self, test_dataset):
            return (batch for batch in super().get_test_dataloader(test_dataset))

    trainer = trainer_of(tmp_path, Budget(30), kind=OwnOrder)
    with pytest.raises(TypeError, match="_get_train_sampler would have no effect"):
        trainer.train()
    with pytest.raises(TypeError, match="dataset order"):
        trainer.predict(TEXTS)


def test_neftune_is_refused_where_its_noise_would_change(tmp_path):
    for batches in (Packs(32), Budget(32), lambda data: Loader(data, Packs(32), causal=True)):
        with pytest.raises(ValueError, match=r"neftune_noise_alpha.*unpad"):
            trainer_of(tmp_path, batches, neftune_noise_alpha=5).train()
    whole = trainer_of(tmp_path, lambda data: Loader(data, batch_size=8), neftune_noise_alpha=5)
    assert whole.train().global_step == 1


def test_a_batch_size_without_effect_is_not_passed_over(tmp_path):
    stream = TEXTS.to_iterable_dataset()
    with pytest.raises(ValueError, match="per_device_train_batch_size=4 cannot"):
        trainer_of(tmp_path, Budget(30), stream, per_device_train_batch_size=4).train()
    with pytest.warns(UserWarning, match="per_device_train_batch_size=4 has no effect"):
        trainer_of(tmp_path, None, Loader(TEXTS, Budget(30)), per_device_train_batch_size=4).train()


@pytest.mark.parametrize("batches", [Budget(30), Packs(30), Buckets(4), budget])
def test_data_parallel_is_refused(tmp_path, batches):
    trainer = trainer_of(tmp_path, batches)
    trainer.eval_batch_sampler = batches
    trainer.args._n_gpu, trainer.check_packing = 2, False  # one process that sees two GPUs
    for start in (trainer.train, lambda: trainer.evaluate(TEXTS)):
        with pytest.raises(ValueError, match=r"nn\.DataParallel.*torchrun"):
            start()


def test_a_trainer_that_works_otherwise_is_refused(tmp_path, monkeypatch):
    dividing = trainer_of(tmp_path, Budget(30), gradient_accumulation_steps=2)
    dividing.accelerator.gradient_accumulation_steps = 2  # as transformers 5.2.0 sets it
    with pytest.raises(RuntimeError, match="divide"):
        dividing.train()

    class OwnStep(BatchSamplerTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    with pytest.raises(RuntimeError, match="compute_loss"):
        trainer_of(tmp_path, Budget(30), kind=OwnStep).train()
    for name in ("_prepare_inputs", "set_initial_training_values"):
        with monkeypatch.context() as patch:
            patch.delattr(hf.Trainer, name)
            with pytest.raises(RuntimeError, match=name):
                trainer_of(tmp_path, Budget(30)).train()


def a_step_without_targets_is_a_step(folder):
    def masked(samples):
        batch = pad(samples)
        batch["labels"][[sample["input_ids"] in ROWS[4:12] for sample in samples]] = -100
        return batch

    def start(**options):
        args = arguments(folder, learning_rate=0.01, num_train_epochs=1, **options)
        data = Loader(TEXTS, Budget(14), shuffle=False, step_size=4)
        return BatchSamplerTrainer(tiny_model(), args, masked, data)

    whole = start(**EVERY_STEP)
    whole.train()
    barrier()
    assert (whole.state.global_step, whole.lr_scheduler.get_last_lr()[0]) == (6, 0)
    for step in (2, 4):
        (resumed := start()).train(str(folder / f"checkpoint-{step}"))
        assert weights(resumed.model).equal(weights(whole.model))


@pytest.mark.parametrize("size", [1, 2])
def test_a_step_without_targets_is_a_step(tmp_path, size):
    on_processes(size, a_step_without_targets_is_a_step, tmp_path)


@pytest.mark.parametrize("max_steps", [2, 50])
@pytest.mark.parametrize("steps", [{}, {"step_size": 4}], ids=str)
def test_nothing_to_learn_is_an_error(tmp_path, steps, max_steps):
    data = [{"input_ids": row, "assistant_masks": [0] * len(row)} for row in ROWS]
    with pytest.raises(ValueError, match="assistant_masks"):
        trainer_of(tmp_path, None, Loader(data, Budget(30), **steps), max_steps=max_steps).train()
