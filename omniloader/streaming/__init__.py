"""Batching data that is too big to index. `docs/architecture.md` explains the words.

A sample passes through the modules in this order:

1. `_dealing` decides which lane reads which shards.
2. `_reading` reads and measures the samples, in `_readers`' processes if there are any.
3. `_mixing` draws them from several shards and sources, to fill a `_lane`'s window.
4. `_windows` cuts long samples into pieces, and `_batching` lets the policy batch the pieces.
5. `_sharing` decides how many steps the lanes' batches make, and which lane serves which.
6. `_rounds` runs all that in a background thread, and talks to the other ranks.
7. `_queue` hands the steps to the loop, which knows a stream only as a `_feed`.

`_place` says how far a stream has come. `_resuming` makes a place of a saved state, and `_changes`
carries it over to other lanes or data. `_checking` notices a shard that was edited meanwhile.
"""

from omniloader.streaming.loader import StreamLoader
from omniloader.streaming.mix import Mix
from omniloader.streaming.sources import Shards

__all__ = ["Mix", "Shards", "StreamLoader"]
