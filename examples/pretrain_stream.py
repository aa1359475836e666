"""Pre-train a small language model on Python's standard library, and resume on other ranks.

torchrun --standalone --nproc-per-node 4 examples/pretrain_stream.py run.pt --stop-at 50
python examples/pretrain_stream.py run.pt
"""

import argparse
import sysconfig
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel

from omniloader import PackedCollator, Packs, Shards, StreamLoader

LIBRARY = Path(sysconfig.get_path("stdlib"))
FILES = sorted(path.name for path in LIBRARY.glob("*.py"))
HELD_OUT = FILES[10::40]
TRAINING = [name for name in FILES if name not in HELD_OUT]
CONTEXT, WIDTH, HEADS, ACCUMULATION, SAVE_EVERY = 1024, 64, 2, 2, 100


def read(name):
    """A shard is a source file, a document is one of its paragraphs, and a token is a byte."""
    for paragraph in (LIBRARY / name).read_bytes().split(b"\n\n"):
        if paragraph:
            yield {"input_ids": list(paragraph)}


def packs(files, **options):
    policy = Packs(CONTEXT, oversize="split")
    source = Shards(files, read, interleave=16)
    return StreamLoader(source, policy, "input_ids", collate_fn=PackedCollator(), **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, lengths):
        qkv = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        # Each document attends to itself alone. On a GPU, a variable-length kernel does this.
        parts = [scaled_dot_product_attention(*d, is_causal=True) for d in qkv.split(lengths, 3)]
        x = x + self.out(torch.cat(parts, 2).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, batch):
        """Return the loss, summed over the batch's targets."""
        x = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        for block in self.blocks:
            x = block(x, batch["cu_seq_lens_q"].diff().tolist())
        logits, labels = self.head(x)[:, :-1], batch["labels"][:, 1:]
        return cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def count_targets(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def summed_over_ranks(number):
    total = torch.tensor(float(number), dtype=torch.float64)
    dist.all_reduce(total)
    return total.item()


def train_step(parallel, optimizer, batches):
    """Descend on the mean loss over the targets of all ranks' batches."""
    targets = summed_over_ranks(sum(map(count_targets, batches)))
    scale = dist.get_world_size() / max(targets, 1)  # DDP averages over ranks, so undo that
    for batch in batches:
        with nullcontext() if batch is batches[-1] else parallel.no_sync():
            (parallel(batch) * scale).backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def held_out_loss(model):
    loss = targets = 0
    for batch in packs(HELD_OUT, shuffle=False, tail="uneven"):
        loss, targets = loss + model(batch), targets + count_targets(batch)
    return summed_over_ranks(loss) / summed_over_ranks(targets)


def save(path, step, model, optimizer, loader):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, loader.state_dict())
    if dist.get_rank() == 0:
        checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        draft = path.with_suffix(".draft")  # a kill while writing must not cost the last checkpoint
        torch.save(checkpoint | {"step": step, "loader": states}, draft)
        draft.replace(path)


def join_ranks():
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="resumed if it exists")
    parser.add_argument("--stop-at", type=int, help="save and stop at this step, to try resuming")
    parser.add_argument("--files", type=int, help="train on this many files only")
    args = parser.parse_args()
    join_ranks()
    torch.manual_seed(0)

    loader, model, step = packs(TRAINING[: args.files]), LanguageModel(), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint, weights_only=True)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loader.load_state_dict(checkpoint["loader"])
        step = checkpoint["step"]
    parallel = DistributedDataParallel(model)

    def save_and_report():
        save(args.checkpoint, step, model, optimizer, loader)
        tokens, loss = summed_over_ranks(loader.counts[0]["tokens"]), held_out_loss(model)
        if dist.get_rank() == 0:
            print(f"step {step}: {tokens:.0f} tokens, held-out loss {loss:.3f}", flush=True)

    for _ in range(loader.epoch, 1):  # one epoch, unless the checkpoint has finished it
        stream = iter(loader)
        while step != args.stop_at and (batches := list(islice(stream, ACCUMULATION))):
            train_step(parallel, optimizer, batches)
            step += 1
            if step % SAVE_EVERY == 0:
                save_and_report()
    save_and_report()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
