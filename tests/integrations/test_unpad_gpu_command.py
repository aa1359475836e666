import subprocess
import sys

from tests.helpers import ROOT


def test_the_command_for_a_gpu_passes_at_a_tiny_size():
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--tiny"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| passed |") >= 15
    assert "| unpad |" in result.stdout
