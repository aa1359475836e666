"""What the tuner was asked, the settings that it tries, and the batches that each one makes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import DistributedSampler

from omniloader._checks import (
    Array,
    as_lengths,
    positive_number,
    whole_number,
    whole_number_or_none,
)
from omniloader._core.costs import Cost
from omniloader._core.plan import Plan, field_sum, offsets_of, widened
from omniloader._core.policies import Buckets, Budget, Packs, as_token_limits
from omniloader.report._measures import whole_epoch
from omniloader.sampling.bucketing import LengthBucketBatchSampler
from omniloader.sampling.budgets import TokenBudgetBatchSampler
from omniloader.sampling.distributed import DistributedBatchSampler
from omniloader.sampling.packing import PackingBatchSampler
from omniloader.sampling.streams import ShuffledSampler
from omniloader.streaming.loader import StreamLoader

SAMPLERS: dict[str, Any] = {
    "random": LengthBucketBatchSampler,
    "bucket": LengthBucketBatchSampler,
    "budget": TokenBudgetBatchSampler,
    "packing": PackingBatchSampler,
}
POLICIES: dict[str, Any] = {"bucket": Buckets, "budget": Budget, "packing": Packs}

_BUCKET_POOLS = (2, 5, 10, 20, 50, 100, 200, 500, 1000, 10_000)  # in batches
_BUDGET_POOLS = (10, 30, 100, 1000)
_MOST_SAMPLES = 2_000_000
_MOST_STREAMED = 100_000  # a stream handles its samples one by one, which is slower
_CHUNK = 2**20


class Setting(NamedTuple):
    kind: str
    options: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Job:
    """The checked arguments of `tune`. `lengths` are the ones to measure, perhaps a sample."""

    lengths: Array
    num_samples: int
    longest: Array  # of all samples, as an array with one row
    oversize: int
    batch_size: int
    max_tokens: float | tuple[float, ...] | None
    ranks: int | None
    seed: int
    quadratic: float | None
    window: int | None

    @classmethod
    def of(
        cls,
        lengths: ArrayLike,
        batch_size: int,
        max_tokens: Any,
        ranks: int | None,
        seed: int,
        quadratic: float | None,
        window: int | None,
        estimate_from: int | None,
    ) -> "Job":
        array = as_lengths(lengths)
        if not len(array):
            raise ValueError("lengths is empty; give one length for each sample")
        batch_size, seed = whole_number("batch_size", batch_size), whole_number("seed", seed, 0)
        ranks, window = whole_number_or_none("ranks", ranks), whole_number_or_none("window", window)
        if window and window < batch_size:
            raise ValueError(f"window={window} cannot fill a batch of {batch_size}; raise it")
        most = whole_number_or_none("estimate_from", estimate_from)
        most = most or (max(_MOST_STREAMED, 2 * window * (ranks or 1)) if window else _MOST_SAMPLES)
        sample = array
        if len(array) > most:
            size = min(len(array), most + -most % (batch_size * (ranks or 1)))  # whole steps
            sample = array[np.sort(ShuffledSampler(len(array), seed, lazy=True).order_at(0)[:size])]
        _check_steps(len(sample), batch_size, ranks or 1)
        limit = None if max_tokens is None else _limit_for(array, max_tokens)
        longest, oversize = _longest_and_oversize(array, limit)
        quadratic = None if quadratic is None else positive_number("quadratic", quadratic)
        facts = widened(sample), len(array), longest, oversize
        return cls(*facts, batch_size, limit, ranks, seed, quadratic, window)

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
        # The sample stands for one window of a sampler that is too large to plan at once.
        window = {"window": len(self.lengths)} if self.is_sampled else {}
        yield Setting("random", size | {"bucket_multiplier": 1} | window)
        if self.window:
            windows = [self.window // part for part in (100, 10, 1)]
            kinds = {"bucket": size} | (
                {"budget": limit, "packing": limit} if self.max_tokens else {}
            )
            for kind, options in kinds.items():
                for each in (each for each in windows if each >= self.batch_size):
                    yield Setting(kind, options | {"window": each})
            return
        pools = [pool for pool in _BUCKET_POOLS if pool * self.batch_size < len(self.lengths)]
        for pool in (*pools, None):
            yield Setting("bucket", size | {"bucket_multiplier": pool} | window)
        if self.max_tokens:
            typical = max(1, 1 / (np.max(self.lengths.mean(axis=0) / self.max_tokens) or 1))
            pools = [int(float(f"{pool * typical:.2g}")) for pool in _BUDGET_POOLS]
            for pool in (*(pool for pool in pools if pool < len(self.lengths)), None):
                yield Setting("budget", limit | {"pool_size": pool} | window)
            yield Setting("packing", limit | window)

    def plan(self, setting: Setting, epoch: int) -> Plan:
        """Return all ranks' batches in an epoch, step by step."""
        kind, options = setting
        if kind == "random" and self.ranks:
            return self._dealt_by_torch(self.ranks, epoch)
        options = {name: value for name, value in options.items() if name != "window"}
        order = ShuffledSampler(len(self.lengths), self.seed)
        if self.window and kind != "random":
            policy = POLICIES[kind](**options, cost=self.cost)
            return self._streamed(order.order_at(epoch)[:], policy, setting, epoch)
        sampler = SAMPLERS[kind](order, self.lengths, **options, cost=self.cost, seed=self.seed)
        if self.ranks:
            sampler = DistributedBatchSampler(sampler, self.ranks, 0)
        sampler.set_epoch(epoch)
        (plan,) = whole_epoch(sampler.runner)
        return plan

    def _dealt_by_torch(self, ranks: int, epoch: int) -> Plan:
        """Return the batches that a `DistributedSampler` and a `DataLoader` give every rank."""
        dataset: Any = self.lengths
        sampler: Any = DistributedSampler(dataset, 1, 0, seed=self.seed % 2**63)
        sampler.set_epoch(epoch)
        # It shuffles once for all ranks, repeats the first samples to fill up, and deals in turn.
        share = -(-len(self.lengths) // ranks)
        shares = np.resize(np.fromiter(sampler, np.int64), (share, ranks)).T
        steps = np.split(shares, range(self.batch_size, share, self.batch_size), axis=1)
        sizes = np.repeat([step.shape[1] for step in steps], ranks)
        return Plan(np.concatenate(steps, axis=None), offsets_of(sizes), np.arange(len(sizes)))

    def _streamed(self, order: Array, policy: Any, setting: Setting, epoch: int) -> Plan:
        """Run each rank's `StreamLoader` over indices. Uneven tails need no process group."""
        source, lengths, shares = order.tolist(), self.lengths.tolist(), []
        for rank in range(self.ranks or 1):
            loader = StreamLoader(
                source[rank :: self.ranks],
                policy,
                lengths.__getitem__,
                window=setting.options["window"],
                seed=self.seed,
                num_replicas=self.ranks or 1,
                rank=rank,
                tail="uneven",
                presharded=True,
            )
            loader.set_epoch(epoch)
            shares.append(list(loader))
        batches = list(filter(None, chain.from_iterable(zip_longest(*shares))))
        indices = np.array(list(chain.from_iterable(batches)))
        return Plan(indices, offsets_of(list(map(len, batches))), np.arange(len(batches)))


def _check_steps(samples: int, batch_size: int, ranks: int) -> None:
    batches = -(-samples // batch_size)
    if batches + -batches % ranks > samples:
        raise ValueError(
            f"{samples} samples in batches of {batch_size} cannot give {ranks} ranks the same "
            "number of batches; use fewer ranks or larger batches"
        )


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


def _longest_and_oversize(lengths: Array, limit: Any) -> tuple[Array, int]:
    """Go through all lengths in chunks, because they may be mapped from a large file."""
    longest, oversize = [], 0
    for start in range(0, len(lengths), _CHUNK):
        chunk = widened(lengths[start : start + _CHUNK])
        longest.append(chunk[field_sum(chunk).argmax()].copy())
        oversize += int(np.count_nonzero(field_sum(chunk > limit))) if limit else 0
    return np.array([max(longest, key=np.sum)]), oversize
