"""Train and evaluate under Accelerate, on token budgets, resuming from a folder if it exists.

ACCELERATE_USE_CPU=1 torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py run/
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from omniloader import SequenceDataset, ShuffledSampler, TokenBudgetBatchSampler, pad_collate
from omniloader.integrations.accelerate import AccelerateLoader


def budgeted(texts, labels):
    dataset = SequenceDataset(texts, labels)
    sampler = TokenBudgetBatchSampler(ShuffledSampler(len(dataset)), dataset.lengths, 512)
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=pad_collate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    checkpoint = parser.parse_args().checkpoint
    accelerator = Accelerator()
    torch.manual_seed(0)
    # Class 0 uses tokens 1 to 11, and class 1 tokens 9 to 19.
    labels = torch.randint(2, (500,))
    texts = [torch.randint(1, 12, (int(torch.randint(3, 60, ())),)) + 8 * label for label in labels]

    model = nn.EmbeddingBag(20, 2, padding_idx=0)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.1))
    training = AccelerateLoader(budgeted(texts[:400], labels[:400]), accelerator)
    held_out = AccelerateLoader(budgeted(texts[400:], labels[400:]), accelerator)
    if checkpoint.exists():
        accelerator.load_state(checkpoint)

    for epoch in range(training.epoch, 3):
        for tokens, _, _, targets in training:
            accelerator.backward(nn.functional.cross_entropy(model(tokens), targets))
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(checkpoint)  # inside the loop above works as well
        accelerator.print(f"trained epoch {epoch}")

    with torch.no_grad():
        outputs = [model(tokens).argmax(dim=1).tolist() for tokens, *_ in held_out]
    hits = torch.tensor(held_out.batch_sampler.restore_order(outputs)) == labels[400:]
    accelerator.print(f"accuracy on {len(hits)} samples: {hits.float().mean():.0%}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
