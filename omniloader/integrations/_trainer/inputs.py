"""Making the batches of omniloader's collators into what a transformers model reads."""

import copy
import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PretrainedConfig

from omniloader._tensors import IGNORE_INDEX, LABEL_KEYS, is_label
from omniloader.collate import DynamicCollator, PackedCollator, Pad
from omniloader.collate.default import DefaultCollator
from omniloader.integrations._trainer import trl

OurCollator = DynamicCollator | PackedCollator | DefaultCollator

_LOSS_MASKS = ("labels_mask", *PackedCollator().loss_masks)


@dataclass(frozen=True)
class ModelInputs:
    """A collator that sees the samples' masks, and gives them the names that the model knows.

    Attributes:
        columns: The keys of a sample that the collator gets, or `None` for all of them.
        label_keys: The other names under which a sample may hold its `labels`.
        keeps_label_keys: Whether the batch has those names too, for somebody's own loss.
        loss_masks: The masks that hide labels, where the collator does not apply them itself.
        pad_id: The token that pads `input_ids`, unless the collator names another.
        attention_masks: The name that the model reads, for the mask of each of its inputs.
        unread: The masks that nothing reads afterwards. Some models refuse unknown keys.
    """

    collator: OurCollator
    columns: Collection[Any] | None
    label_keys: Collection[str]
    keeps_label_keys: bool
    loss_masks: Collection[Any]
    pad_id: int
    attention_masks: Mapping[str, str]
    unread: Collection[Any]

    def __call__(self, samples: Sequence[Any]) -> Any:
        samples = [self._renamed(sample) for sample in samples]
        batch = self._padding(samples[0])(samples)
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

    def _padding(self, sample: Any) -> OurCollator:
        """Return the collator with the model's pad id, by which a classifier finds a row's end."""
        collator, key = self.collator, "input_ids"
        if not (self.pad_id and isinstance(collator, DynamicCollator)):
            return collator
        is_padded = (
            isinstance(sample, Mapping) and key in sample and key in (collator.keys or [key])
        )
        if is_padded and isinstance(collator.rules.get(key, Pad()), Pad):
            collator = copy.copy(collator)
            collator.pad_values = {key: self.pad_id} | collator.pad_values
        return collator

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
    named = inspect.signature(base_of(model).forward).parameters
    takes_class = "labels" in named and not isinstance(collator, PackedCollator)
    loss_masks = {"labels_mask", *getattr(collator, "loss_masks", _LOSS_MASKS)}
    padding_masks = {f"{key}_mask" for key in columns}
    masks = padding_masks | (loss_masks if trl.reads_loss_masks(trainer) else set())
    inputs = {
        "attention_mask": getattr(model, "main_input_name", "input_ids"),
        "decoder_attention_mask": "decoder_input_ids",
        "pixel_mask": "pixel_values",
    }

    # Somebody's own loss or model may read any mask that it would get under the plain Trainer.
    unread = masks - {*columns}
    if has_own_loss(trainer) or "attention_mask" not in named:
        made = getattr(collator, "masks", isinstance(collator, DefaultCollator))
        unread -= padding_masks if made is True else {*(made or {}).values()}
        unread = unread if remove_others else set()
    if not _wants_audio_mask(trainer):
        del inputs["attention_mask"]
        unread |= {"attention_mask"} if isinstance(collator, DefaultCollator) else set()
    return ModelInputs(
        collator,
        columns={*columns, *masks} if remove_others else None,
        label_keys={"label", "label_ids"} - {*named, *trainer.label_names} if takes_class else (),
        keeps_label_keys=has_own_loss(trainer),
        loss_masks=loss_masks - {*named},
        pad_id=pad_id_of(trainer),
        attention_masks={
            key: name
            for name, key in inputs.items()
            if name in named and f"{key}_mask" not in named
        },
        unread=unread,
    )


def has_own_loss(trainer: Any) -> bool:
    return not trainer.compute_loss.__module__.startswith(("transformers.", "trl."))


def pad_id_of(trainer: Any) -> int:
    """Return the pad id of the model, or else of its tokenizer. Without one, any token will do."""
    config = getattr(trainer.model, "config", None)
    config = config.get_text_config() if isinstance(config, PretrainedConfig) else None
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    ids = (getattr(each, "pad_token_id", None) for each in (config, tokenizer))
    return next((each for each in ids if each is not None and each >= 0), 0)


def decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    """Return the `decoder_input_ids` that an encoder-decoder would make of `labels`."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    shifted = labels.roll(1, 1)
    shifted[:, 0] = model.config.decoder_start_token_id
    return shifted.masked_fill(shifted == IGNORE_INDEX, model.config.pad_token_id)


def base_of(model: Any) -> Any:
    """Return the model inside a PEFT adapter."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _wants_audio_mask(trainer: Any) -> bool:
    """Say no for the speech models that were trained on zeros as padding, with no mask."""
    extractor = getattr(trainer.processing_class, "feature_extractor", trainer.processing_class)
    norm = getattr(getattr(trainer.model, "config", None), "feat_extract_norm", None)
    return norm is None or getattr(extractor, "return_attention_mask", norm != "group")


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
