"""A DDP job that saves what it has served at every step, and fails as `test_jobs.py` asks."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from omniloader import Shards
from tests.streaming.common import from_docs, stream


def main(folder, fault):
    file = folder / "checkpoint.json"
    checkpoint = json.loads(file.read_text()) if file.exists() else {"served": [], "states": None}

    def load(sample):
        if fault == "load" and sample["id"] % 10_000 == 150:
            raise OSError("cannot decode")
        return sample

    dist.init_process_group("gloo")
    source = Shards(sorted(folder.glob("*.gz")), from_docs("read_json_lines"))
    loader = stream(source, "split", load=load)
    if checkpoint["states"]:
        loader.load_state_dict(checkpoint["states"])
    model, all_states = DistributedDataParallel(torch.nn.Linear(1, 1)), from_docs("all_states")
    for step, batch in enumerate(loader):
        model(torch.ones(1)).backward()
        if fault == "kill" and (step, dist.get_rank()) == (11, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        batches = [None] * dist.get_world_size()
        dist.all_gather_object(batches, batch)
        checkpoint = {"served": checkpoint["served"] + batches, "states": all_states(loader)}
        if dist.get_rank() == 0:
            file.with_suffix(".draft").write_text(json.dumps(checkpoint))
            file.with_suffix(".draft").replace(file)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
