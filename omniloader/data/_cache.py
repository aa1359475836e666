"""The length cache: a plain `.npy` array, checked against the dataset whenever it is read."""

from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from uuid import uuid4

import numpy as np

from omniloader._checks import Array, non_negative_numbers

_SPOT_CHECKS = 16
_REMEDY = "delete it to measure again"


def spread(size: int) -> Array:
    """Return a few indices, spread evenly from the first sample to the last."""
    return np.linspace(0, size - 1, min(_SPOT_CHECKS, size), dtype=int)


def read_cache(path: Path, dataset: Any, measure: Any, column: Array | None) -> Array:
    """Return the cached lengths, if they agree with a stored `column` or with a few samples."""
    try:
        with path.open("rb") as file:
            lengths = non_negative_numbers("lengths", np.lib.format.read_array(file))
    except (ValueError, TypeError) as error:
        raise ValueError(f"cache {path} holds no lengths ({error}); {_REMEDY}") from None
    if len(lengths) != len(dataset):
        raise ValueError(
            f"cache {path} has {len(lengths)} lengths for {len(dataset)} samples; {_REMEDY}"
        )
    if column is not None and column.shape == lengths.shape:
        suspects = np.flatnonzero(~_agree(lengths, column))
    else:
        suspects = np.union1d(spread(len(lengths)), _longest(lengths))
    for index in suspects.tolist():
        cached, length = lengths[index], measure(dataset[index], index)
        now = np.zeros_like(cached) if length is None else np.asarray(length)
        if cached.shape != now.shape or not _agree(cached, now).all():
            raise ValueError(
                f"cache {path} has {cached.tolist()} for sample {index}, not {now.tolist()}; "
                f"{_REMEDY}"
            )
    return lengths


def check_writable(path: Path) -> None:
    """Raise if the cache cannot be written. Call it before the slow scan of the dataset."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise type(error)(f"cannot write the cache {path} ({error}); choose another path") from None


def write_cache(path: Path, lengths: Array) -> None:
    draft = path.with_name(f".{uuid4().hex}.npy")  # several ranks may write at once
    try:
        np.save(draft, lengths)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _longest(lengths: Array) -> Array:
    """Return the longest samples of each field. A new truncation limit changes only those."""
    count = min(_SPOT_CHECKS, len(lengths))
    return np.argpartition(lengths, -count, axis=0)[-count:].ravel()


def _agree(cached: Array, fresh: Array) -> Array:
    # A formatted Hugging Face dataset serves a stored float64 as float32.
    is_float = "f" in (cached.dtype.kind, fresh.dtype.kind)
    return np.isclose(cached, fresh, rtol=2**-23, atol=0) if is_float else cached == fresh
