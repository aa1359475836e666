"""Whole programs under torchrun, which die and are started again on other ranks."""

import gzip
import json
import re
import runpy
from pathlib import Path

from tests.helpers import ROOT, python
from tests.streaming.common import read, tokens


def test_a_job_that_fails_on_4_3_and_2_ranks_still_serves_each_sample_once(tmp_path):
    rows = [list(read(shard)) for shard in enumerate([160, 9, 0, 100, 31])]
    lines = [[json.dumps(row) for row in shard] for shard in rows]

    def write(shard, lines):
        (tmp_path / f"{shard}.gz").write_bytes(gzip.compress("\n".join(lines).encode()))

    def run(ranks, fault):
        job = Path(__file__).with_name("job.py")
        done = python(job, tmp_path, fault, ranks=ranks, check=False)
        assert (done.returncode == 0) == (fault == "none"), done.stderr
        return done.stderr, json.loads((tmp_path / "checkpoint.json").read_text())["served"]

    for shard, each in enumerate(lines):
        write(shard, each)
    _, first = run(4, "kill")
    assert len(first) == 4 * 11

    write(3, [*lines[3][:70], '{"ids": [1, ', *lines[3][71:]])
    errors, second = run(3, "corrupt")
    assert re.search(r"read failed at position 70 of shard \S*3\.gz: JSONDecodeError", errors)

    write(3, lines[3])
    errors, third = run(2, "load")
    assert re.search(r"load failed at position 150 of shard \S*0\.gz: OSError: cannot", errors)

    _, whole = run(2, "none")
    assert len(first) < len(second) < len(third) < len(whole)
    assert tokens(whole) == tokens(rows)


def test_the_example_learns_and_resumes_on_other_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    script = ROOT / "examples/pretrain_stream.py"

    def run(ranks, *args):
        out = python(script, tmp_path / "run.pt", "--files", 8, *args, ranks=ranks).stdout
        return list(map(float, re.findall(r"step (\d+): (\d+) tokens.* ([\d.]+)", out)[-1]))

    early, late = run(2, "--stop-at", 3), run(0)
    example = runpy.run_path(str(script))
    documents = map(example["read"], example["TRAINING"][:8])
    assert early[0] == 3
    assert late[1] == sum(len(each["input_ids"]) for shard in documents for each in shard)
    assert late[2] < 0.8 * early[2]
