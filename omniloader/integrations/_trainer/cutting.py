"""Whether a loss stays the same when a step is cut into micro-batches.

A loss times its count of targets must add up: two samples must give in one batch what they give in
two. So must its gradient, since before training all samples have about the same loss.
"""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from omniloader._run.loader import server_of
from omniloader._samples import seeded
from omniloader.attention._running import trial
from omniloader.integrations._trainer import trl
from omniloader.integrations._trainer.dataloader import TrainerLoader
from omniloader.integrations._trainer.inputs import base_of, has_own_loss
from omniloader.integrations._trainer.losses import num_items, on_its_own, sums_its_loss
from omniloader.integrations._trainer.ranks import is_sharded

# The heads in transformers whose losses `count_targets` is known to count rightly.
_KNOWN_HEADS = (
    *("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM", "ForCTC"),
    *("ForSequenceClassification", "ForTokenClassification", "ForMultipleChoice"),
    *("ForAudioClassification", "ForImageClassification", "ForQuestionAnswering"),
)
_TOLERANCE, _TOLERANCE_IN_16_BITS = 0.005, 0.1  # rounding reached 0.03 in distilgpt2
_PAIRS = 4


def check_loss(trainer: Any, served: TrainerLoader) -> bool:
    """Refuse a loss that changes when it is cut, and return whether the loss is a sum."""
    if any(isinstance(each, _BatchNorm) and each.training for each in trainer.model.modules()):
        raise ValueError(
            "batch normalisation reads a batch as a whole, so cutting a step into micro-batches "
            "would train another model; use a Loader without step_size"
        )
    if _is_known(trainer):
        return sums_its_loss(trainer.model)
    is_short = trainer.args.bf16 or trainer.args.fp16 or trainer.args.tf32
    is_short = is_short or any(each.element_size() < 4 for each in trainer.model.parameters())
    differ = partial(_differ, _TOLERANCE_IN_16_BITS if is_short else _TOLERANCE)
    groups, counts = _groups(trainer.model, served), set()
    for first, second in zip(groups[::2], groups[1::2], strict=False):
        measure = partial(_measured, trainer, served.loader.collate_fn, first, second)
        try:
            (count, *whole), (_, *one), (_, *other) = results = measure(seed=0)
            counts.add(count)
            if not any(map(differ, whole, one, other)):
                continue
            pairs = zip(results, measure(seed=1), strict=True)
            is_random = any(any(map(differ, old[1:], new[1:])) for old, new in pairs)
            obstacle = "it is random" if is_random else None
        except Exception as error:  # two samples may be too many for the memory or the collator
            obstacle = repr(error)
        if obstacle is None:
            raise ValueError(
                "the loss of two samples in one batch is not the weighted mean of their own "
                "losses, so cutting a step into micro-batches would train another model. If the "
                "loss is a sum, or a mean over something other than the labels, override "
                "count_targets(inputs). If it reads the batch as a whole, as in-batch negatives "
                "do, use the plain trainer with unpad(model), or a Loader without step_size"
            )
        warnings.warn(
            f"could not check that the loss stays the same when a step is cut ({obstacle}); it "
            "must be a mean over what count_targets(inputs) counts",
            stacklevel=2,
        )
        break
    return counts == {1}


def _is_known(trainer: Any) -> bool:
    is_counted = trainer.count_targets.__module__.startswith("omniloader.")
    if has_own_loss(trainer) or trainer.compute_loss_func or not is_counted:
        return False
    forward = type(base_of(trainer.model)).forward
    head = forward.__module__.startswith("transformers.") and forward.__qualname__.split(".")[0]
    return trl.is_its_trainer(trainer) or bool(head and head.endswith(_KNOWN_HEADS))


def _groups(model: Any, served: TrainerLoader) -> list[list[Any]]:
    """Return single samples, or groups that must stay together. They are the same on all ranks."""
    alone = {"step_size": 1, "step_tokens": None, "num_replicas": 1, "rank": 0, "group": None}
    server = server_of(served.loader.replace(**alone, collate_fn=list))
    with closing(server.batches(server.feed.first_place())) as items:
        groups = islice(filter(None, (item.value for item in items)), 2 * _PAIRS)
        return [[_of_class(model, each, i) for each in group] for i, group in enumerate(groups)]


def _of_class(model: Any, sample: Any, number: int) -> Any:
    """Give a classifier's samples each class in turn, since a rare one may be the weighted one."""
    classes = getattr(getattr(model, "config", None), "num_labels", 0)
    if not (classes and isinstance(sample, Mapping)):
        return sample
    keys = (key for key in ("label", "labels") if isinstance(sample.get(key), Integral))
    return {**sample, **dict.fromkeys(keys, number % classes)}


def _measured(trainer: Any, collate: Any, first: Any, second: Any, seed: int) -> list[Any]:
    """For both groups and for each, return the count, and that times the loss and its gradient."""
    model, results = trainer.model, []
    trained = [each for each in model.parameters() if each.requires_grad]
    # A sharded model expects a whole backward pass, so only its loss is compared.
    last = [] if is_sharded(trainer) else trained[-2:]
    with trial(model), seeded(seed), on_its_own(trainer), ExitStack() as stack:
        stack.callback(trl.forget_evaluation, trainer)
        stack.enter_context(torch.set_grad_enabled(bool(last)))
        for parameter in trained[:-2] if last else ():  # so that no activations are kept
            stack.callback(parameter.requires_grad_)
            parameter.requires_grad_(False)
        for samples in (first + second, first, second):
            batch = collate(samples)
            count, items = float(trainer.count_targets(batch)), num_items(trainer, batch)
            inputs = trainer._prepare_inputs(batch)
            loss = trainer.compute_loss(model, inputs, num_items_in_batch=items).float()
            parts = [torch.zeros(())]
            if loss.requires_grad:
                parts = [*torch.autograd.grad(loss, last, materialize_grads=True)]
            both = loss.detach(), torch.cat([each.flatten() for each in parts])
            results.append((count, *(each * count if count else 0 for each in both)))
    return results


def _differ(tolerance: float, whole: Any, *parts: Any) -> bool:
    def size(values: Any) -> float:
        return float(torch.as_tensor(values).float().norm())

    return not size(whole - sum(parts)) <= tolerance * sum(map(size, parts))
