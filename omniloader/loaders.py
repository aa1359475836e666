from omniloader.loading.labelled import make_loader

__all__ = ["make_loader"]
