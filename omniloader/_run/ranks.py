"""This process's place among the ranks, and the one collective that the samplers use."""

from typing import TypeVar

import torch.distributed as dist

from omniloader._checks import whole_number

T = TypeVar("T")


def group_size() -> int:
    """Return the size of the default process group, or 0 where there is none."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def resolve_rank(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    """Return `num_replicas` and `rank`, taking what is missing from the process group."""
    if num_replicas is None:
        num_replicas = group_size() or 1
    num_replicas = whole_number("num_replicas", num_replicas)
    if rank is None:
        if num_replicas > 1 and not group_size():
            raise ValueError(f"num_replicas={num_replicas} needs a rank, or a process group")
        rank = dist.get_rank() if num_replicas > 1 else 0
    if whole_number("rank", rank, 0) >= num_replicas:
        raise ValueError(f"rank must be below num_replicas={num_replicas}, got {rank}")
    return num_replicas, int(rank)


def gather_from_ranks(value: T, num_replicas: int) -> list[T]:
    """Return every process's `value`, in rank order. All processes must call it."""
    if num_replicas == 1:
        return [value]
    if not group_size():
        raise RuntimeError(
            f"reaching all {num_replicas} ranks needs a process group; "
            "call torch.distributed.init_process_group() first"
        )
    values = [value] * group_size()
    dist.all_gather_object(values, value)
    return values
