"""`Loader`. It assembles the parts, and plans nothing itself."""

from omniloader.loading.loader import Loader
from omniloader.loading.steps import Step

__all__ = ["Loader", "Step"]
