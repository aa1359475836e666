"""From some of an epoch's indices to their batches."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from omniloader._checks import Array, check_range
from omniloader._core.buckets import in_whole_batches
from omniloader._core.copies import extra_copies, spread_copies
from omniloader._core.cutting import Cut, UnitTooLargeError, cut_samples, units_of
from omniloader._core.limits import Limits
from omniloader._core.plan import Plan, checksum, ranges
from omniloader._core.policies import Buckets, Policy, has_own_cut, limits_of
from omniloader._core.rules import Rules
from omniloader._core.seeding import permutation
from omniloader._core.sorting import runs_of, sort_pools
from omniloader._core.splitting import split_costliest

_POOL_BATCHES = 100


@dataclass(frozen=True)
class Grid:
    """How batches form steps. The default is no ranks: each batch is a step."""

    size: int = 1
    balance: bool = False
    tail: str = "split"
    same_group: bool = False


@dataclass(frozen=True, eq=False)
class Planner:
    """Everything that decides the batches, except the order of the indices and the epoch.

    Attributes:
        spread_copies: Whether copies of an index are kept apart as far as they can be, where no
            `together` or `apart` rule decides that. It changes nothing if there are no copies.
    """

    lengths: Array
    policy: Policy
    pool_size: int | None = None
    num_batches: int | None = None
    window: int | None = None
    rules: Rules = field(default_factory=Rules)
    shuffle: bool = True
    seed: int = 0
    cut: Cut | None = None  # a sampler's own, in place of the policy's
    grid: Grid = Grid()
    spread_copies: bool = False

    version: ClassVar[int] = 4  # rises when the same arguments would give another plan
    _many_copies: ClassVar[float] = 0.01

    @cached_property
    def limits(self) -> Limits:
        return limits_of(self.policy)

    @cached_property
    def lengths_digest(self) -> str:
        """What a saved state knows the lengths by. Reading all of them would defeat a window."""
        count = len(self.lengths)
        return (
            str(count) if self.window else f"{count} with checksum {checksum('<f8', self.lengths)}"
        )

    @property
    def full_size(self) -> int | None:
        """The batch size, if the number of batches follows from it alone."""
        is_own = self.cut or has_own_cut(self.policy)
        if isinstance(self.policy, Buckets) and not (is_own or self.rules or self.num_batches):
            return self.policy.batch_size
        return None

    @property
    def batch_size(self) -> int | None:
        """The size of every batch but the last, if they have one."""
        if isinstance(self.policy, Buckets) and self.policy.remainder == "single":
            is_even = not (self.rules or self.num_batches or has_own_cut(self.policy))
            return self.policy.batch_size if is_even else None
        return None

    @property
    def has_known_count(self) -> bool:
        """Whether equally many samples always make equally many batches."""
        return bool(self.full_size or self.batch_size or self.num_batches)

    @property
    def drops_last(self) -> bool:
        return isinstance(self.policy, Buckets) and self.policy.drop_last

    @property
    def spreads(self) -> bool:
        return self.spread_copies and not (self.rules.together or self.rules.apart or self.cut)

    @property
    def balances(self) -> bool:
        """Whether steps are batches of like cost. Unshuffled, the order may be a curriculum."""
        return self.grid.balance and self.shuffle

    def among_ranks(self, order: Array, seed: int) -> Array:
        """Shuffle the batches within each step, so that no rank always has the costliest."""
        return order[sort_pools(permutation(len(order), seed), self.grid.size)]

    def room(self, indices: Array) -> Array:
        return self.limits.room(self.lengths[indices])

    def costs(self, plan: Plan) -> Array:
        """Return the cost of each batch that `plan` stores."""
        return self.limits.pricing.of_batches(self.room(plan.indices), plan.offsets)

    def skipped(self, indices: Array) -> Array:
        """Return which of `indices` are too long to serve, or refuse one that is unsound."""
        lengths = self.lengths[indices]
        check_range("lengths", lengths, indices)
        return self._skipped(indices, lengths)

    def check_groups(self, indices: Array) -> None:
        """Refuse a `together` group of these samples that breaks another rule or a known limit."""
        self.rules.check(indices)
        if not self.rules.together or self.cut or not len(indices):
            return
        keys = self.rules.together.at(indices)
        for key in self._groups_over_limit(indices, keys):
            raise self._too_large(keys, key)

    def plan(self, indices: Array, seed: int, last: bool = True) -> Plan:
        """Return the batches of `indices`, shuffled by `seed`, less what the policy leaves out.

        `drop_last` applies only if these are the epoch's `last` indices.
        """
        self.rules.check(indices)
        indices = self._groups_in_order(indices)
        if self.drops_last and last:
            indices = self._whole_batches(indices)
        lengths = self.lengths[indices]
        if self.window:  # otherwise all were checked at the start
            check_range("lengths", lengths, indices)
        if self.limits.bound_lengths or self.limits.pricing.cost:
            skipped = self._skipped(indices, lengths)
            if skipped.any():
                indices, lengths = indices[~skipped], lengths[~skipped]
        order, offsets = self._cut(indices, lengths)
        del lengths  # saves a quarter of the peak memory
        return self.ordered(indices.take(order), offsets, seed)

    def cut_whole(self, indices: Array) -> Plan:
        """Return the batches of `indices` as one pool, in no special order. None is left out."""
        self.rules.check(indices)
        indices = self._groups_in_order(indices)
        order, offsets = self._cut_pools(indices, self.lengths[indices], None)
        return Plan(indices[order], offsets, np.arange(len(offsets) - 1))

    def ordered(self, indices: Array, offsets: Array, seed: int) -> Plan:
        count = len(offsets) - 1
        order = permutation(count, seed) if self.shuffle else np.arange(count)
        if self.batch_size:
            short = (np.diff(offsets) < self.batch_size)[order]
            order = np.concatenate([order[~short], order[short]])
        return Plan(indices, offsets, order)

    def leads(self, plan: Plan) -> Array:
        """Return which stored samples may begin a batch, if their own is split."""
        if not self.rules.together:
            return np.ones(len(plan.indices), bool)
        units = self.rules.together.at(plan.indices)
        return np.diff(units, prepend=units[:1] - 1) != 0

    def split(self, plan: Plan, extra: int) -> Plan:
        """Return `plan` with `extra` more batches. The parts are served where the whole was."""
        room, pricing = self.room(plan.indices), self.limits.pricing
        offsets = split_costliest(room, plan.offsets, extra, pricing, self.leads(plan))
        firsts = np.searchsorted(offsets, plan.offsets)
        return Plan(plan.indices, offsets, ranges(firsts[plan.order], np.diff(firsts)[plan.order]))

    def _skipped(self, indices: Array, lengths: Array) -> Array:
        """A `together` group is skipped whole, if a member or the whole is over the limit."""
        skipped = self.limits.skipped(lengths, indices)
        if not (self.limits.oversize == "skip" and self.rules.together and len(indices)):
            return skipped
        keys = self.rules.together.at(indices)
        return np.isin(keys, np.append(keys[skipped], self._groups_over_limit(indices, keys)))

    def _groups_over_limit(self, indices: Array, keys: Array) -> Array:
        members, bounds = runs_of(keys)
        fullness = self.limits.fullness(self.room(indices[members]), bounds)
        return keys[members[bounds[:-1]]][(fullness > 1 + 1e-9) & (np.diff(bounds) > 1)]

    def _groups_in_order(self, indices: Array) -> Array:
        """Put each `together` group's samples in the dataset's order."""
        if not self.rules.together:
            return indices
        keys, ordered = self.rules.together.at(indices), np.empty_like(indices)
        rising = runs_of(indices)[0]
        ordered[runs_of(keys)[0]] = indices[rising[runs_of(keys[rising])[0]]]
        return ordered

    def _whole_batches(self, indices: Array) -> Array:
        size = self.limits.max_batch_size or 1
        if not self.rules:
            return indices[: len(indices) - len(indices) % size]
        keys = self.rules.at(indices)
        order = units_of(keys["together"])[0] if self.rules.together else np.arange(len(indices))
        kept = np.empty(len(indices), bool)
        kept[order] = in_whole_batches(keys.get("group_by", np.zeros_like(indices))[order], size)
        if self.rules.together:
            kept = ~np.isin(keys["together"], keys["together"][~kept])
        return indices[kept]

    def _cut(self, indices: Array, lengths: Array) -> tuple[Array, Array]:
        pool_size = self.pool_size
        if self._needs_pools(indices):
            pool_size = self._pool_of_batches(self.limits.room(lengths))
        cut = self._cut_pools(indices, lengths, pool_size)
        if self.spreads and extra_copies(indices):
            groups = self.rules.group_by.at(indices) if self.rules.group_by else None
            return spread_copies(self.policy, lengths, pool_size, groups, indices, cut)
        return cut

    def _cut_pools(
        self, indices: Array, lengths: Array, pool_size: int | None
    ) -> tuple[Array, Array]:
        keys = self.rules.at(indices)
        try:
            return cut_samples(self.policy, lengths, pool_size=pool_size, own_cut=self.cut, **keys)
        except UnitTooLargeError as error:
            raise self._too_large(keys["together"], *error.args) from None

    def _too_large(self, keys: Array, key: int) -> ValueError:
        assert self.rules.together
        return ValueError(
            f"the {np.count_nonzero(keys == key)} samples with together key "
            f"{self.rules.together.name(key)} do not fit one batch of {self.policy!r}; "
            "raise the limit or make the group smaller"
        )

    def _needs_pools(self, indices: Array) -> bool:
        """In one large pool, the copies of an index would sort into the same batch."""
        has_rule = self.rules.apart or self.rules.together
        if self.pool_size or has_rule or not self.limits.bound_lengths:
            return False
        return extra_copies(indices) > self._many_copies * len(indices)

    def _pool_of_batches(self, room: Array) -> int:
        limits, shares = self.limits, [1 / len(room)]
        if limits.max_tokens is not None:
            shares.append(float(np.max(room.mean(axis=0) / limits.max_tokens)))
        if limits.max_cost is not None:
            shares.append(float(limits.pricing.of_samples(room).mean() / limits.max_cost))
        typical_size = min(1 / max(shares), limits.max_batch_size or np.inf)
        return int(_POOL_BATCHES * max(1, typical_size))
