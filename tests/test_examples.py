import pytest
import torch

from tests.helpers import ROOT, python, run_script

EXAMPLES = ROOT / "examples"


@pytest.mark.processes
def test_ddp_reaches_the_same_weights_across_a_kill_and_a_change_of_ranks_and_budget(tmp_path):
    def train(name, ranks, *args):
        done = python(EXAMPLES / "ddp_resume.py", tmp_path / name, *args, ranks=ranks, check=False)
        return done.returncode, torch.load(tmp_path / name, weights_only=True)

    _, expected = train("unbroken", 1)
    status, killed = train("killed", 2, "--kill-at", 13)
    assert status
    assert (killed["loader"]["epoch"], killed["loader"]["step"]) == (1, 4)
    status, resumed = train("killed", 1, "--max-tokens", 64)
    assert not status
    torch.testing.assert_close(resumed["model"], expected["model"], rtol=0, atol=1e-5)


@pytest.mark.processes
def test_two_modules_exchange_by_position():
    assert python(EXAMPLES / "two_modules.py", ranks=5).stdout.count("all 56 embeddings") == 3


def test_tiers_bound_the_compilations():
    native, tiered = map(str.split, run_script(EXAMPLES / "compile_shapes.py").splitlines()[1:])
    assert int(tiered[-1]) == int(tiered[-2]) <= 7 < int(native[-1])
