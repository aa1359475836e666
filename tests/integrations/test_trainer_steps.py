"""A policy or a step size under the Trainer trains the model that the plain Trainer does."""

import os
from functools import partial
from importlib.util import find_spec

import pytest
import transformers as hf
from accelerate import DistributedType, PartialState
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from omniloader import Budget, Loader, Packs
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.integrations.common import from_all_ranks
from tests.integrations.trainers import (
    IS_RECENT,
    ONE_STEP,
    ROWS,
    SEVERAL_STEPS,
    TEXTS,
    Plain,
    arguments,
    assert_same_gradient,
    cases,
    gradient_from,
    gradient_of,
    inputs_of,
    on_processes,
    pad,
    processes,
    run_apart,
    tiny_model,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def losses(trainer):
    return [log["loss"] for log in trainer.state.log_history[:-1]]


def the_weights_are_the_plain_trainers(folder):
    logged = {"logging_strategy": "steps", "logging_steps": 1}
    args = partial(arguments, folder, **SEVERAL_STEPS | logged)
    plain = Plain(tiny_model(), args(), pad, TEXTS)
    expected, unlabelled = gradient_from(plain), TEXTS.remove_columns("labels")
    loader = Loader(TEXTS, Budget(14), step_size=4 * processes(), seed=plain.args.seed)
    for trainer in (
        BatchSamplerTrainer(tiny_model(), args(), pad, TEXTS, train_batch_sampler=Budget(14)),
        BatchSamplerTrainer(tiny_model(), args(), None, unlabelled, train_batch_sampler=Packs(14)),
        BatchSamplerTrainer(tiny_model(), args(gradient_accumulation_steps=1), pad, loader),
    ):
        with inputs_of(trainer.model) as seen:
            assert_same_gradient(gradient_from(trainer), expected)
        assert losses(trainer) == pytest.approx(losses(plain), abs=1e-3)
        assert max(batch["input_ids"].numel() for batch in seen) <= 14


def a_rank_without_a_sample_adds_nothing(folder):
    model, rows = tiny_model(), [row for row in ROWS if len(row) > 7][:4]
    expected = gradient_of(run_apart(model, rows)[1], model)
    trainer = BatchSamplerTrainer(
        model,
        arguments(folder, **ONE_STEP, include_num_input_tokens_seen="all"),
        train_dataset=[{"input_ids": row} for row in rows],
        train_batch_sampler=Budget(12),
    )
    with inputs_of(model) as seen:
        assert_same_gradient(gradient_from(trainer), expected)
    assert from_all_ranks(len(seen)) == [2, 2, 2]
    assert trainer.state.num_input_tokens_seen == sum(map(len, rows))


def a_step_is_synchronised_and_announced_once(folder):
    events = []

    def exchange(state, bucket):
        events.append("exchange")
        return allreduce_hook(state, bucket)

    class Events(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            trainer.model_wrapped.register_comm_hook(None, exchange)

        def on_step_begin(self, args, state, control, **kwargs):
            events.append("begin")

        def on_step_end(self, args, state, control, **kwargs):
            events.append("end")

    args = arguments(folder, **SEVERAL_STEPS)
    trainer = BatchSamplerTrainer(
        tiny_model(), args, pad, TEXTS, callbacks=[Events()], train_batch_sampler=Budget(14)
    )
    trainer.train()
    assert events == ["begin", "exchange", "end"] * 4


ON_THREE = [a_rank_without_a_sample_adds_nothing, a_step_is_synchronised_and_announced_once]


@pytest.mark.parametrize(
    ("check", "size"), cases([the_weights_are_the_plain_trainers], 1, 3) + cases(ON_THREE, 3)
)
def test_on_processes(check, size, tmp_path):
    on_processes(size, check, tmp_path)


def test_the_trainers_order_and_last_step_are_followed(tmp_path):
    def rows_of(**options):
        args = arguments(tmp_path, num_train_epochs=1, per_device_train_batch_size=5, **options)
        trainer = BatchSamplerTrainer(
            tiny_model(), args, pad, TEXTS, train_batch_sampler=Budget(99)
        )
        with inputs_of(trainer.model) as seen:
            trainer.train()
        return [row[row > 0].tolist() for batch in seen for row in batch["input_ids"]]

    assert rows_of(seed=1) == rows_of(seed=2, data_seed=1) != rows_of(seed=2)
    assert len(rows_of(dataloader_drop_last=True)) == 20


def test_a_policy_batches_a_stream(tmp_path):
    model = tiny_model()
    expected = gradient_of(run_apart(model)[1], model)
    args = arguments(tmp_path, **ONE_STEP, gradient_accumulation_steps=50)
    stream = TEXTS.to_iterable_dataset(3)
    trainer = BatchSamplerTrainer(model, args, None, stream, train_batch_sampler=Budget(30))
    assert_same_gradient(gradient_from(trainer), expected)


def under_deepspeed(folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes a minute to compile
    deepspeed.init_distributed("gloo")
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 2},
    }
    plain = Plain(tiny_model(), arguments(folder, **SEVERAL_STEPS), pad, TEXTS)
    expected, model = gradient_from(plain), tiny_model()
    # Accelerate starts DeepSpeed only if it is not told to use CPUs, and then finds no processes.
    del os.environ["ACCELERATE_USE_CPU"]
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    args = arguments(folder, **SEVERAL_STEPS, deepspeed=config, use_cpu=False, ddp_backend=None)
    trainer = BatchSamplerTrainer(
        model, args, pad, TEXTS, train_batch_sampler=Budget(14), eval_batch_sampler=Budget(14)
    )
    before = weights(model)
    trainer.train()
    assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
    assert trainer.model_wrapped.global_steps == plain.state.global_step
    assert_same_gradient(before - weights(model), expected)
    loss = run_apart(plain.model)[1].item()
    assert trainer.evaluate(TEXTS)["eval_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.skipif(not (IS_RECENT and find_spec("deepspeed")), reason="needs DeepSpeed")
def test_deepspeed(tmp_path):
    on_processes(2, under_deepspeed, tmp_path)


@pytest.mark.parametrize("policy", [Budget(14), Packs(14)], ids=["budget", "packs"])
def test_evaluation_takes_the_training_policy(policy, tmp_path):
    model, unlabelled = tiny_model(), TEXTS.remove_columns("labels")
    trainer = BatchSamplerTrainer(model, arguments(tmp_path), train_batch_sampler=policy)
    expected = model.eval()(**pad(unlabelled)).loss.item()
    assert trainer.evaluate(unlabelled)["eval_loss"] == pytest.approx(expected, abs=1e-5)
