"""Schemas, which describe the keys of a dataset's samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from omniloader._checks import whole_number, whole_number_or_none
from omniloader._tensors import IGNORE_INDEX, check_fill, is_label

__all__ = ["DatasetSchema", "TensorSpec", "UnifiedSchema"]


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The shape, dtype and placeholder of one key of a sample.

    Args:
        name: The key.
        feature_dim: Short for `shape=(feature_dim,)`.
        shape: The shape of the value or, for a sequence, of one step. By default, a scalar.
        time_dim: Set it to make the key a sequence. It is the length that `FixedLength()` and
            `OmniLoader(pad_features=True)` pad or crop to.
        dtype: A torch dtype, or its name.
        placeholder: The value for padding, and for samples that lack the key. The default is 0.
            For integer `labels` and `shift_labels` it is -100, which losses ignore, and a sequence
            of unsigned labels becomes int64 so that it can hold -100.

    Examples:
        >>> TensorSpec("audio", feature_dim=80, time_dim=1000).value_shape
        (1000, 80)
    """

    name: str
    feature_dim: int | None = field(compare=False, repr=False)
    shape: tuple[int, ...] | None
    time_dim: int | None
    dtype: torch.dtype
    placeholder: float = field(compare=False)
    # Specs compare placeholders as text, because NaN is a common one and NaN != NaN.
    _placeholder: str = field(init=False, repr=False)

    def __init__(
        self,
        name: str,
        feature_dim: int | None = None,
        shape: Sequence[int] | None = None,
        time_dim: int | None = None,
        dtype: torch.dtype | str = torch.float32,
        placeholder: float | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be a non-empty string, got {name!r}")
        if shape is not None:
            shape = tuple(whole_number(f"each size in the shape of {name!r}", n) for n in shape)
            if not shape:
                raise ValueError(f"the shape of {name!r} is empty; leave it out for a scalar")
        if feature_dim is not None:
            feature_dim = whole_number(f"feature_dim of {name!r}", feature_dim)
            if shape not in (None, (feature_dim,)):
                raise ValueError(f"{name!r} has feature_dim={feature_dim} and {shape=}; give one")
            shape = (feature_dim,)
        known = getattr(torch, dtype.removeprefix("torch."), 0) if isinstance(dtype, str) else dtype
        if not isinstance(known, torch.dtype):
            raise ValueError(f"dtype of {name!r} must be a torch dtype or its name, got {dtype!r}")
        if placeholder is None:
            placeholder = 0.0
            if is_label(name, known) and (known.is_signed or time_dim is not None):
                placeholder, known = IGNORE_INDEX, known if known.is_signed else torch.int64
        check_fill(name, placeholder, known)
        vars(self).update(
            name=name,
            feature_dim=feature_dim,
            shape=shape,
            time_dim=whole_number_or_none(f"time_dim of {name!r}", time_dim),
            dtype=known,
            placeholder=placeholder,
            _placeholder=repr(float(placeholder)),
        )

    @property
    def is_sequence(self) -> bool:
        """Whether the value has a time axis."""
        return self.time_dim is not None

    @property
    def trailing_shape(self) -> tuple[int, ...]:
        """The shape without the time axis."""
        return self.shape or ()

    @property
    def mask_shape(self) -> tuple[int, ...]:
        """The shape of the mask: `(time_dim,)` for a sequence, and otherwise `()`."""
        return () if self.time_dim is None else (self.time_dim,)

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The whole shape. A sequence has `time_dim` steps."""
        return self.mask_shape + self.trailing_shape

    def placeholder_value(self) -> Tensor:
        """Return a new tensor of `value_shape`, filled with the placeholder."""
        return torch.full(self.value_shape, self.placeholder, dtype=self.dtype)

    def placeholder_mask(self) -> Tensor:
        """Return a new mask of `mask_shape`, false everywhere."""
        return torch.zeros(self.mask_shape, dtype=torch.bool)


class DatasetSchema:
    """The keys of one dataset.

    Attributes:
        features: The specs of the inputs.
        targets: The specs of the labels.
        specs: Both, features first.
        keys: The set of their names.
    """

    def __init__(
        self, features: Iterable[TensorSpec] = (), targets: Iterable[TensorSpec] = ()
    ) -> None:
        self.features, self.targets = tuple(features), tuple(targets)
        self.specs = self.features + self.targets
        self._by_name: dict[str, TensorSpec] = {}
        for spec in self.specs:
            if not isinstance(spec, TensorSpec):
                raise TypeError(f"features and targets must hold TensorSpecs, got {spec!r}")
            if spec.name in self._by_name:
                raise ValueError(
                    f"{spec.name!r} is declared twice; list it once, as a feature or as a target"
                )
            self._by_name[spec.name] = spec
        self.keys = set(self._by_name)
        for name in self._by_name:
            if f"{name}_mask" in self.keys:
                raise ValueError(f"'{name}_mask' is the mask of {name!r}, and needs no spec")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(features={self.features}, targets={self.targets})"


class UnifiedSchema(DatasetSchema):
    """The union of several schemas, with the attributes of a `DatasetSchema` and two more.

    Specs that have the same name must be equal.

    Attributes:
        feature_keys: The features' names, in order of first appearance.
        target_keys: The targets' names, in order of first appearance.
    """

    def __init__(self, schemas: Iterable[DatasetSchema]) -> None:
        schemas = list(schemas)
        first: dict[str, TensorSpec] = {}
        for spec in (spec for schema in schemas for spec in schema.specs):
            if first.setdefault(spec.name, spec) != spec:
                raise ValueError(f"the specs of {spec.name!r} differ: {first[spec.name]}, {spec}")
        super().__init__(
            dict.fromkeys(spec for schema in schemas for spec in schema.features),
            dict.fromkeys(spec for schema in schemas for spec in schema.targets),
        )
        self.feature_keys = [spec.name for spec in self.features]
        self.target_keys = [spec.name for spec in self.targets]

    def spec(self, name: str) -> TensorSpec:
        """Return the spec of the key `name`."""
        if name not in self._by_name:
            raise KeyError(f"the schema has no key {name!r}; its keys are {sorted(self.keys)}")
        return self._by_name[name]

    def __len__(self) -> int:
        return len(self.specs)
