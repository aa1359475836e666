"""Turning samples into a batch: how long to pad, and with what."""

from omniloader.collate.dynamic import DynamicCollator, pad_collate, unified_collate
from omniloader.collate.packed import PackedCollator
from omniloader.collate.regimes import FixedLength, NativeLength, Regime, TieredLength

__all__ = [
    "DynamicCollator",
    "FixedLength",
    "NativeLength",
    "PackedCollator",
    "Regime",
    "TieredLength",
    "pad_collate",
    "unified_collate",
]
