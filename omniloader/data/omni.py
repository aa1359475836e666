"""Several datasets with different keys, read as one."""

import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from typing_extensions import override

from omniloader._tensors import is_array, to_tensor
from omniloader.data.lengths import sequence_lengths
from omniloader.data.schema import DatasetSchema, TensorSpec, UnifiedSchema
from omniloader.sampling.indices import OmniSampler
from omniloader.sampling.mixing import MixingStrategy, ProportionalStrategy
from omniloader.sampling.subsampling import SubsampleConfig

__all__ = ["OmniLoader"]


class OmniLoader(Dataset[dict[str, Any]]):
    """Read several datasets of dicts as one map-style dataset, even if their keys differ.

    Every sample has the keys of all the schemas, each with a bool `<key>_mask`. If a dataset does
    not declare a key, or gives `None` for it, the value is the key's placeholder and its mask is
    false. A dataset's own `<key>_mask` is respected. Keys that are in no schema are passed through,
    except for tensors and arrays, which are dropped.

    Args:
        datasets: Map-style datasets whose samples are dicts.
        schemas: One schema for each dataset.
        schema: The keys to serve; by default, the union of `schemas`.
        pad_features: `True` pads or crops every sequence to its `time_dim`. `False` leaves the
            padding to a collator, and a missing sequence is then a single masked step.

    Attributes:
        schema: The unified schema.
        dataset_sizes: The size of each dataset.

    Examples:
        >>> text = DatasetSchema([TensorSpec("text", time_dim=4, dtype="int64")])
        >>> OmniLoader([[{"text": [7, 8]}]], [text])[0]
        {'text': tensor([7, 8, 0, 0]), 'text_mask': tensor([ True,  True, False, False])}
    """

    def __init__(
        self,
        datasets: Sequence[Any],
        schemas: Sequence[DatasetSchema],
        schema: UnifiedSchema | None = None,
        pad_features: bool = True,
    ) -> None:
        self._datasets, self._schemas = list(datasets), list(schemas)
        if not self._datasets or len(self._datasets) != len(self._schemas):
            raise ValueError(
                "give one or more datasets and one schema for each, got "
                f"{len(self._datasets)} datasets and {len(self._schemas)} schemas"
            )
        served = self._schemas if schema is None else [schema]
        self.schema = schema if isinstance(schema, UnifiedSchema) else UnifiedSchema(served)
        UnifiedSchema([self.schema, *self._schemas])  # refuses specs that disagree
        self.dataset_sizes = [len(dataset) for dataset in self._datasets]
        self._starts = [0, *accumulate(self.dataset_sizes)]
        self._pad_features = pad_features

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """Return which dataset holds sample `index`, and its index there."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is outside the {len(self)} samples")
        index = int(index) % len(self)
        dataset = bisect_right(self._starts, index) - 1
        return dataset, index - self._starts[dataset]

    @override
    def __getitem__(self, index: int) -> dict[str, Any]:
        source, where = self._read(index)
        sample: dict[str, Any] = {}
        for spec in self.schema.specs:
            value, mask = _native(spec, source, where)
            if self._pad_features and spec.is_sequence:
                value = _fitted(value, spec.placeholder_value())
                mask = _fitted(mask, spec.placeholder_mask())
            sample[spec.name], sample[f"{spec.name}_mask"] = value, mask
        others = (key for key in source if key not in sample and not is_array(source[key]))
        return sample | {key: source[key] for key in others}

    def make_sampler(
        self,
        strategy: MixingStrategy | None = None,
        seed: int = 0,
        subsample: Sequence[SubsampleConfig | None] | None = None,
        epoch: int = 0,
    ) -> OmniSampler:
        """Return a sampler that mixes the datasets by `strategy`.

        The default strategy uses every sample once, and takes `seed` and `subsample`. If you pass
        a strategy, give those two arguments to the strategy instead.
        """
        if strategy is None:
            strategy = ProportionalStrategy(self.dataset_sizes, seed, subsample)
        sampler = OmniSampler(strategy, epoch)
        if strategy.sizes != self.dataset_sizes:
            raise ValueError(f"strategy has sizes {strategy.sizes}, not {self.dataset_sizes}")
        ignored = subsample is not None and subsample is not strategy.subsample
        if ignored or seed not in (0, strategy.seed):
            raise ValueError("pass seed and subsample to the strategy; here they have no effect")
        return sampler

    def sequence_lengths(
        self, *keys: str, num_workers: int = 0, cache: str | os.PathLike[str] | None = None
    ) -> list[Any]:
        """Return each sample's unpadded length. With several keys, each sample gets a row.

        A missing sequence has length 0. The options are those of `omniloader.sequence_lengths`.
        """
        sequences = [spec.name for spec in self.schema.specs if spec.is_sequence]
        if not keys or not set(keys) <= set(sequences):
            raise ValueError(f"keys must be among the sequences {sequences}, got {list(keys)}")
        measure = partial(self._measure, keys)
        lengths = sequence_lengths(range(len(self)), measure, num_workers=num_workers, cache=cache)
        return lengths.tolist()

    def _measure(self, keys: Sequence[str], index: int) -> int | tuple[int, ...]:
        sample, where = self._read(index)
        lengths = tuple(
            0 if sample[key] is None else len(_native(self.schema.spec(key), sample, where)[0])
            for key in keys
        )
        return lengths if len(keys) > 1 else lengths[0]

    def _read(self, index: int) -> tuple[dict[str, Any], str]:
        """Return a source's sample, with `None` for the keys that its schema leaves out."""
        dataset, local = self.locate(index)
        sample, where = self._datasets[dataset][local], f"sample {local} of dataset {dataset}"
        if not isinstance(sample, Mapping):
            raise TypeError(f"{where} must be a dict, got a {type(sample).__name__}")
        declared = self._schemas[dataset].keys
        if missing := sorted(declared & self.schema.keys - sample.keys()):
            raise ValueError(
                f"{where} has the keys {list(sample)}, but its schema declares {missing[0]!r}; "
                "if a sample has no value, set the key to None"
            )
        return {**sample, **dict.fromkeys(self.schema.keys - declared)}, where


def _native(spec: TensorSpec, sample: Mapping[str, Any], where: str) -> tuple[Tensor, Tensor]:
    """Return a key's unpadded value and its mask."""
    axes = int(spec.is_sequence)
    if sample[spec.name] is None:
        value = torch.full((1,) * axes + spec.trailing_shape, spec.placeholder, dtype=spec.dtype)
        return value, torch.zeros((1,) * axes, dtype=torch.bool)
    value = to_tensor(sample[spec.name], f"{spec.name!r} in {where}", spec.dtype)
    if axes and value.shape == (0,):
        value = value.reshape(0, *spec.trailing_shape)
    if value.ndim < axes or value.shape[axes:] != spec.trailing_shape:
        wanted = ("time",) * axes + spec.trailing_shape
        raise ValueError(f"{spec.name!r} in {where} has shape {tuple(value.shape)}, not {wanted}")
    mask = torch.ones(value.shape[:axes], dtype=torch.bool)
    if (supplied := sample.get(f"{spec.name}_mask")) is not None:
        supplied = to_tensor(supplied, f"'{spec.name}_mask' in {where}")
        if supplied.shape not in ((), mask.shape):
            raise ValueError(
                f"'{spec.name}_mask' in {where} has shape {tuple(supplied.shape)}, "
                f"not {tuple(mask.shape)}"
            )
        mask &= supplied.bool()
    return value, mask


def _fitted(value: Tensor, blank: Tensor) -> Tensor:
    blank[: len(value)] = value[: len(blank)]
    return blank
