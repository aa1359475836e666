"""Whole programs under torchrun."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, flat, python, run_script
from tests.streaming.common import all_tokens, shards, tokens

pytestmark = pytest.mark.processes


@pytest.mark.skipif(not hasattr(torch.distributed.Store, "list_keys"), reason="needs a newer torch")
def test_a_job_that_torchrun_restarts_goes_on_in_the_old_store(tmp_path):
    (file := tmp_path / "states.json").write_text("[]")
    python("--max-restarts", 1, Path(__file__).with_name("job.py"), file, ranks=2)
    ranks = [json.loads((tmp_path / f"rank {r} of attempt 1").read_text()) for r in (0, 1)]
    streamed, indexed = (tokens(flat(each)) for each in zip(*ranks, strict=True))
    assert (streamed, indexed) == (all_tokens(shards(40, 9, 3)), all_tokens(shards(30)))


def test_the_example_learns_and_reaches_the_same_model_across_a_change_of_ranks(tmp_path):
    def run(name, ranks, *args):
        command = ROOT / "examples/pretrain_stream.py", tmp_path / name, "--tokens", 50_000, *args
        out = python(*command, ranks=ranks).stdout if ranks else run_script(*command)
        return re.findall(r"loss ([\d.]+)", out), torch.load(tmp_path / name, weights_only=True)

    (first, last), unbroken = run("unbroken", 0)
    assert float(last) < 0.8 * float(first)
    assert run("broken", 2, "--stop-at", 3)[1]["loader"]["step"] == 3
    _, resumed = run("broken", 0)
    assert resumed["loader"] == unbroken["loader"]
    head = "head.1.weight"
    torch.testing.assert_close(resumed["model"][head], unbroken["model"][head], rtol=0, atol=1e-4)
