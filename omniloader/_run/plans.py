"""Drawing and planning epochs, for a batch sampler and for a `Loader` alike."""

from omniloader._core.epochs import Epoch
from omniloader._core.planner import Planner
from omniloader._core.steps import Share
from omniloader._run.indices import IndexSource
from omniloader._run.place import IndexedPlace, Remaining
from omniloader._run.resuming import resumed
from omniloader._run.state import State


class Plans:
    """The plans of a source's epochs. With `whole`, all ranks must draw the same indices."""

    def __init__(self, source: IndexSource, whole: bool) -> None:
        self._source, self._whole = source, whole
        self._latest: tuple[list[object], Remaining] | None = None

    def draw(self, place: IndexedPlace, planner: Planner) -> Epoch:
        order = self._source.draw(planner.seed, place.epoch, place.torch_seed, self._whole)
        return Epoch(place.epoch, order)

    def remaining(self, place: IndexedPlace, planner: Planner) -> Remaining:
        """Return what is left of the epoch at `place`, or all of it if `place` is its end."""

        def inputs() -> list[object]:
            return [place.epoch, place.torch_seed, planner, *self._source.fingerprint(place.epoch)]

        if place.remaining:
            return place.remaining
        # Keeping the plan makes the draw that len() needed serve the next pass too.
        if not self._latest or self._latest[0] != inputs():
            self._latest = None  # frees the old plan before the new one is made
            epoch = self.draw(place, planner)
            self._latest = inputs(), Remaining(epoch, epoch.first(planner))
        return self._latest[1]

    def restore(
        self, state: State, planner: Planner, share: Share, replan: bool, fixed_grid: bool
    ) -> IndexedPlace:
        place = IndexedPlace(state.epoch, state.torch_seed, finished=state.finished)
        if not state.is_mid_epoch:
            return place
        if not state.plan["legs"] or state.plan.get("earlier"):
            raise ValueError("state was saved in an epoch that only a Loader can finish; use one")
        return resumed(state, self.draw(place, planner), planner, share, replan, fixed_grid)
