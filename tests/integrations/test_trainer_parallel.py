"""The Trainer on four processes, of which each two share one model."""

import pytest
import torch
import transformers as hf
from accelerate import ParallelismConfig

from omniloader import (
    Budget,
    DistributedBatchSampler,
    DynamicCollator,
    PackedCollator,
    Packs,
    StreamLoader,
)
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.helpers import flat
from tests.integrations.common import from_all_ranks
from tests.integrations.trainers import (
    IS_RECENT,
    ROWS,
    TEXTS,
    WHOLE_EPOCH,
    arguments,
    assert_same_gradient,
    barrier,
    gradient_from,
    gradient_of,
    inputs_of,
    on_processes,
    packs,
    process,
    run_apart,
    tiny_model,
    weights,
)


def stream(dataset):
    return StreamLoader(dataset, Packs(32), "input_ids", window=10)


class InPairs(BatchSamplerTrainer):
    """Reports tensor parallelism as the Trainer does under DeepSpeed, but keeps the model whole."""

    def get_tp_size(self):
        return 2


def sharded(folder):
    if process() == 0:
        tiny_model().save_pretrained(folder / "model")
    barrier()
    config = hf.distributed.DistributedConfig(tp_size=2, fsdp_size=2)
    return hf.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=config)


def trainer_of(folder, model, batches, kind=BatchSamplerTrainer, **options):
    return kind(
        model,
        arguments(folder, **options),
        PackedCollator(),
        TEXTS,
        train_batch_sampler=batches,
        eval_batch_sampler=batches,
    )


def rows_in(batches):
    """Return the samples of some packs, from one process of each pair."""
    own = [
        row.tolist()
        for batch in batches
        for row in batch["input_ids"][0].split(batch["cu_seq_lens_q"].diff().tolist())
    ]
    shares = from_all_ranks(own)
    assert shares[0::2] == shares[1::2]
    return flat(shares[0::2])


def tensor_and_data_parallelism(folder):
    whole = tiny_model()
    logits, loss = run_apart(whole)
    gradient = gradient_of(loss, whole)
    for batches in (packs, stream):
        model = sharded(folder)
        trainer = trainer_of(folder, model, batches, **WHOLE_EPOCH)
        output = trainer.predict(TEXTS)
        assert output.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert len(output.predictions) == len(ROWS)
        for row, own in zip(output.predictions, logits, strict=True) if batches is packs else ():
            torch.testing.assert_close(torch.tensor(row[: len(own)]), own, atol=1e-4, rtol=0)
        with inputs_of(model) as seen:
            trainer.train()
        assert sorted(rows_in(seen)) == sorted(ROWS)
        after = torch.cat([each.full_tensor().flatten() for each in model.parameters()])
        assert_same_gradient(weights(whole) - after, gradient)


class OwnLoss(BatchSamplerTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, inputs, *args, **kwargs)


def a_sharded_models_loss_is_checked(folder):
    whole, model = tiny_model(), sharded(folder)
    trainer = trainer_of(folder, model, Packs(32), OwnLoss, **WHOLE_EPOCH)
    trainer.train()
    after = torch.cat([each.full_tensor().flatten() for each in model.parameters()])
    assert_same_gradient(weights(whole) - after, gradient_of(run_apart(whole)[1], whole))
    trainer.count_targets = lambda inputs: 1
    with pytest.raises(ValueError, match="count_targets"):
        trainer.train()


def peers_count_their_targets_once(folder):
    for batches in (packs, Packs(32)):
        model = tiny_model()
        expected = gradient_of(run_apart(model)[1], model)
        trainer = trainer_of(folder, model, batches, InPairs, **WHOLE_EPOCH)
        assert_same_gradient(gradient_from(trainer), expected)


def peers_resume_together(folder):
    for batches in (packs, stream):
        runs = []
        for checkpoint in (None, str(folder / "checkpoint-1")):
            options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
            trainer = trainer_of(folder, tiny_model(), batches, InPairs, **options)
            with inputs_of(trainer.model) as seen:
                trainer.train(checkpoint)
            runs.append(seen)
            barrier()
        assert rows_in(runs[1]) == rows_in(runs[0][1:])
        rows = rows_in(runs[0][:2])
        assert all(rows.count(row) == 1 for row in rows)


def sharding_that_parts_peers_is_refused(folder):
    trainer = trainer_of(
        folder, tiny_model(), lambda data: DistributedBatchSampler(packs(data)), InPairs
    )
    with pytest.raises(ValueError, match=f"num_replicas=2 and rank={process() // 2}"):
        trainer.train()


def context_parallelism_refuses_packs(folder):
    trainer = trainer_of(folder, tiny_model(), packs)
    trainer.accelerator.state.parallelism_config = ParallelismConfig(cp_size=2, dp_shard_size=2)
    with pytest.raises(ValueError, match="context parallelism drops the boundaries"):
        trainer.train()
    trainer.data_collator = DynamicCollator()
    trainer.train_batch_sampler = lambda dataset: StreamLoader(dataset, Budget(30), "input_ids")
    shares = from_all_ranks([b["input_ids"].tolist() for b in trainer.get_train_dataloader()])
    assert shares[0] == shares[1] != shares[2] == shares[3]


CHECKS = [
    # Older releases cannot shard so on a CPU.
    *[tensor_and_data_parallelism, a_sharded_models_loss_is_checked] * IS_RECENT,
    peers_count_their_targets_once,
    peers_resume_together,
    sharding_that_parts_peers_is_refused,
    context_parallelism_refuses_packs,
]


def on_four(check, folder):
    ParallelismConfig._validate_accelerator = lambda *_: None  # which asks for GPUs
    check(folder)


@pytest.mark.parametrize("check", CHECKS)
def test_four_processes(check, tmp_path):
    on_processes(4, on_four, check, tmp_path)
