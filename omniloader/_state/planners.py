"""The planners of earlier releases. An epoch that one of them began ends in its order.

Each is the next one without what that changed.
"""

from dataclasses import fields, replace

from typing_extensions import override

from omniloader._checks import Array
from omniloader._core.planner import Planner


class _Planner3(Planner):
    version = 3

    @override
    def _skipped(self, indices: Array, lengths: Array) -> Array:
        return self.limits.skipped(lengths, indices)


class _Planner2(_Planner3):
    version = 2

    @override
    def _groups_in_order(self, indices: Array) -> Array:
        return indices


class _Planner1(_Planner2):
    version = 1
    _many_copies = 0

    @property
    @override
    def balances(self) -> bool:
        return self.grid.balance

    @override
    def among_ranks(self, order: Array, seed: int) -> Array:
        return order

    @override
    def _cut(self, indices: Array, lengths: Array) -> tuple[Array, Array]:
        ignores_own_cut = self.cut and self._needs_pools(indices)
        return Planner._cut(replace(self, cut=None) if ignores_own_cut else self, indices, lengths)


def of_version(planner: Planner, version: int) -> Planner:
    """Return a planner with the same settings that plans as `version` did."""
    if version == planner.version:
        return planner
    for kind in (_Planner1, _Planner2, _Planner3):
        if kind.version == version:
            return kind(**{each.name: getattr(planner, each.name) for each in fields(planner)})
    raise ValueError(
        f"state was saved by planner version {version}, but this release has version "
        f"{Planner.version}; upgrade omniloader"
    )
