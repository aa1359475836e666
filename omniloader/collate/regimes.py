"""The padding regimes. They live in the core, because the samplers count padding too."""

from omniloader._core.regimes import FixedLength, NativeLength, Regime, TieredLength

__all__ = ["FixedLength", "NativeLength", "Regime", "TieredLength"]
