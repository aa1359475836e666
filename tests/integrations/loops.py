"""The checks for Accelerate and Fabric, which both leave the loop to the user.

A `Run` is one start of a program: `wrap(loader)`, `save(path)` and `load(path)`.
"""

import pytest
import torch

from omniloader import Budget, ShuffledSampler, TokenBudgetBatchSampler
from tests.helpers import flat
from tests.integrations.common import (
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
    loader_of,
    save_steps,
    source_of,
    step_of_epoch_1,
    varying,
)

EPOCHS = 3


def labels(batches):
    return [batch["labels"].tolist() for batch in batches]


def train(run, loader, save=None, load=None, peek=False, **options):
    loader, seen = run.wrap(loader, **options), []
    if load:
        run.load(load)
    for epoch in range(loader.epoch, EPOCHS):
        if peek:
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


def check_resumes(start, folder, make):
    unbroken = train(start(), make(), save=folder)
    check_whole(unbroken, EPOCHS)
    one = sum(epoch == 0 for epoch, _ in unbroken)
    for name in ("1-batch", f"{one}-batch", f"{one}-epoch", f"{one + 2}-batch"):
        resumed = train(start(), make(), load=folder / name, peek=name != "1-batch")
        assert resumed == unbroken[int(name.split("-")[0]) :], name
    return unbroken


def check_samplers(start, folder):
    for name, build in {**SAMPLERS, "varying": varying}.items():
        workers = 2 * (name == "bucket")
        seen = check_resumes(start, folder / name, lambda b=build, w=workers: loader_of(b(), w))
        counts = check_run([batch for _, batch in seen], build, EPOCHS)
        loader = start().wrap(loader_of(build()))
        assert len(loader) == counts[0]
        assert loader.batch_sampler.restore_order(labels(loader)) == list(range(SIZE))
        assert len(loader) == counts[1]
    assert len(set(counts)) > 1
    train(start(), LOADERS["grid"](), save=folder / "grid")


def check_streams(start, folder):
    unbroken = check_resumes(start, folder / "stream", source_of)
    resumed = train(start(), source_of(num_workers=1), load=folder / "stream/3-batch")
    assert resumed == unbroken[3:]

    held_out = start().wrap(source_of(tail="uneven"))
    assert sorted(flat(flat(from_all_ranks(labels(held_out))))) == list(range(SIZE))
    assert sum(from_all_ranks(held_out.stream.counts[0]["samples"])) == SIZE

    def take(loader, count):
        return [batch["labels"].tolist() for _, batch in zip(range(count), loader, strict=False)]

    endless, run, later = take(source_of(endless=True), 30), start(), start()
    first, second = run.wrap(source_of(endless=True)), later.wrap(source_of(endless=True))
    next(iter(first))
    assert take(first, 7) + take(first, 6) == endless[:13]  # with nothing lost to reading ahead
    run.save(folder / "mix")
    from_all_ranks(None)
    later.load(folder / "mix")
    assert take(second, 17) == endless[13:]


def check_other_settings(start, folder):
    def larger():
        return loader_of(TokenBudgetBatchSampler(ShuffledSampler(SIZE), LENGTHS, 45, pool_size=6))

    with pytest.raises(ValueError, match="replan=True"):
        train(start(), larger(), load=folder / "varying/2-batch")
    for name, loader, options in (
        ("varying", larger(), {"replan": True}),
        ("stream", source_of().replace(policy=Budget(90)), {}),
    ):
        before = train(start(), LOADERS[name]())[:2]
        after = train(start(), loader, load=folder / name / "2-batch", **options)
        check_complete(flat(from_all_ranks(before + after)), EPOCHS)


def check_peeks(start):
    for make in (LOADERS["varying"], source_of):
        plain = train(start(), make())
        assert train(start(), make(), peek=True) == plain

        loader = start().wrap(make())
        kept = iter(loader)
        next(kept)
        assert labels(loader) == [batch for epoch, batch in plain if epoch == 0]
        del kept
        assert loader.epoch == 1

        # A loop that trains on one batch and then stops has not peeked.
        loader, resumed = start().wrap(make()), start().wrap(make())
        for _ in loader:
            torch.optim.SGD([torch.zeros(1)]).step()
            break
        resumed.load_state_dict(loader.state_dict())
        assert labels(resumed) == [batch for epoch, batch in plain[1:] if epoch == 0]

    loader, seen = start().wrap(LOADERS["varying"]()), []
    for batch in loader:
        torch.optim.SGD([torch.zeros(1)]).step()
        state = loader.state_dict()
        next(iter(loader))
        assert loader.state_dict() == state
        seen.append((loader.epoch, batch["labels"].tolist()))
    check_whole(seen, 1)
    assert loader.epoch == 1
    check_whole([(0, batch["labels"].tolist()) for batch in loader if next(iter(loader))], 1)
    assert loader.epoch == 2
    loader = start().wrap(LOADERS["varying"]())
    with pytest.warns(UserWarning, match="keep one iterator"):
        [next(iter(loader)) for _ in range(10)]


def check_dataset_epochs(start, folder):
    for workers in (0, 1):
        seen = train(start(), epoch_loader(workers), save=folder / "told")
        assert {(epoch, *set(batch)) for epoch, batch in seen} == {(0, 0), (1, 1), (2, 2)}
    step = sum(epoch == 0 for epoch, _ in seen) + 1
    assert train(start(), epoch_loader(), load=folder / f"told/{step}-batch") == seen[step:]


def check_all(start, folder):
    check_samplers(start, folder)
    check_streams(start, folder)
    check_other_settings(start, folder)
    check_peeks(start)
    check_dataset_epochs(start, folder)


def check_other_ranks(start, folder):
    """Resume the checkpoints that `check_all` left in `folder`, on another number of ranks."""
    for name, make in LOADERS.items():
        for count in (2, step_of_epoch_1(folder / name / "steps.json")):
            seen = train(start(), make(), load=folder / name / f"{count}-batch")
            check_continues(folder / name / "steps.json", count, seen, EPOCHS)
