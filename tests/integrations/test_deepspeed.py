"""ZeRO-2 on two CPU processes, under each framework."""

from importlib.util import find_spec

import lightning
import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch import strategies

from tests.integrations import loops, test_accelerate, test_fabric
from tests.integrations.common import LOADERS, check_whole
from tests.integrations.test_lightning import Recorder, Stepping, trainer_of

ZERO = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}


def on_the_cpu(module):
    """Lightning allows DeepSpeed only on GPUs, though nothing else in it needs one."""

    class Strategy(module.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            pass  # the process group is there already

    return Strategy(config=ZERO | {"gradient_clipping": 0.0}, process_group_backend="gloo")


def under_lightning():
    for make in LOADERS.values():
        model = Recorder(make)
        trainer_of(2, max_epochs=1, strategy=on_the_cpu(strategies)).fit(model)
        check_whole(model.seen, 1)
    model = Stepping()
    trainer_of(2, max_epochs=2, strategy=on_the_cpu(strategies)).fit(model)
    loops.check_weights(model.model.weight)
    assert len(model.syncs) == 6


def under_fabric():
    fabric = lightning.Fabric(accelerator="cpu", strategy=on_the_cpu(fabric_strategies), devices=2)
    fabric.launch()
    fabric.strategy._format_config()  # the rest of its setup_environment
    assert len(test_fabric.train_in_steps(fabric)) == 6


def under_accelerate():
    config = ZERO | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": 0.0}
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config))
    assert accelerator.distributed_type == "DEEPSPEED"
    test_accelerate.train_in_steps(accelerator)


def under_each_framework():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes a minute to compile
    deepspeed.init_distributed("gloo")
    under_lightning()
    under_fabric()
    under_accelerate()


@pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_batches_and_steps_train_under_deepspeed():
    loops.launch(2, under_each_framework)
