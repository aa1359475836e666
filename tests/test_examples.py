import random
import re

import torch

from tests.helpers import ROOT, python

EXAMPLES = ROOT / "examples"


def test_the_classifier_learns_from_a_file(tmp_path):
    words, pick = {"pets": ["cat", "dog"], "food": ["pie", "jam"]}, random.Random(0)
    lines = [
        f"{k}\t{' '.join(pick.choices(words[k], k=pick.randint(1, 30)))}"
        for k in words
        for _ in range(200)
    ]
    (tmp_path / "data.tsv").write_text("\n".join(lines))
    out = python(
        EXAMPLES / "train_classifier.py", "--data", tmp_path / "data.tsv", "--epochs", 2
    ).stdout
    shuffled, bucketed = (
        [float(x) for x in row] for row in re.findall(r"([\d.]+)%.* ([\d.]+)%", out)
    )
    assert bucketed[0] < shuffled[0] / 3
    assert min(shuffled[1], bucketed[1]) > 95


def test_the_classifier_runs_on_its_default_text():
    assert "10 labels" in python(EXAMPLES / "train_classifier.py", "--epochs", 1).stdout


def test_ddp_reaches_one_set_of_weights_on_any_world_size_and_across_a_kill(tmp_path):
    def train(name, ranks, *args):
        done = python(
            EXAMPLES / "ddp_resume.py", tmp_path / name, *args, ranks=ranks, check=not args
        )
        return done.returncode, torch.load(tmp_path / name, weights_only=True)

    _, expected = train("one", 1)
    for ranks in (2, 4):
        torch.testing.assert_close(
            train(f"on {ranks}", ranks)[1]["model"], expected["model"], rtol=0, atol=1e-5
        )
    status, killed = train("killed", 4, "--kill-at", 13)
    assert (status != 0, killed["sampler"]["epoch"], killed["sampler"]["step"] > 0) == (
        True,
        1,
        True,
    )
    torch.testing.assert_close(train("killed", 2)[1]["model"], expected["model"], rtol=0, atol=1e-5)


def test_ddp_trains_on_each_sample_once_across_changes_of_ranks_and_budget(tmp_path):
    script, path = EXAMPLES / "ddp_resume.py", tmp_path / "run.pt"
    for ranks, *args in [(3, "--kill-at", 4), (2, "--kill-at", 2)]:
        assert python(script, path, *args, ranks=ranks, check=False).returncode
        assert set(torch.load(path, weights_only=True)["uses"].tolist()) == {0, 1}
    out = python(script, path, "--max-tokens", 96, ranks=2).stdout
    assert re.findall(r"uses of a sample \[(.*)\]", out) == ["1", "2", "3"]


def test_two_modules_exchange_by_position():
    assert python(EXAMPLES / "two_modules.py", ranks=5).stdout.count("all 56 embeddings") == 3


def test_tiers_bound_the_compilations():
    native, tiered = (
        line.split() for line in python(EXAMPLES / "compile_shapes.py").stdout.splitlines()[1:]
    )
    assert int(tiered[-1]) == int(tiered[-2]) <= 7 < int(native[-1])
