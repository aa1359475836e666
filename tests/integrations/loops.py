"""What the tests of Lightning, Fabric and Accelerate share.

Fabric and Accelerate both leave the loop to the user, and pass the same checks. For those, a `Run`
is one start of a program: `wrap(loader)`, `save(path)` and `load(path)`.
"""

import json
import logging
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from omniloader import (
    Budget,
    DistributedBatchSampler,
    DynamicCollator,
    Loader,
    Shards,
    ShuffledSampler,
    TokenBudgetBatchSampler,
)
from tests.helpers import ROOT, at_epoch, chunks, flat
from tests.integrations.common import (
    DATASET,
    LENGTHS,
    LOADERS,
    SAMPLERS,
    SIZE,
    check_complete,
    check_continues,
    check_run,
    check_whole,
    epoch_loader,
    from_all_ranks,
    indexed,
    loader_of,
    on_warm_ranks,
    read_rows,
    save_steps,
    source_of,
    step_of_epoch_1,
    varying,
)

EPOCHS = 3
DOCUMENTS = [[(index + i * i) % 7 for i in range(n + 1)] for index, n in enumerate(LENGTHS)]
# What two releases saved on two ranks, one step into epoch 1, and what they had served by then.
RELEASED = [
    (name, saved)
    for file in ("released_wrappers.json", "released_loader_wrappers.json")
    for name, saved in json.loads((ROOT / "tests/fixtures" / file).read_text()).items()
]
MADE_WITH = {"sampler": LOADERS["varying"], "loader": indexed, "stream": source_of}


def launch(size, function, *args):
    """Return what `function` returns on each rank, in an environment like torchrun's."""
    return on_warm_ranks(size, _as_under_torchrun, function, *args)


def _as_under_torchrun(function, *args):
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank()))
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(dist.get_world_size()))
    os.environ |= {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    return function(*args)


def labels(batches):
    return [batch["labels"].tolist() for batch in batches]


def bigrams():
    return torch.nn.Embedding.from_pretrained(torch.arange(49.0).sin().view(7, 7), freeze=False)


def loss_of(model, batch):
    return cross_entropy(model(batch["input_ids"][:, :-1]).transpose(1, 2), batch["labels"][:, 1:])


def stepping(**options):
    return Loader(DOCUMENTS, Budget(24), step_size=13, pad_id=0, causal=True, **options)


def check_weights(weights):
    """They must be those of 2 epochs of SGD on random batches of 13, with no loader involved."""
    model = bigrams()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for epoch in range(2):
        for batch in chunks(at_epoch(ShuffledSampler(SIZE), epoch), 13):
            inputs = torch.tensor(flat(DOCUMENTS[index][:-1] for index in batch))
            targets = torch.tensor(flat(DOCUMENTS[index][1:] for index in batch))
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weights, model.weight)


def count_syncs(model):
    """Return a list that grows whenever DDP or DeepSpeed averages the gradients of `model`."""
    syncs = []

    def hook(group, bucket):
        syncs.append(bucket.index())
        return allreduce_hook(group, bucket)

    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model.register_comm_hook(None, hook)
    elif is_boundary := getattr(model, "is_gradient_accumulation_boundary", None):
        next(model.parameters()).register_hook(lambda _: syncs.extend([0] * is_boundary()))
    return syncs


def train(run, loader, save=None, load=None, look=False, **options):
    loader, seen = run.wrap(loader, **options), []
    if load:
        run.load(load)
    for epoch in range(loader.epoch, EPOCHS):
        if look:
            next(iter(loader))
        for batch in loader:
            seen.append((epoch, batch["labels"].tolist()))
            if save and epoch < 2:
                run.save(save / f"{len(seen)}-batch")
        if save:
            run.save(save / f"{len(seen)}-epoch")
    if save:
        save_steps(seen, save / "steps.json")
    from_all_ranks(None)  # rank 0 has now written everything
    return seen


def check_resumes(start, folder):
    for name, make in LOADERS.items():
        unbroken = train(start(), make(), save=folder / name)
        check_whole(unbroken, EPOCHS)
        one = sum(epoch == 0 for epoch, _ in unbroken)
        for point in ("1-batch", f"{one}-batch", f"{one}-epoch", f"{one + 2}-batch"):
            resumed = train(start(), make(), load=folder / name / point, look=point != "1-batch")
            assert resumed == unbroken[int(point.split("-")[0]) :], (name, point)


def check_other_ranks(start, folder):
    """Resume the checkpoints that `check_resumes` left in `folder`, on another number of ranks."""
    for name, make in LOADERS.items():
        for count in (2, step_of_epoch_1(folder / name / "steps.json")):
            seen = train(start(), make(), load=folder / name / f"{count}-batch")
            check_continues(folder / name / "steps.json", count, seen, EPOCHS)


def check_other_settings(start, folder):
    def larger():
        return loader_of(TokenBudgetBatchSampler(ShuffledSampler(SIZE), LENGTHS, 45, pool_size=6))

    with pytest.raises(ValueError, match="replan=True"):
        train(start(), larger(), load=folder / "varying/2-batch")
    for name, loader, options in (
        ("varying", larger(), {"replan": True}),
        ("loader", indexed(max_tokens=90), {}),
        ("stream", source_of().replace(policy=Budget(90)), {}),
    ):
        before = train(start(), LOADERS[name]())[:2]
        after = train(start(), loader, load=folder / name / "2-batch", **options)
        check_complete(flat(from_all_ranks(before + after)), EPOCHS)


def check_samplers(start, folder):
    for build in (*SAMPLERS.values(), varying):
        seen = train(start(), loader_of(build()))
        counts = check_run([batch for _, batch in seen], build, EPOCHS)
        loader = start().wrap(loader_of(build()))
        assert len(loader) == counts[0]
        assert loader.batch_sampler.restore_order(labels(loader)) == list(range(SIZE))
        assert len(loader) == counts[1]
    assert len(set(counts)) > 1

    run, own = start(), DistributedBatchSampler(varying())
    loader = run.wrap(loader_of(own))
    run.load(folder / "varying/2-batch")
    for epoch in range(2):
        loader.set_epoch(epoch)
        totals = own.step_totals(LENGTHS).tolist()
        steps = zip(*from_all_ranks(labels(loader)), strict=True)
        assert totals == [LENGTHS[flat(step)].sum() for step in steps]
    own = DistributedBatchSampler(varying())
    own.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="where it has no effect"):
        start().wrap(loader_of(own))


def check_mixes(start, folder):
    def take(loader, count):
        return labels(batch for _, batch in zip(range(count), loader, strict=False))

    endless, run, later = take(source_of(endless=True), 30), start(), start()
    first, second = run.wrap(source_of(endless=True)), later.wrap(source_of(endless=True))
    next(iter(first))
    assert take(first, 7) + take(first, 6) == endless[:13]
    run.save(folder / "mix")
    from_all_ranks(None)
    later.load(folder / "mix")
    assert take(second, 5) == endless[13:18]
    second.skip(2)
    assert take(second, 10) == endless[20:]


def check_evaluation(start, folder):
    assert start().wrap(indexed()).map(lambda batch: batch["labels"].tolist()) == list(range(SIZE))
    assert all(
        ids == batch["labels"].tolist() for ids, batch in start().wrap(indexed()).with_indices()
    )
    run, later = start(), start()
    held_out = run.wrap(source_of(tail="uneven"))
    assert sorted(flat(flat(from_all_ranks(labels(held_out))))) == list(range(SIZE))
    assert sum(from_all_ranks(held_out.counts[0]["samples"])) == SIZE
    run.save(folder / "uneven")
    from_all_ranks(None)
    loaded = later.wrap(source_of(tail="uneven"))
    later.load(folder / "uneven")
    assert labels(loaded) == labels(held_out)


def check_all(start, folder):
    for check in (
        check_resumes,
        check_other_settings,
        check_samplers,
        check_mixes,
        check_evaluation,
    ):
        check(start, folder)


def check_looks(start):
    for make in (LOADERS["varying"], source_of):
        plain = [batch for epoch, batch in train(start(), make()) if epoch == 0]
        loader = start().wrap(make())
        kept = iter(loader)
        next(kept)
        assert labels(loader) == plain
        del kept
        assert loader.epoch == 1

        # Nothing tells whether a single batch was trained on, so it is served again.
        loader, resumed = start().wrap(make()), start().wrap(make())
        for _ in loader:
            break
        resumed.load_state_dict(loader.state_dict())
        assert labels(resumed) == plain

    loader, seen = start().wrap(LOADERS["varying"]()), []
    for batch in loader:
        state = loader.state_dict()
        next(iter(loader))
        assert loader.state_dict() == state
        seen.append((loader.epoch, batch["labels"].tolist()))
    check_whole(seen, 1)
    check_whole([(0, batch["labels"].tolist()) for batch in loader if next(iter(loader))], 1)
    assert loader.epoch == 2


def check_dataset_epochs(start):
    for workers in (0, 1):
        seen = train(start(), epoch_loader(workers))
        assert {(epoch, *set(batch)) for epoch, batch in seen} == {(0, 0), (1, 1), (2, 2)}


def growing(count):
    return source_of().replace(source=Shards([range(15), range(15, SIZE)][:count], read_rows))


def check_changed_data(start, folder):
    before = train(start(), growing(1), save=folder)[:2]
    with pytest.raises(ValueError, match="data_changed=True"):
        train(start(), growing(2), load=folder / "2-batch")
    after = train(start(), growing(2), load=folder / "2-batch", data_changed=True)
    check_complete(before + after, EPOCHS)


def check_released(start, write, folder):
    """`write(entry, path)` makes the checkpoint that a release would have."""
    for number, (name, saved) in enumerate(RELEASED):
        if name in MADE_WITH:
            (entry,) = saved["fit_loop"]["state_dict"]["combined_loader"]
            write(entry, folder / str(number))
            after = train(start(), MADE_WITH[name](), load=folder / str(number))
            check_complete(saved["seen"] + flat(from_all_ranks(after)), EPOCHS)


def with_a_gap():
    """A DataLoader in which the longest sample, which has a batch of its own, is unreadable."""
    lengths = [*LENGTHS[:-1], 40]
    sampler = TokenBudgetBatchSampler(ShuffledSampler(SIZE), lengths, 40, shuffle=False)
    collate = DynamicCollator(masks=False, skip_none=True)
    return DataLoader([*DATASET[:-1], None], batch_sampler=sampler, collate_fn=collate)
