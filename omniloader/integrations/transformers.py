"""omniloader for transformers models and trainers, TRL and sentence-transformers."""

from omniloader.attention import check_packing
from omniloader.integrations._attention import use_packed_attention
from omniloader.integrations._trainer.trainer import BatchSamplerTrainer
from omniloader.integrations._unpad import token_counts, unpad

__all__ = ["BatchSamplerTrainer", "check_packing", "token_counts", "unpad", "use_packed_attention"]
