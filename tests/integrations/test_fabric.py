import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning import Fabric

from omniloader.integrations.fabric import FabricLoader
from omniloader.integrations.lightning import LightningLoader
from tests.integrations import loops
from tests.integrations.common import SAMPLERS, check_continues, from_all_ranks, indexed, loader_of

pytestmark = pytest.mark.filterwarnings("ignore")


class Run:
    def __init__(self):
        self.fabric, self.state = Fabric(accelerator="cpu", devices=len(from_all_ranks(None))), {}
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


def write_sharded(entry, path):
    dcp.save({"loader": entry}, checkpoint_id=path)


def on_two(folder):
    loops.check_all(Run, folder / "two")
    loops.check_other_ranks(Run, folder / "one")
    loops.check_released(ShardedRun, write_sharded, folder / "released")
    for name in ("loader", "stream"):
        loops.train(ShardedRun(), loops.LOADERS[name](), save=folder / name)


def test_one_process_then_two_then_one(tmp_path):
    loops.check_all(Run, tmp_path / "one")
    loops.launch(2, on_two, tmp_path)
    loops.check_other_ranks(Run, tmp_path / "two")
    for name in ("loader", "stream"):
        seen = loops.train(ShardedRun(), loops.LOADERS[name](), load=tmp_path / name / "2-batch")
        check_continues(tmp_path / name / "steps.json", 2, seen, loops.EPOCHS)


def test_looks_move_nothing():
    loops.check_looks(Run)


def test_the_dataset_is_told_the_epoch():
    loops.check_dataset_epochs(Run)


def test_a_stream_may_grow(tmp_path):
    loops.check_changed_data(Run, tmp_path)


def test_released_checkpoints_resume(tmp_path):
    loops.check_released(Run, lambda entry, path: torch.save({"loader": entry}, path), tmp_path)
    loops.check_released(ShardedRun, write_sharded, tmp_path / "sharded")


def train_in_steps(fabric):
    model = loops.bigrams()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))
    loader, syncs = FabricLoader(loops.stepping(), fabric), loops.count_syncs(model._forward_module)
    for _ in range(2):
        for step in loader.steps(mean_over="next_tokens", model=model):
            for batch, weight in step:
                fabric.backward(loops.loss_of(model, batch) * weight)
            optimizer.step()
            optimizer.zero_grad()
    loops.check_weights(model.weight)
    return syncs


def syncs_in_steps():
    return len(train_in_steps(Run().fabric))


def test_steps_give_the_weights_of_random_batches():
    train_in_steps(Run().fabric)
    assert loops.launch(3, syncs_in_steps) == [6] * 3


def test_bare_loaders_that_would_go_wrong_are_refused():
    saver, sampler, fabric = SAMPLERS["budget"](), SAMPLERS["budget"](), Run().fabric
    saver.set_epoch(2)
    sampler.load_state_dict(saver.state_dict())
    with pytest.raises(RuntimeError, match=r"resumed in epoch 2.*FabricLoader"):
        list(fabric.setup_dataloaders(loader_of(sampler)))
    with pytest.raises(TypeError, match="Only PyTorch DataLoader"):
        fabric.setup_dataloaders(indexed())
    with pytest.raises(TypeError, match="FabricLoader"):
        LightningLoader(indexed(), fabric)
    with pytest.raises(RuntimeError, match="launch"):
        FabricLoader(indexed(), Fabric(accelerator="cpu", devices=2))
