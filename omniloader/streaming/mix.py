"""Several sources, read in fixed shares."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

from omniloader._checks import one_of, positive_number
from omniloader.streaming.sources import check_source

__all__ = ["Mix"]

Weights: TypeAlias = Sequence[float] | Mapping[Any, float]


class Mix:
    """Several sources read in fixed shares, without end or for `total_tokens`.

    A source that has been read to its end starts again, with its shards in a new order.

    Args:
        sources: A list or dict of streams. A state knows each by its index or its key.
        weights: Each source's share, as a list or dict. For a schedule, a function that returns
            them from the number of tokens that all ranks have served so far.
        by: Whether the shares are of `"tokens"` or of `"samples"`.
        total_tokens: End the epoch after this many tokens, counted over all ranks. Each lane ends
            with a whole sample, so it may serve up to one more.

    Examples:
        >>> from omniloader import Buckets, Loader
        >>> mix = Mix({"short": ["a"], "long": ["bbb"]}, {"short": 1, "long": 1})
        >>> sorted(next(iter(Loader(mix, Buckets(4), len, window=4, collate_fn=list))))
        ['a', 'a', 'a', 'bbb']
    """

    def __init__(
        self,
        sources: Sequence[Any] | Mapping[Any, Any],
        weights: Weights | Callable[[float], Weights],
        *,
        by: str = "tokens",
        total_tokens: float | None = None,
    ) -> None:
        if not isinstance(sources, list | tuple | Mapping):
            raise TypeError(f"sources must be a list or a dict, got {reprlib.repr(sources)}")
        self.sources = dict(sources if isinstance(sources, Mapping) else enumerate(sources))
        if not self.sources:
            raise ValueError("sources is empty; give at least one")
        for source in self.sources.values():
            if isinstance(source, Mix):
                raise TypeError(
                    "a Mix cannot hold a Mix; list all sources in one, with their final shares"
                )
            check_source(source)
        self.weights, self.by = weights, one_of("by", by, ("tokens", "samples"))
        self.total_tokens = (
            None if total_tokens is None else positive_number("total_tokens", total_tokens)
        )
        self.shares(0)

    def shares(self, tokens: float) -> list[float]:
        """Return the sources' shares, which sum to 1, after `tokens` tokens."""
        if self.total_tokens:  # lanes may run past the end, where a schedule need not be defined
            tokens = min(tokens, max(self.total_tokens - 1, 0))
        weights: Any = self.weights(tokens) if callable(self.weights) else self.weights
        if isinstance(weights, Mapping):
            if weights.keys() != self.sources.keys():
                raise ValueError(
                    f"weights names {list(weights)}, but the sources are {list(self.sources)}"
                )
            weights = [weights[name] for name in self.sources]
        values = weights.tolist() if hasattr(weights, "tolist") else weights
        if not isinstance(values, Sequence) or len(values) != len(self.sources):
            raise ValueError(
                f"weights must have an entry for each of the {len(self.sources)} sources, "
                f"got {weights!r}"
            )
        is_sound = all(isinstance(value, Real) and not value < 0 for value in values)
        if not (is_sound and 0 < (total := sum(values)) < math.inf):
            raise ValueError(f"weights must be finite, not negative and not all 0, got {values}")
        return [float(value / total) for value in values]
