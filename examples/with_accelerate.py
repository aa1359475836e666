"""Train on a stream under Accelerate, and evaluate on a dataset, both on token budgets.

It resumes from the folder if that exists, on any number of processes.

ACCELERATE_USE_CPU=1 torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py run/
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from omniloader import (
    Budget,
    SequenceDataset,
    Shards,
    StreamLoader,
    TokenBudgetBatchSampler,
    pad_collate,
)
from omniloader.integrations.accelerate import AccelerateLoader


def read(shard):
    """Stand in for reading a file. Class 0 uses tokens 1 to 11, and class 1 tokens 9 to 19."""
    generator = torch.Generator().manual_seed(shard)
    for i, length in enumerate(torch.randint(3, 60, (100,), generator=generator).tolist()):
        yield torch.randint(1, 12, (length,), generator=generator) + 8 * (i % 2), i % 2


def length_of(sample):
    return len(sample[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    checkpoint = parser.parse_args().checkpoint
    accelerator = Accelerator()
    torch.manual_seed(0)
    model = nn.EmbeddingBag(20, 2, padding_idx=0)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.1))

    stream = StreamLoader(Shards(range(4), read), Budget(512), length_of, collate_fn=pad_collate)
    training = AccelerateLoader(stream, accelerator)
    texts, labels = zip(*read(4), strict=True)
    dataset = SequenceDataset(texts, labels)
    sampler = TokenBudgetBatchSampler(range(len(dataset)), dataset.lengths, 512)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=pad_collate)
    held_out = AccelerateLoader(loader, accelerator)
    if checkpoint.exists():
        accelerator.load_state(checkpoint)

    for epoch in range(training.epoch, 3):
        for tokens, _, _, targets in training:
            accelerator.backward(nn.functional.cross_entropy(model(tokens), targets))
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(checkpoint)  # on every process; inside the loop above works as well
        accelerator.print(f"trained epoch {epoch}")

    with torch.no_grad():
        outputs = [model(tokens).argmax(dim=1).tolist() for tokens, *_ in held_out]
    hits = torch.tensor(held_out.batch_sampler.restore_order(outputs)) == torch.tensor(labels)
    accelerator.print(f"accuracy on {len(hits)} samples: {hits.float().mean():.0%}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
