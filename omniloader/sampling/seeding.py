"""Seeds for your own index streams and augmentations."""

from omniloader._core.seeding import epoch_seed

__all__ = ["epoch_seed"]
