"""DDP training that survives being killed, and resumes on any number of ranks or token budget.

torchrun --standalone --nproc-per-node 3 examples/ddp_resume.py run.pt --kill-at 7
torchrun --standalone --nproc-per-node 2 examples/ddp_resume.py run.pt

Each epoch trains on every sample once. On 1, 2 or 4 ranks, the weights are the same too.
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
    """Samples that count upwards. After a prompt, each token's label is the next token."""
    samples = []
    for index, length in enumerate(torch.randint(2, 40, (size,)).tolist()):
        tokens = (torch.randint(VOCABULARY, ()) + torch.arange(length)) % VOCABULARY
        labels = (tokens + 1) % VOCABULARY
        labels[: torch.randint(length, ())] = -100
        samples.append({"index": index, "tokens": tokens, "labels": labels})
    return samples


def save(path, **checkpoint):
    draft = path.with_suffix(".draft")  # a kill while writing must not cost the last checkpoint
    torch.save(checkpoint, draft)
    draft.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="resumed if it exists, and saved each step")
    parser.add_argument("--kill-at", type=int, help="die after this many steps, to try resuming")
    parser.add_argument("--max-tokens", type=int, default=128, help="the budget of one batch")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)

    dataset = counting_task()
    lengths = sequence_lengths(dataset, "tokens")
    targets = [int((sample["labels"] != -100).sum()) for sample in dataset]
    batches = TokenBudgetBatchSampler(ShuffledSampler(len(dataset)), lengths, args.max_tokens)
    # A fixed grid keeps the steps the same on every world size that divides it.
    ranks = dist.get_world_size()
    sampler = DistributedBatchSampler(batches, grid_size=None if GRID % ranks else GRID)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=DynamicCollator())
    accumulation = sampler.grid_size // ranks

    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Tanh(), nn.Linear(16, VOCABULARY))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    uses = torch.zeros(len(dataset))  # of each sample, to show that none is lost or repeated
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint, weights_only=True)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        sampler.load_state_dict(checkpoint["sampler"], replan=True)
        uses = checkpoint["uses"] if dist.get_rank() == 0 else uses
    sampler.verify()
    parallel, steps = DistributedDataParallel(model), 0

    for epoch in range(sampler.epoch, EPOCHS):
        sampler.set_epoch(epoch)
        step_targets = sampler.step_totals(targets)
        for i, batch in enumerate(loader):
            ends_step = (i + 1) % accumulation == 0
            with nullcontext() if ends_step else parallel.no_sync():
                logits = parallel(batch["tokens"]).transpose(1, 2)
                loss = nn.functional.cross_entropy(logits, batch["labels"], reduction="sum")
                # The mean over all the step's targets. DDP averages over ranks, so undo that.
                (loss * ranks / step_targets[i // accumulation]).backward()
            uses[batch["index"]] += 1
            if not ends_step:
                continue
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(all_uses := uses.clone())
            if dist.get_rank() == 0:
                state = sampler.state_dict(consumed=i + 1)
                save(
                    args.checkpoint,
                    model=model.state_dict(),
                    optimizer=optimizer.state_dict(),
                    sampler=state,
                    uses=all_uses,
                )
            steps += 1
            if steps == args.kill_at:
                dist.barrier()
                os._exit(1)
        if dist.get_rank() == 0:
            norm = nn.utils.parameters_to_vector(model.parameters()).norm()
            counts = all_uses.int().unique().tolist()
            print(f"epoch {epoch}: uses of a sample {counts}, norm of the weights {norm:.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
