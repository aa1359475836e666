"""Training on steps, beside random padded batches and transformers' length grouping.

A causal model learns docstrings from Python's standard library. Given a file of label, tab, text,
a pretrained encoder is fine-tuned on that instead. The ways take turns step by step, so that noise
falls on all alike.
"""

import argparse
import copy
import random
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers as hf
from common import docstrings, header, row
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LengthGroupedSampler

import omniloader as ol
from omniloader.integrations.transformers import use_packed_attention

STEP_SIZE, ENCODER = 32, "sentence-transformers/all-MiniLM-L6-v2"


class Causal:
    mean_over, causal, rate, budget, pack, score_name = (
        "next_tokens",
        True,
        2e-3,
        1024,
        8192,
        "loss",
    )

    def __init__(self):
        texts = docstrings()
        tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        self.tokenizer = tokenizer.train_new_from_iterator(texts, 2048, show_progress=False)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        rows = self.tokenizer(texts)["input_ids"]
        self.samples = [{"input_ids": ids} for ids in rows if 48 <= len(ids) <= 320]
        self.collate = hf.DataCollatorForLanguageModeling(self.tokenizer, mlm=False)

    def model(self):
        sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3}
        config = hf.LlamaConfig(
            vocab_size=len(self.tokenizer), num_hidden_layers=2, use_cache=False, **sizes
        )
        return hf.LlamaForCausalLM(config)

    def score(self, model, loader):
        (step,) = loader.replace(step_size=len(self.samples)).steps("next_tokens")
        return sum(model(**batch).loss.item() * weight for batch, weight in step)


class MeanPooled(torch.nn.Module):
    """A classifier of each sample's mean state, which a pack has too. A stock head reads a row."""

    def __init__(self, classes):
        super().__init__()
        self.base_model = hf.AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)
        self.head = torch.nn.Linear(self.base_model.config.hidden_size, classes)

    def forward(self, labels, **batch):
        states = self.base_model(**batch).last_hidden_state
        if "attention_mask" in batch:
            mask = batch["attention_mask"][..., None]
            means = (states * mask).sum(dim=1) / mask.sum(dim=1)
        else:
            means = torch.segment_reduce(states[0], "mean", offsets=batch["cu_seq_lens_q"])
        logits = self.head(means)
        return SimpleNamespace(
            logits=logits, loss=torch.nn.functional.cross_entropy(logits, labels)
        )


class Classifier:
    mean_over, causal, rate, budget, pack, score_name = (
        "samples",
        False,
        5e-4,
        384,
        1024,
        "accuracy",
    )

    def __init__(self, path):
        pairs = [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()]
        self.classes = sorted({label for label, _ in pairs})
        self.tokenizer = hf.AutoTokenizer.from_pretrained(ENCODER)
        self.samples = [
            {"input_ids": self.tokenizer(text)["input_ids"], "labels": self.classes.index(label)}
            for label, text in pairs
        ]
        self.collate = hf.DataCollatorWithPadding(self.tokenizer)

    def model(self):
        return MeanPooled(len(self.classes))

    def score(self, model, loader):
        return np.mean(loader.map(lambda batch: model(**batch).logits.argmax(1) == batch["labels"]))


def ways(task, samples, model, seed):
    """Return each way's model, and its steps for one epoch."""
    lengths = [len(sample["input_ids"]) for sample in samples]
    generator = torch.Generator().manual_seed(seed)
    grouped = LengthGroupedSampler(STEP_SIZE, lengths=lengths, generator=generator)
    order = ol.ShuffledSampler(len(samples), seed)

    def padded(sampler):
        def epoch(number):
            order.set_epoch(number)
            batches = DataLoader(samples, STEP_SIZE, sampler=sampler, collate_fn=task.collate)
            return ([(batch, 1)] for batch in batches)

        return copy.deepcopy(model), epoch

    def steps(policy):
        own, pad_id = copy.deepcopy(model), task.tokenizer.pad_token_id
        if policy.packed:
            use_packed_attention(own if task.causal else own.base_model)
        options = {"step_size": STEP_SIZE, "pad_id": pad_id, "causal": task.causal, "seed": seed}
        loader = ol.Loader(samples, policy, **options)
        return own, lambda _: loader.steps(task.mean_over, own)

    return {
        "random batches": padded(order),
        "length grouping": padded(grouped),
        f"steps, Budget({task.budget})": steps(ol.Budget(task.budget)),
        f"steps, Packs({task.pack})": steps(ol.Packs(task.pack)),
    }


def train(model, epoch_of, rate, epochs, count):
    """Train one step at each `next`, and yield its real and its padded tokens."""
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, fused=True)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, count // 10, count)
    for step in (step for epoch in range(epochs) for step in epoch_of(epoch)):
        sizes = np.zeros(2)
        for batch, weight in step:
            (model(**batch).loss * weight).backward()
            size = batch["input_ids"].numel()
            sizes += int(batch["attention_mask"].sum()) if "attention_mask" in batch else size, size
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield sizes


def compare(task, size, epochs, seeds):
    samples = random.Random(0).sample(task.samples, len(task.samples))
    held_out, samples = samples[: len(samples) // 5], samples[len(samples) // 5 :][:size]
    pad_id, count = task.tokenizer.pad_token_id, epochs * -(-len(samples) // STEP_SIZE)
    test = ol.Loader(held_out, ol.Budget(2048), pad_id=pad_id, causal=task.causal)
    seconds, sizes, scores = defaultdict(float), defaultdict(float), defaultdict(list)
    for seed in range(seeds):
        torch.manual_seed(seed)
        found = ways(task, samples, task.model(), seed)
        runs = {name: train(*way, task.rate, epochs, count) for name, way in found.items()}
        for _ in range(count):
            for name, run in runs.items():
                start = time.process_time()
                sizes[name] += next(run)
                seconds[name] += (time.process_time() - start) / seeds
        with torch.no_grad():
            for name, (model, _) in found.items():
                scores[name].append(task.score(model.eval(), test))
    title = f"{len(samples):,} training and {len(held_out):,} held-out samples, {epochs} epochs"
    header(title, "batches", "padding", "time", "speed", task.score_name, "by seed")
    for name, (real, padded) in sizes.items():
        speed = f"{seconds[name]:.0f} s", f"{seconds['random batches'] / seconds[name]:.2f}x"
        by_seed = ", ".join(f"{score:.4f}" for score in scores[name])
        row(name, f"{1 - real / padded:.1%}", *speed, f"{np.mean(scores[name]):.4f}", by_seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="label, tab, text on each line")
    parser.add_argument("--samples", type=int, help="train on only so many")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)  # so that processor time is the time that a step takes
    compare(Classifier(args.file) if args.file else Causal(), args.samples, args.epochs, args.seeds)
