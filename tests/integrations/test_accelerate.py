import json
import sys
from pathlib import Path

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
from tests.helpers import ROOT, flat, python, run_page
from tests.integrations import loops
from tests.integrations.common import (
    LENGTHS,
    LOADERS,
    SAMPLERS,
    SIZE,
    from_all_ranks,
    loader_of,
    source_of,
    start_workers_from_a_server,
)

pytestmark = pytest.mark.filterwarnings("ignore")


class Run:
    def __init__(self):
        self.accelerator = Accelerator(cpu=True)
        self.save, self.load = self.accelerator.save_state, self.accelerator.load_state

    def wrap(self, loader, **options):
        return self.accelerator.prepare(AccelerateLoader(loader, self.accelerator, **options))


def accumulation_ends_with_the_epoch():
    for make in (LOADERS["varying"], source_of):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=100)
        model, synced = accelerator.prepare(torch.nn.Linear(1, 1)), []
        for batch in AccelerateLoader(make(), accelerator):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["tokens"][..., None]).sum())
                synced.append(accelerator.sync_gradients)
        assert synced.index(True) == len(synced) - 1 > 0


def test_one_process_then_two_then_one(tmp_path):
    loops.check_all(Run, tmp_path / "one")
    accumulation_ends_with_the_epoch()
    assert python(__file__, tmp_path, ranks=2).stdout.count("rank passed") == 2
    loops.check_other_ranks(Run, tmp_path / "two")


def test_a_checkpoint_of_the_first_release_resumes(tmp_path):
    saved = json.loads((ROOT / "tests/fixtures/released_frameworks.json").read_text())["accelerate"]
    Run().save(tmp_path)
    torch.save(saved["state"], tmp_path / "custom_checkpoint_0.pkl")
    seen = loops.train(Run(), loader_of(SAMPLERS["budget"]()), load=tmp_path)
    assert [batch for epoch, batch in seen if epoch == 1] == saved["rest"]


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


def test_the_example_and_the_page(tmp_path, monkeypatch):
    first, again = (
        python(ROOT / "examples/with_accelerate.py", tmp_path / "run", ranks=ranks).stdout
        for ranks in (2, 0)
    )
    assert (first.count("trained epoch"), again.count("trained epoch")) == (3, 0)
    assert "accuracy on 100 samples: 100%" in first
    assert again in first
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/frameworks/accelerate.md")


if __name__ == "__main__":
    start_workers_from_a_server(__file__)
    folder, built_first = Path(sys.argv[1]), OmniSampler(ProportionalStrategy([16, 8]))
    Accelerator(cpu=True)
    loops.check_all(Run, folder / "two")
    loops.check_other_ranks(Run, folder / "one")
    accumulation_ends_with_the_epoch()
    omni_samplers_on_two_processes(built_first)
    bare_loaders_on_two_processes()
    print("rank passed")
