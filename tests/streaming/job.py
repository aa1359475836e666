"""A job for `torchrun --max-restarts 1`, whose second rank dies once between two epochs."""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from omniloader import Loader, Packs
from tests.streaming.common import read, shards, stream


def main(file):
    attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=60)))
    if rank == 0:  # gloo would try its last attempt's addresses; the loader's keys stay
        for key in store.list_keys():
            if "/cpu/" in key:
                store.delete_key(key)
        store.set(f"cleared {attempt}", "")
    store.wait([f"cleared {attempt}"])
    dist.init_process_group("gloo", timeout=timedelta(seconds=40))

    indexed = Loader(list(read((0, 30))), Packs(24), "ids", collate_fn=list)
    loaders, served = [stream(shards(40, 9, 3), "split"), indexed], []
    for loader, state in zip(loaders, json.loads(file.read_text()), strict=False):
        loader.load_state_dict(state)
    for epoch in range(indexed.epoch, 2):
        if (attempt, epoch, rank) == ("0", 1, 1):
            time.sleep(1)  # so that the other rank has begun the epoch
            os.kill(os.getpid(), signal.SIGKILL)
        served = list(map(list, loaders))
        if rank == 0:
            file.write_text(json.dumps([loader.state_dict() for loader in loaders]))
        dist.barrier()
    file.with_name(f"rank {rank} of attempt {attempt}").write_text(json.dumps(served))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
