"""Inference: one output for each sample, in the data's order, in memory or in a folder."""

import os
from collections.abc import Callable, Collection
from typing import Any

import torch

from omniloader._run.serving import Server
from omniloader.data._remote import needs
from omniloader.loading.mapping._calls import Calls
from omniloader.loading.mapping._gathering import gathered
from omniloader.loading.mapping._outputs import rows_of
from omniloader.loading.mapping._parts import IndexedParts, StreamParts, check_one_output_each

__all__ = ["check_one_output_each", "map_data", "rows_of"]


@torch.no_grad()
def map_data(
    server: Server,
    fn: Callable[[Any], Any],
    to: str | os.PathLike[str] | None,
    per_token: bool | Collection[Any],
    verify: bool,
) -> list[Any] | None:
    """Do what `Loader.map` says."""
    if isinstance(per_token, str) or not isinstance(per_token, bool | Collection):
        raise TypeError(f"per_token must be True, False or a list of keys, got {per_token!r}")
    if to is None and not verify:
        raise ValueError("verify has no effect without to")
    feed, settings, calls = server.feed, server.settings, Calls(server, fn, per_token)
    if settings.sampler is not None:
        server.warn("sampler has no effect on map, which takes each sample of the data once")
    source = (
        StreamParts(settings, server.warn)
        if feed.size is None
        else IndexedParts(feed, settings.window, at_once=to is None)
    )
    if to is None:
        return gathered(source, calls)
    needs("pyarrow", "and writing Parquet")
    from omniloader.loading.mapping._writing import write_missing

    write_missing(source, calls, os.fspath(to), verify)
    return None
