"""Train on a stream under Accelerate, and evaluate on a dataset, both on token budgets.

It resumes from the folder if that exists, on any number of processes.

ACCELERATE_USE_CPU=1 torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py run/
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from omniloader import Budget, Loader, Shards
from omniloader.integrations.accelerate import AccelerateLoader


def read(shard):
    """Stand in for reading a file. Class 0 uses tokens 1 to 11, and class 1 tokens 9 to 19."""
    generator = torch.Generator().manual_seed(shard)
    for i, length in enumerate(torch.randint(3, 60, (100,), generator=generator).tolist()):
        tokens = torch.randint(1, 12, (length,), generator=generator) + 8 * (i % 2)
        yield {"input_ids": tokens, "labels": i % 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    checkpoint = parser.parse_args().checkpoint
    accelerator = Accelerator()
    torch.manual_seed(0)
    model = nn.EmbeddingBag(20, 2, padding_idx=0)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.1))

    training = AccelerateLoader(Loader(Shards(range(4), read), Budget(512), pad_id=0), accelerator)
    samples = list(read(4))
    held_out = AccelerateLoader(Loader(samples, Budget(512), pad_id=0), accelerator)
    if checkpoint.exists():
        accelerator.load_state(checkpoint)

    for epoch in range(training.epoch, 3):
        for step in training.steps(mean_over="samples", model=model):
            for batch, weight in step:
                loss = nn.functional.cross_entropy(model(batch["input_ids"]), batch["labels"])
                accelerator.backward(loss * weight)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(checkpoint)  # inside the loop above works as well
        accelerator.print(f"trained epoch {epoch}")

    guesses = held_out.map(lambda batch: model(batch["input_ids"]).argmax(dim=1))
    hits = torch.stack(guesses) == torch.tensor([sample["labels"] for sample in samples])
    accelerator.print(f"accuracy on {len(hits)} samples: {hits.float().mean():.0%}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
