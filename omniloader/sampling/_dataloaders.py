"""What torch's own loaders do to a batch sampler without telling it.

They draw ahead, take snapshots and replay batches. The rules of `docs/samplers.md` hold under them
only if the sampler knows, so these three functions read the call stack. Nothing else that decides a
result does, and a `Loader` never calls them.
"""

from dataclasses import dataclass
from typing import Any

from omniloader._run.guards import frame

_STATEFUL = "stateful_dataloader.stateful_dataloader"


@dataclass(frozen=True)
class Replay:
    """What `StatefulDataLoader` does after it has loaded a sampler's state.

    Attributes:
        batches: It draws and throws away so many, which it had served since its last snapshot.
        discarded: It then throws the iterator away, because that had been run to its end.
        within_loop: It was saved inside the loop, so the loop runs that epoch once more.
    """

    batches: int = 0
    discarded: bool = False
    within_loop: bool = False


def stateful_loader_replay() -> Replay:
    """Return what a `StatefulDataLoader` that is loading its state will do, if one is.

    Without it, a resumed run would gain or lose an epoch.
    """
    state = frame(_STATEFUL, "__init__").get("next_iter_state")
    if not state:
        return Replay()
    finished = bool(state.get("_iterator_finished"))
    # Lightning moves on to the next epoch by itself, and says so only after it has called iter().
    is_lightning = frame(".loops.fit_loop", "setup_data", "run")
    return Replay(state.get("_steps_since_snapshot", 0), finished, not (finished or is_lightning))


def prefetch_lead(of: object = None) -> int:
    """Return how far the calling DataLoader draws ahead. With `of`, it must read that directly.

    This decides when a loop has ended: when it has its last batch, not the workers.
    """
    loader: Any = frame("dataloader", "_try_put_index").get("self")
    if loader is None or (of is not None and loader._sampler_iter is not of):
        return 0
    return int(loader._prefetch_factor * loader._num_workers)


def stateful_loader_snapshots() -> bool:
    """Say whether a `StatefulDataLoader` with workers is asking for the state.

    Such a state also records the ranks and settings, because the loader may replay batches.
    """
    return bool(frame(_STATEFUL, "_get_main_state"))
