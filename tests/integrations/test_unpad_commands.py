"""The README's main command, and the command for a GPU."""

import random
import re
import subprocess
import sys

from tests.helpers import ROOT, python, run_script

CLASSIFIER = ROOT / "examples/train_classifier.py"


def test_the_classifier_learns_from_a_file_under_torchrun(tmp_path):
    words, pick = {"pets": ["cat", "dog"], "food": ["pie", "jam"]}, random.Random(0)
    lines = [
        f"{k}\t{' '.join(pick.choices(words[k], k=int(2 ** pick.uniform(0, 7))))}"
        for k in words
        for _ in range(150)
    ]
    (tmp_path / "data.tsv").write_text("\n".join(lines))
    out = python(CLASSIFIER, "--data", tmp_path / "data.tsv", "--epochs", 3, ranks=2).stdout
    rows = re.findall(r"(\d+) +[\d.]+ s.* ([\d.]+)%", out.replace(",", ""))
    padded, unpadded, steps = ([float(x) for x in row] for row in rows)
    assert max(unpadded[0], steps[0]) < padded[0] * 2 / 3
    assert padded[1] == unpadded[1] == steps[1] > 95


def test_the_classifier_runs_on_its_default_text():
    assert "10 labels" in run_script(CLASSIFIER, "--epochs", 1)


def test_the_command_for_a_gpu_passes_at_a_tiny_size():
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--tiny"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| passed |") >= 15
    assert "| unpad |" in result.stdout
