"""Batching data that is too big to index.

A sample passes through the modules in this order:

1. `_dealing` decides which lane reads which shards.
2. `_reading` reads and measures the samples, in `_readers`' processes if there are any.
3. `_intake` takes them from several shards and sources, to fill a `_lane`'s window.
4. `_windows` cuts long samples into pieces, and lets the policy put the pieces into batches.
5. `_steps` decides how many batches each lane serves, and at which steps.
6. `_rounds` runs all that in a background thread, and talks to the other ranks.
7. `_queue` hands the steps to the loop, which knows a stream only as a `_feed`.

`_backlog` records what is unserved, `_place` adds the step, and `_state` saves and loads that.
`_changes` carries a backlog over to other lanes or data.

The modules share these terms:

- A *lane* has its own shards and window, and gives one batch to each step. A rank serves some.
- A *party* is the lanes that plan their steps together: all, unless the ranks do not talk.
- A *lap* is one reading of a whole source. An epoch is one lap; a `Mix` makes many.
- A *part* is the samples of one shard that one lane has to read.
- A *piece* is what a batch holds: a whole sample, or a slice of one that was too long.
- A *round* is a run of steps that the lanes agree on at once, about one window's worth. What a
  lane has read and not served is *held*, and is cut anew with the next round's window.
"""

from omniloader.streaming.loader import StreamLoader
from omniloader.streaming.mix import Mix
from omniloader.streaming.sources import Shards

__all__ = ["Mix", "Shards", "StreamLoader"]
