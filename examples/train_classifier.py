"""Train one small transformer twice, on random and on bucketed batches, and compare.

By default it learns which package of Python's standard library a docstring comes from.
"""

import argparse
import ast
import random
import re
import sysconfig
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from omniloader import SequenceDataset, make_loader, pad_collate

PACKAGES = "asyncio collections email http importlib logging multiprocessing unittest urllib xml"
MAX_TOKENS, BATCH_SIZE, WIDTH = 128, 32, 96
PADDING, UNKNOWN = 0, 1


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
    tokens = [[words.get(word, UNKNOWN) for word in text] for text in texts]
    labels = [classes[label] for label, _ in rows]
    train, test = (tokens[held_out:], labels[held_out:]), (tokens[:held_out], labels[:held_out])
    return train, test, (len(words) + 2, len(classes))


class Classifier(nn.Module):
    def __init__(self, vocabulary_size, num_classes):
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, WIDTH, PADDING)
        nn.init.normal_(self.words.weight, std=0.1)
        self.positions = nn.Parameter(torch.zeros(MAX_TOKENS, WIDTH))
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(
            layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False
        )
        self.dropout = nn.Dropout(0.3)
        self.head = nn.Linear(WIDTH, num_classes)

    def forward(self, tokens, lengths, mask):
        steps = self.dropout(self.words(tokens) + self.positions[: tokens.shape[1]])
        steps = self.encoder(steps, src_key_padding_mask=~mask)
        return self.head((steps * mask[..., None]).sum(dim=1) / lengths[:, None])


def train(model, loader, epochs, title):
    """Train `model`, and return the share of its input that was padding, and the time taken."""
    steps = epochs * len(loader)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    real = padded = 0
    start = time.perf_counter()
    with tqdm(total=steps, desc=title, unit="batch", leave=False) as progress:
        for _ in range(epochs):
            for tokens, lengths, mask, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(tokens, lengths, mask), labels).backward()
                optimizer.step()
                schedule.step()
                real, padded = real + int(lengths.sum()), padded + tokens.numel()
                progress.update()
    return 1 - real / padded, time.perf_counter() - start


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    hits = sum(int((model(*inputs).argmax(dim=1) == labels).sum()) for *inputs, labels in loader)
    return hits / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a file of label, tab, text")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to average")
    args = parser.parse_args()
    if min(args.epochs, args.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")
    if args.data and not args.data.is_file():
        parser.error(f"{args.data} is not a file")

    train_set, test_set, sizes = encode(read_rows(args.data) if args.data else docstrings())
    print(
        f"{len(train_set[0]):,} training and {len(test_set[0]):,} held-out texts, {sizes[1]} labels"
    )
    results = {"random": [], "bucketed": []}
    for seed in range(args.seeds):
        loaders = {
            "random": DataLoader(
                SequenceDataset(*train_set), BATCH_SIZE, shuffle=True, collate_fn=pad_collate
            ),
            "bucketed": make_loader(*train_set, BATCH_SIZE, seed=seed),
        }
        for name, loader in loaders.items():
            torch.manual_seed(seed)
            model = Classifier(*sizes)
            padding, seconds = train(model, loader, args.epochs, f"{name}, seed {seed}")
            results[name].append((padding, seconds, accuracy(model, make_loader(*test_set, 256))))

    means = {name: torch.tensor(runs).mean(dim=0).tolist() for name, runs in results.items()}
    print(f"{'batches':<10}{'padding':>9}{'time':>9}{'accuracy':>10}")
    for name, (padding, seconds, score) in means.items():
        print(f"{name:<10}{padding:>9.1%}{seconds:>7.1f} s{score:>10.1%}")
    print(f"Bucketed batches trained {means['random'][1] / means['bucketed'][1]:.1f}x as fast.")


if __name__ == "__main__":
    main()
