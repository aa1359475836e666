"""An encoder on 2 ranks feeds a decoder on 3, by position in the batch and nothing else.

torchrun --standalone --nproc-per-node 5 examples/two_modules.py
"""

import torch
import torch.distributed as dist

from omniloader import build_canonical_mimo_data_loader

ENCODERS, DECODERS, MICRO_BATCH = 2, 3, 12


def embed(samples):
    """Stands for an encoder: its output tells which sample it was given."""
    return torch.stack([samples.float(), samples.float().sqrt()], dim=1)


def main():
    dist.init_process_group("gloo")
    if dist.get_world_size() != ENCODERS + DECODERS:
        raise SystemExit(f"start this with --nproc-per-node {ENCODERS + DECODERS}")
    is_encoder = dist.get_rank() < ENCODERS
    dp_size = ENCODERS if is_encoder else DECODERS
    dp_rank = dist.get_rank() - (0 if is_encoder else ENCODERS)
    loader = build_canonical_mimo_data_loader(
        range(100),
        consumed_samples=24,
        dataloader_type="cyclic",
        micro_batch_size=MICRO_BATCH,
        module_dp_sizes=[ENCODERS, DECODERS],
        dp_rank=dp_rank,
        dp_size=dp_size,
        data_sharding=True,
        drop_last=True,
        num_workers=0,
        pin_memory=False,
        collate_fn=None,
        persistent_workers=False,
    )

    share, checked = MICRO_BATCH // dp_size, 0
    positions = range(dp_rank * share, (dp_rank + 1) * share)
    for _ in range(2):
        for samples in loader:
            for position, expected in zip(positions, embed(samples), strict=True):
                if is_encoder:
                    dist.send(expected, dst=ENCODERS + position // (MICRO_BATCH // DECODERS))
                    continue
                received = torch.empty(2)
                dist.recv(received, src=position // (MICRO_BATCH // ENCODERS))
                if not received.equal(expected):
                    raise SystemExit(f"position {position} holds different samples in the modules")
                checked += 1
    if not is_encoder:
        print(f"decoder {dp_rank}: all {checked} embeddings belong to its own samples")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
