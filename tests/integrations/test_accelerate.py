import json
from itertools import zip_longest

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.utils.data import DataLoader, DistributedSampler

from omniloader import (
    DistributedBatchSampler,
    LengthBucketBatchSampler,
    OmniSampler,
    ProportionalStrategy,
)
from omniloader.integrations.accelerate import AccelerateLoader
from tests.helpers import ROOT, flat
from tests.integrations import loops
from tests.integrations.common import (
    LENGTHS,
    LOADERS,
    SAMPLERS,
    SIZE,
    check_whole,
    from_all_ranks,
    indexed,
    loader_of,
    source_of,
)

pytestmark = pytest.mark.filterwarnings("ignore")


class Run:
    def __init__(self):
        self.accelerator = Accelerator(cpu=True)
        self.save, self.load = self.accelerator.save_state, self.accelerator.load_state

    def wrap(self, loader, **options):
        return self.accelerator.prepare(AccelerateLoader(loader, self.accelerator, **options))


def accumulation_ends_with_the_epoch():
    for make in LOADERS.values():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=100)
        model, synced = accelerator.prepare(torch.nn.Linear(1, 1)), []
        loader = AccelerateLoader(make(), accelerator)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["tokens"][..., None]).sum())
                synced.append(accelerator.sync_gradients)
        assert synced.index(True) == len(synced) - 1 > 0
        with pytest.raises(ValueError, match="leave it at 1"):
            loader.steps(mean_over="samples")


def on_two(folder):
    Accelerator(cpu=True)
    loops.check_all(Run, folder / "two")
    loops.check_other_ranks(Run, folder / "one")
    accumulation_ends_with_the_epoch()
    with pytest.raises(ValueError, match="the ranks differ in seed"):
        list(
            Run().wrap(
                loader_of(SAMPLERS["budget"]() if torch.distributed.get_rank() else other_seed())
            )
        )


def other_seed():
    sampler = SAMPLERS["budget"]()
    sampler.seed = 1
    return sampler


def test_one_process_then_two_then_one(tmp_path):
    loops.check_all(Run, tmp_path / "one")
    accumulation_ends_with_the_epoch()
    loops.launch(2, on_two, tmp_path)
    loops.check_other_ranks(Run, tmp_path / "two")


def test_looks_move_nothing():
    loops.check_looks(Run)


def write_entry(entry, path):
    Run().save(path)
    torch.save(entry, path / "custom_checkpoint_0.pkl")


def test_released_checkpoints_resume(tmp_path):
    loops.check_released(Run, write_entry, tmp_path)
    first = json.loads((ROOT / "tests/fixtures/released_frameworks.json").read_text())["accelerate"]
    write_entry(first["state"], tmp_path / "first")
    seen = loops.train(Run(), loader_of(SAMPLERS["budget"]()), load=tmp_path / "first")
    assert [batch for epoch, batch in seen if epoch == 1] == first["rest"]


def train_in_steps(accelerator):
    loader, model = AccelerateLoader(loops.stepping(), accelerator), loops.bigrams()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    syncs = loops.count_syncs(model)
    for _ in range(2):
        for step in loader.steps(mean_over="next_tokens", model=model):
            for batch, weight in step:
                accelerator.backward(loops.loss_of(model, batch) * weight)
            optimizer.step()
            optimizer.zero_grad()
    loops.check_weights(*model.parameters())
    return syncs


def two_loaders_step_side_by_side(accelerator):
    model = loops.bigrams()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    loaders = (AccelerateLoader(loops.stepping(seed=seed), accelerator) for seed in (0, 1))
    for steps in zip(*(each.steps("next_tokens", model) for each in loaders), strict=True):
        for pairs in zip_longest(*steps):
            for batch, weight in filter(None, pairs):
                accelerator.backward(loops.loss_of(model, batch) * weight)
        optimizer.step()
        optimizer.zero_grad()
    first, *others = from_all_ranks(model.module.weight.tolist())
    assert others == [first] * len(others)
    assert first != loops.bigrams().weight.tolist()


def syncs_in_steps():
    two_loaders_step_side_by_side(Accelerator(cpu=True))
    return len(train_in_steps(Accelerator(cpu=True)))


def test_steps_give_the_weights_of_random_batches():
    train_in_steps(Accelerator(cpu=True))
    assert loops.launch(3, syncs_in_steps) == [6] * 3


def test_a_restored_position_is_not_skipped_again():
    saver, sampler = SAMPLERS["budget"](), SAMPLERS["budget"]()
    next(iter(saver))
    sampler.load_state_dict(saver.state_dict())
    with pytest.raises(RuntimeError, match="only one of them"):
        list(skip_first_batches(Accelerator(cpu=True).prepare(loader_of(sampler)), 1))


def test_other_loaders_are_refused():
    with pytest.raises(TypeError, match="one of omniloader's"):
        AccelerateLoader(DataLoader(range(4)), Accelerator(cpu=True))
    with pytest.raises(ValueError, match="replan=True has no effect"):
        AccelerateLoader(source_of(), Accelerator(cpu=True), replan=True)


def bare_loaders_on_two_processes():
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(accelerator.process_index)
    loader = accelerator.prepare(indexed())
    check_whole([(epoch, batch) for epoch in range(2) for batch in loops.labels(loader)], 2)
    with pytest.raises(AttributeError):
        skip_first_batches(loader, 1)

    def served(batch_sampler):
        accelerator.even_batches = bool(batch_sampler.batch_size)  # older releases insist
        return [batch["labels"].tolist() for batch in accelerator.prepare(loader_of(batch_sampler))]

    stream = torch.utils.data.RandomSampler(range(24))
    shares = from_all_ranks(served(LengthBucketBatchSampler(stream, LENGTHS, 3)))
    assert (list(map(len, shares)), sorted(flat(flat(shares)))) == ([4, 4], list(range(24)))
    with pytest.warns(UserWarning, match="repeat samples"):
        served(SAMPLERS["bucket"]())
    for sharded in (
        DistributedBatchSampler(SAMPLERS["budget"]()),
        LengthBucketBatchSampler(DistributedSampler(LENGTHS), LENGTHS, 3),
        LengthBucketBatchSampler(OmniSampler(ProportionalStrategy([SIZE])), LENGTHS, 3),
    ):
        with pytest.raises(RuntimeError, match="shard them twice"):
            served(sharded)
    accelerator.even_batches = False
    resumed = skip_first_batches(accelerator.prepare(loader_of(SAMPLERS["budget"]())), 1)
    resumed.set_epoch(2)
    with pytest.raises(RuntimeError, match="resuming epoch 2"):
        list(resumed)


def omni_samplers_on_two_processes(too_early):
    Accelerator(cpu=True)

    def served(sampler, **options):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        batches = accelerator.prepare(DataLoader(range(24), 3, sampler=sampler))
        return sorted(flat(from_all_ranks(flat(batch.tolist() for batch in batches))))

    strategy = ProportionalStrategy([16, 8])
    for options in ({}, {"dispatch_batches": True}):
        for whole in (too_early, OmniSampler(strategy, num_replicas=1)):
            assert served(whole, **options) == list(range(24))
        with pytest.raises(RuntimeError, match="num_replicas=1"):
            served(OmniSampler(strategy), **options)
    with pytest.raises(RuntimeError, match="before the process group"):
        list(too_early)
    for stream in (too_early, OmniSampler(strategy)):
        loader = Run().wrap(loader_of(LengthBucketBatchSampler(stream, LENGTHS, 3)))
        assert sorted(flat(flat(from_all_ranks(loops.labels(loader))))) == list(range(24))


def test_bare_loaders_on_two_processes_are_right_or_refused():
    loops.launch(2, bare_loaders_on_two_processes)
    loops.launch(2, omni_samplers_on_two_processes, OmniSampler(ProportionalStrategy([16, 8])))
