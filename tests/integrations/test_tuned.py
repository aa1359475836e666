"""The code that the tuner prints, under the transformers Trainer."""

import numpy as np
import pytest
import torch
from transformers import TrainingArguments

from omniloader import DynamicCollator
from omniloader.cli import main
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.helpers import at_epoch, flat

pytestmark = pytest.mark.filterwarnings("ignore")

SIZE, EPOCHS = 300, 4


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, labels):
        self.seen.append(labels.tolist())
        return {"loss": self.weight.sum()}


@pytest.mark.parametrize(
    "options",
    [
        "--batch-size 8",
        "--max-tokens 999 --ranks 2 --quadratic 50",
        "--max-tokens 999 --estimate-from 60",
    ],
)
def test_the_printed_sampler_trains_for_several_epochs(tmp_path, capsys, options):
    np.save(tmp_path / "lengths.npy", np.random.RandomState(0).randint(1, 200, SIZE))
    assert main(["tune", str(tmp_path / "lengths.npy"), *options.split()]) == 0
    printed, trained, planned = capsys.readouterr().out, {}, {}
    for names in (trained, planned):
        exec(printed[printed.index("from omniloader") :], names)
    trainer = BatchSamplerTrainer(
        Recorder(),
        TrainingArguments(tmp_path, num_train_epochs=EPOCHS, use_cpu=True, save_strategy="no"),
        DynamicCollator(),
        [{"labels": index} for index in range(SIZE)],
        train_batch_sampler=trained["batch_sampler"],
    )
    trainer.train()
    epochs = [at_epoch(planned["batch_sampler"], epoch) for epoch in range(EPOCHS)]
    assert sorted(trainer.model.seen) == sorted(flat(epochs))
    if "--estimate-from" in options:
        assert len(set(map(len, epochs))) > 1  # the hard case: the number of batches varies
