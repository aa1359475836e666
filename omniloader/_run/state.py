"""The saved state of a batch sampler: its format, and reading the formats before it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

FORMAT = 2


@dataclass(frozen=True)
class State:
    """Format 2. `docs/resuming.md` describes each field.

    `plan` is saved as one JSON string, so that the keys are the same at every point of a run:
    `torch.distributed.checkpoint` loads only the keys that a fresh sampler's state has.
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

    def to_dict(self) -> dict[str, Any]:
        return {"omniloader_format": FORMAT, **vars(self), "plan": json.dumps(self.plan)}


_COUNTS = ("epoch", "step", "within_step", "batches_per_step")


def parse_state(saved: Any) -> State:
    """Return `saved` as a `State`, or refuse it as foreign, newer or damaged."""
    if not isinstance(saved, Mapping) or "omniloader_format" not in saved:
        found = f"keys {list(saved)}" if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(
            f"state has no 'omniloader_format' (got {found}); "
            "pass what a batch sampler's state_dict() returned"
        )
    if saved["omniloader_format"] not in (1, FORMAT):
        raise ValueError(
            f"state has format version {saved['omniloader_format']!r}, but this release reads "
            f"versions up to {FORMAT}; upgrade omniloader"
        )
    missing = [name for name in State.__annotations__ if name not in saved]
    if missing:
        raise ValueError(f"state is truncated: it lacks {', '.join(missing)}")
    sound = {name: type(saved[name]) is int and saved[name] >= 0 for name in _COUNTS}
    sound["finished"] = type(saved["finished"]) is bool
    sound["torch_seed"] = saved["torch_seed"] is None or type(saved["torch_seed"]) is int
    plan = _parse_plan(saved)
    sound["plan"] = plan is not None
    for name, is_sound in sound.items():
        if not is_sound:
            raise ValueError(f"state is damaged: {name} is {saved[name]!r}")
    fields: dict[str, Any] = {name: saved[name] for name in State.__annotations__} | {"plan": plan}
    return State(**fields)


def _parse_plan(saved: Mapping[str, Any]) -> dict[str, Any] | None:
    is_mid_epoch = saved["step"] or saved["within_step"]
    try:
        if saved["omniloader_format"] == 1:
            plan = _from_format_1(saved["plan"]) if is_mid_epoch else {}
        else:
            plan = json.loads(saved["plan"])
    except (KeyError, TypeError, ValueError):
        return None
    if not is_mid_epoch:
        return plan if isinstance(plan, dict) else None
    is_sound = _has(plan, lengths=str, digest=str, read=int, held=list, legs=list) and plan["legs"]
    phases = plan["legs"] if is_sound else [None]
    is_sound = all(
        _has(phase, step=int, replanned=bool, planner=int, settings=dict) for phase in phases
    )
    return plan if is_sound else None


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
