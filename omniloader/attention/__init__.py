"""Attention that stays inside each sample of a pack, and checks that batching changes no result."""

from omniloader.attention._pack_check import check_model, check_packing, packing_fault, packs_tokens
from omniloader.attention._padding_check import padding_fault
from omniloader.attention._running import is_causal
from omniloader.attention.packed import packed_attention

__all__ = [
    "check_model",
    "check_packing",
    "is_causal",
    "packed_attention",
    "packing_fault",
    "packs_tokens",
    "padding_fault",
]
