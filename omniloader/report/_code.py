"""The Python that the tuner prints. Every value goes through `repr`, so text stays text."""

from typing import Any, NamedTuple

from omniloader.report._workload import POLICIES, Setting, Workload


class Data(NamedTuple):
    """Code that makes `data`, the names that it needs from omniloader, and `Loader`'s arguments.

    `padding` is the share of the stored tokens that the rows' own masks hide.
    """

    lines: list[str]
    names: list[str]
    arguments: list[str]
    padding: float = 0


def call(name: str, *values: Any, **options: Any) -> str:
    """Return the code of a call. Options that are `None` are left out."""
    return f"{name}({', '.join([*map(repr, values), *_keywords(options)])})"


def stand_in(line: str, names: list[str], is_stream: bool, has_fields: bool) -> Data:
    """Return indices in place of the samples, where `line` gives only their `lengths`."""
    lines = [
        line,
        "# Put your own data here, and replace collate_fn=list with pad_id= or your own.",
    ]
    if not is_stream:
        return Data([*lines, "data = range(len(lengths))"], names, ["lengths", "collate_fn=list"])
    lines.append("data = Shards([range(len(lengths))], iter)")
    length = "tuple(lengths[i])" if has_fields else "lengths[i]"
    return Data(lines, [*names, "Shards"], [f"lambda i: {length}", "collate_fn=list"])


def python_for(setting: Setting, workload: Workload, data: Data) -> str:
    """Return a program that builds the setting as `loader`."""
    policy, lines = POLICIES[setting.kind].__name__, list(data.lines)
    options = _keywords(setting.of_policy)
    if workload.quadratic:
        cost = f"n + n**2 / {workload.quadratic!r}"
        options.append(
            f"cost=lambda n: {cost if workload.lengths.ndim == 1 else f'({cost}).sum(1)'}"
        )
    own = {name: setting.options.get(name) for name in ("step_size", "window")}
    arguments = [*data.arguments, *_keywords(own | {"seed": workload.seed or None})]
    lines += [
        f"policy = {policy}({', '.join(options)})",
        f"loader = Loader(data, policy, {', '.join(arguments)})",
    ]
    if setting.kind == "steps":
        lines.append("# Train with `for step in loader.steps(mean_over=...)`.")
    imports = ", ".join(sorted({"Loader", policy, *data.names}))
    return "\n".join([f"from omniloader import {imports}", "", *lines])


def _keywords(options: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in options.items() if value is not None]
