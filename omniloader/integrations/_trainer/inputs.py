"""Making the batches of omniloader's collators into what a transformers model reads."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from omniloader._tensors import IGNORE_INDEX, LABEL_KEYS, is_label
from omniloader.collate import DynamicCollator, PackedCollator
from omniloader.integrations._trainer import trl

OurCollator = DynamicCollator | PackedCollator

_LOSS_MASKS = ("labels_mask", *PackedCollator().loss_masks)


@dataclass(frozen=True)
class ModelInputs:
    """A collator that sees the samples' masks, and gives them the names that the model knows.

    Attributes:
        columns: The keys of a sample that the collator gets, or `None` for all of them.
        label_keys: The other names under which a sample may hold its `labels`.
        keeps_label_keys: Whether the batch has those names too, for somebody's own loss.
        loss_masks: The masks that hide labels, where the collator does not apply them itself.
        attention_masks: The name that the model reads, for the mask of each of its inputs.
        unread: The masks that nothing reads afterwards. Some models refuse unknown keys.
    """

    collator: OurCollator
    columns: Collection[Any] | None
    label_keys: Collection[str]
    keeps_label_keys: bool
    loss_masks: Collection[Any]
    attention_masks: Mapping[str, str]
    unread: Collection[Any]

    def __call__(self, samples: Sequence[Any]) -> Any:
        batch = self.collator([self._renamed(sample) for sample in samples])
        if not isinstance(batch, dict):
            return batch
        if isinstance(self.collator, DynamicCollator):
            self._hide_labels(batch)
            self._name_attention_masks(batch)
        return {key: value for key, value in batch.items() if key not in self.unread}

    def _renamed(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        kept = {key: sample[key] for key in sample if self.columns is None or key in self.columns}
        for key in () if "labels" in kept else kept.keys() & self.label_keys:
            kept["labels"] = kept[key] if self.keeps_label_keys else kept.pop(key)
        return kept

    def _hide_labels(self, batch: dict[Any, Any]) -> None:
        for key in batch.keys() & LABEL_KEYS:
            if isinstance(batch[key], Tensor) and is_label(key, batch[key].dtype):
                for name in batch.keys() & self.loss_masks:
                    batch[key] = _masked(key, batch[key], name, batch[name])

    def _name_attention_masks(self, batch: dict[Any, Any]) -> None:
        for key, name in self.attention_masks.items():
            mask = batch.get(f"{key}_mask")
            # Images and spectrograms of one size get a mask too, which their model cannot use.
            if mask is not None and (key.endswith("input_ids") or not mask.all()):
                batch[name] = batch[name] * mask if name in batch else mask.long()


def model_inputs(collator: OurCollator, trainer: Any) -> ModelInputs:
    """Return `collator`, fitted to the trainer's model."""
    model, remove_others = trainer.model, trainer.args.remove_unused_columns
    trainer._set_signature_columns_if_needed()
    columns = trainer._signature_columns  # those that the Trainer would keep
    has_own_loss = not type(trainer).compute_loss.__module__.startswith(("transformers.", "trl."))
    named = inspect.signature(base_of(model).forward).parameters
    takes_class = "labels" in named and isinstance(collator, DynamicCollator)
    loss_masks = {"labels_mask", *getattr(collator, "loss_masks", _LOSS_MASKS)}
    padding_masks = {f"{key}_mask" for key in columns}
    masks = padding_masks | (loss_masks if trl.reads_loss_masks(trainer) else set())
    inputs = {
        getattr(model, "main_input_name", "input_ids"): "attention_mask",
        "decoder_input_ids": "decoder_attention_mask",
    }

    # Somebody's own loss or model may read any mask that it would get under the plain Trainer.
    unread = masks - {*columns}
    if has_own_loss or "attention_mask" not in named:
        made = getattr(collator, "masks", False)
        unread -= padding_masks if made is True else {*(made or {}).values()}
        unread = unread if remove_others else set()
    return ModelInputs(
        collator,
        columns={*columns, *masks} if remove_others else None,
        label_keys={"label", "label_ids"} - {*named, *trainer.label_names} if takes_class else (),
        keeps_label_keys=has_own_loss,
        loss_masks=loss_masks - {*named},
        attention_masks={
            key: name
            for key, name in inputs.items()
            if name in named and f"{key}_mask" not in named
        },
        unread=unread,
    )


def with_columns(dataset: Any, columns: Collection[Any] | None) -> Any:
    """Leave only `columns` in a Hugging Face dataset, so that it does not decode the others."""
    if columns is None or not (hasattr(dataset, "select_columns") and hasattr(dataset, "__len__")):
        return dataset
    kept = [name for name in dataset.column_names if name in columns]
    return dataset.select_columns(kept) if kept else dataset


def base_of(model: Any) -> Any:
    """Return the model inside a PEFT adapter."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _masked(key: str, labels: Tensor, name: str, mask: Any) -> Tensor:
    if not isinstance(mask, Tensor) or mask.shape != labels.shape[: mask.ndim]:
        raise ValueError(
            f"{name!r} must hold one flag for each of the {key!r}, in every sample; "
            "correct it, or remove it from the dataset"
        )
    hidden = mask == 0
    if key == "shift_labels":  # each cell is the label of the next token
        hidden = hidden.roll(-1, 1)
        hidden[:, -1] = False
    return labels.masked_fill(hidden[(..., *[None] * (labels.ndim - mask.ndim))], IGNORE_INDEX)
