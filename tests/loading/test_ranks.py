"""What only several ranks can get wrong."""

from contextlib import suppress
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

from omniloader import Budget, Loader, NativeLength
from omniloader._run.ranks import gather_from_ranks
from tests.helpers import flat
from tests.loading.common import ids, rows, shards
from tests.ranks import on_ranks


def disagreements():
    rank = dist.get_rank()
    for options, epoch, name in [
        ({"data": rows(60 + rank)}, 0, "lengths"),
        ({"seed": rank}, 0, "seed"),
        ({"policy": Budget(48 + rank)}, 0, "max_tokens"),
        ({"sampler": [*range(rank, 60), *range(rank)]}, 0, "order of the samples"),
        (
            {"data": [*rows(59), {"id": 59, "input_ids": [1] * (1 + rank)}], "window": 9},
            0,
            "lengths",
        ),
        ({}, rank, "epoch"),
        ({"num_replicas": 2, "rank": 0}, 0, "no process"),
    ]:
        loader = Loader(**{"data": rows(60), "policy": Budget(48), "collate_fn": ids} | options)
        loader.set_epoch(epoch)
        batches = iter(loader)
        next(batches)
        with pytest.raises(ValueError, match=name):
            next(batches)
    for options, name in [
        ({"group_by": [i % (2 + rank) for i in range(60)]}, "keys of group_by"),
        ({"policy": Budget(48, regime=NativeLength(2 + rank))}, "regime"),
        ({"policy": Budget(48, cost=lambda n: n + rank)}, "cost"),
    ]:
        loader = Loader(rows(60), **{"policy": Budget(48)} | options, step_size=9, collate_fn=ids)
        with pytest.raises(ValueError, match=name):
            next(loader.steps("samples"))


def uneven_ranks_go_their_own_ways():
    next(iter(Loader(rows(2), batch_size=2, tail="uneven", collate_fn=ids, timeout=5)), None)
    loader = Loader(rows(60), Budget(48), tail="uneven", collate_fn=ids, timeout=5)
    served = list(islice(loader, 3 if dist.get_rank() else None))
    loader.load_state_dict(loader.state_dict())
    return served + [batch for _ in range(loader.epoch, 1) for batch in loader]


def one_rank_looks_and_then_all_loop():
    loader = Loader(rows(60), Budget(48), collate_fn=ids)
    if dist.get_rank() == 0:
        next(iter(loader))
    return list(loader)


def an_unreadable_batch():
    """The sample of 30 is a batch of its own, so a rank has nothing for one step."""
    data, lengths = [None, *({"x": torch.full((10,), i / 9)} for i in range(21))], [30, *[10] * 21]
    model = DistributedDataParallel(torch.nn.Linear(10, 1))
    optimizer, steps, repeated = torch.optim.SGD(model.parameters(), 0.01), [], []
    with pytest.warns(UserWarning, match="is None"):  # noqa: PT031
        for done in range(4):  # so that in some run it is the first batch, or the only one
            for seed in range(4):
                loader = Loader(data, Budget(30), lengths, seed=seed)
                loader.skip(done)
                steps.append(0)
                for batch in loader:
                    model(batch.pop("x")).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    steps[-1] += 1
                repeated.append(loader.counts[0]["repeated"])
    return steps, model.module.weight.tolist(), repeated[:4]


def a_sharded_checkpoint(folder):
    loader, fresh = (Loader(rows(60), Budget(48), collate_fn=ids) for _ in range(2))
    batches = iter(loader)
    next(batches), next(batches)
    dcp.save({"loader": loader}, checkpoint_id=folder)
    dcp.load({"loader": fresh}, checkpoint_id=folder)
    assert list(fresh) == list(batches) != []


def one_rank_loops_alone():
    if dist.get_rank() == 0:
        loader = Loader(rows(60), Budget(48), collate_fn=ids, timeout=0.3)
        with pytest.raises(TimeoutError, match="num_replicas=1"):
            list(loader)


def one_rank_fails_and_looks():
    """Rank 1 loops again after an error, while rank 0 waits for it in a collective."""
    faults, served = [True] * dist.get_rank(), []

    def collate(samples):
        if len(served) == 3 and faults:
            raise OSError(faults.pop())
        return ids(samples)

    loader = Loader(rows(60), Budget(48), collate_fn=collate, timeout=5)
    for _ in range(5 * dist.get_rank()):
        next(iter(loader))
    while not loader.epoch:
        with suppress(OSError):
            for batch in loader:
                dist.barrier()
                served.append(batch)
    assert sorted(flat(flat(gather_from_ranks(served, 2)))) == list(range(60))


def a_last_step_with_too_few_samples():
    saving, loader = (Loader(rows(9), batch_size=4, collate_fn=ids, num_replicas=n) for n in (1, 2))
    before = flat(islice(saving, 2))
    loader.load_state_dict(saving.state_dict())
    (step,) = loader.steps("samples")
    assert [weight for _, weight in step] == [0 if dist.get_rank() else 2]
    assert sorted(before + flat(gather_from_ranks(step.indices, 2))) == list(range(9))


def a_stream_skips_within_a_loop():
    loader = Loader(shards(200), Budget(48), window=16, collate_fn=ids, timeout=20)
    expected, batches = list(loader.replace()), iter(loader)
    served = list(islice(batches, 2))
    loader.skip(5)
    assert [*served, *batches] == expected[:2] + expected[7:]


def everything(folder):
    disagreements()
    a_stream_skips_within_a_loop()
    one_rank_fails_and_looks()
    a_last_step_with_too_few_samples()
    a_sharded_checkpoint(folder)
    results = (
        one_rank_looks_and_then_all_loop(),
        an_unreadable_batch(),
        uneven_ranks_go_their_own_ways(),
    )
    one_rank_loops_alone()
    return results


@pytest.mark.processes
def test_two_ranks(tmp_path):
    served, unreadable, uneven = zip(*on_ranks(2, everything, tmp_path), strict=True)
    assert sorted(flat(flat(served))) == sorted(flat(flat(uneven))) == list(range(60))
    steps, weights, repeated = zip(*unreadable, strict=True)
    assert steps[0] == steps[1] == [4] * 4 + [3] * 4 + [2] * 4 + [1] * 4
    assert weights[0] == weights[1]
    assert [a + b for a, b in zip(*repeated, strict=True)] == [1] * 4
