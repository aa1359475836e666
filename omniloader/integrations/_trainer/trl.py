"""What TRL's trainers need. TRL is not imported: its classes are known by their module."""

import copy
import warnings
from typing import Any

import numpy as np

from omniloader._core.limits import Limits
from omniloader._core.planner import Planner
from omniloader._core.policies import Policy, limits_of
from omniloader.data import sequence_lengths

# The losses of DPOTrainer that are a mean over pairs, each of which counts on its own.
PAIRWISE_LOSSES = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "discopop", "udpo"),
    *("exo_pair", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"),
}
_KNOWN_TRAINERS = ("SFTTrainer", "DPOTrainer", "RewardTrainer")
_USE_UNPAD = "use it without BatchSamplerTrainer, and call unpad(trainer)"


def is_its_trainer(trainer: Any) -> bool:
    return _class_in_trl(trainer) is not None


def check_trainer(trainer: Any) -> None:
    """Refuse a trainer or a loss of TRL's that is not known to be right on our batches."""
    name = _class_in_trl(trainer)
    if name not in (None, *_KNOWN_TRAINERS):
        raise TypeError(f"the loss of {name} may depend on which rows share a batch; {_USE_UNPAD}")
    if name == "DPOTrainer" and hasattr(trainer, "args"):  # it has none until it is built
        for loss in sorted({*trainer.loss_types} - PAIRWISE_LOSSES):
            raise ValueError(
                f"with loss_type={loss!r}, DPOTrainer's loss depends on which pairs share a batch; "
                f"{_USE_UNPAD}"
            )


def forget_evaluation(trainer: Any) -> None:
    """Drop the metrics of losses that were computed for a check."""
    if is_its_trainer(trainer):
        trainer._metrics["eval"].clear()


def reads_loss_masks(trainer: Any) -> bool:
    """Say whether loss masks still apply. TRL has built its labels from those that it wants."""
    options = getattr(trainer.args, "dataset_kwargs", None) or {}
    return not is_its_trainer(trainer) or bool(options.get("skip_prepare_dataset"))


def check_lengths(trainer: Any, dataset: Any, planner: Planner) -> None:
    """Refuse lengths that were measured before TRL tokenized or shuffled the dataset."""
    matters = planner.limits.bound_lengths or getattr(trainer.args, "shuffle_dataset", False)
    has_tokens = "input_ids" in (getattr(dataset, "column_names", None) or ())
    if not (is_its_trainer(trainer) and matters and has_tokens and planner.lengths.ndim == 1):
        return
    lengths = np.asarray(sequence_lengths(dataset, "input_ids"))
    if len(lengths) != len(planner.lengths) or (lengths > planner.lengths).any():
        message = (
            "the batch sampler's lengths are not those of the dataset that TRL has prepared, "
            "which it may have tokenized, filtered or shuffled; make train_batch_sampler a "
            "function that builds the sampler from that dataset"
        )
        if planner.limits.bound_lengths:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)  # with no limit to exceed, they only add padding


def fitted_collator(collator: Any, policy: Policy) -> Any:
    """Return TRL's own collator, set up so that its batches stay within the policy's limits."""
    if not (_class_in_trl(collator) and hasattr(collator, "pad_to_multiple_of")):
        return collator
    collator, limits = copy.copy(collator), limits_of(policy)
    if limits.pricing.packed:
        if not hasattr(collator, "padding_free"):
            raise ValueError(
                f"{type(collator).__name__} cannot pack, and padding would exceed the limit; "
                "use Budget or TokenBudgetBatchSampler"
            )
        collator.padding_free = True
    multiple = collator.pad_to_multiple_of
    if multiple and limits.max_tokens is not None and not _has_room(limits, multiple):
        collator.pad_to_multiple_of = None
        remedy = "a max_tokens that it divides" if limits.pricing.packed else "a matching regime"
        warnings.warn(
            f"pad_to_multiple_of={multiple} is not applied, because batches would exceed "
            f"max_tokens; set it to None, or give the sampler {remedy}",
            stacklevel=2,
        )
    return collator


def _class_in_trl(value: object) -> str | None:
    """Return the name of the nearest class of TRL's that `value` is an instance of."""
    kinds = (kind for kind in type(value).__mro__ if kind.__module__.startswith("trl."))
    return next((kind.__name__ for kind in kinds), None)


def _has_room(limits: Limits, multiple: int) -> bool:
    """Say whether the sampler has allowed for rounding a row up to `multiple`."""
    most = np.asarray(limits.max_tokens)
    if limits.pricing.packed:
        return not np.any(most % multiple)
    if isinstance(limits.regime, tuple) or most.size > 1:
        return False
    room = limits.room(np.arange(1, int(most.max()) + 1))
    return not np.any(room[room <= most] % multiple)
