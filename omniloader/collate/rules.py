"""Rules that tell a collator what to do with one key of a sample."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

from omniloader._checks import one_of
from omniloader._core.regimes import Regime

__all__ = ["Concat", "Keep", "Pad", "Padded", "Stack"]


@dataclass(frozen=True)
class Pad:
    """Pad one axis, or several. The other axes must have the same size in every sample.

    The mask has the batch axis and the padded axes. Options left at `None` come from the collator.

    Args:
        axis: The axis to pad, or a tuple of axes, counted without the batch axis. Use `(0, 1)` for
            a list of sequences, such as a sample's negatives.
        value: The value to pad with.
        side: Which side to pad on.
        regime: The length to pad to: one regime, or a tuple with one regime for each axis.

    Examples:
        >>> from omniloader import DynamicCollator
        >>> collate = DynamicCollator(rules={"audio": Pad(axis=-1)})
        >>> batch = collate([{"audio": [[1, 2, 3]]}, {"audio": [[4]]}])
        >>> batch["audio"].tolist(), batch["audio_mask"].tolist()
        ([[[1, 2, 3]], [[4, 0, 0]]], [[True, True, True], [True, False, False]])
    """

    axis: int | tuple[int, ...] = 0
    _: KW_ONLY
    value: float | None = None
    side: Literal["right", "left"] | None = None
    regime: Regime | tuple[Regime, ...] | None = None

    def __post_init__(self) -> None:
        for axis in self.axes:
            _check_axis(axis)
        if not self.axes or len(set(self.axes)) < len(self.axes):
            raise ValueError(f"axis must name one or more different axes, got {self.axis}")
        if not isinstance(self.value, Real | None):
            raise TypeError(f"value must be a number, got {self.value!r}")
        if self.side is not None:
            one_of("side", self.side, ("right", "left"))
        regimes = self.regime if isinstance(self.regime, tuple) else (self.regime,)
        if self.regime is not None and not all(isinstance(each, Regime) for each in regimes):
            raise TypeError(f"regime must be a Regime such as NativeLength(), got {self.regime!r}")
        if isinstance(self.regime, tuple) and len(regimes) != len(self.axes):
            raise ValueError(f"got {len(regimes)} regimes for axis={self.axis}; give one for each")

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """The padded axes, always as a tuple."""
        return self.axis if isinstance(self.axis, tuple) else (self.axis,)


@dataclass(frozen=True)
class Stack:
    """Stack values that all have the same shape, such as class vectors. They are never padded.

    Examples:
        >>> from omniloader import DynamicCollator, NativeLength
        >>> collate = DynamicCollator(regime=NativeLength(8), rules={"classes": Stack()})
        >>> batch = collate([{"ids": [5, 6], "classes": [0.2, 0.3, 0.5]}])
        >>> batch["ids"].shape, batch["classes"].shape
        (torch.Size([1, 8]), torch.Size([1, 3]))
    """


@dataclass(frozen=True)
class Concat:
    """Concatenate values such as image patches along an axis, without adding a batch axis.

    A value that is missing, `None` or `[]` adds nothing. If no sample adds anything, the batch
    holds `None`. If no sample has the key at all, the batch does not have it either.

    Examples:
        >>> from omniloader import DynamicCollator
        >>> DynamicCollator(rules={"x": Concat()})([{"x": [1, 2]}, {}, {"x": [3]}])
        {'x': tensor([1, 2, 3])}
    """

    axis: int = 0

    def __post_init__(self) -> None:
        _check_axis(self.axis)


@dataclass(frozen=True)
class Keep:
    """List the values as they are, with `None` where a sample lacks one."""


class Padded(NamedTuple):
    """A padded item of a tuple sample.

    Attributes:
        values: The padded batch.
        mask: True on real steps. It has the batch axis and the padded axes.
        lengths: Each sample's length. Its shape is `[batch]`, or `[batch, axes]` if several axes
            are padded.
    """

    values: Tensor
    mask: Tensor
    lengths: Tensor


Key: TypeAlias = str | int
Rule: TypeAlias = Pad | Stack | Concat | Keep
Rules: TypeAlias = Mapping[Any, "Rule | Rules"]


def checked_rules(rules: Rules | None, name: str = "rules") -> dict[Any, Any]:
    """Return a copy of `rules` as nested dicts."""
    if not isinstance(rules, Mapping | None):
        raise TypeError(
            f"{name} must map keys or positions to rules such as Pad() or Stack(), got {rules!r}"
        )
    checked = dict(rules or {})
    for key, rule in checked.items():
        if isinstance(rule, Mapping):
            checked[key] = checked_rules(rule, f"{name}[{key!r}]")
        elif not isinstance(rule, Rule):
            raise TypeError(
                f"{name}[{key!r}] must be Pad(), Stack(), Concat(), Keep() or a mapping of them, "
                f"got {rule!r}"
            )
    return checked


def _check_axis(axis: object) -> None:
    if isinstance(axis, bool) or not isinstance(axis, Integral):
        raise TypeError(f"an axis must be an integer, got {axis!r}")
