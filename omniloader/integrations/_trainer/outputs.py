"""A model's outputs and labels, cut into samples and joined again in another order."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omniloader._tensors import IGNORE_INDEX


def unpacked(outputs: Any, inputs: Mapping[str, Any], size: int) -> Any:
    """If `inputs` is a pack of `size` samples, return `outputs` with a padded row for each."""
    tokens, positions = inputs.get("input_ids"), inputs.get("position_ids")
    if "cu_seq_lens_q" in inputs:
        bounds = inputs["cu_seq_lens_q"].tolist()
    elif size > 1 and tokens is not None and len(tokens) == 1 and positions is not None:
        bounds = [*(positions[0] == positions[0, 0]).nonzero()[:, 0].tolist(), len(tokens[0])]
    else:
        return outputs

    def rows(pack: Tensor) -> Tensor:
        if not pack.ndim:
            return pack
        samples = [pack[0, bounds[i] : bounds[i + 1]] for i in range(size)]
        return pad_sequence(samples, batch_first=True, padding_value=IGNORE_INDEX)

    return recursively_apply(rows, outputs)


def split(batch: Any, size: int) -> list[Any]:
    """Return `size` batches of one sample. A lone number, such as a loss, goes into each."""
    if batch is None:
        return [None] * size
    if isinstance(batch, Mapping):
        columns = {key: split(value, size) for key, value in batch.items()}
        return [{key: column[i] for key, column in columns.items()} for i in range(size)]
    if isinstance(batch, tuple):
        columns = [split(value, size) for value in batch]  # type: ignore[assignment]
        return [tuple(column[i] for column in columns) for i in range(size)]
    if isinstance(batch, Tensor) and not batch.ndim:
        return [batch[None]] * size
    if isinstance(batch, Tensor | list) and len(batch) == size:
        return [batch[i : i + 1] for i in range(size)]
    got = f"{len(batch)} rows" if isinstance(batch, Tensor | list) else type(batch).__name__
    raise ValueError(
        f"{size} samples gave an output with {got}, which cannot be put in dataset order; leave "
        "that output out with ignore_keys, or set prediction_loss_only=True"
    )


def as_tuples(outputs: Any) -> Any:
    """Return `outputs` without lists. They hold layers, whereas lists of labels hold samples."""
    if isinstance(outputs, Mapping):
        return {key: as_tuples(value) for key, value in outputs.items()}
    return tuple(map(as_tuples, outputs)) if isinstance(outputs, list | tuple) else outputs


def joined(batches: list[Any]) -> Any:
    """Return batches of one sample as one batch. Tensors are padded with -100."""
    first = batches[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: joined([batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple):
        return tuple(joined(list(parts)) for parts in zip(*batches, strict=True))
    if isinstance(first, list):
        return list(chain.from_iterable(batches))
    widest = [max(sizes) for sizes in zip(*(batch.shape[1:] for batch in batches), strict=True)]
    if all(batch.shape == first.shape for batch in batches):
        return torch.cat(batches)
    whole = first.new_full((len(batches), *widest), IGNORE_INDEX)
    for row, batch in zip(whole, batches, strict=True):
        row[tuple(map(slice, batch.shape[1:]))] = batch[0]
    return whole
