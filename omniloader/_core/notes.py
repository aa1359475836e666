"""What to warn of in a plan. Each is said once, when the plan is served."""

import numpy as np

from omniloader._checks import Array
from omniloader._core.copies import copies_crowd
from omniloader._core.dealing import where_commonest
from omniloader._core.grid import queues
from omniloader._core.plan import Plan
from omniloader._core.planner import Planner

_MANY_LONE = 10
_SHARE_LONE = 0.05
_NEARLY_ALL = 0.9


def notes_on_batches(planner: Planner, plan: Plan, left_out: Array) -> list[str]:
    notes = []
    # Without a window, the sampler has said so when it was built.
    if planner.limits.oversize == "skip" and len(left_out) and planner.window:
        notes.append(f"skipping samples that do not fit {planner.limits}")
    places_copies = planner.rules.apart or planner.rules.together or planner.spreads
    if not places_copies and copies_crowd(plan):
        notes.append(
            "copies of an oversampled index share a batch far more often than in random batches, "
            "because they have the same length; use Loader, or pass apart='copies'"
        )
    if key := _key_left_alone(planner, plan):
        notes.append(
            f"many batches hold only one sample, because the apart key {key} is too common: each "
            "of its samples needs another batch; use smaller batches, or fewer samples of that key"
        )
    return notes


def _key_left_alone(planner: Planner, plan: Plan) -> str | None:
    """Name an `apart` key that is in nearly every batch, and often alone in one that has room."""
    if not planner.rules.apart:
        return None
    many, is_lone = max(_MANY_LONE, _SHARE_LONE * len(plan)), np.diff(plan.offsets) == 1
    if np.count_nonzero(is_lone) < many:
        return None
    keys = planner.rules.apart.at(plan.indices)
    positions = where_commonest(keys)
    commonest = keys[positions[0]]
    has_room = planner.limits.fullness(planner.room(plan.indices), plan.offsets) <= 0.5
    left_alone = np.count_nonzero(is_lone & has_room & (keys[plan.offsets[:-1]] == commonest))
    if left_alone < many or len(positions) < _NEARLY_ALL * len(plan):
        return None
    return planner.rules.apart.name(commonest)


def notes_on_tail(
    planner: Planner, batches: Plan, plan: Plan, left_over: Plan, whole_epoch: bool, changed: bool
) -> list[str]:
    grid = planner.grid
    if len(plan) > len(batches) and planner.drops_last:
        return [
            "tail='split' makes short batches to even out the ranks, although drop_last=True; "
            "pass tail='drop' to keep every batch full"
        ]
    if grid.tail != "drop":
        return []
    if whole_epoch and len(batches) and not len(plan):
        raise ValueError(
            f"tail='drop' leaves the epoch empty: its {len(batches)} batches make no whole step "
            f"of {grid.size}; use tail='split', smaller batches or more data"
        )
    if len(left_over) and changed and not len(plan):
        return [
            f"{len(left_over.indices)} samples are left out of this epoch, because too few "
            f"remain to fill a step of {grid.size} batches"
        ]
    if grid.same_group and planner.rules.group_by and whole_epoch:
        for key in sorted(queues(planner, left_over).keys() - queues(planner, plan).keys()):
            return [
                f"tail='drop' leaves out every sample of the group_by key "
                f"{planner.rules.group_by.name(key)}, because it has fewer than {grid.size} "
                "batches; use tail='split' or smaller batches"
            ]
    return []
