import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from torch.utils.data import DataLoader, DistributedSampler

from omniloader import (
    DistributedBatchSampler,
    LengthBucketBatchSampler,
    OmniSampler,
    ProportionalStrategy,
)
from omniloader.integrations.accelerate import AccelerateLoader
from tests.helpers import ROOT, flat, python, run_page
from tests.integrations.common import (
    LENGTHS,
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


def train(build, workers, save=None, load=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=100)
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    loader = accelerator.prepare(AccelerateLoader(loader_of(build(), workers), accelerator))
    if load:
        accelerator.load_state(load)
    seen = []
    for _ in range(loader.epoch, 4):
        synced = []
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["tokens"][..., None]).sum())
                synced.append(accelerator.sync_gradients)
            seen.append(batch["labels"].tolist())
            if save:
                accelerator.save_state(save / f"{len(seen)}-batch")
        assert synced.index(True) == len(synced) - 1  # accumulation ends with the epoch
        if save:
            accelerator.save_state(save / f"{len(seen)}-epoch")
    accelerator.wait_for_everyone()
    return seen


def scenarios(folder):
    for i, (build, workers) in enumerate([*SETUPS, (varying, 2)]):
        unbroken = train(build, workers, save=folder / str(i))
        counts = check_run(unbroken, build, 4)
        for name in (
            "1-batch",
            f"{counts[0]}-batch",
            f"{counts[0]}-epoch",
            f"{counts[0] + 1}-batch",
        ):
            resumed = train(build, workers, load=folder / str(i) / name)
            assert resumed == unbroken[int(name.split("-")[0]) :], name
        loader = AccelerateLoader(loader_of(build(), workers), Accelerator(cpu=True))
        outputs = [batch["labels"].tolist() for batch in loader]
        assert loader.batch_sampler.restore_order(outputs) == list(range(SIZE))
    assert len(set(counts)) > 1


def test_one_process(tmp_path):
    scenarios(tmp_path)


def test_two_processes(tmp_path):
    assert python(__file__, tmp_path, ranks=2).stdout.count("rank passed") == 2


def test_a_restored_position_is_not_skipped_again():
    saver, sampler = SAMPLERS["budget"](), SAMPLERS["budget"]()
    next(iter(saver))
    sampler.load_state_dict(saver.state_dict())
    with pytest.raises(RuntimeError, match="only one of them"):
        list(skip_first_batches(Accelerator(cpu=True).prepare(loader_of(sampler)), 1))


def test_other_loaders_are_refused():
    with pytest.raises(TypeError, match="one of omniloader's"):
        AccelerateLoader(DataLoader(range(4)), Accelerator(cpu=True))


def bare_loaders_on_two_processes():
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(accelerator.process_index)

    def served(batch_sampler):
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
    resumed = skip_first_batches(accelerator.prepare(loader_of(SAMPLERS["budget"]())), 1)
    resumed.set_epoch(2)
    with pytest.raises(RuntimeError, match="resuming epoch 2"):
        list(resumed)


def test_the_example_and_the_page(tmp_path, monkeypatch):
    first, again = (
        python(ROOT / "examples/with_accelerate.py", tmp_path / "run", ranks=2).stdout
        for _ in range(2)
    )
    assert (first.count("trained epoch"), again.count("trained epoch")) == (3, 0)
    assert "accuracy on 100 samples: 100%" in first
    assert again in first
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/frameworks/accelerate.md")


if __name__ == "__main__":
    start_workers_from_a_server(__file__)
    scenarios(Path(sys.argv[1]))
    bare_loaders_on_two_processes()
    print("rank passed")
