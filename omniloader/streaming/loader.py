"""A loader that serves a stream's batches as lists of samples."""

from typing import Any

from typing_extensions import Self, override

from omniloader._core.policies import Policy
from omniloader._run.loader import BaseLoader, Built
from omniloader._run.settings import Settings
from omniloader._samples import Key
from omniloader.streaming._feed import stream_feed

__all__ = ["StreamLoader"]


class StreamLoader(BaseLoader):
    """`Loader`'s batches of a stream, with no default collator and no `steps`.

    Args:
        source: `Shards`, a `Mix`, or anything else that can be iterated again. Even a list is read
            as a stream.
        policy: How samples are batched: `Buckets`, `Budget`, `Packs` or a `Policy` of your own.
        length: As for `Loader`.
        **options: `Loader`'s other arguments. Without `collate_fn`, a batch is a list of samples.

    Examples:
        >>> from omniloader import Packs
        >>> documents = [{"ids": [1, 2, 3, 4, 5, 6]}, {"ids": [7, 8]}]
        >>> for pack in StreamLoader(documents, Packs(4, oversize="split"), "ids", shuffle=False):
        ...     print(sorted(piece["ids"] for piece in pack))
        [[1, 2, 3, 4]]
        [[5, 6], [7, 8]]
    """

    def __init__(
        self, source: Any, policy: Policy, length: Key | None = None, **options: Any
    ) -> None:
        super().__init__(Settings(source, policy, length).changed(policy=policy, **options))

    @override
    def _build(self, settings: Settings) -> Built:
        settings.refuse(("pad_id", "causal"), "without the default collator of Loader")
        return stream_feed(settings), settings.collate_fn

    @override
    def replace(self, **changes: Any) -> Self:
        return super().replace(**{"data" if k == "source" else k: v for k, v in changes.items()})

    @property
    @override
    def counts(self) -> dict[Any, dict[str, float]]:
        """Each source's `samples`, `tokens` and `skipped`, and any `unreadable` or `repeated`."""
        always, if_any = ("samples", "tokens", "skipped"), ("unreadable", "repeated")
        return {
            source: {name: n for name, n in row.items() if name in always or (n and name in if_any)}
            for source, row in super().counts.items()
        }
