"""Run a function on real gloo ranks. They fork from a server, so none imports torch again."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["omniloader", "pytest", "torch._dynamo", "torch.distributed.fsdp"])


def on_ranks(size, function, *args, seconds=300):
    """Return each rank's `function(*args)`. The function must be at the top level of a module."""
    call = pickle.dumps((function, args))  # torch's own pickler would share tensors among ranks
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _CONTEXT.Process(target=_rank, args=(Path(folder), size, rank, call))
            for rank in range(size)
        ]
        for each in ranks:
            each.start()
        deadline = time.monotonic() + seconds
        while any(each.is_alive() for each in ranks) and time.monotonic() < deadline:
            if any(each.exitcode for each in ranks):
                deadline = min(deadline, time.monotonic() + 2)
            time.sleep(0.02)
        for each in ranks:
            each.kill()
            each.join()
        errors = [path.read_text() for path in sorted(Path(folder).glob("*.error"))]
        assert not errors, "\n".join(errors)
        assert [each.exitcode for each in ranks] == [0] * size
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(size)]


def _rank(folder, size, rank, call):
    try:
        function, args = pickle.loads(call)
        if sys.platform == "linux":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        multiprocessing.set_start_method("fork", force=True)
        torch.set_num_threads(1)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        limit = timedelta(seconds=90)
        dist.init_process_group("gloo", f"file://{folder}/store", limit, size, rank)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"On rank {rank}:\n{traceback.format_exc()}")
        os._exit(1)
