"""Refusing a loader that a framework has been given without its wrapper, where that goes wrong.

A framework that is about to lose data gives no sign of it through any public hook. Its frames are
on the stack, though, so guards read them there, and then raise or warn. They import no framework.
Should one rename a function, its guard stays silent; the tests run each against the real framework.
"""

import inspect
import sys
from collections.abc import Sized
from typing import Any


def frame(module: str, *functions: str, having: str = "__class__") -> dict[str, Any]:
    """Return the variables of the nearest running call to one of `module`'s `functions`."""
    call = inspect.currentframe()
    while call is not None:
        if (
            call.f_code.co_name in functions
            and call.f_globals.get("__name__", "").endswith(module)
            and hasattr(call.f_locals.get("self"), having)
        ):
            return dict(call.f_locals)
        call = call.f_back
    return {}


def check_lightning(loader: object) -> None:
    """Refuse to be trained on by Lightning, or to be evaluated on with a length."""
    fit_loop = frame(".loops.fit_loop", "setup_data").get("self")
    trained_on = getattr(fit_loop and fit_loop._combined_loader, "flattened", ())
    is_checked = frame(".data_connector", "_check_dataloader_iterable").get("dataloader") is loader
    if (is_checked and (fit_loop or isinstance(loader, Sized))) or any(map(_is_ours, trained_on)):
        raise RuntimeError(
            "Lightning reads a length only once, reads ahead and resumes by its own counters, so "
            f"this {type(loader).__name__} would lose samples; give Lightning "
            "omniloader.integrations.lightning.LightningLoader(loader, trainer), or its steps()"
        )


def check_trainer(loader: object) -> None:
    """Refuse to be the dataloader of transformers' Trainer, if the loader has a length."""
    loop = frame("transformers.trainer", "_inner_training_loop", "evaluation_loop")
    is_given = any(loop.get(name) is loader for name in ("train_dataloader", "dataloader"))
    if is_given and isinstance(loader, Sized):
        raise RuntimeError(
            "the Trainer reads a length only once and expects predictions in dataset order, so "
            f"this {type(loader).__name__} would lose or mix up samples; pass it as a dataset to "
            "omniloader.integrations.transformers.BatchSamplerTrainer"
        )


def check_accelerate(name: str) -> None:
    """Refuse to take every process for a rank of its own if Accelerate's share a model."""
    accelerate: Any = sys.modules.get("accelerate.state")
    if (
        accelerate
        and accelerate.is_initialized()
        and model_peers(accelerate.AcceleratorState()) > 1
    ):
        raise RuntimeError(
            f"Accelerate's processes share a model, but this {name} would give each other batches; "
            "use omniloader.integrations.accelerate.AccelerateLoader, or pass num_replicas and rank"
        )


def model_peers(state: Any) -> int:
    """Return how many processes share a model and its batches, given an `AcceleratorState`."""
    config, deepspeed = state.parallelism_config, state.deepspeed_plugin
    peers = config.tp_size * config.cp_size if config else 1
    return (deepspeed and deepspeed.get_value("tensor_parallel.autotp_size")) or peers


def _is_ours(iterable: Any) -> bool:
    """Say whether this is a single loop over a loader, such as `loader.steps(...)`, and running."""
    is_running = inspect.isgenerator(iterable) and iterable.gi_running
    return is_running and iterable.gi_frame.f_globals["__name__"].startswith("omniloader.")
