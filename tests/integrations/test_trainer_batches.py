"""Which batches the Trainer trains on: epochs, streams, and resuming on any number of ranks."""

import json
import shutil
from functools import partial
from itertools import accumulate

import pytest
import torch
from transformers import Trainer, TrainerCallback
from transformers.utils import is_accelerate_available

from omniloader import (
    Buckets,
    Budget,
    DistributedBatchSampler,
    DynamicCollator,
    LengthBucketBatchSampler,
    Loader,
    ShuffledSampler,
    StreamLoader,
    TokenBudgetBatchSampler,
)
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.helpers import ROOT, at_epoch, chunks, flat
from tests.integrations.common import (
    DATASET,
    LENGTHS,
    SAMPLERS,
    SIZE,
    EpochDataset,
    check_run,
    from_all_ranks,
    loader_of,
    source_of,
    varying,
)
from tests.integrations.trainers import (
    Recorder,
    arguments,
    barrier,
    cases,
    on_processes,
    process,
    processes,
    recording,
    samples_of,
)

pytestmark = pytest.mark.filterwarnings("ignore")

ALL = list(range(SIZE))
SAVING = {"save_strategy": "steps", "save_steps": 1}
WORKERS = {"dataloader_num_workers": 1}


stream, mixed = partial(source_of, collate_fn=None), partial(source_of, endless=True)


def indexed(**options):
    return Loader(DATASET, Budget(30), "tokens", **options)


stepped = partial(indexed, step_size=7)


class Log(TrainerCallback):
    """Notes how many batches the model had seen at each step, and at each epoch's end."""

    def __init__(self):
        self.steps, self.ends, self.epochs = [], [], []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.steps.append(len(model.seen))
        self.epochs.append(state.epoch)

    def on_epoch_end(self, args, state, control, model, **kwargs):
        self.ends.append(len(model.seen))


def run(folder, batches, checkpoint=None, callbacks=(), replan=False, **options):
    """Train on a sampler, a policy or a loader, and return the trainer with its `Log`."""
    log, is_stream = Log(), isinstance(batches, Loader | StreamLoader)
    data = (None, batches) if is_stream else (batches, DATASET)
    trainer = recording(folder, *data, callbacks=[log, *callbacks], **options)
    trainer.train(checkpoint and str(checkpoint), replan=replan)
    barrier()
    return trainer, log


def check_resumes(folder, build, steps=None, **options):
    """Resume in the first two epochs and around their ends, and compare with an unbroken run."""
    whole, log = run(folder, build(), **SAVING, **options)
    end = log.steps.index(log.ends[0]) + 1
    for step in steps or (1, end, end + 1):
        resumed, later = run(folder, build(), folder / f"checkpoint-{step}", **options)
        assert resumed.model.seen == whole.model.seen[log.steps[step - 1] :]
        assert resumed.model.draws == whole.model.draws[log.steps[step - 1] :]
        assert later.epochs == log.epochs[step:]
        assert resumed.state.global_step == whole.state.global_step
    return whole, log


def samplers_train_and_resume(folder):
    for name, options in (("bucket", {}), ("budget", WORKERS)):
        trainer, _ = check_resumes(folder / name, SAMPLERS[name], num_train_epochs=2, **options)
        check_run(trainer.model.seen, SAMPLERS[name], 2)


def loaders_and_policies_train_and_resume(folder):
    policy = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    setups = [(indexed, {}), (stepped, {}), (partial(Budget, 30), policy)]
    for number, (build, options) in enumerate(setups):
        trainer, log = check_resumes(folder / str(number), build, num_train_epochs=2, **options)
        first, second = trainer.model.seen[: log.ends[0]], trainer.model.seen[log.ends[0] :]
        assert {*samples_of(first)} == {*samples_of(second)} == {*ALL}  # stand-ins repeat some
        assert first != second
        assert (trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]) == (2, 0)
    assert trainer.state.global_step == 2 * -(-SIZE // (4 * processes()))


def a_varying_count_needs_no_num_batches(folder):
    for accumulation in (1, 4):
        options = {"gradient_accumulation_steps": accumulation, "num_train_epochs": 3}
        trainer, log = check_resumes(folder / str(accumulation), varying, **options)
        counts = check_run(trainer.model.seen, varying, 3)
        assert len(set(counts)) > 1
        assert log.ends == list(accumulate(counts))
        steps = [len(step) for n in counts for step in chunks(range(n), accumulation)]
        assert log.steps == list(accumulate(steps))
        assert trainer.state.max_steps == len(steps)
        assert (trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]) == (3, 0)


def every_epoch_is_evaluated_and_saved(folder):
    sampler = varying()  # evaluation shares its stream, and must not disturb training
    trainer = BatchSamplerTrainer(
        Recorder(),
        arguments(folder, num_train_epochs=4, eval_strategy="epoch", save_strategy="epoch"),
        DynamicCollator(masks=False),
        DATASET,
        {"held_out": DATASET},
        train_batch_sampler=sampler,
        eval_batch_sampler=lambda dataset: sampler,
    )
    trainer.train()
    barrier()
    counts = check_run(trainer.model.seen, varying, 4)
    logs = [(log["epoch"], log["eval_held_out_loss"]) for log in trainer.state.log_history[:-1]]
    assert logs == [(epoch, pytest.approx((SIZE - 1) / 2)) for epoch in (1, 2, 3, 4)]
    later, _ = run(folder, varying(), folder / f"checkpoint-{counts[0]}", num_train_epochs=4)
    assert later.model.seen == trainer.model.seen[counts[0] :]


def streams_train_and_resume(folder):
    for accumulation, options in ((1, {}), (3, WORKERS)):
        options = options | {"gradient_accumulation_steps": accumulation}
        steps = 36 // accumulation // processes()
        trainer, log = check_resumes(folder / str(accumulation), stream, max_steps=steps, **options)
        first, second = (trainer.model.seen[a:b] for a, b in ((0, log.ends[0]), log.ends[:2]))
        assert samples_of(first) == samples_of(second) == ALL
        assert first != second
    check_resumes(folder / "mix", mixed, steps=(1, 9), max_steps=14)


class Look(TrainerCallback):
    def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
        assert len(next(iter(train_dataloader))["labels"])

    on_epoch_begin = on_step_end = on_train_begin


def looks_move_nothing(folder):
    for build in (varying, stream, stepped):
        plain, log = run(folder, build(), max_steps=11)
        looking = {"callbacks": [Look()] if process() == 0 else [], "max_steps": 11}
        assert run(folder, build(), **looking, **SAVING)[0].model.seen == plain.model.seen
        resumed, _ = run(folder, build(), folder / "checkpoint-2", **looking)
        assert resumed.model.seen == plain.model.seen[log.steps[1] :]


def another_sampler_is_refused_or_replanned(folder):
    def smaller():
        return TokenBudgetBatchSampler(ShuffledSampler(SIZE), LENGTHS, 25)

    first, _ = run(folder, SAMPLERS["budget"](), num_train_epochs=1, **SAVING)
    checkpoint = folder / "checkpoint-1"
    with pytest.raises(ValueError, match=r"max_tokens was 72.*replan=True"):
        run(folder, smaller(), checkpoint)
    with pytest.raises(ValueError, match="cannot resume from"):
        run(folder, stream(), checkpoint, max_steps=5)
    later, _ = run(folder, smaller(), checkpoint, replan=True, num_train_epochs=1)
    assert samples_of(first.model.seen[:1] + later.model.seen) == ALL
    assert max(len(batch) * LENGTHS[batch].max() for batch in later.model.seen) <= 25
    again, _ = run(folder, smaller(), checkpoint, ignore_data_skip=True, num_train_epochs=1)
    assert samples_of(again.model.seen) == ALL


def released_checkpoints_finish_their_epoch(folder):
    """The fixture has what omniloader 0.1 saved, and the batches that it went on to train on."""
    run(folder, varying(), max_steps=1, **SAVING)
    for saved in json.loads((ROOT / "tests/fixtures/released_trainer.json").read_text()):
        checkpoint, size = folder / f"on-{len(saved['rest'])}", len(saved["rest"])
        if process() == 0:
            shutil.copytree(folder / "checkpoint-1", checkpoint)
            (checkpoint / "omniloader.json").unlink()
            (checkpoint / "trainer_state.json").write_text(json.dumps(saved["trainer_state"]))
            generators = sorted(checkpoint.glob("rng_state*"))
            content = generators[0].read_bytes()
            for file in generators:
                file.unlink()
            for name in saved["generator_files"]:
                (checkpoint / name).write_bytes(content)
        barrier()
        options = {"gradient_accumulation_steps": 2, "num_train_epochs": 2}
        trainer, _ = run(folder, released_sampler(), checkpoint, **options)
        assert samples_of(trainer.model.seen) == sorted(flat(flat(saved["rest"])))
        if size == processes():
            assert trainer.model.seen == saved["rest"][process()]
        if size == processes() == 2:  # where today's planner forms other steps
            today = at_epoch(DistributedBatchSampler(released_sampler()), 1)
            assert today[-len(trainer.model.seen) :] != trainer.model.seen
        with pytest.raises(ValueError, match="one of them differs"):
            run(folder, SAMPLERS["bucket"](), checkpoint, **options)


def released_places_load(folder):
    """The fixtures have what two releases saved, and the batches that they went on to train on."""
    run(folder, varying(), max_steps=1, **SAVING)
    checkpoint = folder / "checkpoint-1"
    builds = {
        "sampler": varying,
        "stream": stream,
        "mix": mixed,
        "loader": indexed,
        "steps": stepped,
    }
    files = (
        f"tests/fixtures/released_{name}.json" for name in ("trainer_places", "loader_trainer")
    )
    for saved in flat(json.loads((ROOT / file).read_text()) for file in files):
        if process() == 0:
            (checkpoint / "omniloader.json").write_text(json.dumps(saved["file"]))
            state = {name: saved[name] for name in ("epoch", "global_step")}
            state["train_batch_size"] = 8
            (checkpoint / "trainer_state.json").write_text(json.dumps(state))
        barrier()
        options = {"gradient_accumulation_steps": 1 + (saved["data"] != "steps"), "max_steps": 20}
        trainer, log = run(folder, builds[saved["data"]](), checkpoint, **options)
        if saved["data"] == "mix":  # it has no end, but must not go back to its start
            again, _ = run(folder, mixed(), **options)
            assert trainer.model.seen[:6] != again.model.seen[:6]
            assert trainer.state.global_step == 20
            continue
        seen = trainer.model.seen[: log.ends[0]]
        rest = sorted(flat(flat(saved["rest"])))
        if saved["data"] == "steps":  # stand-ins repeat some
            assert {*samples_of(seen)} == {*rest}
        else:
            assert samples_of(seen) == rest
        if saved["data"] in ("sampler", "loader") and len(saved["rest"]) == processes():
            assert seen == saved["rest"][process()]


def released_sampler():
    return TokenBudgetBatchSampler(ShuffledSampler(SIZE), LENGTHS, 40)


ON_ANY_RANKS = [
    samplers_train_and_resume,
    loaders_and_policies_train_and_resume,
    a_varying_count_needs_no_num_batches,
    every_epoch_is_evaluated_and_saved,
    streams_train_and_resume,
    looks_move_nothing,
    another_sampler_is_refused_or_replanned,
    released_checkpoints_finish_their_epoch,
    released_places_load,
]


def take_turn(folder, turn):
    """Go on from the last turn's checkpoint for two steps. The third turn ends the epoch."""
    for name, build in (("sampler", varying), ("stream", stream), ("loader", indexed)):
        own = folder / name
        checkpoint = own / f"checkpoint-{2 * turn}" if turn else None
        steps = 2 * turn + 2 if turn < 2 else 45
        trainer, log = run(own, build(), checkpoint, max_steps=steps, **SAVING)
        seen = samples_of(trainer.model.seen[: log.ends[0]])
        if turn == 2:
            earlier = [json.loads((own / f"turn-{i}").read_text()) for i in range(2)]
            assert sorted(flat([*earlier, seen])) == ALL
            assert samples_of(trainer.model.seen[slice(*log.ends[:2])]) == ALL
        elif process() == 0:
            (own / f"turn-{turn}").write_text(json.dumps(seen))


# After so many steps on one process, these have one sample left.
ALMOST_DONE = {
    13: lambda: LengthBucketBatchSampler(range(SIZE), LENGTHS, 2, shuffle=False),
    26: lambda: stream().replace(policy=Buckets(1)),
}


def one_sample_is_left_for_two_ranks(folder):
    for steps, build in ALMOST_DONE.items():
        trainer, log = run(folder, build(), folder / f"checkpoint-{steps}", max_steps=steps + 3)
        assert len({*samples_of(trainer.model.seen[: log.ends[0]])}) == 1
        assert [int(epoch) for epoch in log.epochs[1:]] == [1, 1]


def uneven_ranks_are_refused(folder):
    batches = LengthBucketBatchSampler(range(SIZE), LENGTHS, 9)
    for uneven in (DistributedBatchSampler(batches, tail="uneven"), stream(tail="uneven")):
        with pytest.raises(ValueError, match="tail='uneven' would hang"):
            run(folder, uneven, max_steps=3)


def the_users_own_sharding_is_kept(folder):
    def build():
        return DistributedBatchSampler(varying(), grid_size=4)

    seen = check_resumes(folder, build, gradient_accumulation_steps=2)[0].model.seen
    assert seen == flat(at_epoch(build(), epoch) for epoch in range(3))
    assert len(set(from_all_ranks(len(seen)))) == 1


def bare_trainer(folder, batch_sampler, **options):
    class Bare(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader_of(batch_sampler))

    options |= SAVING | {"accelerator_config": {"even_batches": False}}
    return Bare(Recorder(), arguments(folder, **options), train_dataset=DATASET)


def bare_loaders_are_refused(folder):
    with pytest.raises(RuntimeError, match="shard them twice"):
        bare_trainer(folder, DistributedBatchSampler(SAMPLERS["budget"]())).train()
    bare_trainer(folder, varying(num_batches=20)).train()
    barrier()
    # Before 1.15, Accelerate's skip_first_batches forgets the epoch and asks for epoch 0.
    epoch = 1 if is_accelerate_available("1.15.0") else 0
    with pytest.raises(RuntimeError, match=f"resuming epoch {epoch}"):
        bare_trainer(folder, varying(num_batches=20)).train(str(folder / "checkpoint-11"))


ON_TWO = [uneven_ranks_are_refused, the_users_own_sharding_is_kept, bare_loaders_are_refused]


@pytest.mark.parametrize(("check", "size"), cases(ON_ANY_RANKS, 1, 2) + cases(ON_TWO, 2))
def test_on_processes(check, size, tmp_path):
    on_processes(size, check, tmp_path)


def test_a_run_moves_between_one_process_and_two(tmp_path):
    for turn, size in enumerate((1, 2, 1)):
        on_processes(size, take_turn, tmp_path, turn)


def test_one_sample_is_left_for_two_ranks(tmp_path):
    for steps, build in ALMOST_DONE.items():
        run(tmp_path, build(), max_steps=steps, save_strategy="steps")
    on_processes(2, one_sample_is_left_for_two_ranks, tmp_path)


def test_a_bare_loader_with_a_varying_count_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="num_batches="):
        bare_trainer(tmp_path, varying(), num_train_epochs=5).train()


def test_a_bare_loader_is_refused_as_a_dataset(tmp_path):
    for loader in (indexed(), stream()):
        trainer = Trainer(Recorder(), arguments(tmp_path, max_steps=2), train_dataset=loader)
        with pytest.raises(TypeError, match=r"makes its own batches|has no len"):
            trainer.train()


def test_a_bare_loader_is_refused_as_a_dataloader(tmp_path):
    trainer = Trainer(Recorder(), arguments(tmp_path), train_dataset=DATASET)
    loader = indexed(collate_fn=DynamicCollator(masks=False))
    trainer.get_train_dataloader = trainer.get_test_dataloader = lambda *_: loader
    for start in (trainer.train, partial(trainer.predict, DATASET)):
        with pytest.raises(RuntimeError, match="BatchSamplerTrainer"):
            start()


def test_a_callback_reads_the_counts(tmp_path):
    class Counts(TrainerCallback):
        def on_epoch_end(self, args, state, control, train_dataloader, **kwargs):
            counts.append(train_dataloader.loader.counts[0]["samples"])

    for build in (stream, stepped):
        counts = []
        run(tmp_path, build(), callbacks=[Counts()], max_steps=20)
        assert counts[0] == SIZE


def test_a_fraction_of_an_epoch(tmp_path):
    first, second = (len(at_epoch(varying(), epoch)) for epoch in range(2))
    trainer, _ = check_resumes(tmp_path, varying, num_train_epochs=1.5)
    assert trainer.state.global_step == first + -(-second // 2)


def test_only_the_first_of_very_many_epochs_are_counted_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr("omniloader.integrations._trainer.schedule._COUNTED_EPOCHS", 2)
    trainer, _ = run(tmp_path, varying(), num_train_epochs=8)
    assert trainer.state.max_steps == sum(check_run(trainer.model.seen, varying, 8))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_dataset_is_told_the_epoch(tmp_path, workers):
    options = {"dataloader_num_workers": workers, "dataloader_persistent_workers": bool(workers)}
    trainer = recording(tmp_path, SAMPLERS["bucket"](), EpochDataset(), **SAVING, **options)
    trainer.train()
    assert flat(trainer.model.seen) == [0] * SIZE + [1] * SIZE + [2] * SIZE
    resumed = recording(tmp_path, SAMPLERS["bucket"](), EpochDataset(), **options)
    resumed.train(str(tmp_path / "checkpoint-7"))
    assert resumed.model.seen == trainer.model.seen[7:]


def test_running_out_of_memory_is_not_retried(tmp_path):
    trainer = recording(tmp_path, varying(), auto_find_batch_size=True)
    calls = []

    def run_out(*args):
        calls.append(args)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer.model.register_forward_pre_hook(run_out)
    with pytest.warns(UserWarning, match="replan=True"), pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert (len(calls), trainer.args.auto_find_batch_size) == (1, True)


def test_the_latest_checkpoint_and_a_second_run(tmp_path):
    trainer = recording(tmp_path, lambda dataset: varying(), max_steps=3, **SAVING)
    trainer.train()
    trainer.args.max_steps = 5
    trainer.train(resume_from_checkpoint=True)
    trainer.train()
    planned = at_epoch(DistributedBatchSampler(varying()), 0)
    assert trainer.model.seen == planned[:5] * 2


def test_a_subclass_that_replaces_the_loader_is_refused(tmp_path):
    trainer = recording(tmp_path, varying())
    own = trainer.get_train_dataloader
    trainer.get_train_dataloader = lambda: list(own())
    with pytest.raises(TypeError, match="change the collator"):
        trainer.train()


def test_evaluating_within_an_epoch_on_the_training_sampler(tmp_path):
    def evaluating(**options):
        sampler = DistributedBatchSampler(varying())
        trainer = recording(tmp_path, sampler, num_train_epochs=2, **options)
        trainer.eval_dataset, trainer.eval_batch_sampler = DATASET, lambda dataset: sampler
        trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 4
        trainer.args.eval_on_start = True
        return trainer

    whole, resumed = evaluating(**SAVING), evaluating()
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-24"))
    assert check_run(whole.model.seen, varying, 2)[0] < 24 < len(whole.model.seen)
    assert resumed.model.seen == whole.model.seen[24:]


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="5 lengths, but the dataset has 27"):
        recording(tmp_path, LengthBucketBatchSampler(range(5), LENGTHS[:5], 4)).train()
    with pytest.raises(TypeError, match="must be one of omniloader's"):
        recording(tmp_path, lambda dataset: [[0, 1]]).train()
    with pytest.raises(ValueError, match="leave train_batch_sampler out"):
        recording(tmp_path, varying(), stream(), max_steps=1).train()
    with pytest.raises(ValueError, match="leave gradient_accumulation_steps at 1"):
        run(tmp_path, stepped(), gradient_accumulation_steps=2)
    with pytest.raises(TypeError, match="pass it as train_dataset"):
        recording(tmp_path, indexed()).train()
    with pytest.raises(ValueError, match="needs resume_from_checkpoint"):
        recording(tmp_path, varying()).train(replan=True)
    with pytest.raises(ValueError, match="max_steps"):
        recording(tmp_path, lambda dataset: stream()).train()
