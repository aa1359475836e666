"""The saved state of a batch sampler: its format, and what it takes to be accepted."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

FORMAT = 1
PLANNER = 1  # rises when the same lengths, settings and stream would give another plan


@dataclass(frozen=True)
class State:
    """Format 1. `docs/resuming.md` describes each field."""

    epoch: int
    step: int = 0
    within_step: int = 0
    batches_per_step: int = 0
    finished: bool = False
    torch_seed: int | None = None
    plan: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"omniloader_format": FORMAT, **asdict(self)}


_COUNTS = ("epoch", "step", "within_step", "batches_per_step")
_PLAN_TYPES = {"planner": int, "lengths": str, "settings": Mapping, "digest": str}


def parse_state(saved: Any) -> State:
    """Return `saved` as a `State`, or refuse it as foreign, newer or damaged."""
    if not isinstance(saved, Mapping) or "omniloader_format" not in saved:
        found = f"keys {list(saved)}" if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(
            f"state has no 'omniloader_format' (got {found}); "
            "pass what a batch sampler's state_dict() returned"
        )
    if saved["omniloader_format"] != FORMAT:
        raise ValueError(
            f"state has format version {saved['omniloader_format']!r}, but this release reads "
            f"version {FORMAT}; upgrade omniloader"
        )
    missing = [name for name in State.__annotations__ if name not in saved]
    if missing:
        raise ValueError(f"state is truncated: it lacks {', '.join(missing)}")
    state = State(**{name: saved[name] for name in State.__annotations__})
    sound = {name: type(saved[name]) is int and saved[name] >= 0 for name in _COUNTS}
    sound["finished"] = type(state.finished) is bool
    sound["torch_seed"] = state.torch_seed is None or type(state.torch_seed) is int
    sound["plan"] = not (state.step or state.within_step) or (
        isinstance(state.plan, Mapping)
        and all(isinstance(state.plan.get(name), kind) for name, kind in _PLAN_TYPES.items())
    )
    for name, is_sound in sound.items():
        if not is_sound:
            raise ValueError(f"state is damaged: {name} is {saved[name]!r}")
    return state


def check_same_plan(saved: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    """Refuse mid-epoch state whose plan is not the one that this sampler makes."""
    if saved["planner"] != PLANNER:
        raise ValueError(
            f"state was saved by planner version {saved['planner']}, but this release has "
            f"version {PLANNER}; upgrade omniloader"
        )
    theirs, ours = ({"lengths": plan["lengths"], **plan["settings"]} for plan in (saved, here))
    differences = [
        f"{name} was {value!r} and is now {ours.get(name)!r}"
        for name, value in theirs.items()
        if ours.get(name) != value
    ]
    if not differences and saved["digest"] != here["digest"]:
        differences = ["the stream yields other indices (its seed, size or kind differs)"]
    if differences:
        raise ValueError(
            f"mid-epoch state does not match this sampler: {'; '.join(differences)}. "
            "Build the sampler as it was, or resume from an epoch's end"
        )
