"""DDP training that survives being killed, and resumes on any number of ranks or token budget.

torchrun --standalone --nproc-per-node 3 examples/ddp_resume.py run.pt --kill-at 7
torchrun --standalone --nproc-per-node 2 examples/ddp_resume.py run.pt

It ends with the same weights, whatever the ranks and budgets were on the way.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from omniloader import Budget, Loader

STEP_SIZE, EPOCHS, VOCABULARY = 24, 3, 32


def counting_task(size=200):
    """Samples that count upwards. After a prompt, each token's label is the next token."""
    samples = []
    for length in torch.randint(2, 40, (size,)).tolist():
        tokens = (torch.randint(VOCABULARY, ()) + torch.arange(length)) % VOCABULARY
        labels = (tokens + 1) % VOCABULARY
        labels[: torch.randint(length, ())] = -100
        samples.append({"input_ids": tokens, "labels": labels})
    return samples


def save(path, parts):
    draft = path.with_suffix(".draft")  # a kill while writing must not cost the last checkpoint
    torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
    draft.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="resumed if it exists, and saved each step")
    parser.add_argument("--kill-at", type=int, help="die after this many steps, to try resuming")
    parser.add_argument("--max-tokens", type=int, default=128, help="the budget of one batch")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)

    loader = Loader(counting_task(), Budget(args.max_tokens), step_size=STEP_SIZE, pad_id=0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Tanh(), nn.Linear(16, VOCABULARY))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
    parallel, steps = DistributedDataParallel(model), 0

    for epoch in range(loader.epoch, EPOCHS):
        for step in loader.steps(mean_over="labels", model=parallel):
            for batch, weight in step:
                logits = parallel(batch["input_ids"]).transpose(1, 2)
                (nn.functional.cross_entropy(logits, batch["labels"]) * weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                save(args.checkpoint, parts)
            steps += 1
            if steps == args.kill_at:
                dist.barrier()
                os._exit(1)
        if dist.get_rank() == 0:
            norm = nn.utils.parameters_to_vector(model.parameters()).norm()
            print(f"epoch {epoch}: the norm of the weights is {norm:.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
