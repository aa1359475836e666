"""Batching data that is too big to index.

A sample passes through the modules in this order:

1. `_dealing` decides which rank reads which shards.
2. `_reading` reads and measures the samples, in `_readers`' processes if there are any.
3. `_interleaving` and `_intake` take them from several shards and sources, to fill a window.
4. `_fitting` splits, truncates or skips those that are too long.
5. `_windows` lets the policy cut the window into batches.
6. `_rounds` decides how many batches every rank serves. The ranks talk through `_peers`.
7. `_workers` loads and collates each batch.

`_planner` runs steps 1 to 6 in a background thread, and `_pass` serves the result to the training
loop. `_place` records how far a rank has come, and `_state` saves and loads that.

The modules share these terms:

- A *pass* is one `for` loop over the loader.
- A *lap* is one reading of a whole source. An epoch is one lap; a `Mix` makes many.
- A *part* is the samples of one shard that one rank has to read.
- A *piece* is what a batch holds: a whole sample, or a slice of one that was too long.
- A piece's *name* is its source, shard, position and token offset. A state holds only names.
- A *round* is a run of steps that the ranks agree on at once, about one window's worth.
- A *place* is all that a rank needs to continue from some step.
"""

from omniloader.streaming.loader import StreamLoader
from omniloader.streaming.mix import Mix
from omniloader.streaming.sources import Shards

__all__ = ["Mix", "Shards", "StreamLoader"]
