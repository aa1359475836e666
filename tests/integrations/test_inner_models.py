"""Under each framework, packs are checked also when the model is inside a module."""

import lightning
import pytest
import torch
from accelerate import Accelerator

from omniloader import Loader, Packs
from omniloader.integrations.accelerate import AccelerateLoader
from omniloader.integrations.fabric import FabricLoader
from omniloader.integrations.lightning import LightningLoader
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.integrations.test_lightning import trainer_of
from tests.integrations.trainers import ROWS, arguments, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")


class Outer(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.lm = tiny_model(name)

    def training_step(self, batch):
        return self.lm(**batch if isinstance(batch, dict) else next(iter(batch))[0]).loss

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def packs():
    return Loader(ROWS, Packs(32), causal=True)


def lightning_steps(model):
    trainer = trainer_of(max_steps=1)
    trainer.fit(model, LightningLoader(packs(), trainer).steps("next_tokens"))


def lightning_batches(model):
    trainer = trainer_of(max_steps=1)
    trainer.fit(model, LightningLoader(packs(), trainer))


def lightning_validation(model):
    trainer = trainer_of()
    trainer.validate(model, LightningLoader(packs(), trainer), verbose=False)


def fabric_steps(model):
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    next(FabricLoader(packs(), fabric).steps("next_tokens", fabric.setup(model)))


def accelerate_steps(model):
    accelerator = Accelerator(cpu=True)
    next(AccelerateLoader(packs(), accelerator).steps("next_tokens", accelerator.prepare(model)))


def under_the_trainer(model):
    model.forward = lambda **batch: model.lm(**batch)
    args = arguments("run", max_steps=1, remove_unused_columns=False)
    BatchSamplerTrainer(model, args, train_dataset=packs()).train()


UNDER_LIGHTNING = [lightning_steps, lightning_batches, lightning_validation]


@pytest.mark.parametrize(
    "run", [*UNDER_LIGHTNING, fabric_steps, accelerate_steps, under_the_trainer]
)
def test_a_model_whose_samples_see_each_other_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(Outer("llama"))
    with pytest.raises(ValueError, match="BloomForCausalLM"):
        run(Outer("bloom"))
