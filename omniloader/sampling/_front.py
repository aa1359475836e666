"""What every batch sampler offers. Each method hands its work to the sampler's runner."""

import heapq
import warnings
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import Sampler
from typing_extensions import override

from omniloader._checks import whole_number
from omniloader._run.indices import SamplerView
from omniloader._run.ranks import gather_from_ranks, resolve_rank
from omniloader._run.runner import Runner

_FIXED = ("sampler", "lengths", "batch_size", "num_replicas", "grid_size", "batch_sampler", "cut")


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
        elif runner and name == "rank" and runner.sharded:
            rank = resolve_rank(runner.share.num_replicas, whole_number(name, value, 0))[1]
            runner.share = replace(runner.share, rank=rank)
        elif runner and name in _FIXED and hasattr(self, name):
            if name == "batch_size" and runner.planner.cut:
                if runner.planner.batch_size not in (None, value):
                    message = "assigning batch_size has no effect on the cut() that you inherit"
                    warnings.warn(message, stacklevel=2)
            elif not _is_same(value, getattr(self, name)):
                message = f"assigning {name} has no effect; build a new sampler with that {name}"
                warnings.warn(message, stacklevel=2)
                return
        super().__setattr__(name, value)

    def __copy__(self) -> "BatchSamplerFront":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), runner=copy(self.runner))
        return twin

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
            consumed: How many batches the current loop has taken. Pass it whenever a plain
                DataLoader has workers, because they fetch ahead of the loop.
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

        A sample that was skipped or dropped gets `None`, so that the others keep their positions.
        After a resume, the result holds only the samples served since then, and no `None`. With a
        `DistributedBatchSampler`, call it on every rank. Each gets the outputs of all ranks.

        Args:
            outputs: For each batch of the pass, a list or tensor with one entry per sample.
        """
        last, outputs, share = self.runner.passes.last, list(outputs), self.runner.share
        if any(isinstance(output, Mapping | tuple) for output in outputs):
            raise TypeError("each of outputs must be a list or tensor; restore one field at a time")
        batches = list(last.batches()) if last else []
        sizes = [len(batch) for batch in batches]
        # Compare the counts first, because the items of joined outputs may have no length.
        if len(outputs) != len(sizes) or [len(output) for output in outputs] != sizes:
            raise ValueError(
                f"outputs must be a list of the last pass's {len(batches)} batches, not joined, "
                f"each with one entry for each sample; got {len(outputs)} items"
                + (", but of other sizes" if len(outputs) == len(batches) else "")
            )
        if last and last.served < len(batches) and last.epoch != self.runner.passes.whole_epoch:
            raise ValueError(
                f"the last pass stopped after {last.served} of its {len(batches)} batches, so "
                "these outputs are from another; call restore_order before you take more batches"
            )
        # Keyed by rank, because model-parallel processes hold the same share.
        shares = dict(gather_from_ranks((share.rank, (batches, outputs)), share.num_replicas))
        indices, entries = (
            [*chain.from_iterable(chain.from_iterable(each[part] for each in shares.values()))]
            for part in (0, 1)
        )
        is_whole = last and not (last.place.position or last.place.finished)
        return _in_order(
            entries, indices, last.remaining.epoch.order[:] if last and is_whole else indices
        )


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
