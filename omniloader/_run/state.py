"""Saved states: the checks that all share, a batch sampler's format, and the formats before it."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from zlib import crc32


@dataclass(frozen=True)
class Format:
    """One kind of saved state: a flat dict of plain values, of which `body` is a JSON object.

    The keys are the same at every point of a run and in every release, because
    `torch.distributed.checkpoint` loads only the keys that a fresh state has. So whatever varies
    goes into the body, and the checksum does too.

    Attributes:
        owner: What saves it, for errors.
        key: The key of the format's version.
        version: The version that is written. Every earlier one can be read.
        body: The key of the JSON string.
        types: The types that each other key may have. An integer is never negative.
    """

    owner: str
    key: str
    version: int
    body: str
    types: Mapping[str, tuple[type, ...]]

    def write(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return a state of `fields`, which hold the body as a dict."""
        state = {self.key: self.version, **fields}
        body = json.loads(json.dumps(state[self.body]))  # as it will be read: keys are strings
        body["checksum"] = self._checksum(state, body)
        return state | {self.body: json.dumps(body, separators=(",", ":"))}

    def read(self, state: Any) -> dict[str, Any]:
        """Return the version and fields of `state`, or refuse it as foreign, newer or damaged."""
        if not isinstance(state, Mapping) or self.key not in state:
            found = f"keys {list(state)}" if isinstance(state, Mapping) else reprlib.repr(state)
            raise ValueError(
                f"state has no {self.key!r} (got {found}); "
                f"pass what {self.owner}'s state_dict() returned"
            )
        if state[self.key] not in range(1, self.version + 1):
            raise ValueError(
                f"state has format version {state[self.key]!r}, but this release reads versions "
                f"up to {self.version}; upgrade omniloader"
            )
        if missing := [name for name in (*self.types, self.body) if name not in state]:
            raise ValueError(f"state is truncated: it lacks {', '.join(missing)}")
        for name, types in self.types.items():
            if type(state[name]) not in types or (type(state[name]) is int and state[name] < 0):
                raise damaged(name, state[name])
        try:
            body = state[self.body]  # the samplers' first format held a dict, or None
            body = {**(json.loads(body) if isinstance(body, str) else body or {})}
        except (TypeError, ValueError):
            raise damaged(self.body, state[self.body]) from None
        if "checksum" in body and body.pop("checksum") != self._checksum(state, body):
            raise ValueError(
                "state is damaged: it has changed since it was saved, and fails its checksum; "
                "load it as state_dict() returned it"
            )
        return {name: state[name] for name in (self.key, *self.types)} | {self.body: body}

    def _checksum(self, state: Mapping[str, Any], body: dict[str, Any]) -> int:
        fields = [state[name] for name in (self.key, *sorted(self.types))]
        return crc32(json.dumps([fields, body]).encode())


def damaged(name: str, value: Any) -> ValueError:
    return ValueError(f"state is damaged: {name} is {reprlib.repr(value)}")


_SAMPLERS = Format(
    "a batch sampler",
    "omniloader_format",
    2,
    "plan",
    dict.fromkeys(("epoch", "step", "within_step", "batches_per_step"), (int,))
    | {"finished": (bool,), "torch_seed": (int, type(None))},
)


@dataclass(frozen=True)
class State:
    """A batch sampler's state, in format 2.

    Attributes:
        epoch: The epoch. `finished` says whether all of it was served.
        step: The number of whole steps served. Without ranks, a step is one batch.
        within_step: How many of its `batches_per_step` a rank has served in an unfinished step.
        torch_seed: The initial seed of a torch random sampler.
        plan: In the middle of an epoch: checksums of the `lengths` and of the plan (`digest`); the
            settings and planner version at the start and after each change (`legs`); and with a
            window, how much of the stream was `read`, and the batches `held` over from the window
            before. Under a `StatefulDataLoader` with workers, `replay` has the ranks and settings.
            Format 1 held a dict with one set of settings, the version and the two checksums.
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
