"""Forward and backward passes over packs, beside padded batches of the same samples."""

import argparse
import copy
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from common import best_times, header, length_sets, peak_megabytes, row

from omniloader import Budget, Packs
from omniloader.collate.default import default_collator
from omniloader.integrations.transformers import use_packed_attention

SIZES = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def models():
    """Yield a model's name, whether it is causal, and it without and with packed attention."""
    torch.manual_seed(0)
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, use_cache=False))
    bert = hf.BertForTokenClassification(hf.BertConfig(**SIZES, **NO_DROPOUT))
    for name, plain in (("Llama", llama), ("BERT", bert)):
        packed = copy.deepcopy(plain)
        use_packed_attention(packed)
        yield name, plain is llama, plain, packed


def samples_of(lengths, tokens, causal):
    """Return a random draw of samples with at most `tokens` in all."""
    random = np.random.RandomState(0)
    drawn = random.choice(np.minimum(lengths, 2048), tokens)
    rows = [random.randint(1, 1000, n) for n in drawn[drawn.cumsum() <= tokens]]
    return [{"input_ids": ids} | ({} if causal else {"labels": ids % 2}) for ids in rows]


def batches_of(samples, policy, causal):
    order, offsets = policy.cut([len(sample["input_ids"]) for sample in samples])
    collate = default_collator(policy, 0, causal)
    return [collate([samples[i] for i in part]) for part in np.split(order, offsets[1:-1])]


def train(model, batches):
    """Return the mean loss over all the targets."""
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    total = 0.0
    for batch, count in zip(batches, counts, strict=True):
        loss = model(**batch).loss * count / sum(counts)
        loss.backward()
        total += loss.item()
    return total


def speed(files, tokens, rounds):
    columns = ("random batches of 8", "a budget of 2,048", "packs of 4,096", "packed attention")
    header(f"Seconds for {tokens:,} tokens", "model", "lengths", *columns, "speed-ups")
    for name, causal, plain, packed in models():
        for data, lengths in length_sets(files):
            samples = samples_of(lengths, tokens, causal)
            pad = default_collator(Budget(2048), 0, causal)
            packs = batches_of(samples, Packs(4096), causal)
            runs = [
                partial(train, plain, [pad(samples[i : i + 8]) for i in range(0, len(samples), 8)]),
                partial(train, plain, batches_of(samples, Budget(2048), causal)),
                partial(train, plain, packs),
                partial(train, packed, packs),
            ]
            np.testing.assert_allclose(runs[3](), runs[1](), rtol=1e-4)
            times = best_times(*runs, rounds=rounds, clock=time.process_time)
            ratios = ", ".join(f"{each / times[3]:.2f}x" for each in times[:3])
            row(name, data, *(f"{each:.2f}" for each in times), ratios)


def memory(files):
    rows = []
    _, lengths = next(length_sets(files))
    for name, causal, _, packed in models():
        packs = [
            batches_of(samples_of(lengths, n, causal), Packs(n), causal) for n in (4096, 32768)
        ]
        small, large = (peak_megabytes(partial(train, packed, each)) for each in packs)
        rows.append((name, f"{small:,.0f} MB", f"{large:,.0f} MB", f"{large / small:.1f}x"))
    header("Peak memory with packed attention", "model", "4,096 tokens", "32,768 tokens", "ratio")
    for cells in rows:  # the profiler prints too, so the table waits for it
        row(*cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="lengths: a sample a line")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    speed(options.files, options.tokens, options.rounds)
    memory(options.files)
