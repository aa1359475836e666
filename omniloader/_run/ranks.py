"""This process's place among the ranks, and our collectives, which travel on the CPU."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from omniloader._checks import whole_number

T = TypeVar("T")

# Making a group is slow. One that outlived the user's would keep its threads running at exit.
_gloo_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def group_size() -> int:
    """Return the size of the default process group, or 0 where there is none."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def check_alone(name: str) -> None:
    """Refuse to let `name` serve all the data, unasked, in one process of several."""
    if group_size() > 1:
        raise RuntimeError(
            f"this {name} was built before the process group, and would give every rank all "
            "the data; build it afterwards, or pass num_replicas and rank"
        )
    variable = _size_variable()
    if variable and not group_size() and int(os.environ[variable]) > 1:
        raise ValueError(
            f"{variable} is {os.environ[variable]}, but there is no process group, so this {name} "
            "would give every process all the data; call torch.distributed.init_process_group() "
            "first, or pass num_replicas and rank (num_replicas=1 if each works on its own)"
        )


def _size_variable() -> str | None:
    """Return the environment variable in which the launcher says how many processes it started."""
    names = ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
    # The shell of salloc and the script of sbatch see this one too, and each is a single process.
    if "SLURM_PROCID" in os.environ and os.environ.get("ENVIRONMENT") != "BATCH":
        names.append("SLURM_NTASKS")
    return next((name for name in names if os.environ.get(name)), None)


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


class World(NamedTuple):
    """The data-parallel ranks, and this process's among them. No `group` means all processes."""

    num_replicas: int = 1
    rank: int = 0
    group: "dist.ProcessGroup | None" = None

    @classmethod
    def of(
        cls, num_replicas: int | None, rank: int | None, group: "dist.ProcessGroup | None"
    ) -> "World":
        """Return the world that a loader's arguments mean now."""
        if group is None:
            return cls(*resolve_rank(num_replicas, rank))
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, got {group!r}")
        size = dist.get_world_size(group)
        if num_replicas not in (None, size):
            raise ValueError(f"num_replicas={num_replicas}, but group has {size} ranks")
        return cls(*resolve_rank(size, dist.get_rank(group) if rank is None else rank), group)

    @property
    def members(self) -> list[int]:
        """The processes of the group, by global rank. Without a process group there are none."""
        return dist.get_process_group_ranks(self.group or dist.group.WORLD) if group_size() else []


def gather_from_ranks(
    value: T, num_replicas: int, group: "dist.ProcessGroup | None" = None
) -> list[T]:
    """Return every process's `value`, in rank order. All processes must call it."""
    if num_replicas == 1:
        return [value]
    if not group_size():
        raise RuntimeError(
            f"reaching all {num_replicas} ranks needs a process group; "
            "call torch.distributed.init_process_group() first"
        )
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, _on_cpu(group or dist.group.WORLD))
    return values


def differences(views: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each name for which the processes' `views` differ, with all their values."""
    for name in views[0]:
        values = [view.get(name) for view in views]
        if any(value != values[0] for value in values):
            yield name, values


def sum_over_ranks(numbers: list[float], world: World) -> list[float]:
    """Return the sum of each of `numbers` over the ranks. All processes must call it."""
    sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    dist.all_reduce(sums, group=_on_cpu(world.group or dist.group.WORLD))
    # Processes that share a model have the same batches, and must count as one rank.
    return (sums * world.num_replicas / dist.get_world_size(world.group)).tolist()


def _on_cpu(group: Any) -> Any:
    """Return `group`, or if it has only NCCL, the same processes under gloo.

    A collective on a GPU would wait for all the work that is queued there.
    """
    if "cpu:" in dist.get_backend_config(group):  # it reads as "cpu:gloo,cuda:nccl"
        return group
    if group not in _gloo_groups:
        members = dist.get_process_group_ranks(group)
        is_part = len(members) < dist.get_world_size()
        _gloo_groups[group] = dist.new_group(
            members, backend="gloo", use_local_synchronization=is_part
        )
    return _gloo_groups[group]
