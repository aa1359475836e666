"""A stream as the shards that `map` reads, and what tells them from other data."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from zlib import crc32

from omniloader._core.policies import Buckets
from omniloader._run.ranks import World
from omniloader._run.settings import Settings
from omniloader.data._files import is_url
from omniloader.data._remote import located, patiently
from omniloader.streaming._dealing import Dealer
from omniloader.streaming._feed import stream_feed
from omniloader.streaming._mixing import Mixer
from omniloader.streaming._place import Start
from omniloader.streaming._reading import Reading
from omniloader.streaming.mix import Mix
from omniloader.streaming.sources import Shards, as_shards

_TAGS = ("ETag", "crc32c", "blob_id")  # of a file's bytes: on the web and S3, on GCS, on the Hub


def shards_of(settings: Settings) -> Shards:
    """Return the stream as shards. A `Mix` is one: what it draws on one rank, unshuffled."""
    if not isinstance(mix := settings.data, Mix):
        return as_shards(settings.data, False)
    if mix.total_tokens is None:
        raise ValueError("this Mix never ends; give it total_tokens, or map each of its sources")
    # A policy that skips or cuts samples would change what is drawn.
    plain = replace(settings, policy=Buckets(1), shuffle=False, grid_size=1)
    feed: Any = stream_feed(plain)(World(1, 0, None))
    start = feed.first_place()
    shares = [mix.shares(mix.total_tokens * tenth / 10) for tenth in range(10)]
    facts = start.setup.listings, start.setup.widths, shares, mix.by, mix.total_tokens
    return Shards([f"mix {crc32(repr(facts).encode()):08x}"], partial(_drawn, start))


def _drawn(start: Start, _: str) -> Iterator[Any]:
    deal = Dealer(start.setup.listings, range(1), None, 0).cycle
    mixer = Mixer(start.setup, start.progress, deal, Reading(start.setup).chunks)
    while not mixer.is_exhausted:
        yield from mixer.take(1, 1, mixer.drawn, 0, {}).samples


def content_tag(path: str) -> str | None:
    """Return what changes with a file's bytes. Its date would differ between copies of it."""
    if is_url(path):
        system, name = located(path)
        return next(filter(None, map(patiently(system.info, name).get, _TAGS)), None)
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**20):
            checksum = crc32(block, checksum)
    return f"{checksum:08x}"
