"""Fine-tune distilgpt2 with the plain Trainer, with its length grouping, and with a policy.

The texts are the docstrings of Python's standard library. In each round every contender takes a
few optimizer steps from the pretrained weights. The plain Trainer and the policies get the same
samples. Length grouping gets those of its own steps that have as many tokens.
Dropout is off, so that the losses can be compared.
"""

import argparse
import tempfile
import time
from collections import defaultdict

import numpy as np
import transformers as hf
from common import docstrings, header, row
from transformers.trainer_pt_utils import LengthGroupedSampler

from omniloader import Budget, Packs, ShuffledSampler
from omniloader.integrations.transformers import BatchSamplerTrainer, use_packed_attention

MODEL = "distilbert/distilgpt2"


class InOrder(hf.Trainer):
    """The plain Trainer, on the samples in `order`."""

    def _get_train_sampler(self, dataset=None):
        return self.order


class Meter(hf.TrainerCallback):
    """Times the steps, and counts what the model is given in them."""

    def __init__(self, model):
        self.start, self.seconds, self.cells, self.largest = None, 0, 0, 0
        model.register_forward_pre_hook(self.count, with_kwargs=True)

    def count(self, model, args, inputs):
        if model.training:
            self.cells += inputs["input_ids"].numel()
            self.largest = max(self.largest, inputs["input_ids"].numel())

    def on_step_begin(self, *args, **kwargs):
        self.start = self.start or time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        self.seconds = time.perf_counter() - self.start


def grouped_like(order, lengths, size):
    """Return steps of the Trainer's length grouping, with as many tokens as those of `order`."""
    epoch = list(LengthGroupedSampler(size, lengths=lengths.tolist()))
    steps = np.reshape(epoch[: len(epoch) // size * size], (-1, size))
    wanted = lengths[order].reshape(-1, size).sum(axis=1)
    nearest = abs(lengths[steps].sum(axis=1) - wanted[:, None]).argmin(axis=1)
    return steps[nearest].ravel().tolist()


def fine_tune(samples, tokenizer, order, policy, seed, options):
    model = hf.AutoModelForCausalLM.from_pretrained(
        MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    )
    if isinstance(policy, Packs):
        use_packed_attention(model)
    meter = Meter(model)
    with tempfile.TemporaryDirectory() as folder:
        args = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch_size,
            gradient_accumulation_steps=options.accumulation,
            max_steps=options.steps,
            seed=seed,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
        )
        given = {"train_dataset": samples, "callbacks": [meter]}
        if policy:
            trainer = BatchSamplerTrainer(model, args, **given, train_batch_sampler=policy)
        else:
            trainer = InOrder(model, args, hf.DataCollatorForSeq2Seq(tokenizer), **given)
            trainer.order = order
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    losses = [log["loss"] for log in trainer.state.log_history[:-1]]
    return meter.seconds, meter.cells, meter.largest, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--accumulation", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--budget", type=int, default=512)
    parser.add_argument("--steps", type=int, default=2, help="in each round")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    hf.set_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    tokens = tokenizer(docstrings(), truncation=True, max_length=options.max_length)["input_ids"]
    # No model predicts a first token, but for GPT-2 the plain Trainer would count its label.
    samples = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in tokens]
    lengths, size = np.array([*map(len, tokens)]), options.batch_size * options.accumulation

    largest = options.batch_size * options.max_length  # the plain Trainer needs room for this too
    results = defaultdict(list)
    for seed in range(options.rounds):
        shuffled = list(ShuffledSampler(len(samples), seed))[: size * options.steps]
        contenders = {
            "Trainer": (shuffled, None),
            "Trainer, group_by_length": (grouped_like(shuffled, lengths, size), None),
            f"Budget({options.budget})": (shuffled, Budget(options.budget)),
            f"Packs({largest})": (shuffled, Packs(largest)),
        }
        for name, (order, policy) in contenders.items():
            run = fine_tune(samples, tokenizer, order, policy, seed, options)
            results[name].append((lengths[order].sum(), *run))

    title = f"{len(lengths):,} docstrings of {lengths.mean():.0f} tokens on average, {size} a step"
    columns = ("tokens/s", "speed", "padding", "largest batch", "largest change of the loss")
    header(title, "batches", *columns)
    plain = None
    for name, runs in results.items():
        real, seconds, cells, peaks, losses = map(np.array, zip(*runs, strict=True))
        speed = real.sum() / seconds.sum()
        plain = plain or (speed, losses)
        change = "other samples" if "group" in name else f"{abs(losses - plain[1]).max():.0e}"
        padding = f"{1 - real.sum() / cells.sum():.0%}"
        row(name, f"{speed:.0f}", f"{speed / plain[0]:.2f}x", padding, peaks.max(), change)


if __name__ == "__main__":
    main()
