"""What every batch sampler offers. Each method hands its work to the sampler's runner."""

import heapq
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Sampler
from typing_extensions import override

from omniloader._checks import Array, whole_number
from omniloader._run import guards
from omniloader._run.indices import SamplerView
from omniloader._run.ranks import gather_from_ranks
from omniloader._run.runner import Runner
from omniloader._samples import own_copy

_FIXED = ("sampler", "lengths", "batch_size", "num_replicas", "rank", "grid_size", "batch_sampler")


class BatchSamplerFront(Sampler[list[int]]):
    """The methods and attributes of every batch sampler.

    Attributes:
        sampler: A view of the index stream. Its `set_epoch` also sets this batch sampler's epoch.
        lengths: The lengths, as an array.
        batch_size: The size of every batch but the last, or `None` where sizes vary.
    """

    batch_size: int | None = None

    def __init__(self, runner: Runner) -> None:
        planner = runner.planner
        self.sampler = SamplerView(runner.source)
        self.lengths, self.shuffle, self.seed = planner.lengths, planner.shuffle, planner.seed
        if planner.batch_size and not runner.sharded:
            self.batch_size = planner.batch_size
        self.runner = runner

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        runner = vars(self).get("runner")
        if runner and name in ("seed", "shuffle"):
            checked: Any = whole_number(name, value, 0) if name == "seed" else bool(value)
            runner.planner = replace(runner.planner, **{name: checked})
        elif runner and name in _FIXED and hasattr(self, name):
            is_its_own = name == "batch_size" and runner.planner.cut  # a subclass's cut() reads it
            if not (is_its_own or _is_same(value, getattr(self, name))):
                message = f"assigning {name} has no effect; build a new sampler with that {name}"
                warnings.warn(message, stacklevel=2)
                return
        super().__setattr__(name, value)

    def __copy__(self) -> "BatchSamplerFront":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), runner=copy(self.runner))
        return twin

    @cached_property
    def drop_last(self) -> bool:
        guards.check_drop_last(self.batch_size)
        return self.runner.planner.drops_last

    @property
    def epoch(self) -> int:
        """The epoch that is running, or else the next one. After loading state, loop from here."""
        return self.runner.epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next loop. After that, the sampler stops counting epochs itself."""
        self.runner.source.set_epoch(epoch)

    def __len__(self) -> int:
        """Return the number of batches in the epoch, including any served before a resume."""
        return self.runner.length()

    @override
    def __iter__(self) -> Iterator[list[int]]:
        return self.runner.iterator()

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the position in the run, as a small dict of plain values.

        Args:
            consumed: How many batches the current loop has taken. It is required while a plain
                DataLoader's workers have fetched ahead of the loop.
        """
        return self.runner.save(consumed)

    def load_state_dict(self, state: Mapping[str, Any], *, replan: bool = False) -> None:
        """Make the next loop continue from the saved position. Skipped samples are not read.

        Args:
            state: What `state_dict` returned, on any rank of any world size.
            replan: Allow the batch size, budget, policy or `grid_size` to differ from the saved
                one. The rest of the epoch is then batched with the new settings.

        Raises:
            ValueError: The state is damaged, is not a batch sampler's, or is from a newer release.
                Or it was saved in the middle of an epoch with other data or settings. The sampler
                is left unchanged.
        """
        self.runner.load(state, replan)

    def costliest(self, k: int = 1) -> list[list[int]]:
        """Return the coming epoch's `k` costliest batches. Try them first to find memory errors.

        A `DistributedBatchSampler` looks only at this rank's batches.
        """
        count, this = whole_number("k", k), self.runner.coming_pass()
        found: list[tuple[float, list[int]]] = []
        for section in this.remaining.sections():
            share = this.share.of(section.plan).joined()
            costs = section.planner.costs(share)
            worst = np.argsort(-costs, kind="stable")[:count]
            found += zip(costs[worst].tolist(), share.serving(worst).batches(), strict=True)
        return [batch for _, batch in heapq.nlargest(count, found, key=lambda each: each[0])]

    def restore_order(self, outputs: Iterable[Any]) -> list[Any]:
        """Return the per-sample outputs of the last pass, ordered by dataset index.

        A sample that the pass did not serve gets `None`, so that the others keep their positions:
        one that was skipped, dropped, or served before a resume. With a `DistributedBatchSampler`,
        call it on every rank. Each gets the outputs of all ranks, on the CPU.

        Args:
            outputs: For each batch of the pass, a list or tensor with one entry per sample. It may
                lack the samples of length 0, which is what `sequence_lengths` gives a sample that
                is `None`. For a batch without any output, pass `None`.
        """
        last, outputs, share = self.runner.passes.last, list(outputs), self.runner.share
        if any(isinstance(output, Mapping | tuple) for output in outputs):
            raise TypeError("each of outputs must be a list or tensor; restore one field at a time")
        batches = list(last.batches()) if last else []
        if len(outputs) != len(batches):
            raise ValueError(
                f"outputs must be a list of the last pass's {len(batches)} batches, not joined, "
                f"each with one entry for each sample; got {len(outputs)} items"
            )
        if last and last.served < len(batches) and last.epoch != self.runner.passes.whole_epoch:
            raise ValueError(
                f"the last pass stopped after {last.served} of its {len(batches)} batches, so "
                "these outputs are from another; call restore_order before you take more batches"
            )
        done = [
            (_owners(batch, len(output), self.lengths), output)
            for batch, output in zip(batches, outputs, strict=True)
            if output is not None
        ]
        if share.num_replicas > 1:
            # A view would be sent with all of its base. Model-parallel processes share a rank.
            mine = share.rank, [(batch, own_copy(output)) for batch, output in done]
            shares = dict(gather_from_ranks(mine, share.num_replicas))
            done = [pair for theirs in shares.values() for pair in theirs]
        indices = [index for batch, _ in done for index in batch]
        entries = [entry for _, output in done for entry in output]
        return _in_order(entries, indices, last.remaining.epoch.order[:] if last else [])


def _owners(batch: list[int], count: int, lengths: Array) -> list[int]:
    """Return the samples of `batch` that `count` outputs belong to."""
    if count == len(batch):
        return batch
    readable = [index for index in batch if lengths[index].any()]
    if count != len(readable):
        raise ValueError(
            f"outputs must have one entry for each sample, but the batch {reprlib.repr(batch)} has "
            f"{len(batch)} samples and {count} entries; if some samples are None, use Loader.map, "
            "or give them length 0 as sequence_lengths does"
        )
    return readable


def _in_order(entries: list[Any], indices: list[int], drawn: Any) -> list[Any]:
    """Return an entry, or else None, for each of the `drawn` indices in rising order."""
    order = np.argsort(indices, kind="stable")
    served = np.array(indices)[order]
    copy_numbers = np.arange(len(served)) - np.searchsorted(served, served)
    places = np.searchsorted(np.sort(drawn), served) + copy_numbers
    ordered = [None] * len(drawn)
    for place, entry in zip(places.tolist(), order.tolist(), strict=True):
        ordered[place] = entries[entry]
    return ordered


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (not isinstance(old, SamplerView) and np.array_equal(new, old))
