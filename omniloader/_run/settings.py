"""A planner's settings as plain values, and a planner made from them again."""

from collections.abc import Mapping
from typing import Any

from omniloader._core.planner import Grid, Planner
from omniloader._core.policies import Buckets, Budget, Packs, Policy, has_own_cut
from omniloader._core.regimes import NativeLength
from omniloader._core.rules import Keys, Rules

GRID_SETTINGS = ("grid_size", "balance", "tail", "same_group")
_PLAIN = ("pool_size", "num_batches", "window", "shuffle", "seed")
_LIMITS = ("max_tokens", "max_batch_size", "max_cost", "oversize")


def settings_of(planner: Planner) -> dict[str, Any]:
    """Return the settings as JSON would give them back. Of keys and code, only that they exist."""
    rules = {
        name: "copies" if keys and keys.codes is None else keys is not None
        for name, keys in vars(planner.rules).items()
    }
    return {
        **_policy_settings(planner),
        "own_cut": planner.cut is not None,
        **{name: getattr(planner, name) for name in _PLAIN},
        **rules,
        **dict(zip(GRID_SETTINGS, vars(planner.grid).values(), strict=True)),
    }


def planner_of(settings: Mapping[str, Any], here: Planner) -> Planner:
    """Return the planner with these settings. Its lengths, keys and code are those of `here`."""
    if all(settings[name] == value for name, value in settings_of(here).items()):
        return here
    rules = {
        name: Keys() if settings[name] == "copies" else keys if settings[name] else None
        for name, keys in vars(here.rules).items()
    }
    return Planner(
        here.lengths,
        _policy_of(settings, here),
        rules=Rules(**rules),
        cut=here.cut if settings["own_cut"] else None,
        grid=Grid(*(settings[name] for name in GRID_SETTINGS)),
        **{name: settings[name] for name in _PLAIN},
    )


def _policy_settings(planner: Planner) -> dict[str, Any]:
    policy, limits = planner.policy, planner.limits.settings()
    if has_own_cut(policy):
        return {"policy": "own", "cost": limits["cost"]}
    if isinstance(policy, Buckets):
        own = {name: getattr(policy, name) for name in ("batch_size", "remainder", "drop_last")}
        return {"policy": "Buckets", **own, "cost": limits["cost"]}
    return {"policy": "Packs" if policy.packed else "Budget", **limits}


def _policy_of(settings: Mapping[str, Any], here: Planner) -> Policy:
    kind, cost = settings["policy"], here.policy.cost if settings["cost"] else None
    if kind == "own":
        return here.policy
    if kind == "Buckets":
        own = {name: settings[name] for name in ("batch_size", "remainder", "drop_last")}
        return Buckets(**own, cost=cost)
    regime = here.limits.regime if settings["regime"] else NativeLength()
    limits = {name: settings[name] for name in _LIMITS}
    return {"Budget": Budget, "Packs": Packs}[kind](**limits, regime=regime, cost=cost)
