"""Batching data that is too big to index.

A sample travels through the modules in this order:

    sources   _dealing     _reading,    _fitting   _intake      _windows   _rounds,     _workers
                           _readers                                        _peers
    shards -> a rank's  -> samples   -> pieces  -> a window  -> batches -> steps of  -> collated
              parts        and lengths  that fit   of pieces               all ranks    batches

`_planner` runs all but the last of these in a background thread, a round at a time, and `_pass`
serves the rounds to the loop. `_tables` holds pieces and batches, `_place` says where a rank
stands, and `_state` saves that.
"""

from omniloader.streaming.loader import StreamLoader
from omniloader.streaming.sources import Mix, Shards

__all__ = ["Mix", "Shards", "StreamLoader"]
