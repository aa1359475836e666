"""Four processes: two data-parallel ranks, each with a model that two processes share."""

import lightning
import pytest
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from accelerate.data_loader import prepare_data_loader
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

from omniloader import DistributedBatchSampler
from omniloader.integrations.accelerate import AccelerateLoader
from omniloader.integrations.fabric import FabricLoader
from tests.helpers import flat
from tests.integrations.common import (
    LOADERS,
    SIZE,
    from_all_ranks,
    indexed,
    loader_of,
    source_of,
    varying,
)
from tests.integrations.loops import labels, launch
from tests.integrations.test_lightning import Recorder, trainer_of

SIZES = {"data_parallel_size": 2, "tensor_parallel_size": 2}


def test_processes_that_share_a_model_get_the_same_batches():
    launch(4, under_each_framework)


def check_shares(batches):
    first, peer, second, other_peer = from_all_ranks(batches)
    assert (first, second) == (peer, other_peer)
    assert sorted(flat(first + second)) == list(range(SIZE))


def check_wrapper(wrap):
    for make in (LOADERS["varying"], indexed, source_of):
        loader, resumed, batches = wrap(make()), wrap(make()), []
        for batch in loader:
            batches.append(batch["labels"].tolist())
            if len(batches) == 2:
                resumed.load_state_dict(loader.state_dict())
        check_shares(batches)
        assert labels(resumed) == batches[2:]
    loader = wrap(loader_of(DistributedBatchSampler(varying(), 2, dist.get_rank() // 2)))
    assert loader.batch_sampler.restore_order(labels(loader)) == list(range(SIZE))
    for sharded in (
        loader_of(DistributedBatchSampler(varying())),
        source_of(group=dist.group.WORLD),
        indexed(num_replicas=4),
    ):
        with pytest.raises(ValueError, match="only 2 data-parallel ranks"):
            wrap(sharded)


class SharedRecorder(Recorder):
    def configure_model(self):
        pass


def under_lightning():
    for make in (LOADERS["varying"], indexed, source_of):
        model = SharedRecorder(make)
        trainer_of(4, max_epochs=1, strategy=ModelParallelStrategy(**SIZES)).fit(model)
        check_shares([step.batch for step in model.steps])
        check_shares(model.validated[0])


def under_fabric():
    strategy = FabricStrategy(lambda model, mesh: model, **SIZES)
    fabric = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
    fabric.launch()
    check_wrapper(lambda loader: FabricLoader(loader, fabric))


def under_accelerate():
    accelerator = Accelerator(cpu=True)
    config = ParallelismConfig(dp_shard_size=2, tp_size=2)
    accelerator.state.parallelism_config = config  # its constructor takes this only with GPUs
    check_wrapper(lambda loader: AccelerateLoader(loader, accelerator))
    with pytest.raises(RuntimeError, match="AccelerateLoader"):
        list(accelerator.prepare(indexed()))
    mesh = config.build_device_mesh("cpu")
    (rank,) = prepare_data_loader(DataLoader(range(2)), torch_device_mesh=mesh)
    assert AccelerateLoader(LOADERS["varying"](), accelerator).batch_sampler.rank == rank


def under_each_framework():
    under_accelerate()
    under_fabric()
    under_lightning()
