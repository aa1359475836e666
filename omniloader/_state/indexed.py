"""The state of indexed data, which `Loader` and the batch samplers share, and its formats."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from omniloader._state.format import Format, damaged

_SAMPLERS = Format(
    "a Loader or a batch sampler",
    "omniloader_format",
    2,
    "plan",
    dict.fromkeys(("epoch", "step", "within_step", "batches_per_step"), (int,))
    | {"finished": (bool,), "torch_seed": (int, type(None))},
)


@dataclass(frozen=True)
class State:
    """A place in indexed data, in format 2.

    Attributes:
        epoch: The epoch. `finished` says whether all of it was served.
        step: The number of whole steps served. Without ranks, a step is one batch.
        within_step: How many of its `batches_per_step` a rank has served in an unfinished step.
        torch_seed: The initial seed of a torch random sampler.
        plan: In the middle of an epoch: checksums of the `lengths` and of the plan (`digest`); the
            settings and planner version at the start and after each change (`legs`); and with a
            window, how much of the order was `read`, and the batches `held` over from the window
            before. Under a `StatefulDataLoader` with workers, `replay` has the ranks and settings.
            A `Loader` adds its `counts`, the `run`'s seed and data, the `cut` of long samples, and
            the epoch's `earlier` states. With a step size, it has no `legs`.
    """

    epoch: int
    step: int = 0
    within_step: int = 0
    batches_per_step: int = 0
    finished: bool = False
    torch_seed: int | None = None
    plan: dict[str, Any] = field(default_factory=dict)

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.step or self.within_step)

    @property
    def is_drawn(self) -> bool:
        """Whether its steps were drawn from the order by a step size, and not planned."""
        return not self.plan["legs"]

    def to_dict(self) -> dict[str, Any]:
        return _SAMPLERS.write(vars(self))


def parse_state(saved: Any) -> State:
    """Return `saved` as a `State`, or refuse it as foreign, newer or damaged."""
    fields = _SAMPLERS.read(saved)
    version, state = fields.pop(_SAMPLERS.key), State(**fields)
    try:
        if version == 1:
            state = replace(state, plan=_from_format_1(state.plan) if state.is_mid_epoch else {})
    except (KeyError, TypeError, ValueError):
        raise damaged("plan", saved["plan"]) from None
    if state.is_mid_epoch and not _is_whole(state.plan):
        raise damaged("plan", saved["plan"])
    return state


def _is_whole(plan: dict[str, Any]) -> bool:
    if plan.get("legs") == []:  # a Loader drew its steps from the order, and planned nothing
        return _has(plan, digest=str, read=int)
    if not _has(plan, lengths=str, digest=str, read=int, held=list, legs=list):
        return False
    return all(
        _has(phase, step=int, replanned=bool, planner=int, settings=dict) for phase in plan["legs"]
    )


def _has(value: Any, **types: type) -> bool:
    return isinstance(value, dict) and all(type(value.get(k)) is t for k, t in types.items())


def _from_format_1(plan: Mapping[str, Any]) -> dict[str, Any]:
    """Return format 1's plan as format 2's. What it did not record is left to the loader."""
    settings: dict[str, Any] = {"grid_size": 1, "balance": False, "tail": "split", "window": None}
    settings |= dict.fromkeys(("same_group", "cost", "group_by", "together", "apart"), False)
    settings |= plan["settings"]
    del settings["class"]  # it may be a user's subclass, so the other keys tell the policy
    if "batch_size" in settings:
        multiplier = settings.pop("bucket_multiplier")
        settings["pool_size"] = multiplier and multiplier * settings["batch_size"]
        settings["remainder"] = "single" if settings["drop_last"] else settings["remainder"]
        settings |= {"policy": "Buckets", "num_batches": None}
    elif "regime" in settings:
        del settings["regime"]  # a checksum of its rounding, which the plan's digest also covers
        settings |= {"policy": "Budget", "max_cost": None}
    elif "max_tokens" in settings:
        settings |= {"policy": "Packs", "max_cost": None, "max_batch_size": None, "regime": False}
    else:
        settings |= {"policy": "own", "pool_size": None, "num_batches": None}
    phase = {"step": 0, "replanned": False, "planner": plan["planner"], "settings": settings}
    return {
        "lengths": plan["lengths"],
        "digest": plan["digest"],
        "read": 0,
        "held": [],
        "legs": [phase],
    }
