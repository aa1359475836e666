"""What the tuner was asked, the settings that it tries, and the batches that each one makes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from omniloader._checks import (
    Array,
    as_lengths,
    positive_number,
    whole_number,
    whole_number_or_none,
)
from omniloader._core.balancing import cut_step
from omniloader._core.costs import Cost
from omniloader._core.plan import Plan, chained, field_sum, offsets_of, widened
from omniloader._core.planner import Planner
from omniloader._core.policies import Buckets, Budget, Packs, as_token_limits
from omniloader.sampling import DistributedBatchSampler, PlannedBatchSampler, ShuffledSampler
from omniloader.sampling.front import whole_epoch

POLICIES: dict[str, Any] = {"steps": Budget, "bucket": Buckets, "budget": Budget, "packing": Packs}

_POOL_BATCHES = 100  # as Loader pools Buckets
_WINDOWS = (2, 5, 10, 20, 50)  # in batches
_MOST_WINDOWS = 500  # with more, repeats are near zero already, and measuring is slow
_MOST_STEPS = 500
_MOST_SAMPLES = 2_000_000
_CHUNK = 2**20


class Setting(NamedTuple):
    kind: str
    options: dict[str, Any]

    @property
    def of_policy(self) -> dict[str, Any]:
        names = ("batch_size", "remainder", "max_tokens", "oversize")
        return {name: value for name, value in self.options.items() if name in names}


class Outcome(NamedTuple):
    """All ranks' batches in order. A batch's turn is `step * ranks + rank`."""

    plan: Plan
    turns: Array


def stream_sample(window: int, ranks: int | None) -> int:
    """Return how many of a stream's samples are measured by default."""
    return max(100_000, 2 * window * (ranks or 1))


@dataclass(eq=False)
class Workload:
    """The arguments of `tune`, checked. Of very many `lengths`, it keeps only a random sample.

    `num_samples`, `oversize` and each field's `longest` are those of all the lengths.
    """

    lengths: Any
    batch_size: int
    max_tokens: Any
    step_size: int | None
    ranks: int | None
    seed: int
    quadratic: float | None
    window: int | None
    estimate_from: int | None

    def __post_init__(self) -> None:
        lengths = as_lengths(self.lengths)
        self.num_samples, self.oversize = len(lengths), 0
        self._check_arguments()
        self.lengths, self.longest = widened(self._sample(lengths)), widened(lengths.max(axis=0))
        batches = -(-len(self.lengths) // self.batch_size)
        if batches + -batches % (self.ranks or 1) > len(self.lengths):
            raise ValueError(
                f"{len(self.lengths)} samples in batches of {self.batch_size} cannot give "
                f"{self.ranks} ranks the same number of batches; use fewer ranks or larger batches"
            )
        if self.max_tokens is not None:
            self.max_tokens = _limit_for(lengths, self.max_tokens)
            for chunk in np.split(lengths, range(_CHUNK, len(lengths), _CHUNK)):  # it may be mapped
                self.oversize += int(np.count_nonzero(field_sum(chunk > np.array(self.max_tokens))))

    def _check_arguments(self) -> None:
        if not self.num_samples:
            raise ValueError("lengths is empty; give one length for each sample")
        self.batch_size = size = whole_number("batch_size", self.batch_size)
        self.seed = whole_number("seed", self.seed, 0)
        for name in ("step_size", "ranks", "window", "estimate_from"):
            setattr(self, name, whole_number_or_none(name, getattr(self, name)))
        if self.quadratic is not None:
            self.quadratic = positive_number("quadratic", self.quadratic)
        if self.window and self.window < size:
            raise ValueError(f"window={self.window} cannot fill a batch of {size}; raise it")
        if self.window and self.step_size:
            raise ValueError("a stream has no step_size; leave out that, or window")

    def _sample(self, lengths: Array) -> Array:
        most = stream_sample(self.window, self.ranks) if self.window else _MOST_SAMPLES
        if len(lengths) <= (most := self.estimate_from or most):
            return lengths
        most += -most % (self.batch_size * (self.ranks or 1))  # whole steps
        order = ShuffledSampler(len(lengths), self.seed, lazy=True).order_at(0)
        return lengths[np.sort(order[: min(most, len(lengths))])]

    @property
    def is_sampled(self) -> bool:
        return len(self.lengths) < self.num_samples

    @property
    def cost(self) -> Cost | None:
        quadratic = self.quadratic
        return None if quadratic is None else lambda n: field_sum(n + n**2 / quadratic)

    def settings(self) -> Iterator[Setting]:
        """Yield the settings to try, random batches first."""
        size, limit = {"batch_size": self.batch_size}, dict[str, Any](max_tokens=self.max_tokens)
        limit |= {"oversize": "alone"} if self.oversize else {}
        budgets = {"budget": limit, "packing": limit} if self.max_tokens else {}
        yield Setting("random", size | {"bucket_multiplier": 1})
        if self.window:
            windows = [self.window // part for part in (100, 10, 1)]
            for kind, options in ({"bucket": size} | budgets).items():
                yield from (
                    Setting(kind, options | {"window": w}) for w in windows if w >= self.batch_size
                )
            return
        # The sample stands for one window of a dataset that is too large to plan at once.
        count = len(self.lengths)
        whole = {"window": count} if self.is_sampled else {}
        step = {"step_size": self.step_size or self.batch_size * (self.ranks or 1)}
        yield Setting("steps", (limit if self.max_tokens else self._own_limit()) | step | whole)
        pooled = size | {"bucket_multiplier": _POOL_BATCHES}
        for window in (n * self.batch_size for n in _WINDOWS if n >= 2 * (self.ranks or 1)):
            if 1 < count / window <= _MOST_WINDOWS:
                yield Setting("bucket", pooled | {"window": window})
        yield Setting("bucket", pooled)
        one_pool = {"bucket_multiplier": None, "remainder": "spread", "window": self.num_samples}
        yield Setting("bucket", size | one_pool)
        yield from (Setting(kind, options | whole) for kind, options in budgets.items())

    def epoch(self, setting: Setting, epoch: int) -> Outcome:
        """Return the batches of an epoch. Of steps, the first few hundred stand for all."""
        (kind, options), ranks, count = setting, self.ranks or 1, len(self.lengths)
        if kind == "random":
            return self._dealt_by_torch(ranks, epoch)
        policy, window = POLICIES[kind](**setting.of_policy, cost=self.cost), options.get("window")
        order = ShuffledSampler(count, self.seed, lazy=bool(window and window < count))
        if kind == "steps":
            size, planner = options["step_size"], Planner(self.lengths, policy)
            drawn = order.order_at(epoch)[: size * _MOST_STEPS]
            steps = np.split(drawn, range(size, len(drawn), size))
            shares = [share for step in steps for share in cut_step(planner, step, ranks)]
            # Loader lets the ranks take turns at the shares, which changes no figure.
            batches = [(b, turn) for turn, share in enumerate(shares) for b in share if len(b)]
            return _epoch_of(*zip(*batches, strict=True))
        pool = _POOL_BATCHES * self.batch_size if options.get("bucket_multiplier") else None
        if self.window:  # each rank of a stream sorts a window of its own
            pool = options["window"] - options["window"] % options.get("batch_size", 1)
            window = max(pool * ranks, count // _MOST_WINDOWS // pool * pool)
        sampler: Any = PlannedBatchSampler(
            order, self.lengths, policy, pool_size=pool, window=window, seed=self.seed
        )
        sampler = DistributedBatchSampler(sampler, ranks, 0, balance=ranks > 1)
        sampler.set_epoch(epoch)
        plan = chained([part.joined() for part in whole_epoch(sampler)])
        return Outcome(plan, np.arange(len(plan)))

    def _own_limit(self) -> dict[str, Any]:
        """Without `max_tokens`, a micro-batch may hold half of a random batch's tokens."""
        limit = np.maximum(self.lengths.mean(axis=0) * self.batch_size / 2, self.longest)
        return {"max_tokens": as_token_limits(np.ceil(limit).clip(1).astype(int))}

    def _dealt_by_torch(self, ranks: int, epoch: int) -> Outcome:
        """Return the batches that a `DistributedSampler` and a `DataLoader` give every rank."""
        dataset: Any = self.lengths
        sampler: Any = DistributedSampler(dataset, 1, 0, seed=self.seed % 2**63)
        sampler.set_epoch(epoch)
        # It shuffles once for all ranks, repeats the first samples to fill up, and deals in turn.
        share = -(-len(self.lengths) // ranks)
        shares = np.resize(np.fromiter(sampler, np.int64), (share, ranks)).T
        steps = np.split(shares, range(self.batch_size, share, self.batch_size), axis=1)
        return _epoch_of([batch for step in steps for batch in step], range(len(steps) * ranks))


def _epoch_of(batches: Any, turns: Any) -> Outcome:
    offsets = offsets_of(list(map(len, batches)))
    return Outcome(Plan(np.concatenate(batches), offsets, np.arange(len(batches))), np.array(turns))


def _limit_for(lengths: Array, max_tokens: Any) -> float | tuple[float, ...]:
    """Return one limit for each field. A single number applies to all of them."""
    limit, fields = as_token_limits(max_tokens), lengths[0].size
    if not isinstance(limit, tuple):
        return limit if fields == 1 else (limit,) * fields
    if len(limit) != fields:
        raise ValueError(
            f"max_tokens has {len(limit)} limits, but the lengths have {fields} field(s); "
            "give one limit, or one for each field"
        )
    return limit
