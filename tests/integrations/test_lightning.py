import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from omniloader import DistributedBatchSampler
from omniloader.integrations.lightning import LightningLoader
from tests.helpers import ROOT, at_epoch, flat, python, run_page
from tests.integrations.common import (
    SAMPLERS,
    SETUPS,
    SIZE,
    check_run,
    from_all_ranks,
    loader_of,
    start_workers_from_a_server,
    varying,
)

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self, build, workers=0, wrap=LightningLoader, fail_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.build, self.workers, self.wrap, self.fail_at = build, workers, wrap, fail_at
        self.seen, self.validated = [], []

    def train_dataloader(self):
        return self.wrap(loader_of(self.build(), self.workers), self.trainer)

    def val_dataloader(self):
        return self.wrap(loader_of(self.build()), self.trainer)

    def training_step(self, batch):
        if len(self.seen) == self.fail_at:
            raise OSError("the disk is full")
        self.seen.append(batch["labels"].tolist())
        return self.weight * batch["tokens"].sum()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1] += batch["labels"].tolist()

    def predict_step(self, batch):
        return batch["labels"] * 10

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def unwrapped(loader, trainer):
    return loader


def trainer_of(devices, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {
        "max_epochs": 3,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": "callbacks" in options,
    }
    return lightning.Trainer(accelerator="cpu", devices=devices, **quiet | defaults | options)


def fit(model, devices, checkpoint=None, **options):
    trainer_of(devices, **options).fit(model, ckpt_path=checkpoint)
    return model


def savers(folder):
    common = {"dirpath": folder, "save_top_k": -1, "auto_insert_metric_name": False}
    return [
        ModelCheckpoint(filename="{step}-batch", every_n_train_steps=1, **common),
        ModelCheckpoint(filename="{step}-epoch", save_on_train_epoch_end=True, **common),
        ModelCheckpoint(
            filename="{step}-validation", every_n_epochs=2, save_on_train_epoch_end=False, **common
        ),
    ]


def check_resumes(folder, build, workers, devices, epochs=3, **options):
    options["max_epochs"] = epochs
    unbroken = fit(Recorder(build, workers), devices, callbacks=savers(folder), **options)
    counts = check_run(unbroken.seen, build, epochs)
    assert len(unbroken.validated) == epochs
    for validated in unbroken.validated:
        assert sorted(flat(from_all_ranks(validated))) == list(range(SIZE))
    one, two = counts[0], counts[0] + counts[1]
    for name in (
        "1-batch",
        f"{one}-batch",
        f"{one}-epoch",
        f"{one + 1}-batch",
        f"{two}-validation",
    ):
        resumed = fit(Recorder(build, workers), devices, folder / f"{name}.ckpt", **options)
        assert resumed.seen == unbroken.seen[int(name.split("-")[0]) :], name
    return counts


def scenarios(folder, devices):
    for i, (build, workers) in enumerate(SETUPS):
        check_resumes(folder / str(i), build, workers, devices)
        trainer = trainer_of(devices)
        loader = LightningLoader(loader_of(build(), workers), trainer)
        outputs = trainer.predict(Recorder(build), loader)
        assert torch.stack(loader.batch_sampler.restore_order(outputs)).tolist() == list(
            range(0, SIZE * 10, 10)
        )
    check_resumes(folder / "steps", SAMPLERS["budget"], 0, devices, max_steps=1000)

    counts = check_resumes(
        folder / "varying", varying, 2, devices, 5, reload_dataloaders_every_n_epochs=1
    )
    assert len(set(counts)) > 1
    check_resumes(folder / "unpinned", varying, 0, devices, 5)
    check_resumes(folder / "pinned", lambda: varying(num_batches=20), 0, devices, 5)


def test_one_process(tmp_path):
    scenarios(tmp_path, 1)


def test_two_processes(tmp_path):
    assert python(__file__, tmp_path, ranks=2).stdout.count("rank passed") == 2


def test_a_batch_in_flight_at_a_crash_is_served_again(tmp_path):
    build, trainer = SAMPLERS["budget"], trainer_of(1)
    with pytest.raises(OSError, match="disk"):
        trainer.fit(Recorder(build, fail_at=2))
    trainer.save_checkpoint(tmp_path / "crash.ckpt")
    assert fit(Recorder(build), 1, tmp_path / "crash.ckpt").seen == fit(Recorder(build), 1).seen[2:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bare_loader_works_on_one_device_or_is_refused(tmp_path, workers):
    build = SAMPLERS["budget"]
    model = fit(Recorder(build, workers, unwrapped), 1, callbacks=savers(tmp_path))
    assert model.seen == flat(at_epoch(build(), epoch) for epoch in range(3))
    assert len(trainer_of(1).predict(model, loader_of(SAMPLERS["bucket"]()))) == 5
    with pytest.raises(RuntimeError, match="Lightning resumes at batch 2"):
        fit(Recorder(build, workers, unwrapped), 1, tmp_path / "2-batch.ckpt")
    assert fit(Recorder(build, 0, unwrapped), 1, tmp_path / "6-epoch.ckpt").seen == model.seen[6:]
    with pytest.raises(RuntimeError, match="num_batches="):
        fit(Recorder(varying, 0, unwrapped), 1, max_epochs=5)


def test_validation_with_a_varying_count_is_whole_or_refused():
    class Validating(Recorder):
        def val_dataloader(self):
            return self.wrap(loader_of(varying()), self.trainer)

    model = fit(Validating(SAMPLERS["budget"]), 1, num_sanity_val_steps=2)
    assert model.validated[1] == model.validated[2] == model.validated[3]
    assert sorted(model.validated[1]) == list(range(SIZE))
    check_run(model.seen, SAMPLERS["budget"], 3)
    with pytest.raises(RuntimeError, match="num_batches="):
        fit(Validating(SAMPLERS["budget"], wrap=unwrapped), 1)


def test_a_bare_stateful_loader_resumes_mid_epoch(tmp_path):
    def stateful(loader, trainer):
        return StatefulDataLoader(
            loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn
        )

    build = SAMPLERS["budget"]
    unbroken = fit(Recorder(build, wrap=stateful), 1, callbacks=savers(tmp_path))
    assert (
        fit(Recorder(build, wrap=stateful), 1, tmp_path / "8-batch.ckpt").seen == unbroken.seen[8:]
    )


def bare_loaders_on_two_devices():
    build = SAMPLERS["budget"]

    def sharded():
        return DistributedBatchSampler(build())

    for each in (SAMPLERS["bucket"], build, sharded):
        with pytest.raises(TypeError, match="use_distributed_sampler=False"):
            fit(Recorder(each, wrap=unwrapped), 2)
    with pytest.warns(UserWarning, match="nothing shares these batches"):
        fit(Recorder(build, wrap=unwrapped), 2, use_distributed_sampler=False)
    check_run(
        fit(Recorder(sharded, wrap=unwrapped), 2, use_distributed_sampler=False).seen, build, 3
    )
    check_run(fit(Recorder(sharded), 2).seen, build, 3)


def test_the_example_and_the_page(tmp_path, monkeypatch):
    assert (
        "accuracy on 100 samples: 100%"
        in python(ROOT / "examples/with_lightning.py", "--devices", 2, ranks=2).stdout
    )
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/frameworks/lightning.md")


if __name__ == "__main__":
    start_workers_from_a_server(__file__)
    scenarios(Path(sys.argv[1]), 2)
    bare_loaders_on_two_devices()
    print("rank passed")
