"""Checking, before the first batch, that batching does not change the model's results."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from transformers import DataCollatorForLanguageModeling as LanguageCollator
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding

from omniloader._core.policies import Buckets, Policy
from omniloader._run.loop import FeedLoader
from omniloader._run.workers import Work
from omniloader._samples import seeded
from omniloader.attention import packing_fault, packs_tokens, padding_fault
from omniloader.collate import DynamicCollator
from omniloader.integrations._trainer.loaders import TrainerLoader
from omniloader.integrations._trainer.ranks import parallel_size

_PADDING = (DynamicCollator, LanguageCollator, DataCollatorForSeq2Seq, DataCollatorWithPadding)
_SAMPLES = 8  # enough to hold two different lengths


class Checks:
    """One Trainer's checks. Each kind runs once, when the model is ready to run."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._due: dict[Any, Callable[[], None]] = {}
        self._passed: set[Any] = set()

    def add(
        self, collator: Any, served: TrainerLoader | None = None, policy: Policy | None = None
    ) -> None:
        """Note that the model will get the batches of `collator`."""
        trainer, pads = self._trainer, isinstance(collator, _PADDING)
        if policy and policy.packed and pads:
            warnings.warn(
                f"the batches are packs, but {type(collator).__name__} pads them, which can exceed "
                "max_tokens; use PackedCollator, or batch by a token budget",
                stacklevel=2,
            )
        if (policy and policy.packed and not pads) or packs_tokens(collator):
            if trainer.args.n_gpu > 1:
                raise ValueError(
                    "nn.DataParallel cannot split a pack among GPUs; launch a process for each "
                    "with torchrun, or choose one with CUDA_VISIBLE_DEVICES"
                )
            if trainer.check_packing and parallel_size(trainer, "cp") > 1:
                raise ValueError(
                    "the Trainer's context parallelism drops the boundaries between packed "
                    "samples, so they would see each other; use Budget, or TokenBudgetBatchSampler"
                )
            self._due[repr(collator)] = partial(self._check_packs, collator)
        elif served is not None and served.is_indexed and policy != Buckets(1):
            # Only with indexed data do all ranks try the same samples, as a sharded model needs.
            self._due[type(collator)] = partial(self._check_padding, served.loader)

    def run(self) -> None:
        if not (self._trainer.check_packing and hasattr(self._trainer.model, "can_generate")):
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

    def _check_padding(self, loader: FeedLoader) -> None:
        feed, model, fault = loader.feed, self._trainer.model, None
        collate: Any = loader.collate_fn
        work = Work(feed.fetch, loader.arguments.get("load"), None, feed.seed)
        jobs = islice(feed.spares(), _SAMPLES)
        samples = [sample for job in jobs for sample in work.run(job, None).batch or ()]
        # The plain Trainer pads too, so a model or collator that cannot be checked goes on.
        with suppress(Exception), seeded(0):
            once, again = (collate(samples)[model.main_input_name] for _ in range(2))
            if once.equal(again):  # or else the collator augments, and any two runs would differ
                fault = padding_fault(model, collate, samples)
        if fault:
            warnings.warn(fault, stacklevel=2)
