"""The canonical grid: one ordered global micro-batch for modules of any data-parallel sizes.

Modules that exchange embeddings by position in the batch must all read the same samples in the
same order. So each shards on one grid, the least common multiple of their sizes, and a rank
reads the consecutive groups of the grid that fall to it.

This stands in for Megatron Bridge's MIMO sampler, and keeps its conventions instead of this
package's: the order matches index for index, and `len()` counts samples.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from math import lcm
from typing import Any

import torch
from torch.utils.data import DataLoader, Sampler
from typing_extensions import override

from omniloader._checks import one_of, whole_number


def canonical_grid_size(module_dp_sizes: Iterable[int]) -> int:
    """Return the smallest grid that every module's data-parallel size divides.

    Examples:
        >>> canonical_grid_size([2, 3])
        6
    """
    sizes = [whole_number("each of module_dp_sizes", size) for size in module_dp_sizes]
    if not sizes:
        raise ValueError("module_dp_sizes is empty; give the data-parallel size of each module")
    return lcm(*sizes)


def covered_canonical_groups(dp_rank: int, dp_size: int, grid_size: int) -> list[int]:
    """Return the consecutive groups of the grid that one rank of a module reads.

    Examples:
        >>> covered_canonical_groups(dp_rank=1, dp_size=2, grid_size=6)
        [3, 4, 5]
    """
    width, excess = divmod(whole_number("grid_size", grid_size), whole_number("dp_size", dp_size))
    dp_rank = whole_number("dp_rank", dp_rank, 0)
    if excess:
        raise ValueError(f"grid_size={grid_size} must be divisible by dp_size={dp_size}")
    if dp_rank >= dp_size:
        raise ValueError(f"dp_rank must be below dp_size={dp_size}, got {dp_rank}")
    return list(range(dp_rank * width, (dp_rank + 1) * width))


class CanonicalGroupBatchSampler(Sampler[list[int]]):
    """Join the next indices from each group's sampler, in group order, into one batch."""

    def __init__(self, samplers: Sequence[Any]) -> None:
        self.samplers = list(samplers)
        if not self.samplers:
            raise ValueError("samplers is empty; give one sampler for each group")

    def __len__(self) -> int:
        """Return the number of samples, not of batches, as Megatron does."""
        return len(self.samplers[0])

    @override
    def __iter__(self) -> Iterator[list[int]]:
        for windows in zip(*self.samplers, strict=True):
            yield [index for window in windows for index in window]


def build_canonical_group_batch_sampler(
    *,
    dataloader_type: str,
    dataset: Sized,
    consumed_samples: int,
    micro_batch_size: int,
    grid_size: int,
    groups: Sequence[int],
    data_sharding: bool,
    drop_last: bool = True,
) -> CanonicalGroupBatchSampler:
    """Return the batch sampler of the rank that reads `groups`.

    Args:
        dataloader_type: `"single"` reads in order, and starts every pass at `consumed_samples`.
            `"cyclic"` shuffles by epoch, and each pass continues where the last one stopped.
        dataset: Only its size is used, rounded down to a multiple of `micro_batch_size`.
        consumed_samples: How many samples all ranks together have trained on.
        micro_batch_size: The global micro-batch size, a multiple of `grid_size`.
        grid_size: From `canonical_grid_size`.
        groups: From `covered_canonical_groups`.
        data_sharding: For `"cyclic"`, whether each group reads only its own block of the dataset.
        drop_last: Must be true: an incomplete micro-batch would break the alignment.
    """
    one_of("dataloader_type", dataloader_type, ("single", "cyclic"))
    consumed = whole_number("consumed_samples", consumed_samples, 0)
    size = whole_number("micro_batch_size", micro_batch_size)
    if not drop_last:
        raise ValueError("drop_last must be True: modules cannot share an incomplete micro-batch")
    grid_size = whole_number("grid_size", grid_size)
    if size % grid_size:
        raise ValueError(f"micro_batch_size={size} must be divisible by the grid size {grid_size}")
    if len(dataset) < size:
        raise ValueError(f"dataset has {len(dataset)} samples, fewer than micro_batch_size={size}")
    if not groups or len(set(groups) & set(range(grid_size))) != len(groups):
        raise ValueError(f"groups must be distinct and in range({grid_size}), got {groups!r}")
    total = len(dataset) - len(dataset) % size
    if dataloader_type == "single" and consumed >= total:
        raise ValueError(f"consumed_samples={consumed} leaves none of the {total} samples to read")
    if dataloader_type == "cyclic" and consumed % size:
        raise ValueError(
            f"consumed_samples={consumed} must be a multiple of micro_batch_size={size}"
        )
    is_cyclic, own = dataloader_type == "cyclic", list(map(int, groups))
    windows = _Windows(total, consumed, size, grid_size, own, is_cyclic, data_sharding)
    return CanonicalGroupBatchSampler([windows])


def build_canonical_mimo_data_loader(
    dataset: Any,
    *,
    consumed_samples: int,
    dataloader_type: str,
    micro_batch_size: int,
    module_dp_sizes: Sequence[int],
    dp_rank: int,
    dp_size: int,
    data_sharding: bool,
    drop_last: bool,
    num_workers: int,
    pin_memory: bool,
    collate_fn: Callable[[list[Any]], Any] | None,
    persistent_workers: bool,
) -> DataLoader[Any] | None:
    """Return the DataLoader for rank `dp_rank` of a module that has `dp_size` ranks.

    If `dataset` is `None`, so is the result. The other arguments are those of
    `build_canonical_group_batch_sampler` and of `DataLoader`.
    """
    if dataset is None:
        return None
    grid_size = canonical_grid_size(module_dp_sizes)
    batch_sampler = build_canonical_group_batch_sampler(
        dataloader_type=dataloader_type,
        dataset=dataset,
        consumed_samples=consumed_samples,
        micro_batch_size=micro_batch_size,
        grid_size=grid_size,
        groups=covered_canonical_groups(dp_rank, dp_size, grid_size),
        data_sharding=data_sharding,
        drop_last=drop_last,
    )
    return DataLoader(
        dataset,
        batch_sampler=batch_sampler,
        num_workers=num_workers,
        pin_memory=pin_memory,
        collate_fn=collate_fn,
        persistent_workers=persistent_workers and num_workers > 0,
    )


@dataclass
class _Windows:
    """What some `groups` read of each global micro-batch of `size` samples."""

    total: int
    consumed: int
    size: int
    grid_size: int
    groups: list[int]
    is_cyclic: bool
    is_sharded: bool

    def __len__(self) -> int:
        return self.total

    def __iter__(self) -> Iterator[list[int]]:
        grid, width = self.grid_size, self.size // self.grid_size
        if not self.is_cyclic:
            for start in range(self.consumed, self.total - self.size + 1, self.size):
                yield [start + group * width + at for group in self.groups for at in range(width)]
            return
        epoch, offset = divmod(self.consumed, self.total)
        count = self.total // grid if self.is_sharded else self.total
        order = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
        shares = [order + at * count if self.is_sharded else order[at::grid] for at in self.groups]
        windows = torch.cat([share.reshape(-1, width) for share in shares], dim=1).numpy()
        for window in windows[offset // self.size :]:
            self.consumed += self.size
            yield window.tolist()
