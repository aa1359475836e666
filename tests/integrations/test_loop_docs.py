"""The pages and examples for Lightning, Fabric and Accelerate."""

import io
import runpy
import sys
from contextlib import redirect_stdout

import pytest
import torch.distributed as dist

from tests.helpers import ROOT, run_page
from tests.integrations.loops import launch

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["lightning", "accelerate"])
def test_the_page(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / f"docs/frameworks/{name}.md")


def printed_by(example, *args):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.setattr(sys, "argv", [example, *map(str, args)])
        patch.setenv("ACCELERATE_USE_CPU", "1")
        patch.setattr(dist, "destroy_process_group", lambda _: None)  # `launch` still needs it
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return printed.getvalue()


def test_the_lightning_example():
    first, _ = launch(2, printed_by, "with_lightning.py", "--devices", 2)
    assert "accuracy on 100 samples: 100%" in first


def test_the_accelerate_example_resumes_on_other_ranks(tmp_path):
    first, _ = launch(2, printed_by, "with_accelerate.py", tmp_path / "run")
    (again,) = launch(1, printed_by, "with_accelerate.py", tmp_path / "run")
    assert first.count("trained epoch") == 3
    assert again == "accuracy on 100 samples: 100%\n"
