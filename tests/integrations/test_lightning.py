import json
import os
import pickle
import signal
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from omniloader import (
    DistributedBatchSampler,
    OmniSampler,
    ProportionalStrategy,
    ShuffledSampler,
    TokenBudgetBatchSampler,
)
from omniloader.integrations.lightning import LightningLoader
from tests.helpers import ROOT, at_epoch, flat
from tests.integrations import loops
from tests.integrations.common import (
    DATASET,
    LENGTHS,
    LOADERS,
    SAMPLERS,
    SIZE,
    EpochDataset,
    check_complete,
    check_continues,
    check_run,
    check_whole,
    epoch_loader,
    from_all_ranks,
    indexed,
    loader_of,
    save_steps,
    source_of,
    step_of_epoch_1,
    varying,
)
from tests.integrations.loops import labels

pytestmark = pytest.mark.filterwarnings("ignore")


def short(max_tokens=70, seed=0):
    """A sampler with 7, 9 and 8 batches in its first epochs. With seed 2, it has 9 and then 8."""
    return TokenBudgetBatchSampler(ShuffledSampler(SIZE, seed), LENGTHS, max_tokens, pool_size=9)


def budgeted(workers=0):
    return loader_of(SAMPLERS["budget"](), workers)


KINDS = {"sampler": lambda: loader_of(short()), "stream": source_of}
both_kinds = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


class Step(NamedTuple):
    epoch: int
    batch: list[int]
    batch_idx: int
    global_step: int
    rate: float


class Recorder(lightning.LightningModule):
    def __init__(self, make, wrap=LightningLoader, estimates=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.make, self.wrap, self.estimates = make, wrap, estimates
        self.steps, self.validated, self.validated_at = [], [], []

    @property
    def seen(self):
        return [step[:2] for step in self.steps]

    @property
    def batches(self):
        return [step.batch for step in self.steps]

    def train_dataloader(self):
        return self.wrap(self.make(), self.trainer)

    val_dataloader = train_dataloader

    def training_step(self, batch, batch_idx):
        rate, labels = self.optimizers().param_groups[0]["lr"], batch["labels"].tolist()
        self.steps.append(Step(self.current_epoch, labels, batch_idx, self.global_step, rate))
        return self.weight * batch["tokens"].sum()

    def on_validation_start(self):
        self.validated.append([])
        self.validated_at.append(len(self.steps))

    def validation_step(self, batch):
        self.validated[-1].append(batch["labels"].tolist())

    def predict_step(self, batch):
        return batch["labels"].tolist()

    def test_step(self, batch):
        self.validation_step(batch)

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Saver(lightning.Callback):
    """Saves at each hook, in a file named for the number of batches trained on."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, trainer, model, hook):
        if trainer.current_epoch < 2:
            trainer.save_checkpoint(self.folder / f"{len(model.steps)}-{hook}")

    def on_train_epoch_start(self, trainer, model):
        self.save(trainer, model, "start")

    def on_train_batch_end(self, trainer, model, *_):
        self.save(trainer, model, "batch")

    def on_validation_end(self, trainer, model):
        self.save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch")


def unwrapped(loader, trainer):
    return loader


def trainer_of(devices=1, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 3, "num_sanity_val_steps": 0, "enable_checkpointing": False}
    return lightning.Trainer(accelerator="cpu", devices=devices, **quiet | defaults | options)


def fit(model, devices=1, load=None, save=None, **options):
    trainer_of(devices, callbacks=save and [Saver(save)], **options).fit(model, ckpt_path=load)
    if save:
        save_steps(model.seen, save / "steps.json")
    return model


def check_resumes(folder, make, devices=1, estimates=False, **options):
    """From around an epoch's end, batches, counters, rates and validations must all go on."""
    unbroken = fit(Recorder(make, estimates=estimates), devices, save=folder, **options)
    one = sum(step.epoch == 0 for step in unbroken.steps)
    names = ["2-batch", f"{one}-batch", f"{one}-epoch", f"{one}-start", f"{one + 2}-batch"]
    for name in (*names, f"{unbroken.validated_at[0]}-validation"):
        resumed = fit(Recorder(make, estimates=estimates), devices, folder / name, **options)
        count = int(name.split("-")[0])
        assert resumed.steps == unbroken.steps[count:], name
        assert resumed.validated_at == [at - count for at in unbroken.validated_at if at > count]
    return unbroken


def mix():
    return source_of(endless=True)


def scenarios(folder, devices):
    for name in ("varying", "loader", "stream"):
        model = check_resumes(folder / name, LOADERS[name], devices, estimates=True)
        check_whole(model.seen, 3)
        assert model.validated == model.validated[:1] * 3
        assert sorted(flat(flat(from_all_ranks(model.validated[0])))) == list(range(SIZE))
        if name == "varying":
            assert len(set(check_run(model.batches, varying, 3))) > 1
        one_loader_for_everything(LOADERS[name], devices, model.seen)
    fit(Recorder(LOADERS["grid"]), devices, save=folder / "grid", limit_val_batches=0)

    model = check_resumes(folder / "mix", mix, devices, limit_train_batches=5, limit_val_batches=2)
    assert model.batches == labels(batch for _, batch in zip(range(15), mix(), strict=False))


def one_loader_for_everything(make, devices, seen):
    model = Recorder(make)
    trainer = trainer_of(devices, val_check_interval=4, num_sanity_val_steps=1)
    loader = LightningLoader(make(), trainer)
    model.train_dataloader = model.val_dataloader = lambda: loader
    trainer.fit(model)
    assert model.seen == seen
    model.on_validation_start()
    trainer.test(model, loader, verbose=False)
    outputs = trainer.predict(model, loader)
    for batches in (*model.validated[1:], outputs):
        assert sorted(flat(flat(from_all_ranks(batches)))) == list(range(SIZE))
    if make is not source_of:
        assert loader.restore_order(outputs) == list(range(SIZE))
        with pytest.raises(ValueError, match="an item for each"):
            loader.restore_order(flat(outputs))
    if loader.batch_sampler:
        assert loader.batch_sampler.restore_order(outputs) == list(range(SIZE))


def check_other_ranks(folder, devices):
    for name, make in LOADERS.items():
        record = folder / name / "steps.json"
        for count in (2, step_of_epoch_1(record)):
            model = fit(
                Recorder(make, estimates=count == 2), devices, record.with_name(f"{count}-batch")
            )
            check_continues(record, count, model.seen, 3)
            ends = Counter(step.epoch for step in model.steps).values()
            assert model.validated_at == list(accumulate(ends))


def on_two(folder):
    scenarios(folder / "two", 2)
    check_other_ranks(folder / "one", 2)
    check_released(folder / "released", 2)


def test_one_process_then_two_then_one(tmp_path):
    scenarios(tmp_path / "one", 1)
    loops.launch(2, on_two, tmp_path)
    check_other_ranks(tmp_path / "two", 1)


@both_kinds
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_steps": 1000},
        {"accumulate_grad_batches": 2},
        {"val_check_interval": 2},
        {"reload_dataloaders_every_n_epochs": 1},
        {"limit_train_batches": 4},
        {"overfit_batches": 3},
    ],
    ids=str,
)
def test_a_resumed_run_is_the_unbroken_run(tmp_path, make, options):
    check_resumes(tmp_path, make, **options)


@both_kinds
@pytest.mark.parametrize("reload", [0, 1])
def test_an_epoch_that_max_steps_stopped_is_finished(tmp_path, make, reload):
    options = {"reload_dataloaders_every_n_epochs": reload, "limit_val_batches": 0}
    saver = ModelCheckpoint(tmp_path, "stopped")
    trainer = trainer_of(max_steps=3, callbacks=[saver], enable_checkpointing=True, **options)
    trainer.fit(Recorder(make))
    for more in ({}, {"max_steps": 1000}):
        resumed = fit(Recorder(make), 1, saver.best_model_path, **options | more)
        assert resumed.steps == fit(Recorder(make)).steps[3:]
    with pytest.warns(UserWarning, match="rest of the stopped epoch is left out"):
        other = fit(Recorder(budgeted), 1, saver.best_model_path, **options)
    assert other.seen == fit(Recorder(budgeted)).seen[6:]


@both_kinds
@pytest.mark.parametrize("estimates", [False, True])
def test_the_last_epoch_is_finished_after_max_time(tmp_path, make, estimates):
    class Slow(Recorder):
        def on_before_backward(self, loss):
            if len(self.steps) == 3:
                self.trainer.callbacks[0]._offset = 60  # the Timer's

    def job(model, checkpoint, minutes):
        saver = ModelCheckpoint(tmp_path / str(minutes), "last")
        options = {"max_epochs": 1, "limit_val_batches": 0, "enable_checkpointing": True}
        trainer = trainer_of(max_time={"minutes": minutes}, callbacks=[saver], **options)
        trainer.fit(model, ckpt_path=checkpoint)
        return model.steps, saver.best_model_path

    first, stopped = job(Slow(make, estimates=estimates), None, 1)
    second, finished = job(Recorder(make, estimates=estimates), stopped, 2)
    assert len(first) == 3
    assert first + second == fit(Recorder(make), max_epochs=1).steps
    assert not job(Recorder(make, estimates=estimates), finished, 3)[0]


@both_kinds
def test_a_batch_in_flight_at_a_crash_is_served_again(tmp_path, make):
    class Failing(Recorder):
        def on_before_backward(self, loss):
            if len(self.steps) == 3:
                raise OSError("the disk is full")

    trainer = trainer_of()
    with pytest.raises(OSError, match="disk"):
        trainer.fit(Failing(make))
    trainer.save_checkpoint(tmp_path / "crash")
    assert fit(Recorder(make), 1, tmp_path / "crash").steps == fit(Recorder(make)).steps[2:]


def with_loop_state(fit_loop, path, devices=1):
    """Return a checkpoint that has this state of Lightning's loop, and of its loaders."""
    path = path.with_name(f"{path.name}-{os.getpid()}")
    trainer = trainer_of(devices, max_steps=1, limit_val_batches=0)
    trainer.fit(Recorder(budgeted))
    checkpoint = trainer._checkpoint_connector.dump_checkpoint()
    torch.save(checkpoint | {"loops": checkpoint["loops"] | {"fit_loop": fit_loop}}, path)
    return path


def check_released(path, devices):
    for name, saved in loops.RELEASED:
        make = loops.MADE_WITH.get(name, mix)
        checkpoint = with_loop_state(saved["fit_loop"], path, devices)
        options = {"limit_val_batches": 0, "limit_train_batches": 12 if make is mix else None}
        model = fit(Recorder(make), devices, checkpoint, **options)
        after = flat(from_all_ranks(model.seen))
        if make is mix:
            served = flat(batch for _, batch in saved["seen"] + after)
            counted = from_all_ranks(model.trainer.train_dataloader.counts[0]["samples"])
            assert {*served} == {*range(SIZE)}
            assert sum(counted) == len(served)
        else:
            check_complete(saved["seen"] + after, 3)


def test_released_checkpoints_resume(tmp_path):
    check_released(tmp_path / "second", 1)
    first = json.loads((ROOT / "tests/fixtures/released_frameworks.json").read_text())["lightning"]
    checkpoint = with_loop_state(first["fit_loop"], tmp_path / "first")
    assert fit(Recorder(budgeted), 1, checkpoint, max_epochs=2).batches == first["rest"]


def states_at_every_moment(make, load=None):
    """Return each state that a signal handler could save in two epochs, and the run's batches."""
    model, states = Recorder(make, estimates=True), {}
    trainer = trainer_of(max_epochs=2, limit_val_batches=1, num_sanity_val_steps=1)

    def save(frame, *_):
        name = frame.f_code.co_filename
        if trainer.fit_loop._data_fetcher and ("integrations" in name or "progress" in name):
            state = trainer.fit_loop.state_dict()
            counts = state["epoch_loop.batch_progress"], state["epoch_progress"]
            states.setdefault(repr((counts, state["state_dict"])), state)

    model.on_fit_start = lambda: sys.setprofile(save)
    try:
        trainer.fit(model, ckpt_path=load)
    finally:
        sys.setprofile(None)
    return list(states.values()), model.seen


@both_kinds
def test_a_run_resumes_from_wherever_a_signal_finds_it(tmp_path, make):
    states, seen = states_at_every_moment(make)
    checkpoint = torch.load(with_loop_state(None, tmp_path / "any"))
    for state in states:
        checkpoint["loops"]["fit_loop"] = state
        torch.save(checkpoint, tmp_path / "now")
        resumed = fit(Recorder(make), 1, tmp_path / "now", max_epochs=2, limit_val_batches=1)
        trained = state["epoch_loop.batch_progress"]["total"]["processed"]
        assert resumed.seen == seen[trained:], state


class Requeued(Recorder):
    """Only rank 0 has handled the signal so far, and it then dies in Lightning's last barrier."""

    def on_before_backward(self, loss):
        if len(self.steps) == 3 and self.global_rank == 0:
            with pytest.MonkeyPatch.context() as patch, suppress(InterruptedError):
                patch.setattr(self.trainer.strategy, "barrier", self.die)
                handler = self.trainer._signal_connector._slurm_sigusr_handler_fn
                signal.signal(signal.SIGUSR1, handler)
                signal.raise_signal(signal.SIGUSR1)

    def die(self, name):
        raise InterruptedError


def requeue(folder):
    for name, make in KINDS.items():
        options = {"default_root_dir": folder / name, "limit_val_batches": 0}
        seen = fit(Requeued(make), 2, **options).seen
        assert fit(Recorder(make), 2, "hpc", **options).seen == seen[2:]


def test_slurms_requeue_saves_without_the_other_ranks(tmp_path):
    loops.launch(2, requeue, tmp_path)


def train_with_a_gap(devices):
    model = fit(Recorder(loops.with_a_gap), devices, max_epochs=2)
    assert len(model.validated) == 2
    assert {*flat(flat(from_all_ranks(model.batches)))} == {*range(SIZE - 1)}
    return len(model.steps), model.weight.item()


def test_an_unreadable_batch_neither_hangs_ranks_nor_loses_validation():
    train_with_a_gap(1)
    first, second = loops.launch(2, train_with_a_gap, 2)
    assert first == second


class Stepping(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.automatic_optimization, self.syncs = loops.bigrams(), False, []

    def train_dataloader(self):
        return LightningLoader(loops.stepping(), self.trainer).steps(mean_over="next_tokens")

    def on_train_start(self):
        self.syncs = loops.count_syncs(self.trainer.model)

    def training_step(self, step):
        for batch, weight in step:
            self.manual_backward(loops.loss_of(self.model, batch) * weight)
        self.optimizers().step()
        self.optimizers().zero_grad()
        self.log("targets", step.targets, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def train_in_steps(devices, folder):
    first, model = trainer_of(devices, max_steps=2), Stepping()
    first.fit(Stepping())
    first.save_checkpoint(folder / "stopped")
    trainer_of(devices, max_epochs=2).fit(model, ckpt_path=folder / "stopped")
    loops.check_weights(model.model.weight)
    return len(model.syncs)


def test_steps_give_the_weights_of_random_batches(tmp_path):
    train_in_steps(1, tmp_path)
    assert loops.launch(3, train_in_steps, 3, tmp_path) == [4] * 3


def test_steps_of_a_grid_are_counted_as_steps(tmp_path):
    class Whole(Recorder):
        def training_step(self, step, batch_idx):
            batches = [batch for batch, _ in step]
            both = {key: torch.cat([each[key].flatten() for each in batches]) for key in batches[0]}
            return super().training_step(both, batch_idx)

        def validation_step(self, step):
            assert len(step) == 2

    def wrap(loader, trainer):
        return LightningLoader(loader, trainer).steps(mean_over="samples")

    make = partial(indexed, grid_size=2)
    model = fit(Whole(make, wrap), save=tmp_path)
    check_whole(model.seen, 3)
    assert len(model.validated) == 3
    assert fit(Whole(make, wrap), 1, tmp_path / "2-batch").steps == model.steps[2:]


def test_a_stream_may_grow(tmp_path):
    before = fit(Recorder(partial(loops.growing, 1)), save=tmp_path).seen[:2]
    wrap = partial(LightningLoader, data_changed=True)
    after = fit(Recorder(partial(loops.growing, 2), wrap), 1, tmp_path / "2-batch").seen
    check_complete(before + after, 3)


def test_another_budget_needs_replan(tmp_path):
    def larger():
        return loader_of(short(100))

    before = fit(Recorder(KINDS["sampler"]), save=tmp_path).seen[:2]
    with pytest.raises(ValueError, match="replan=True"):
        fit(Recorder(larger), 1, tmp_path / "2-batch")
    after = fit(Recorder(larger, partial(LightningLoader, replan=True)), 1, tmp_path / "2-batch")
    check_complete(before + after.seen, 3)


def test_a_stream_counts_on_after_an_epoch_end_checkpoint(tmp_path):
    name = f"{fit(Recorder(source_of), save=tmp_path).validated_at[0]}-epoch"
    trainer = trainer_of(limit_val_batches=0)
    trainer.fit(Recorder(source_of), ckpt_path=tmp_path / name)
    assert trainer.train_dataloader.counts[0]["samples"] == 3 * SIZE


def test_a_batch_sampler_kept_from_the_hook_follows_a_resume(tmp_path):
    class Weighing(Recorder):
        def train_dataloader(self):
            loader = super().train_dataloader()
            self.sampler = loader.batch_sampler
            return loader

        def on_train_batch_start(self, *_):
            if not self.steps:
                self.totals = self.sampler.step_totals(LENGTHS).tolist()

    fit(Recorder(budgeted), save=tmp_path)
    model = fit(Weighing(budgeted), 1, tmp_path / "8-batch", max_epochs=2)
    assert model.totals == [LENGTHS[batch].sum() for batch in model.batches]


def test_a_schedule_has_enough_steps_and_validation_follows_each_epochs_count():
    class Cycling(Recorder):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
            steps = self.trainer.estimated_stepping_batches
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    model = fit(Cycling(KINDS["sampler"]), val_check_interval=0.5)
    assert check_run(model.batches, short, 3) == [7, 9, 8]
    assert model.validated_at == [3, 6, 7 + 4, 7 + 8, 16 + 4, 16 + 8]


@both_kinds
def test_overfit_batches_are_the_same_in_every_epoch(make):
    batches = fit(Recorder(make), overfit_batches=2).batches
    assert batches == fit(Recorder(make)).batches[:2] * 3


@both_kinds
def test_looks_and_the_sanity_check_change_nothing(tmp_path, make):
    class Looking(Recorder):
        def on_train_batch_start(self, *_):
            next(iter(self.trainer.train_dataloader))

        on_train_start = on_train_epoch_start = on_train_batch_start

    plain = fit(Recorder(make), save=tmp_path)
    looking = fit(Looking(make), num_sanity_val_steps=2)
    assert (looking.steps, looking.validated[1:]) == (plain.steps, plain.validated)
    assert fit(Looking(make), 1, tmp_path / "2-batch").steps == plain.steps[2:]


@pytest.mark.parametrize("make", [*KINDS.values(), mix])
def test_lr_find_uses_up_no_data(tmp_path, make):
    options = {"limit_train_batches": 3, "limit_val_batches": 0, "default_root_dir": tmp_path}
    model, trainer = Recorder(make), trainer_of(**options)
    loader = LightningLoader(make(), trainer)
    model.train_dataloader = lambda: loader
    Tuner(trainer).lr_find(model, num_training=4, update_attr=False, early_stop_threshold=None)
    model.steps.clear()
    trainer.fit(model)
    assert model.seen == fit(Recorder(make), **options).seen


@pytest.mark.parametrize("workers", [0, 1])
def test_the_dataset_is_told_the_epoch(tmp_path, workers):
    make = partial(epoch_loader, workers)
    model = fit(Recorder(make), save=tmp_path, limit_val_batches=0)
    assert {(epoch, *set(batch)) for epoch, batch in model.seen} == {(0, 0), (1, 1), (2, 2)}
    assert (
        fit(Recorder(make), 1, tmp_path / "7-batch", limit_val_batches=0).steps == model.steps[7:]
    )


def test_validation_on_the_same_dataset_leaves_training_in_its_epoch():
    model = fit(
        Recorder(partial(indexed, EpochDataset())), val_check_interval=2, limit_val_batches=1
    )
    assert {(epoch, *set(batch)) for epoch, batch in model.seen} == {(0, 0), (1, 1), (2, 2)}


def test_several_training_loaders_resume_together(tmp_path):
    class Pair(Recorder):
        def train_dataloader(self):
            return [self.wrap(each, self.trainer) for each in (budgeted(), self.make())]

        def training_step(self, batch, batch_idx):
            both = {key: torch.cat([each[key].flatten() for each in batch]) for key in batch[0]}
            return super().training_step(both, batch_idx)

    unbroken = fit(Pair(KINDS["sampler"]), save=tmp_path)
    assert list(Counter(step.epoch for step in unbroken.steps).values()) == [7, 9, 8]
    for count in (2, 6, 9, 14):
        resumed = fit(Pair(KINDS["sampler"]), 1, tmp_path / f"{count}-batch")
        assert resumed.steps == unbroken.steps[count:]


def test_a_loader_inside_an_iterable_of_the_users_is_whole_or_refused(tmp_path):
    class Outer:
        def __init__(self, loader, trainer):
            self.inner = LightningLoader(loader, trainer)
            self.state_dict, self.load_state_dict = (
                self.inner.state_dict,
                self.inner.load_state_dict,
            )

        def __len__(self):
            return len(self.inner)

        def __iter__(self):
            yield from self.inner

    model = fit(Recorder(budgeted, Outer), save=tmp_path)
    check_run(model.batches, SAMPLERS["budget"], 3)
    assert fit(Recorder(budgeted, Outer), 1, tmp_path / "8-batch").steps == model.steps[8:]
    resumed = fit(Recorder(budgeted, Outer), 1, tmp_path / "6-epoch", max_steps=1000)
    assert resumed.steps == model.steps[6:]
    with pytest.raises(RuntimeError, match="num_batches="):
        fit(Recorder(KINDS["sampler"], Outer))
    with pytest.raises(RuntimeError, match="no state for this loader"):
        fit(Recorder(budgeted, Outer, estimates=True), 1, tmp_path / "8-batch")
    (stopped := trainer_of(max_steps=3)).fit(Recorder(budgeted, Outer))
    stopped.save_checkpoint(tmp_path / "stopped")
    resumed = fit(Recorder(budgeted, Outer), 1, tmp_path / "stopped", max_steps=1000)
    assert resumed.seen == model.seen[3:]


@both_kinds
def test_a_loader_can_be_sent_to_a_spawned_process(make):
    sent = pickle.dumps(LightningLoader(make(), trainer_of()))
    assert b"Generator" not in sent  # torch cannot rebuild one in the new process
    assert sorted(flat(labels(pickle.loads(sent)))) == list(range(SIZE))


def test_a_loader_made_for_another_trainer_is_refused():
    with pytest.raises(RuntimeError, match="made for another Trainer"):
        fit(Recorder(budgeted, lambda loader, _: LightningLoader(loader, trainer_of())))


def test_what_would_lose_a_loaders_place_is_refused():
    for make in (source_of, indexed, indexed().with_indices, partial(indexed().steps, "samples")):
        with pytest.raises(RuntimeError, match="LightningLoader"):
            fit(Recorder(make, unwrapped), limit_val_batches=0)
    with pytest.raises(RuntimeError, match="LightningLoader"):
        trainer_of().predict(Recorder(None), indexed())
    assert sorted(flat(trainer_of().predict(Recorder(None), source_of()))) == list(range(SIZE))
    with pytest.raises(ValueError, match="would start a Mix again"):
        fit(Recorder(mix), reload_dataloaders_every_n_epochs=1)


@both_kinds
def test_the_pytorch_lightning_package_is_served_too(tmp_path, make):
    class Model(pytorch_lightning.LightningModule):
        def training_step(self, batch):
            seen.append((self.current_epoch, batch["labels"].tolist()))
            if len(seen) == 11:
                self.trainer.should_stop = True

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1)])

    seen = []
    for checkpoint in (None, tmp_path / "stopped"):
        trainer = pytorch_lightning.Trainer(max_epochs=3, devices=1, barebones=True)
        trainer.fit(Model(), LightningLoader(make(), trainer), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "stopped")
    assert seen == fit(Recorder(make)).seen


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bare_loader_works_on_one_device_or_is_refused(tmp_path, workers):
    make = partial(budgeted, workers)
    model = fit(Recorder(make, unwrapped), save=tmp_path, limit_val_batches=0)
    assert model.batches == flat(at_epoch(SAMPLERS["budget"](), epoch) for epoch in range(3))
    assert len(trainer_of().predict(model, loader_of(SAMPLERS["bucket"]()))) == 5
    with pytest.raises(RuntimeError, match="Lightning resumes at batch 2"):
        fit(Recorder(make, unwrapped), 1, tmp_path / "2-batch")
    with pytest.raises(RuntimeError, match="no state for this loader"):
        fit(Recorder(make), 1, tmp_path / "2-batch")
    assert fit(Recorder(budgeted, unwrapped), 1, tmp_path / "6-epoch").seen == model.seen[6:]
    wrapped = fit(Recorder(budgeted), 1, tmp_path / "6-epoch")
    assert wrapped.seen == fit(Recorder(budgeted)).seen[6:]
    with pytest.raises(RuntimeError, match="num_batches="):
        fit(Recorder(KINDS["sampler"], unwrapped), limit_val_batches=0)


def test_bare_validation_with_a_varying_count_is_refused():
    class Validating(Recorder):
        def val_dataloader(self):
            return loader_of(varying())

    with pytest.raises(RuntimeError, match="num_batches="):
        fit(Validating(budgeted))


def test_a_bare_stateful_loader_resumes_mid_epoch(tmp_path):
    def stateful(loader, trainer):
        return StatefulDataLoader(
            loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn
        )

    unbroken = fit(Recorder(budgeted, stateful), save=tmp_path)
    assert fit(Recorder(budgeted, stateful), 1, tmp_path / "8-batch").seen == unbroken.seen[8:]


def bare_loaders_on_two_devices():
    build = SAMPLERS["budget"]

    def sharded():
        return loader_of(DistributedBatchSampler(build()))

    for make in (lambda: loader_of(SAMPLERS["bucket"]()), budgeted, sharded):
        with pytest.raises(TypeError, match="use_distributed_sampler=False"):
            fit(Recorder(make, unwrapped), 2)
    with pytest.warns(UserWarning, match="nothing shares these batches"):
        fit(Recorder(budgeted, unwrapped), 2, use_distributed_sampler=False)
    check_run(fit(Recorder(sharded, unwrapped), 2, use_distributed_sampler=False).batches, build, 3)
    check_run(fit(Recorder(sharded), 2).batches, build, 3)

    def mixed(**ranks):
        sampler = OmniSampler(ProportionalStrategy([16, 8]), **ranks)
        return DataLoader(DATASET, 3, sampler=sampler, collate_fn=budgeted().collate_fn)

    with pytest.raises(RuntimeError, match="num_replicas=1"):
        fit(Recorder(mixed, unwrapped), 2)
    model = fit(Recorder(partial(mixed, num_replicas=1), unwrapped), 2, max_epochs=1)
    assert sorted(flat(flat(from_all_ranks(model.batches)))) == list(range(24))


def test_bare_loaders_on_two_devices_are_right_or_refused():
    loops.launch(2, bare_loaders_on_two_devices)
