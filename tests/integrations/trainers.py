"""Tiny models, settings and oracles for the tests of the Trainer and TRL."""

import gc
import os
from contextlib import contextmanager
from warnings import catch_warnings, filterwarnings, simplefilter

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from datasets import Dataset
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.serialization import register_package

from omniloader import (
    DynamicCollator,
    LengthBucketBatchSampler,
    PackingBatchSampler,
    ShuffledSampler,
    TokenBudgetBatchSampler,
    sequence_lengths,
)
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.helpers import flat, some_lengths
from tests.integrations.common import DATASET, from_all_ranks, on_warm_ranks

gc.freeze()  # or the collection that begins each run would take longer than the run
IS_RECENT = int(hf.__version__.split(".")[0]) > 4

# Large weights make a leak between samples, or from padding, far larger than rounding errors.
SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
}
ROWS = [
    [(7 * row + i * i) % 47 + 3 for i in range(n + 1)]
    for row, n in enumerate(some_lengths(24, longest=11).tolist())
]
TEXTS = Dataset.from_dict({"input_ids": ROWS, "labels": ROWS, "note": ["x"] * len(ROWS)})
# One step of this optimizer subtracts the gradient from the weights.
ONE_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1}
WHOLE_EPOCH = ONE_STEP | {"gradient_accumulation_steps": 50}
SEVERAL_STEPS = {
    "optim": "sgd",
    "learning_rate": 0.05,
    "num_train_epochs": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
}


def processes():
    return dist.get_world_size() if dist.is_initialized() else 1


def process():
    return dist.get_rank() if dist.is_initialized() else 0


def tiny_model(name="llama", auto=hf.AutoModelForCausalLM, attention=None, **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, **SMALL | options)
    return auto.from_config(config, attn_implementation=attention).eval()


class Plain(hf.Trainer):
    """The plain Trainer, with a `Loader`'s order of samples."""

    def _get_train_sampler(self, dataset=None):
        return ShuffledSampler(len(self.train_dataset), seed=self.args.seed)


def pad(samples):
    """Pad without omniloader. Older Trainers would count the first labels, so those are erased."""
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100).index_fill(1, torch.tensor(0), -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def classifier():
    auto = hf.AutoModelForSequenceClassification
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return tiny_model("bert", auto, num_labels=3, **dropout)


def arguments(folder, kind=hf.TrainingArguments, **options):
    quiet = {
        "use_cpu": True,
        "disable_tqdm": True,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "ddp_backend": "gloo" if processes() > 1 else None,
    }
    return kind(str(folder), **quiet | options)


def over_tokens(kind, size, **options):
    """Return a function from a dataset to a sampler of that kind."""
    return lambda dataset: kind(
        ShuffledSampler(len(dataset)), sequence_lengths(dataset, "input_ids"), size, **options
    )


buckets = over_tokens(LengthBucketBatchSampler, 5)
budget = over_tokens(TokenBudgetBatchSampler, 30)
packs = over_tokens(PackingBatchSampler, 32)


def run_apart(model, rows=ROWS, labels=None):
    """Return each row's logits, and the mean loss over all their targets."""
    logits = [model(torch.tensor([row])).logits[0] for row in rows]
    targets = torch.tensor(flat(row[1:] for row in labels or rows))
    return logits, cross_entropy(torch.cat([each[:-1] for each in logits]), targets)


def weights(model):
    return parameters_to_vector(model.parameters()).detach().clone()


def gradient_of(loss, model):
    parts = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return parameters_to_vector(parts)


def gradient_from(trainer):
    before = weights(trainer.model)
    trainer.train()
    return before - weights(trainer.model)


def assert_same_gradient(actual, expected):
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@contextmanager
def inputs_of(model):
    """Collect the batches that the model is trained on."""
    seen = []

    def note(module, args, kwargs):
        if module.training:
            seen.append(kwargs)

    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield seen


class Recorder(torch.nn.Module):
    """A model for `DATASET`, which notes its batches and a random draw for each."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seen, self.draws = [], []

    def forward(self, tokens, labels):
        if self.training:
            self.seen.append(labels.tolist())
            self.draws.append(torch.rand(()).item())
        return {"loss": 0 * self.weight.sum() + labels.float().mean(), "logits": 10.0 * labels}


def recording(folder, batches, dataset=DATASET, callbacks=None, **options):
    """Return a trainer of a `Recorder`. Unless told otherwise, it runs for three epochs."""
    return BatchSamplerTrainer(
        Recorder(),
        arguments(folder, **{"num_train_epochs": 3} | options),
        DynamicCollator(masks=False),
        dataset,
        callbacks=callbacks,
        train_batch_sampler=batches,
    )


def samples_of(batches):
    """Return the sorted samples in the `batches` of all ranks."""
    return sorted(flat(flat(from_all_ranks(batches))))


def barrier():
    """Wait for process 0, which may still be writing a checkpoint."""
    from_all_ranks(None)


def cases(checks, *sizes):
    """Return pytest's parameters for running each of `checks` on so many processes."""
    return [
        pytest.param(check, size, id=f"{check.__name__}-{size}")
        for check in checks
        for size in sizes
    ]


def on_processes(size, check, *args):
    """Run `check(*args)` in this process, or on several as torchrun would start them."""
    return [check(*args)] if size == 1 else on_warm_ranks(size, _as_process, check, *args)


def _as_process(check, *args):
    own, size = str(process()), str(processes())
    os.environ.update(RANK=own, LOCAL_RANK=own, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(ACCELERATE_USE_CPU="1", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    # On CPUs, transformers 4 loads its optimizer onto "cpu:0", a device that torch.load lacks.
    register_package(0, lambda _: None, lambda data, device: data if device == "cpu:0" else None)
    with catch_warnings():
        simplefilter("ignore")
        filterwarnings("error", "could not check")
        return check(*args)
