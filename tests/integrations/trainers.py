"""Tiny models, settings and oracles for the tests of the Trainer and TRL."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from warnings import catch_warnings, filterwarnings, simplefilter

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
from tests.integrations.common import DATASET, from_all_ranks, start_workers_from_a_server

PROCESSES, PROCESS = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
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


def tiny_model(name="llama", auto=hf.AutoModelForCausalLM, attention=None, **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, **SMALL | options)
    return auto.from_config(config, attn_implementation=attention).eval()


def arguments(folder, kind=hf.TrainingArguments, **options):
    quiet = {
        "use_cpu": True,
        "disable_tqdm": True,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "ddp_backend": "gloo" if PROCESSES > 1 else None,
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


def run_as_rank(checks, test_module):
    """Run the checks that torchrun was started for, each in its own folder."""
    start_workers_from_a_server(test_module)
    # On CPUs, transformers 4 loads its optimizer onto "cpu:0", a device that torch.load lacks.
    register_package(0, lambda _: None, lambda data, device: data if device == "cpu:0" else None)
    for check in checks:
        with catch_warnings():
            simplefilter("ignore")
            filterwarnings("error", "could not check")
            check(Path(sys.argv[1]) / check.__name__)
        print(f"passed {check.__name__}\n", end="", flush=True)
    barrier()
    dist.destroy_process_group()


def assert_passed(done, checks, processes):
    for check in checks:
        assert done.stdout.count(f"passed {check.__name__}\n") == processes
