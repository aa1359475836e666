"""Embedding a corpus through Loader.map, beside SentenceTransformer.encode and datasets.map."""

import argparse
import json
import multiprocessing
import random
import re
import resource
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from common import best_times, docstrings, header, row

from omniloader import Budget, Loader, Shards

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def mixed_texts(count):
    """Return first sentences and whole texts, half of each."""
    texts = random.Random(0).sample(docstrings(), count)
    return [re.split(r"(?<=\.)\s", text)[0] if i % 2 else text for i, text in enumerate(texts)]


def embed(encoder, batch):
    states, mask = encoder(**batch).last_hidden_state, batch["attention_mask"][..., None]
    return torch.nn.functional.normalize((states * mask).sum(dim=1))


def in_memory(model, texts, budget):
    columns = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)
    loader = Loader(columns, Budget(budget), pad_id=model.tokenizer.pad_token_id)
    return np.stack(loader.map(partial(embed, model[0].auto_model)))


def to_disk(model, file, budget):
    def tokenize(texts):
        return model.tokenizer(texts, truncation=True, max_length=model.max_seq_length).input_ids

    corpus, folder = Shards(file, tokenize=tokenize, eos=False), tempfile.mkdtemp(dir=file.parent)
    loader = Loader(corpus, Budget(budget), pad_id=model.tokenizer.pad_token_id)
    loader.map(partial(embed, model[0].auto_model), to=folder)
    return np.stack(pq.read_table(folder)["output"].to_numpy())


def with_datasets(model, file):
    """Each call of the function gets 1,000 texts, which `encode` sorts by length."""
    import datasets

    datasets.disable_progress_bars()
    corpus = datasets.Dataset.from_json(str(file), cache_dir=tempfile.mkdtemp(dir=file.parent))
    corpus = corpus.map(lambda rows: {"vector": model.encode(rows["text"])}, batched=True)
    return corpus.with_format("numpy")[:]["vector"]


def speed(texts, file, budgets, rounds):
    from sentence_transformers import SentenceTransformer

    model, outputs = SentenceTransformer(NAME, device="cpu").eval(), {}
    ways = {f"encode, batch {n}": partial(model.encode, texts, batch_size=n) for n in (8, 32)}
    ways["datasets.map of encode, file to disk"] = partial(with_datasets, model, file)
    for n in budgets:
        ways[f"map, budget {n}, in memory"] = partial(in_memory, model, texts, n)
        ways[f"map, budget {n}, file to disk"] = partial(to_disk, model, file, n)
    runs = (lambda name=name: outputs.update({name: ways[name]()}) for name in ways)
    seconds = dict(zip(ways, best_times(*runs, rounds=rounds), strict=True))
    default = "encode, batch 32"
    header(f"{len(texts):,} texts", "way", "time", "speed against encode's default", "differs by")
    for name, time in seconds.items():
        error = abs(outputs[name] - outputs[default]).max()
        row(name, f"{time:.2f} s", f"{seconds[default] / time:.2f}x", f"{error:.0e}")


def peak_memory(file, copies):
    """Run in a new process. A table of vectors stands in for the model, to keep it quick."""
    table = torch.nn.EmbeddingBag(256, 384)
    corpus = Shards([file] * copies, tokenize=lambda ts: [t.encode() for t in ts], eos=0)
    loader = Loader(corpus, Budget(2**16), pad_id=0)
    loader.map(lambda batch: table(batch["input_ids"][:, :8]), to=tempfile.mkdtemp(dir=file.parent))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def saved(texts, file):
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budgets", type=int, nargs="+", default=[1024, 8192])
    args = parser.parse_args()
    texts = mixed_texts(args.texts)
    with tempfile.TemporaryDirectory() as folder:
        large = saved([texts[i % len(texts)] for i in range(50_000)], Path(folder, "large.jsonl"))
        header("Peak memory of map to disk", "texts", "resident")
        for copies in (1, 10):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                row(f"{50_000 * copies:,}", f"{pool.apply(peak_memory, (large, copies)):.0f} MB")
        speed(texts, saved(texts, Path(folder, "texts.jsonl")), args.budgets, args.rounds)
