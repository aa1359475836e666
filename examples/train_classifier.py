"""Train one small transformer three times: on random batches, with unpad, and on a Loader's steps.

All runs take the same samples in each step, and so reach the same model, up to rounding errors.
By default it learns which package of Python's standard library a docstring comes from. It runs as
it is under torchrun too: torchrun --standalone --nproc-per-node 2 examples/train_classifier.py
"""

import argparse
import ast
import os
import random
import re
import sysconfig
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from tqdm.auto import tqdm
from transformers import ModernBertConfig, ModernBertModel

from omniloader import Budget, Loader, ShuffledSampler
from omniloader.integrations.transformers import token_counts, unpad

PACKAGES = "asyncio collections email http importlib logging multiprocessing unittest urllib xml"
MAX_TOKENS, STEP_SIZE, BUDGET, WIDTH = 128, 32, 1024, 96
PADDING, UNKNOWN = 0, 1
IS_FIRST = os.environ.get("RANK", "0") == "0"


def docstrings():
    """Return (package, docstring) pairs, each text once."""
    packages = {}
    for package in PACKAGES.split():
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    packages[ast.get_docstring(node)] = package
    return [(package, text) for text, package in packages.items() if text]


def read_rows(path):
    """Return the (label, text) pairs of a file with a label, a tab and a text on each line."""
    rows = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        label, _, text = line.partition("\t")
        if line.strip() and not text.strip():
            raise SystemExit(f"{path}: line {number}: expected a label, a tab and a text")
        if line.strip():
            rows.append((label.strip(), text))
    if len(rows) < 5:
        raise SystemExit(f"{path}: {len(rows)} rows are too few to hold a fifth of them out")
    return rows


def encode(rows):
    """Return the training and held-out sets, and the sizes of the vocabulary and the labels."""
    rows = random.Random(0).sample(rows, len(rows))
    texts = [re.findall(r"\w+|\S", text.lower())[:MAX_TOKENS] for _, text in rows]
    held_out = len(rows) // 5
    counts = Counter(word for text in texts[held_out:] for word in text)
    words = {word: i for i, word in enumerate((w for w in counts if counts[w] > 1), UNKNOWN + 1)}
    classes = {label: i for i, label in enumerate(sorted({label for label, _ in rows}))}
    samples = [
        {"input_ids": [words.get(word, UNKNOWN) for word in text], "labels": classes[label]}
        for text, (label, _) in zip(texts, rows, strict=True)
    ]
    return samples[held_out:], samples[:held_out], (len(words) + 2, len(classes))


class Classifier(nn.Module):
    def __init__(self, vocabulary_size, num_classes):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_attention_heads": 2}
        special = dict.fromkeys(f"{name}_token_id" for name in ("bos", "eos", "cls", "sep"))
        config = ModernBertConfig(
            vocab_size=vocabulary_size, num_hidden_layers=2, pad_token_id=PADDING, **sizes | special
        )
        self.encoder, self.head = ModernBertModel(config), nn.Linear(WIDTH, num_classes)

    def forward(self, batch):
        tokens, mask = batch["input_ids"], batch["attention_mask"].bool()
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True))


def steps_of_a_loader(samples, model, epochs, seed):
    """A step is STEP_SIZE random samples over all ranks, in micro-batches with little padding."""
    loader = Loader(samples, Budget(BUDGET), step_size=STEP_SIZE, pad_id=PADDING, seed=seed)
    for _ in range(epochs):
        yield from loader.steps(mean_over="samples", model=model)


def random_batches(samples, model, epochs, seed):
    """The usual way: each rank pads its share of a step to the longest sample."""
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    sampler = ShuffledSampler(len(samples), seed)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        order = [samples[index] for index in sampler]
        for step in (order[at : at + STEP_SIZE] for at in range(0, len(order), STEP_SIZE)):
            own = step[rank::ranks]
            yield [(padded(own or step[:1]), len(own) * ranks / len(step))]


def padded(samples):
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)
    labels = torch.tensor([sample["labels"] for sample in samples])
    return {"input_ids": tokens, "attention_mask": tokens != PADDING, "labels": labels}


def train(model, steps, count, title):
    """Train `model`, and return how many tokens its batches held, padding too, and the time."""
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, count)
    total = 0
    start = time.perf_counter()
    quiet = None if IS_FIRST else True  # None shows the bar on a terminal only
    for step in tqdm(steps, title, count, leave=False, unit="step", disable=quiet):
        for batch, weight in step:
            (nn.functional.cross_entropy(model(batch), batch["labels"]) * weight).backward()
            total += batch["attention_mask"].numel()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return total, time.perf_counter() - start


def accuracy(model, samples):
    model.eval()
    loader = Loader(samples, Budget(4096), pad_id=PADDING)
    hits = loader.map(lambda batch: (model(batch).argmax(dim=1) == batch["labels"]).tolist())
    return sum(hits) / len(hits)


def compare(rows, epochs, seeds):
    train_set, test_set, sizes = encode(rows)
    count = epochs * -(-len(train_set) // STEP_SIZE)
    results = {"random": [], "unpad": [], "Loader": []}
    for seed in range(seeds):
        for name, runs in results.items():
            torch.manual_seed(seed)
            model = unpad(Classifier(*sizes)) if name == "unpad" else Classifier(*sizes)
            shared = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
            steps_of = steps_of_a_loader if name == "Loader" else random_batches
            steps = steps_of(train_set, shared, epochs, seed)
            tokens, seconds = train(shared, steps, count, f"{name}, seed {seed}")
            tokens = token_counts(model)["computed"] if name == "unpad" else tokens
            runs.append((tokens, seconds, accuracy(model, test_set)))

    means = {name: torch.tensor(runs).mean(dim=0).tolist() for name, runs in results.items()}
    lines = [
        f"{len(train_set):,} training and {len(test_set):,} held-out texts, {sizes[1]} labels",
        f"{'':<8}{'tokens computed':>16}{'time':>9}{'speed':>7}{'accuracy':>10}",
    ]
    for name, (tokens, seconds, share) in means.items():
        speed = means["random"][1] / seconds
        lines.append(f"{name:<8}{tokens:>16,.0f}{seconds:>7.1f} s{speed:>6.1f}x{share:>10.1%}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a file of label, tab, text")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to average")
    args = parser.parse_args()
    if min(args.epochs, args.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")
    if args.data and not args.data.is_file():
        parser.error(f"{args.data} is not a file")

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    report = compare(read_rows(args.data) if args.data else docstrings(), args.epochs, args.seeds)
    if IS_FIRST:
        print(report)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
