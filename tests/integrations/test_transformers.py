import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    LlamaConfig,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
)

from omniloader import (
    DistributedBatchSampler,
    DynamicCollator,
    LengthBucketBatchSampler,
    PackedCollator,
    PackingBatchSampler,
    sequence_lengths,
)
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.helpers import ROOT, python, run_page
from tests.integrations.common import (
    DATASET,
    LENGTHS,
    SAMPLERS,
    SETUPS,
    SIZE,
    check_run,
    loader_of,
    start_workers_from_a_server,
    varying,
)

pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = Dataset.from_list(
    [
        {"input_ids": [(7 * n + i) % 50 for i in range(n)], "note": "x"}
        for n in (3, 2, 9, 1, 5, 7, 4)
    ]
)
CONFIGS = {
    "llama": LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
    ),
    "gpt2": GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, initializer_range=0.5),
}


def tiny_model(name="llama", attention="sdpa"):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(CONFIGS[name], attn_implementation=attention).eval()


def run_apart(model):
    """Each text's logits, and the mean loss over all their targets."""
    rows = [torch.tensor(row) for row in TEXTS["input_ids"]]
    logits = [model(row[None]).logits[0].detach() for row in rows]
    predictions, targets = (
        torch.cat([each[:-1] for each in logits]),
        torch.cat([row[1:] for row in rows]),
    )
    return logits, torch.nn.functional.cross_entropy(predictions, targets)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("pad_to", [None, 40])
def test_packed_logits_and_loss_equal_those_of_the_samples_apart(name, attention, pad_to):
    model = tiny_model(name, attention)
    logits, loss = run_apart(model)
    expected = torch.cat(logits)
    batch = PackedCollator(pad_to=pad_to)(list(TEXTS.remove_columns("note")))
    output = model(**batch)
    torch.testing.assert_close(output.logits[0, : len(expected)], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(output.loss, loss)
    for spoiler in ({"use_cache": True}, {"attention_mask": torch.ones_like(batch["input_ids"])}):
        assert (model(**batch | spoiler).logits[0, : len(expected)] - expected).abs().max() > 0.1


def test_padded_rows_go_straight_into_a_model():
    model = tiny_model()
    rows = [
        {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids}
        for ids in TEXTS["input_ids"]
    ]
    batch = DynamicCollator(masks={"input_ids": "attention_mask"})(list(Dataset.from_list(rows)))
    torch.testing.assert_close(model(**batch).loss, run_apart(model)[1])


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seen = []

    def forward(self, tokens, labels):
        if self.training:
            self.seen.append(labels.tolist())
        return {"loss": 0 * self.weight.sum() + labels.float().mean(), "logits": 10.0 * labels}


def arguments(folder, **options):
    quiet = {
        "use_cpu": True,
        "disable_tqdm": True,
        "logging_strategy": "no",
        "ddp_backend": BACKEND,
    }
    return TrainingArguments(folder, **quiet | {"num_train_epochs": 3, "save_steps": 1} | options)


BACKEND = "gloo" if __name__ == "__main__" else None


def trainer_of(folder, build, **options):
    return BatchSamplerTrainer(
        Recorder(),
        arguments(folder, **options),
        DynamicCollator(masks=False),
        DATASET,
        {"held_out": DATASET},
        compute_metrics=lambda p: {
            "in_order": p.label_ids.tolist() == (p.predictions / 10).tolist() == list(range(SIZE))
        },
        train_batch_sampler=build(),
        eval_batch_sampler=lambda dataset: build(),
    )


def check_resumes(folder, build, accumulation=1, **options):
    options["gradient_accumulation_steps"] = accumulation
    trainer = trainer_of(folder, build, eval_strategy="epoch", **options)
    trainer.train()
    count = check_run(trainer.model.seen, build, 3)[0]
    assert [log["eval_held_out_in_order"] for log in trainer.state.log_history[:-1]] == [True] * 3
    steps = -(-count // accumulation)
    for step, skipped in ((1, accumulation), (steps, count), (steps + 1, count + accumulation)):
        resumed = trainer_of(folder, build, save_strategy="no", **options)
        resumed.train(str(folder / f"checkpoint-{step}"))
        assert resumed.model.seen == trainer.model.seen[skipped:], step
    output = trainer.predict(DATASET)
    assert output.predictions.tolist() == list(range(0, 10 * SIZE, 10))
    assert output.metrics["test_loss"] == pytest.approx((SIZE - 1) / 2)


def scenarios(folder):
    for i, (build, workers) in enumerate(SETUPS):
        check_resumes(folder / str(i), build, dataloader_num_workers=workers)
    check_resumes(
        folder / "pinned",
        lambda: varying(num_batches=20),
        2,
        dataloader_num_workers=1,
        dataloader_persistent_workers=True,
    )
    with pytest.raises(RuntimeError, match="num_batches="):
        trainer_of(folder / "varying", varying, num_train_epochs=5, save_strategy="no").train()

    def packs(dataset):
        return PackingBatchSampler(range(len(dataset)), sequence_lengths(dataset, "input_ids"), 12)

    model = tiny_model()
    trainer = BatchSamplerTrainer(
        model, arguments(folder), PackedCollator(pad_to=12), eval_batch_sampler=packs
    )
    labelled = TEXTS.add_column("labels", list(TEXTS["input_ids"]))
    for row, own in zip(trainer.predict(labelled).predictions, run_apart(model)[0], strict=True):
        np.testing.assert_allclose(row[: len(own)], own, atol=1e-4)


def test_one_process(tmp_path):
    scenarios(tmp_path)
    with pytest.raises(RuntimeError, match="num_batches="):
        bare_trainer(tmp_path, varying(), num_train_epochs=5).train()


def test_two_processes(tmp_path):
    assert python(__file__, tmp_path, ranks=2).stdout.count("rank passed") == 2


def test_it_combines_with_a_subclass_of_trainer(tmp_path):
    class Mine(BatchSamplerTrainer, Seq2SeqTrainer):
        pass

    def buckets(dataset):
        return LengthBucketBatchSampler(
            range(len(dataset)), sequence_lengths(dataset, "input_ids"), 3
        )

    config = T5Config(
        vocab_size=50,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    data = TEXTS.add_column("labels", list(TEXTS["input_ids"]))
    trainer = Mine(
        T5ForConditionalGeneration(config),
        Seq2SeqTrainingArguments(tmp_path, use_cpu=True, predict_with_generate=True),
        DynamicCollator(masks={"input_ids": "attention_mask"}),
        data,
        train_batch_sampler=buckets(data),
        eval_batch_sampler=buckets,
    )
    assert trainer.train().global_step == 9
    output = trainer.predict(data)
    assert output.predictions.ndim == 2  # generated tokens, not logits
    assert [row[0] for row in output.label_ids] == [ids[0] for ids in data["labels"]]


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="every sample once"):
        trainer_of(
            tmp_path, lambda: LengthBucketBatchSampler(range(SIZE), LENGTHS, 4, drop_last=True)
        ).evaluate()
    with pytest.raises(ValueError, match="5 lengths, but the dataset has 27"):
        trainer_of(tmp_path, lambda: LengthBucketBatchSampler(range(5), LENGTHS[:5], 4)).train()


def bare_trainer(folder, batch_sampler, **options):
    class Bare(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader_of(batch_sampler))

    return Bare(Recorder(), arguments(folder, **options), train_dataset=DATASET)


def bare_loaders_on_two_processes(folder):
    with pytest.raises(RuntimeError, match="shard them twice"):
        bare_trainer(folder, DistributedBatchSampler(SAMPLERS["budget"]())).train()
    trainer = bare_trainer(folder, varying(num_batches=20))
    trainer.train()
    with pytest.raises(RuntimeError, match="resuming epoch 1"):
        bare_trainer(folder, varying(num_batches=20)).train(str(folder / "checkpoint-11"))


def test_the_example_and_the_page(tmp_path, monkeypatch):
    out = python(ROOT / "examples/with_trainer.py", "--steps", 6).stdout
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", out).groups())
    assert after < before
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/frameworks/transformers.md")


if __name__ == "__main__":
    start_workers_from_a_server(__file__)
    scenarios(Path(sys.argv[1]))
    bare_loaders_on_two_processes(Path(sys.argv[1]) / "bare")
    print("rank passed")
