"""The loader for streams."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from omniloader._checks import one_of, whole_number, whole_number_or_none
from omniloader._core.policies import Buckets, Policy
from omniloader._run import guards
from omniloader._run.ranks import check_alone, group_size, resolve_rank
from omniloader.streaming._catalog import Catalog
from omniloader.streaming._pass import History, Pass
from omniloader.streaming._place import COUNTS, Place, first_place
from omniloader.streaming._reading import Key
from omniloader.streaming._setup import Setup
from omniloader.streaming._state import restored, saved
from omniloader.streaming._workers import Workers
from omniloader.streaming.mix import Mix
from omniloader.streaming.sources import as_shards

__all__ = ["StreamLoader"]


class StreamLoader:
    """Batch a stream of unknown lengths on any number of ranks, and resume it exactly.

    The loader reads `window` samples, shuffles them, lets the policy cut them, and serves the
    batches in shuffled order while it reads the next window. Each loop over the loader is the
    next epoch, and serves every sample once. `num_workers` and `num_readers` change no batch.

    Args:
        source: `Shards`, a `Mix`, a Hugging Face `IterableDataset`, or anything else that can be
            iterated again.
        policy: How samples are batched: `Buckets`, `Budget`, `Packs` or a `Policy` of your own.
        length: The key of a sample's sequence, or of its length. Or a function of a sample that
            returns its length: a number, or one for each field.
        window: The number of samples that are batched together. About two windows are in memory.
        shuffle: Shuffle the shards, each window's samples, and its batches.
        seed: The seed of those orders. It must be the same on every rank.
        load: A function that makes a sample ready for `collate_fn`, such as decoding its audio.
        collate_fn: Makes a batch from a list of samples. Without it, the list is the batch.
        num_workers: The number of processes that run `load` and `collate_fn`.
        num_readers: The number of processes that read and measure samples. Each open shard is read
            by one, so no more start than the sources' `interleave` adds up to.
        num_replicas: The number of data-parallel ranks. By default it is the size of `group`.
        rank: This process's rank among them. By default it is its rank in `group`.
        group: The data-parallel process group. By default it is all processes.
        tail: What happens when one rank runs out of data before the others. With `"split"` the
            others give it batches, with `"drop"` all stop, and with `"uneven"` it stops alone.
        presharded: The source yields only this rank's samples.
        group_by: A key or a function of a sample. Only samples with equal values share a batch.
        **dataloader_kwargs: Passed to torch's DataLoader. `multiprocessing_context` also starts
            the readers, and `timeout` also limits the wait for other ranks.

    Examples:
        >>> from omniloader import Packs
        >>> documents = [{"ids": [1, 2, 3, 4, 5, 6]}, {"ids": [7, 8]}]
        >>> for pack in StreamLoader(documents, Packs(4, oversize="split"), "ids", shuffle=False):
        ...     print(sorted(piece["ids"] for piece in pack))
        [[1, 2, 3, 4]]
        [[5, 6], [7, 8]]
    """

    def __init__(
        self,
        source: Any,
        policy: Policy,
        length: Key,
        *,
        window: int = 10_000,
        shuffle: bool = True,
        seed: int = 0,
        load: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        num_readers: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        tail: str = "split",
        presharded: bool = False,
        group_by: Key | None = None,
        **dataloader_kwargs: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        self._arguments = arguments.pop("dataloader_kwargs") | arguments
        mix = source if isinstance(source, Mix) else None
        sources = mix.sources if mix else {0: source}
        catalog = Catalog({name: as_shards(each, presharded) for name, each in sources.items()})
        self._unranked = Setup(
            catalog,
            mix,
            policy,
            length,
            group_by,
            whole_number("window", window),
            bool(shuffle),
            whole_number("seed", seed, 0),
            one_of("tail", tail, ("split", "drop", "uneven")),
            bool(presharded),
        )
        _check_arguments(self._unranked, load=load, collate_fn=collate_fn)
        whole_number_or_none("num_replicas", num_replicas)
        whole_number_or_none("rank", rank, 0)
        if group is not None or None not in (num_replicas, rank):
            self._ranks()
        self._num_readers = whole_number("num_readers", num_readers, 0)
        if self._num_readers > catalog.open_at_once:
            warnings.warn(
                f"num_readers={num_readers}, but only {catalog.open_at_once} can start, one for "
                "each open shard; use Shards with more shards and a larger interleave",
                stacklevel=2,
            )
        num_workers = whole_number("num_workers", num_workers, 0)
        self._workers = Workers(catalog.where, load, collate_fn, num_workers, **dataloader_kwargs)

        self._loaded: Any = None
        self._origins: dict[tuple[int, int], Place] = {}  # what `_loaded` means, by ranks
        self._asked: int | None = None  # the epoch from `set_epoch`, until a pass serves it
        self._history: History | None = None  # of the latest pass since loading
        self._running: Pass | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that the loader was made with, by name."""
        return dict(self._arguments)

    @property
    def endless(self) -> bool:
        """Whether the source is a `Mix`, so that a pass never ends."""
        return self._unranked.mix is not None

    def replace(self, **changes: Any) -> "StreamLoader":
        """Return a loader with some arguments changed, such as `num_replicas`, `rank` and `group`.

        It starts from the state and epoch that were given to `load_state_dict` and `set_epoch`.
        It does not know which batches this loader has served since.
        """
        other = type(self)(**(self._arguments | changes))
        if self._loaded is not None:
            other.load_state_dict(self._loaded)
        if self._asked is not None:
            other.set_epoch(self._asked)
        return other

    @property
    def epoch(self) -> int:
        """The epoch being served, or else the next. After loading a state, loop from here."""
        return self._running.history.epoch if self._running else self._coming_epoch()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A `Mix` stays in its one epoch."""
        epoch = whole_number("epoch", epoch, 0)
        self._asked = None if self.endless else epoch

    @property
    def counts(self) -> dict[Any, dict[str, float]]:
        """The `samples` and `tokens` that this rank has served, and the tokens `skipped`.

        The keys are the names or indices of a `Mix`'s sources, or 0 for a single source. The
        counts add up over epochs and resumes.
        """
        counts = self._history.counts() if self._history else self._origin().counts
        return {
            source: {name: n if n % 1 else int(n) for name, n in zip(COUNTS, row, strict=True)}
            for source, row in zip(self._unranked.catalog.names, counts.tolist(), strict=True)
        }

    def __iter__(self) -> Iterator[Any]:
        guards.check_stream(self)
        if self._arguments["num_replicas"] is None and not group_size():
            check_alone("StreamLoader")
        self._stop()
        running = Pass(self._setup(), self._start(), self._workers, self._arguments["group"])
        self._running, self._history, self._asked = running, running.history, None
        try:
            for batch in running.batches(self._num_readers):
                yield batch
                if running.is_closed:
                    raise RuntimeError(
                        "this iterator is out of date: the loader has since loaded a state or "
                        "begun another pass"
                    )
                if self._asked == running.history.epoch:  # Lightning asks after its first batch
                    self._asked = None
        except Exception as error:
            running.close(f"{type(error).__name__}: {error}")
            raise
        finally:
            running.close()
            self._running = None if self._running is running else self._running

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return this rank's place after the last batch that the loop received.

        Args:
            consumed: The number of batches of the latest pass that were trained on. Give it if a
                framework has fetched more than that. It may be up to 64 batches behind.
        """
        whole_number_or_none("consumed", consumed, 0)
        has_moved_on = self._asked is not None and not self._running and not consumed
        if has_moved_on:
            place = self._start()
        else:
            place = self._history.place(consumed) if self._history else self._origin()
        if consumed and not self._history:
            raise ValueError(f"consumed={consumed}, but no batch has been served")
        return saved(place, self._setup())

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Continue from a saved state. A refused state leaves the loader as it was.

        Args:
            state: This rank's own state, which continues batch for batch. Or a list of every
                rank's, which also works on other ranks and with another policy or window.
        """
        origin = restored(state, self._setup())
        self._stop()
        self._loaded, self._origins = copy.deepcopy(state), {self._ranks(): origin}
        self._history = self._asked = None

    def _stop(self) -> None:
        if self._running:
            self._running.close()
            self._running = None

    def _ranks(self) -> tuple[int, int]:
        """Look the ranks up each time, since the process group may start after the loader."""
        num_replicas, rank, group = map(self._arguments.get, ("num_replicas", "rank", "group"))
        if group is None:
            return resolve_rank(num_replicas, rank)
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, got {group!r}")
        size = dist.get_world_size(group)
        if num_replicas not in (None, size):
            raise ValueError(f"num_replicas={num_replicas}, but group has {size} ranks")
        return resolve_rank(size, dist.get_rank(group) if rank is None else rank)

    def _setup(self) -> Setup:
        num_replicas, rank = self._ranks()
        return dataclasses.replace(self._unranked, num_replicas=num_replicas, rank=rank)

    def _origin(self) -> Place:
        """Return the place before any pass: the loaded one, or the start of epoch 0."""
        if self._loaded is None:
            return first_place(self._setup(), 0)
        if self._ranks() not in self._origins:
            self._origins[self._ranks()] = restored(self._loaded, self._setup())
        return self._origins[self._ranks()]

    def _coming_epoch(self) -> int:
        if self._asked is not None:
            return self._asked
        if self._history:
            return self._history.epoch + (not self.endless)
        return 0 if self._loaded is None else self._origin().epoch + self._origin().finished

    def _start(self) -> Place:
        """Return where the next pass begins."""
        place = self._history.place() if self._history else self._origin()
        epoch = self._coming_epoch()
        goes_on = self.endless or (not self._history and epoch == place.epoch)
        return place if goes_on else first_place(self._setup(), epoch, place.counts)


def _check_arguments(setup: Setup, **functions: Any) -> None:
    length, group_by, oversize = setup.length, setup.group_by, setup.limits.oversize
    for name, key in (("length", length), ("group_by", "" if group_by is None else group_by)):
        if not (callable(key) or isinstance(key, str | int)):
            raise TypeError(f"{name} must be a key or a function of a sample, got {key!r}")
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, got {function!r}")
    if setup.fitting.cuts and callable(length):
        raise ValueError(
            f"oversize={oversize!r} needs length to be the key of the sequence to cut, "
            "such as 'input_ids', not a function"
        )
    if setup.fitting.cuts and not setup.fitting.longest:
        raise ValueError(f"not even one token fits in {setup.policy!r}; raise its limit")
    if isinstance(setup.policy, Buckets) and setup.window < setup.policy.batch_size:
        raise ValueError(
            f"window={setup.window} cannot fill a batch of {setup.policy.batch_size}; "
            "make it many times the batch size"
        )
    if setup.mix and setup.tail == "drop":
        raise ValueError("tail='drop' would have no effect: a Mix never runs out of data")
