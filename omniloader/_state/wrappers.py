"""A loader's entry in a framework's checkpoint. Every entry has `epoch` and `finished`.

That of indexed data is its state. A stream's holds its states as text, since a sharded checkpoint
needs the same keys each time. The Trainer's checkpoint has the entry in a file.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from math import ceil, isclose
from pathlib import Path
from typing import Any

from omniloader._state.planners import of_version

Entry = Mapping[str, Any]

FILE_NAME = "omniloader.json"


def stream_entry(states: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the entry of a stream, given one state or those of all ranks."""
    return {
        "epoch": states[0]["epoch"],
        "finished": all(each["finished"] for each in states),
        "ranks": json.dumps(list({json.dumps(each): each for each in states}.values())),
    }


def state_in(entry: Entry) -> Any:
    """Return the state in an entry. A stream's may be a list with one for each rank."""
    if "ranks" not in entry:
        return entry
    states = json.loads(entry["ranks"])
    return states if len(states) > 1 else states[0]


def write_entry(entry: Entry, checkpoint: Path) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    saved = {"stream" if "ranks" in entry else "sampler": entry}
    (checkpoint / FILE_NAME).write_text(json.dumps(saved), encoding="utf-8")


def read_entry(checkpoint: Path) -> Entry | None:
    """Return the entry in a Trainer's checkpoint. One from omniloader 0.1 has none."""
    if not (file := checkpoint / FILE_NAME).exists():
        return None
    (entry,) = json.loads(file.read_text(encoding="utf-8")).values()
    return entry


def counted_entry(plans: Any, steps: int, epochs: float, accumulation: int) -> Entry:
    """Work out the entry of omniloader 0.1, whose epochs planner 1 made, from the Trainer's counts.

    Args:
        plans: Those of the batch sampler, on the ranks that saved the checkpoint.
        steps: The Trainer's `global_step`.
        epochs: The Trainer's `epoch`, with its fraction.
        accumulation: The number of batches in a step.
    """
    plans = replace(plans, planner=of_version(plans.planner, 1))
    length = plans.length(plans.first_place(int(epochs)))
    epoch, steps = divmod(steps, ceil(length / accumulation))
    if not isclose(epoch + steps * accumulation / length, epochs):
        raise ValueError(
            f"it has no {FILE_NAME}, so it needs the batch sampler and the "
            "gradient_accumulation_steps that it was saved with, and one of them differs"
        )
    return plans.state_of(plans.after(plans.first_place(epoch), steps * accumulation)).to_dict()
