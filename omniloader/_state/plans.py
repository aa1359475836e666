"""A section of an epoch as plain data, and the section again, perhaps under other settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omniloader._core.epochs import Bookmark, Epoch, Phase, Section
from omniloader._core.grid import Share
from omniloader._core.planner import Grid, Planner
from omniloader._core.policies import Buckets, Budget, Packs, Policy, has_own_cut
from omniloader._core.regimes import NativeLength
from omniloader._core.rules import Keys, Rules
from omniloader._state.indexed import State
from omniloader._state.planners import of_version

_AS_IT_WAS = "Build it as it was, or resume from an epoch's end"
_GRID = ("grid_size", "balance", "tail", "same_group")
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
        **dict(zip(_GRID, vars(planner.grid).values(), strict=True)),
    }


def _planner_of(settings: Mapping[str, Any], here: Planner) -> Planner:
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
        grid=Grid(*(settings[name] for name in _GRID)),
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


def saved_plan(section: Section) -> dict[str, Any]:
    """Return what finds `section` again, as the `plan` of a `State`."""
    phases = [
        {
            "step": phase.step,
            "replanned": phase.replanned,
            "partial": phase.partial,
            "planner": phase.planner.version,
            "spread_copies": phase.planner.spread_copies,
            "settings": settings_of(phase.planner),
        }
        for phase in section.bookmark.phases
    ]
    return {
        "lengths": section.planner.lengths_digest,
        "digest": section.digest,
        "read": section.bookmark.read,
        "held": section.bookmark.held,
        "legs": phases,
    }


def resumed(
    state: State, epoch: Epoch, here: Planner, share: Share, replan: bool, fixed_grid: bool
) -> tuple[Section, int]:
    """Rebuild and check the saved plan. Return the section and position under planner `here`."""
    ours = settings_of(here)
    theirs = ours | state.plan["legs"][-1]["settings"]  # format 1 did not record everything
    changed = [name for name in ours if theirs[name] != ours[name]]
    if changed == ["pool_size"] and state.plan.get("run") and state.plan["legs"][-1]["planner"] < 4:
        changed = []  # a Loader pooled 100 batches even in a window that covered its data
    recuts = any(name not in _GRID for name in changed)
    differences = "; ".join(f"{n} was {theirs[n]!r} and is now {ours[n]!r}" for n in changed)
    regroups = not fixed_grid and (theirs["grid_size"] != here.grid.size or here.grid.size == 1)
    if "seed" in changed:
        raise _mismatch(differences)
    if changed and not replan and (recuts or not regroups):
        remedy = "Build the sampler as it was, or pass replan=True to go on with the new settings"
        raise _mismatch(differences, remedy)
    breaks_step = state.within_step and (changed or state.batches_per_step != share.per_step)
    if breaks_step and not replan:
        cause = differences or f"here a rank takes {share.per_step}"
        raise ValueError(
            f"state was saved within a step of {state.batches_per_step} batches a rank, but "
            f"{cause}; resume with the same world size and settings, or pass replan=True"
        )

    bookmark, steps = _bookmark(state.plan, here), state.step + bool(state.within_step)
    lengths = bookmark.phases[-1].planner.lengths_digest
    if lengths != state.plan["lengths"]:
        raise _mismatch(f"lengths was {state.plan['lengths']} and is now {lengths}")
    section = epoch.find(bookmark, steps)
    if section.digest != state.plan["digest"]:
        raise _mismatch(_hidden_causes(theirs))
    if not section.step <= steps <= section.end:
        raise ValueError(f"state is damaged: step {state.step} is not one of the saved plan's")
    position = state.step * share.per_step + state.within_step
    if changed or breaks_step:
        partial = (state.within_step, state.batches_per_step) if breaks_step else Phase.partial
        section = epoch.changed(section, Phase(here, steps, recuts, partial))
        position = steps * share.per_step
    return section, position


def for_replay(state: State, planner: Planner, share: Share) -> State:
    """Return `state` with what a loader must keep the same, if it replays batches from there."""
    return replace(state, plan=state.plan | {"replay": _replay_key(planner, share)})


def check_replay(state: State, section: Section | None, planner: Planner, share: Share) -> None:
    """Refuse to replay batches that are not the ones that were served after `state`."""
    key = _replay_key(planner, share)
    changed = section and len(section.bookmark.phases) > len(state.plan["legs"])
    if changed or state.plan.get("replay", key) != key:
        raise ValueError(
            "StatefulDataLoader saved this state between two of its snapshots, so it loads only "
            "with the same world size and settings; save with snapshot_every_n_steps=1"
        )


def _replay_key(planner: Planner, share: Share) -> list[Any]:
    return [share.num_replicas, share.per_step, settings_of(planner)]


def _bookmark(plan: Mapping[str, Any], here: Planner) -> Bookmark:
    phases = []
    for phase in plan["legs"]:
        settings = (
            settings_of(here) | {"regime": here.limits.settings()["regime"]} | phase["settings"]
        )
        planner = _planner_of(settings, here)
        # These two are no setting of the user's, so an epoch ends in the way that it began.
        if planner.spread_copies != phase.get("spread_copies", False):
            planner = replace(planner, spread_copies=not planner.spread_copies)
        planner = of_version(planner, phase["planner"])
        partial = tuple(phase.get("partial", Phase.partial))
        phases.append(Phase(planner, phase["step"], phase["replanned"], partial))
    return Bookmark(tuple(phases), plan["read"], tuple(map(tuple, plan["held"])))


def _hidden_causes(settings: Mapping[str, Any]) -> str:
    """Name what a state cannot hold, and so what may have made another plan."""
    unsaved = ("cost", "regime", "group_by", "together", "apart")
    names = [name for name in unsaved if settings.get(name) is True]
    names += ["cut()"] * (settings["policy"] == "own" or settings["own_cut"])
    names += ["lengths"] * bool(settings["window"])
    others = f", or {' or '.join(names)} has changed" if names else ""
    return f"the index sampler yields other indices (its seed, size or kind differs){others}"


def _mismatch(differences: str, remedy: str = _AS_IT_WAS) -> ValueError:
    return ValueError(f"mid-epoch state does not match this run: {differences}. {remedy}")
