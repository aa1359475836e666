import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning import Fabric, seed_everything
from torch.utils.data import DataLoader

from omniloader.integrations.fabric import FabricLoader
from omniloader.integrations.lightning import LightningLoader
from tests.helpers import ROOT, python, run_page
from tests.integrations import loops
from tests.integrations.common import (
    SAMPLERS,
    SIZE,
    check_continues,
    loader_of,
    source_of,
    start_workers_from_a_server,
)

pytestmark = pytest.mark.filterwarnings("ignore")


class Run:
    devices = 1

    def __init__(self):
        self.fabric, self.state = Fabric(accelerator="cpu", devices=self.devices), {}
        self.fabric.launch()

    def wrap(self, loader, **options):
        self.state["loader"] = FabricLoader(loader, self.fabric, **options)
        return self.state["loader"]

    def save(self, path):
        self.fabric.save(path, self.state)

    def load(self, path):
        self.fabric.load(path, self.state)


class ShardedRun(Run):
    """Saves as the FSDP and model-parallel strategies do."""

    def save(self, path):
        dcp.save(self.state, checkpoint_id=path)

    def load(self, path):
        dcp.load(self.state, checkpoint_id=path)


def test_one_process_then_two_then_one(tmp_path):
    loops.check_all(Run, tmp_path / "one")
    assert python(__file__, tmp_path, ranks=2).stdout.count("rank passed") == 2
    loops.check_other_ranks(Run, tmp_path / "two")
    seen = loops.train(ShardedRun(), source_of(), load=tmp_path / "sharded/2-batch")
    check_continues(tmp_path / "sharded/steps.json", 2, seen, loops.EPOCHS)


def test_a_bare_loader_is_not_resumed_into_epoch_0():
    saver, sampler = SAMPLERS["budget"](), SAMPLERS["budget"]()
    saver.set_epoch(2)
    sampler.load_state_dict(saver.state_dict())
    with pytest.raises(RuntimeError, match=r"resumed in epoch 2.*FabricLoader"):
        list(Run().fabric.setup_dataloaders(loader_of(sampler)))
    with pytest.raises(TypeError, match="FabricLoader"):
        LightningLoader(loader_of(sampler), Run().fabric)


def random_number(batch):
    return torch.rand(1)


def test_workers_are_seeded_as_fabric_seeds_them(monkeypatch):
    def drawn(wrap):
        seed_everything(3, workers=True)
        sampler = SAMPLERS["bucket"]()
        loader = DataLoader(
            range(SIZE), batch_sampler=sampler, collate_fn=random_number, num_workers=1
        )
        return torch.cat(list(wrap(loader))).tolist()

    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # so that it is put back afterwards
    assert drawn(Run().wrap) == drawn(Run().fabric.setup_dataloaders) != drawn(iter)


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/frameworks/fabric.md")


if __name__ == "__main__":
    start_workers_from_a_server(__file__)
    folder, Run.devices = Path(sys.argv[1]), 2
    Run()
    loops.check_all(Run, folder / "two")
    loops.check_other_ranks(Run, folder / "one")
    loops.train(ShardedRun(), source_of(), save=folder / "sharded")
    print("rank passed")
