"""Collators, which turn a list of samples into a padded or packed batch."""

from omniloader._core.regimes import FixedLength, NativeLength, Regime, TieredLength
from omniloader.collate.dynamic import DynamicCollator
from omniloader.collate.functions import pad_collate, unified_collate
from omniloader.collate.packed import PackedCollator
from omniloader.collate.rules import Concat, Keep, Pad, Padded, Stack

__all__ = [
    "Concat",
    "DynamicCollator",
    "FixedLength",
    "Keep",
    "NativeLength",
    "PackedCollator",
    "Pad",
    "Padded",
    "Regime",
    "Stack",
    "TieredLength",
    "pad_collate",
    "unified_collate",
]
