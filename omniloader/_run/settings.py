"""A loader's arguments."""

import multiprocessing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from omniloader._checks import one_of, positive_number, whole_number, whole_number_or_none
from omniloader._core.policies import Buckets, Policy, limits_of
from omniloader._run.ranks import World

_DECIDED_BY_THE_POLICY = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset")


@dataclass(frozen=True, eq=False)
class Settings:
    """The arguments of `Loader`, checked as far as that needs no data.

    `options` are those for torch's DataLoader.
    """

    data: Any
    policy: Policy
    length: Any = None
    shuffle: bool = True
    seed: int = 0
    sampler: Any = None
    step_size: int | None = None
    step_tokens: float | None = None
    grid_size: int | None = None
    window: int | None = None
    group_by: Any = None
    same_group: bool = False
    together: Any = None
    apart: Any = None
    load: Callable[[Any], Any] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    pad_id: int | None = None
    causal: bool | None = None
    device: Any = None
    num_workers: int = 0
    num_readers: int = 0
    num_replicas: int | None = None
    rank: int | None = None
    group: Any = None
    tail: str = "split"
    presharded: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checked = vars(self)  # this gets past `frozen`
        limits_of(self.policy)
        one_of("tail", self.tail, ("split", "drop", "uneven"))
        for name in ("shuffle", "same_group", "presharded"):
            checked[name] = bool(checked[name])
        for name in ("seed", "num_workers", "num_readers"):
            checked[name] = whole_number(name, checked[name], 0)
        for name in ("step_size", "grid_size", "window", "num_replicas", "rank"):
            checked[name] = whole_number_or_none(name, checked[name], int(name != "rank"))
        for name in ("load", "collate_fn"):
            if checked[name] is not None and not callable(checked[name]):
                raise TypeError(f"{name} must be a function, got {checked[name]!r}")
        if self.step_tokens is not None:
            checked["step_tokens"] = positive_number("step_tokens", self.step_tokens)
            if self.step_size:
                raise ValueError("give step_size or step_tokens, not both")
        if self.device is not None:
            checked["device"] = torch.device(self.device)
        if self.collate_fn:
            self.refuse(("pad_id", "causal"), "with a collate_fn of your own")
        self._check_options()

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings as `Loader` takes them."""
        return {name: each for name, each in vars(self).items() if name != "options"} | {
            **self.options
        }

    @property
    def has_step_size(self) -> bool:
        return bool(self.step_size or self.step_tokens)

    @property
    def timeout(self) -> float:
        """The user's limit on a wait, in seconds, or 0."""
        return self.options.get("timeout", 0)

    @property
    def context(self) -> Any:
        """The multiprocessing context that the user chose, if any."""
        context = self.options.get("multiprocessing_context")
        return multiprocessing.get_context(context) if isinstance(context, str) else context

    @property
    def pins_memory(self) -> bool:
        """Only a copy from pinned memory to a GPU does not block."""
        return self.options.get("pin_memory", bool(self.device and self.device.type == "cuda"))

    def world(self) -> World:
        """Return the ranks that there are now. The process group may start after the loader."""
        return World.of(self.num_replicas, self.rank, self.group)

    def changed(self, **changes: Any) -> "Settings":
        """Return the settings with some of `Loader`'s arguments changed."""
        if "batch_size" in changes or "policy" in changes:
            changes["policy"] = one_policy(changes.get("policy"), changes.pop("batch_size", None))
        options = {name: changes.pop(name) for name in changes.keys() - vars(self).keys()}
        return replace(self, **changes, options={**self.options, **options})

    def refuse(self, names: Iterable[str], where: str) -> None:
        """Raise if any of these arguments was given."""
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name in names and (value is not None if each.default is None else value):
                raise ValueError(f"{each.name} cannot be used {where}")

    def _check_options(self) -> None:
        for name in self.options.keys() & _DECIDED_BY_THE_POLICY:
            raise TypeError(
                f"the loader takes no {name}; its policy makes the batches, as in "
                "Buckets(32, drop_last=True)"
            )
        if not self.options.get("in_order", True):
            raise ValueError("in_order=False would break resuming and the ranks' shared order")
        if self.timeout < 0:
            raise ValueError(f"timeout must not be negative, got {self.timeout}")


def one_policy(policy: Policy | None, batch_size: int | None) -> Policy:
    """Return the policy that a loader's two arguments for it mean."""
    if isinstance(policy, int):
        raise TypeError(f"policy must be a Policy; did you mean batch_size={policy}?")
    if policy is not None and batch_size is None:
        return policy
    if policy is None and batch_size is not None:
        return Buckets(batch_size)
    raise TypeError(
        "give either a policy, such as Budget(4096), or a batch_size; to limit a budget's "
        "samples too, use Budget(4096, max_batch_size=...)"
    )
