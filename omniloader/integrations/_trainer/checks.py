"""Checking, before the first batch, that our batches give the plain Trainer's result."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from transformers import DataCollatorForLanguageModeling as LanguageCollator
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding

from omniloader._core.policies import Buckets
from omniloader._run.serving import Server
from omniloader._samples import seeded
from omniloader.attention import packing_fault, packs_tokens, padding_fault
from omniloader.collate import DynamicCollator
from omniloader.integrations._trainer.ranks import parallel_size

_PADDING = (DynamicCollator, LanguageCollator, DataCollatorForSeq2Seq, DataCollatorWithPadding)
_SAMPLES = 8  # enough to hold two different lengths
# The values of the Trainer's arguments that have no effect on our batches, with the reasons.
_WITHOUT_EFFECT = {
    ("dataloader_in_order", False): "omniloader needs its batches in order",
    ("average_tokens_across_devices", False): "a step's loss is the mean over all processes",
    ("group_by_length", True): "omniloader orders the samples",
    ("train_sampling_strategy", "group_by_length"): "omniloader orders the samples",
    ("auto_find_batch_size", True): "if memory runs out, lower the limit and use replan=True",
}


def warn_of_arguments(args: Any) -> None:
    for (name, value), reason in _WITHOUT_EFFECT.items():
        if getattr(args, name, None) == value:
            warnings.warn(f"{name}={value} has no effect: {reason}", stacklevel=3)


def check_training(args: Any, server: Server) -> None:
    """Refuse the arguments under which the server's batches would train another model."""
    settings, feed = server.settings, server.feed
    if args.neftune_noise_alpha and (settings.policy.packed or settings.has_step_size):
        raise ValueError(
            "the noise of neftune_noise_alpha follows the length of a batch's rows, which packs "
            "and micro-batches change; use the plain trainer with unpad(model)"
        )
    if feed.world.num_replicas > 1 and feed.uneven:
        raise ValueError(
            "the Trainer's processes wait for each other at every step, so training with "
            "tail='uneven' would hang; leave tail at its default"
        )


class Checks:
    """One Trainer's checks. Each kind runs once, when the model is ready to run."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._due: dict[Any, Callable[[], None]] = {}
        self._passed: set[Any] = set()

    def add(self, collator: Any, server: Server | None = None) -> None:
        """Note that the model will get the batches of `collator`, from `server` or the Trainer."""
        trainer, pads = self._trainer, isinstance(collator, _PADDING)
        policy = server and server.settings.policy
        packs = packs_tokens(collator) or (policy and policy.packed and not pads)
        if (server or packs) and trainer.args.n_gpu > 1:
            raise ValueError(
                "with several GPUs in one process the Trainer uses nn.DataParallel, which cuts our "
                "batches anew and weighs them wrongly; launch a process for each GPU with "
                "torchrun, or choose one with CUDA_VISIBLE_DEVICES"
            )
        if policy and policy.packed and pads:
            warnings.warn(
                f"the batches are packs, but {type(collator).__name__} pads them, which can exceed "
                "max_tokens; use PackedCollator, or batch by a token budget",
                stacklevel=2,
            )
        if packs:
            if trainer.check_packing and parallel_size(trainer, "cp") > 1:
                raise ValueError(
                    "the Trainer's context parallelism drops the boundaries between packed "
                    "samples, so they would see each other; use Budget, or TokenBudgetBatchSampler"
                )
            self._due[repr(collator)] = partial(self._check_packs, collator)
        elif server and not server.settings.presharded and policy != Buckets(1):
            # All ranks must try the same samples, or a sharded model could hang.
            self._due[type(collator)] = partial(self._check_padding, server)

    def run(self) -> None:
        if not self._trainer.check_packing:
            return
        for kind, check in self._due.items():
            if kind not in self._passed:
                check()
                self._passed.add(kind)

    def _check_packs(self, collator: Any) -> None:
        try:
            fault = packing_fault(self._trainer.model, collator)
        except Exception as error:  # the model or collator may need more than tokens
            fault = None
            warnings.warn(
                f"could not check that packed samples stay apart ({error!r}); check it "
                "yourself, and pass check_packing=False",
                stacklevel=2,
            )
        if fault:
            raise ValueError(f"{fault}. To go on regardless, pass check_packing=False")

    def _check_padding(self, server: Server) -> None:
        model, work, fault = self._trainer.model, replace(server.work, collate_fn=None), None
        if not hasattr(model, "can_generate"):
            return
        collate: Any = server.collate_fn
        jobs = islice(server.feed.spares(), _SAMPLES)
        samples = [sample for job in jobs for sample in work.run(job, None).batch or ()]
        # The plain Trainer pads too, so a model or collator that cannot be checked goes on.
        with suppress(Exception), seeded(0):
            once, again = (collate(samples)[model.main_input_name] for _ in range(2))
            if once.equal(again):  # or else the collator augments, and any two runs would differ
                fault = padding_fault(model, collate, samples)
        if fault:
            warnings.warn(fault, stacklevel=2)
