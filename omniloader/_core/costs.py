"""What samples and batches cost."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from omniloader._checks import Array
from omniloader._core.plan import field_sum, widened

Cost: TypeAlias = Callable[[Array], ArrayLike]

_PROBES = 4096


@dataclass(frozen=True)
class Pricing:
    """A pack costs the sum over its samples, and a padded batch its count times its longest.

    Without a `cost`, a sample costs its length, summed over the fields. The methods take `room`:
    the lengths after the regime's rounding.
    """

    packed: bool = False
    cost: Cost | None = None

    def of_samples(self, room: Array) -> Array:
        room = widened(room)
        if self.cost is None or not len(room):
            return field_sum(room)
        costs = np.asarray(self.cost(room))
        if costs.shape != room.shape[:1] or costs.dtype.kind not in "iuf":
            raise ValueError(
                f"cost must return one number for each sample, but for lengths of shape "
                f"{room.shape} it returned shape {costs.shape} of {costs.dtype}"
            )
        if not (costs.min() >= 0 and np.isfinite(costs.max())):
            at = np.flatnonzero(~(np.isfinite(costs) & (costs >= 0)))[0]
            raise ValueError(
                f"cost must be finite and not negative, but is {costs[at]} for length {room[at]}"
            )
        return widened(costs)

    def of_batches(self, room: Array, offsets: Array) -> Array:
        """Return each batch's cost. `room` is in plan order."""
        if self.packed:
            return np.add.reduceat(self.of_samples(room), offsets[:-1])
        return self.of_samples(np.maximum.reduceat(room, offsets[:-1])) * np.diff(offsets)

    def of_prefixes(self, room: Array) -> Array:
        """Return the cost of a batch of the first sample, of the first two, and so on."""
        if self.packed:
            return np.cumsum(self.of_samples(room))
        return self.of_samples(np.maximum.accumulate(room)) * np.arange(1, len(room) + 1)

    def check(self, room: Array) -> None:
        """Refuse a cost that falls as one field of these lengths grows."""
        if self.cost is None or not len(room):
            return
        self.of_samples(room)
        if room.ndim == 1:
            values = np.unique(room)
            shorter, longer = values[:-1], values[1:]
        else:
            some = room[:: -(-len(room) // _PROBES)]
            grown = np.maximum(some, np.roll(some, 1, axis=0))
            fields = np.eye(room.shape[1], dtype=bool)
            shorter = np.tile(some, (len(fields), 1))
            longer = np.concatenate([np.where(field, grown, some) for field in fields])
        before, after = self.of_samples(shorter), self.of_samples(longer)
        for at in np.flatnonzero(after < before):
            raise ValueError(
                f"cost must never fall as a length grows, but falls from {before[at]} for length "
                f"{shorter[at]} to {after[at]} for length {longer[at]}"
            )
