"""Held-out loss and time of the pre-training example, on packs and on random padded batches.

python benchmarks/streams_learning.py
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from common import header, row
from torch.nn.utils.rnn import pad_sequence

from omniloader import Budget

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import pretrain_stream as example

TOKENS, SEEDS = 1_000_000, range(3)


class RandomBatches(Budget):
    """`max_batch_size` pieces in the window's shuffled order. The budget only splits documents."""

    def cut(self, lengths):
        size = len(lengths)
        return np.arange(size), [*range(0, size, self.max_batch_size), size]


def padded(samples):
    """Pad on the right, where causal attention needs no mask."""
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "labels": labels,
        "position_ids": torch.arange(labels.shape[1]),
        "cu_seq_lens_q": torch.tensor([0, labels.shape[1]]),
    }


def train(loader, seed):
    torch.manual_seed(seed)
    model = example.LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters())
    steps, slots, tokens, began = 0, 0, 0, time.process_time()
    for batch in loader:
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - tokens / TOKENS)
        (model(batch) / max(example.count_targets(batch), 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps, slots = steps + 1, slots + batch["input_ids"].numel()
        if (tokens := loader.counts[0]["tokens"]) >= TOKENS:
            break
    seconds = time.process_time() - began
    return example.held_out_loss(model), steps, 1 - tokens / slots, seconds


def main():
    torch.set_num_threads(1)
    example.join_ranks()
    packs = example.packs(example.TRAINING)
    # As many pieces a batch as the mean pack holds, so that both take about as many steps.
    size = round(np.mean([len(pack) for pack in packs.replace(collate_fn=None)]))
    policy = RandomBatches(example.CONTEXT, max_batch_size=size, oversize="split")
    loaders = {
        "packs": packs,
        f"random batches of {size}": packs.replace(policy=policy, collate_fn=padded),
    }
    columns = ("held-out loss by seed", "mean", "steps", "padding", "CPU time")
    header(f"Training on {TOKENS:,} tokens", "batches", *columns)
    for name, loader in loaders.items():
        runs = np.array([train(loader.replace(seed=seed), seed) for seed in SEEDS])
        loss, steps, padding, seconds = runs.mean(axis=0)
        losses = ", ".join(f"{each:.3f}" for each in runs[:, 0])
        row(name, losses, f"{loss:.3f}", f"{steps:.0f}", f"{padding:.1%}", f"{seconds:.1f} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
