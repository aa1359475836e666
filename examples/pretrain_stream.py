"""Pre-train a small language model on Python's standard library, and resume on other ranks.

The steps are the same on 1, 2 or 4 processes, so stopping and resuming changes nothing:

torchrun --standalone --nproc-per-node 4 examples/pretrain_stream.py run.pt --stop-at 50
python examples/pretrain_stream.py run.pt
"""

import argparse
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from omniloader import Loader, Mix, Packs, Shards, packed_attention

LIBRARY = Path(sysconfig.get_path("stdlib"))
CONTEXT, WIDTH, HEADS, SAVE_EVERY = 1024, 64, 2, 100


def read(path):
    """A shard is a source file, a document is one of its paragraphs, and a token is a byte."""
    return ({"input_ids": list(text)} for text in Path(path).read_bytes().split(b"\n\n") if text)


def make_loader(tokens):
    sources = {
        "core": Shards(LIBRARY / "*.py", read),
        "email": Shards(LIBRARY / "email/*.py", read),
    }
    mix = Mix(sources, {"core": 0.9, "email": 0.1}, total_tokens=tokens)
    return Loader(mix, Packs(CONTEXT, oversize="split"), causal=True, grid_size=4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, boundaries):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = packed_attention(q, k, v, boundaries, causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, batch):
        """Return the mean loss over the batch's targets."""
        x = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        for block in self.blocks:
            x = block(x, batch["cu_seq_lens_q"])
        return cross_entropy(self.head(x)[0, :-1], batch["labels"][0, 1:])


def save(path, parts):
    if not dist.is_initialized() or dist.get_rank() == 0:
        draft = path.with_suffix(".draft")  # a kill while writing must not cost the last checkpoint
        torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
        draft.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="resumed if it exists")
    parser.add_argument("--stop-at", type=int, help="save and stop at this step, to try resuming")
    parser.add_argument("--tokens", type=int, default=2_000_000, help="the length of the run")
    args = parser.parse_args()
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    torch.manual_seed(0)

    loader, model = make_loader(args.tokens), LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"loader": loader, "model": model, "optimizer": optimizer}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
    if dist.is_initialized():
        model = DistributedDataParallel(model)

    steps = loader.steps(mean_over="next_tokens", model=model) if loader.epoch == 0 else ()
    for number, step in enumerate(steps, loader.state_dict()["step"] + 1):
        for batch, weight in step:
            loss = model(batch)
            (loss * weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        if number % 10 == 1:
            print(f"step {number}: loss {loss.item():.3f}", flush=True)
        if number % SAVE_EVERY == 0:
            save(args.checkpoint, parts)
        if number == args.stop_at:
            break
    save(args.checkpoint, parts)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
