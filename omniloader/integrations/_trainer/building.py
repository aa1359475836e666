"""From a dataset, a sampler and a collator to the loader that the Trainer gets."""

import warnings
from collections.abc import Callable
from typing import Any

from transformers import DataCollatorForLanguageModeling as LanguageCollator
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding

from omniloader._core.limits import Limits
from omniloader._core.policies import limits_of
from omniloader.collate import DynamicCollator
from omniloader.integrations._trainer import trl
from omniloader.integrations._trainer.inputs import OurCollator, model_inputs, with_columns
from omniloader.integrations._trainer.loaders import Loader
from omniloader.integrations._trainer.packing import is_causal, packing_fault, packs_tokens
from omniloader.integrations._trainer.ranks import parallel_size, ranks_of
from omniloader.integrations._trainer.swapping import swapped
from omniloader.sampling.planned import PlannedBatchSampler
from omniloader.streaming import StreamLoader

_PADDING = (DynamicCollator, LanguageCollator, DataCollatorForSeq2Seq, DataCollatorWithPadding)


class Builder:
    """Builds one Trainer's loaders, and remembers whether its model was checked with packs."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._packing: list[Any] = []  # the collators that pack
        self._checked = 0  # how many of them have passed

    def loader(self, own: Callable[[Any], Any], dataset: Any, batches: Any) -> Any:
        """Return the loader of `dataset`.

        Args:
            own: Makes the Trainer's own loader for a dataset. Ours takes its settings.
            dataset: A dataset or a `StreamLoader`.
            batches: A batch sampler, a function that makes one or a `StreamLoader`, or `None`.
        """
        trainer, args = self._trainer, self._trainer.args
        if dataset is None:
            return own(None)  # which raises the Trainer's error
        batches = _batches_of(dataset, batches)
        if batches is None:
            self._note_packs(trainer.data_collator, is_packed=False)
            return self._own_loader(own, dataset, trainer.data_collator)
        trl.check_trainer(type(trainer))
        if not getattr(args, "dataloader_in_order", True):
            warnings.warn(
                "dataloader_in_order=False has no effect: omniloader needs its batches in order, "
                "to resume and to sort predictions",
                stacklevel=2,
            )
        if isinstance(batches, StreamLoader):
            given = batches.arguments["collate_fn"]
            collate = collator = self._collator(given, limits_of(batches.arguments["policy"]))
            if isinstance(collator, OurCollator):
                collate = model_inputs(collator, trainer)
            elif given is None:
                collate = trainer._get_collator_with_removed_columns(collator)
            loader = Loader.of_stream(batches, collate, ranks_of(trainer), args)
        else:
            trl.check_lengths(trainer, dataset, batches.runner.planner)
            collator = self._collator(None, batches.runner.planner.limits)
            template = self._own_loader(own, dataset, collator)
            loader = Loader.of_sampler(batches, template, ranks_of(trainer), args)
        loader.multiple_of = getattr(collator, "multiple_of", 1)
        return loader

    def check_packing_once(self) -> None:
        """Check any new packing collator against the model, which must be ready to run."""
        for collator in self._packing[self._checked :]:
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
            self._checked += 1

    def _collator(self, given: Any, limits: Limits) -> Any:
        collator = given or trl.fitted_collator(self._trainer.data_collator, limits)
        pads = isinstance(collator, _PADDING)
        if limits.pricing.packed and pads:
            warnings.warn(
                f"the batches are packs, but {type(collator).__name__} pads them, which can exceed "
                "max_tokens; use PackedCollator, or batch by a token budget",
                stacklevel=2,
            )
        self._note_packs(collator, is_packed=limits.pricing.packed and not pads)
        return collator

    def _own_loader(self, own: Callable[[Any], Any], dataset: Any, collator: Any) -> Any:
        trainer, args = self._trainer, self._trainer.args
        if not isinstance(collator, OurCollator):
            with swapped(trainer, data_collator=collator):
                return own(dataset)
        collate = model_inputs(collator, trainer)
        with swapped(trainer, data_collator=collate), swapped(args, remove_unused_columns=False):
            return own(with_columns(dataset, collate.columns))

    def _note_packs(self, collator: Any, is_packed: bool) -> None:
        trainer = self._trainer
        if not (trainer.check_packing and (is_packed or packs_tokens(collator))):
            return
        if parallel_size(trainer, "cp") > 1:
            raise ValueError(
                "the Trainer's context parallelism drops the boundaries between packed samples, "
                "so they would see each other; use TokenBudgetBatchSampler with DynamicCollator"
            )
        if is_causal(trainer.model) and collator not in self._packing:
            self._packing.append(collator)


def _batches_of(dataset: Any, batches: Any) -> PlannedBatchSampler | StreamLoader | None:
    if isinstance(dataset, StreamLoader):
        if batches is not None:
            raise ValueError("a StreamLoader makes its own batches; leave train_batch_sampler out")
        return dataset
    if batches is None:
        return None
    batches = batches(dataset) if callable(batches) else batches
    if not isinstance(batches, PlannedBatchSampler | StreamLoader):
        raise TypeError(
            "the batch sampler must be one of omniloader's, such as TokenBudgetBatchSampler, or a "
            f"StreamLoader; got {batches!r}"
        )
    return batches
