"""DDP training that reaches the same weights on 1, 2 or 4 ranks, and survives being killed.

torchrun --standalone --nproc-per-node 4 examples/ddp_resume.py run.pt --kill-at 7
torchrun --standalone --nproc-per-node 2 examples/ddp_resume.py run.pt
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from omniloader import (
    DistributedBatchSampler,
    DynamicCollator,
    ShuffledSampler,
    TokenBudgetBatchSampler,
    sequence_lengths,
)

GRID, EPOCHS, VOCABULARY = 4, 3, 32


def counting_task(size=200):
    """Samples that count upwards from a random token; each token's label is the next one."""
    starts, lengths = torch.randint(VOCABULARY, (size,)), torch.randint(2, 40, (size,))
    runs = [
        (start + torch.arange(n + 1)) % VOCABULARY for start, n in zip(starts, lengths, strict=True)
    ]
    return [{"tokens": run[:-1], "labels": run[1:]} for run in runs]


def save(path, **checkpoint):
    draft = path.with_suffix(".draft")  # a kill while writing must not cost the last checkpoint
    torch.save(checkpoint, draft)
    draft.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="resumed if it exists, and saved each step")
    parser.add_argument("--kill-at", type=int, help="die after this many steps, to try resuming")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)

    dataset = counting_task()
    lengths = sequence_lengths(dataset, "tokens")
    batches = TokenBudgetBatchSampler(ShuffledSampler(len(dataset)), lengths, max_tokens=128)
    sampler = DistributedBatchSampler(batches, grid_size=GRID)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=DynamicCollator())
    accumulation = GRID // dist.get_world_size()

    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Tanh(), nn.Linear(16, VOCABULARY))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint, weights_only=True)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        sampler.load_state_dict(checkpoint["sampler"])
    sampler.verify()
    parallel, steps = DistributedDataParallel(model), 0

    for epoch in range(sampler.epoch, EPOCHS):
        sampler.set_epoch(epoch)
        targets = sampler.step_totals(lengths)
        for i, batch in enumerate(loader):
            ends_step = (i + 1) % accumulation == 0
            with nullcontext() if ends_step else parallel.no_sync():
                logits = parallel(batch["tokens"]).transpose(1, 2)
                loss = nn.functional.cross_entropy(logits, batch["labels"], reduction="sum")
                # The mean over all the step's targets. DDP averages over ranks, so undo that.
                (loss * dist.get_world_size() / targets[i // accumulation]).backward()
            if not ends_step:
                continue
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                state = sampler.state_dict(consumed=i + 1)
                save(
                    args.checkpoint,
                    model=model.state_dict(),
                    optimizer=optimizer.state_dict(),
                    sampler=state,
                )
            steps += 1
            if steps == args.kill_at:
                dist.barrier()
                os._exit(1)
        if dist.get_rank() == 0:
            norm = nn.utils.parameters_to_vector(model.parameters()).norm()
            print(f"epoch {epoch}: {len(targets)} steps, norm of the weights {norm:.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
