"""The Python that the tuner prints. Every value goes through `repr`, so text stays text."""

from typing import Any, NamedTuple

from omniloader.report._job import POLICIES, SAMPLERS, Job, Setting

_WIDTH = 100


class File(NamedTuple):
    """The arguments of `read_lengths`."""

    path: str
    fields: list[str] | None
    header: bool | None


def python_for(setting: Setting, job: Job, file: File | None) -> str:
    """Return a program that builds the setting. Without a file, it expects `lengths` to exist."""
    names, body = (_stream if job.window else _sampler)(setting, job)
    parts = [_reading(file) if file else "# lengths is the array that you passed to tune()."]
    if job.quadratic:
        cost = f"n + n**2 / {job.quadratic!r}"
        cost = cost if job.lengths.ndim == 1 else f"({cost}).sum(axis=1)"
        parts.append(f"\ndef cost(n):\n    return {cost}\n")
    imports = ", ".join(sorted({*names, "ShuffledSampler", *["read_lengths"] * bool(file)}))
    between = "\n\n" if job.quadratic else "\n"
    return f"from omniloader import {imports}\n\n" + between.join([*parts, body])


def _reading(file: File) -> str:
    fields = [repr(file.fields[0] if len(file.fields) == 1 else file.fields)] if file.fields else []
    header = {} if file.header is None else {"header": file.header}
    return f"lengths = read_lengths({', '.join([repr(file.path), *fields, *_keywords(header)])})"


def _sampler(setting: Setting, job: Job) -> tuple[list[str], str]:
    name, seed = SAMPLERS[setting.kind].__name__, _seed(job)
    order = ", ".join(["len(lengths)", *seed, *["lazy=True"] * job.is_sampled])
    options = [*_keywords(setting.options), *_cost(job), *seed]
    lines = [_call("batch_sampler", name, [f"ShuffledSampler({order})", "lengths", *options])]
    if job.ranks:
        lines += [
            "# Run the next line after the process group has started, or omit it for the Trainer.",
            "batch_sampler = DistributedBatchSampler(batch_sampler)",
        ]
    lines += [
        "# Pass it to DataLoader as batch_sampler=, and call its set_epoch(epoch) before each",
        "# epoch. Or pass it to BatchSamplerTrainer as train_batch_sampler=.",
    ]
    return [name, *["DistributedBatchSampler"] * bool(job.ranks)], "\n".join(lines)


def _stream(setting: Setting, job: Job) -> tuple[list[str], str]:
    name, options = POLICIES[setting.kind].__name__, dict(setting.options)
    window = _keywords({"window": options.pop("window")})
    order = ", ".join(["len(lengths)", *_seed(job), *["lazy=True"] * job.is_sampled])
    lines = [
        "# These stand in for your data. Replace them with your Shards and a key like 'input_ids'.",
        f"source, length = ShuffledSampler({order}), lengths.__getitem__",
        _call("policy", name, [*_keywords(options), *_cost(job)]),
        _call("loader", "StreamLoader", ["source", "policy", "length", *window, *_seed(job)]),
    ]
    return [name, "StreamLoader"], "\n".join(lines)


def _call(target: str, name: str, arguments: list[str]) -> str:
    joined = ", ".join(arguments)
    if len(line := f"{target} = {name}({joined})") <= _WIDTH:
        return line
    if len(joined) + 4 > _WIDTH:
        joined = ",\n    ".join(arguments) + ","
    return f"{target} = {name}(\n    {joined}\n)"


def _keywords(options: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in options.items()]


def _seed(job: Job) -> list[str]:
    return [f"seed={job.seed}"] if job.seed else []


def _cost(job: Job) -> list[str]:
    return ["cost=cost"] if job.quadratic else []
