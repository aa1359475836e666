"""Embedding texts of mixed length through Loader.map, beside SentenceTransformer.encode."""

import argparse
import random
import re
from functools import partial

import numpy as np
from common import best_times, docstrings, header, row
from sentence_transformers import SentenceTransformer

from omniloader import Budget, Loader


def mixed_texts(count):
    """Return first sentences and whole texts, half of each."""
    texts = random.Random(0).sample(docstrings(), count)
    return [re.split(r"(?<=\.)\s", text)[0] if i % 2 else text for i, text in enumerate(texts)]


def through_map(model, texts, budget):
    tokenizer, encoder = model.tokenizer, model[0].auto_model

    def embed(batch):
        states, mask = encoder(**batch).last_hidden_state, batch["attention_mask"][..., None]
        sums = (states * mask).sum(dim=1)
        return (sums / sums.norm(dim=1, keepdim=True)).numpy()

    columns = tokenizer(texts, truncation=True, max_length=model.max_seq_length)
    return np.stack(Loader(columns, Budget(budget), pad_id=tokenizer.pad_token_id).map(embed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()
    texts, outputs = mixed_texts(args.texts), {}
    ways = {
        f"encode, batch {n}": partial(model.encode, texts, batch_size=n) for n in (8, 16, 32, 64)
    }
    ways |= {
        f"map, budget {n}": partial(through_map, model, texts, n) for n in (512, 1024, 2048, 8192)
    }
    runs = (lambda name=name: outputs.update({name: ways[name]()}) for name in ways)
    seconds = dict(zip(ways, best_times(*runs, rounds=args.rounds), strict=True))
    default, best = "encode, batch 32", min(seconds[name] for name in ways if "encode" in name)
    header(f"{len(texts):,} texts", "way", "time", "speed against default", "best", "differs by")
    for name, time in seconds.items():
        ratios = f"{seconds[default] / time:.2f}x", f"{best / time:.2f}x"
        row(name, f"{time:.2f} s", *ratios, f"{abs(outputs[name] - outputs[default]).max():.0e}")
