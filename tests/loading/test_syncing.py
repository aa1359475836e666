"""Steps under the wrappers that synchronise gradients."""

from contextlib import contextmanager
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

from omniloader import Buckets, Loader
from omniloader._run.ranks import World, gather_from_ranks, sum_over_ranks
from omniloader.loading.steps import synced_by
from tests.loading.common import POLICIES, rows
from tests.ranks import on_ranks

DATA = [{"x": torch.tensor([float(i), 1.0])} for i in range(12)]


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 1, bias=False)


def step_of(model, micro_batches=3):
    loader = Loader(DATA, Buckets(6 // micro_batches), step_size=12)
    return next(loader.steps("samples", model))


def side_by_side():
    for counts in product([1, 2, 3], repeat=2):
        model = DistributedDataParallel(new_model())
        for pairs in zip(*(step_of(model, count) for count in counts), strict=False):
            sum(model(batch["x"]).mean() * weight for batch, weight in pairs).backward()
        first, second = gather_from_ranks(model.module.weight.grad, 2)
        assert torch.equal(first, second), counts
        assert model.require_backward_grad_sync, counts


def weights_after_a_step(model):
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for batch, weight in step_of(model):
        (model(batch["x"]).mean() * weight).backward()
    optimizer.step()
    with torch.no_grad():
        return model(torch.eye(2)).flatten()


def counted_reduce_scatter(reductions, gradient, shard):
    reductions.append(None)
    dist.all_reduce(gradient)
    shard.copy_(gradient.chunk(2)[dist.get_rank()] / 2)


def collectives_without_a_cpu_backend():
    group = dist.new_group(backend="cuda:gloo")  # like NCCL, it refuses tensors on the CPU
    assert sum_over_ranks([dist.get_rank(), 2], World(2, dist.get_rank(), group)) == [1, 4]
    assert gather_from_ranks(dist.get_rank(), 2, group) == [0, 1]


def everything():
    side_by_side()
    collectives_without_a_cpu_backend()
    expected = new_model().weight.detach()[0] - torch.tensor([5.5, 1.0])
    model = DistributedDataParallel(new_model(), static_graph=True)
    torch.testing.assert_close(weights_after_a_step(model), expected)
    if hasattr(fsdp, "fully_shard"):  # an older FSDP1 may not run on a CPU
        # These two calls are all that offloading needs a GPU for.
        torch.Tensor.pin_memory = torch.cpu.Stream.synchronize = lambda self: self
        offload = {"cpu_offload": fsdp.CPUOffload(True), "device_id": torch.device("cpu")}
        model = fsdp.FullyShardedDataParallel(new_model(), **offload)
        model.register_comm_hook(reductions := [], counted_reduce_scatter)
        torch.testing.assert_close(weights_after_a_step(model), expected)
        assert len(reductions) == 1  # from a GPU, each would overwrite the offloaded gradient


@pytest.mark.processes
def test_on_two_ranks():
    on_ranks(2, everything)


@pytest.mark.parametrize("counts", list(product([1, 2, 3], repeat=2)))
def test_a_framework_syncs_when_the_first_of_two_zipped_steps_ends(counts):
    owner, told = new_model(), []
    steps = [synced_by(step_of(None, count), owner, told.append) for count in counts]
    assert [told[-1] for _ in zip(*steps, strict=False)] == [
        number == min(map(len, steps)) for number in range(1, min(map(len, steps)) + 1)
    ]
    assert told[-1]


def test_within_surrounds_each_micro_batch_but_the_last():
    @contextmanager
    def context():
        events.append("(")
        yield
        events.append(")")

    events = []
    step = step_of(None).within(context)
    events.extend("." for _ in step)
    assert "".join(events) == "(.)" * (len(step) - 1) + "."


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_data_parallel_is_refused(policy):
    model = torch.nn.Sequential(torch.nn.DataParallel(new_model()))
    with pytest.raises(ValueError, match="torchrun"):
        Loader(rows(9), policy, collate_fn=list).steps("samples", model)
