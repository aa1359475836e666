"""What the tuner returns, and how it prints."""

from dataclasses import dataclass
from typing import Any

from omniloader.report.padding import amount


@dataclass(frozen=True)
class Trial:
    """One setting and its figures. Shares are fractions between 0 and 1.

    Attributes:
        kind: `"random"`, `"steps"`, `"bucket"`, `"budget"` or `"packing"`.
        options: The batch sampler's keyword arguments, except `cost` and `seed`. For steps and
            streams, they are the policy's arguments, and `Loader`'s `step_size` or `window`.
        num_batches: The number of batches in an epoch, over all ranks.
        largest_batch: The padded size of the largest batch.
        waste: The share of the cost that goes to padding. For packs, it is the share of
            `max_tokens` that is left empty, in the fullest field.
        repeat_rate: How often two samples that share a batch share one in the next epoch too.
            For steps, it is about sharing a step.
        wait: The share of time that ranks wait for the slowest one, or `None` without `ranks`.
        num_steps: The number of optimizer steps in an epoch.
    """

    kind: str
    options: dict[str, Any]
    num_batches: int
    largest_batch: float
    waste: float
    repeat_rate: float
    wait: float | None
    num_steps: int

    @property
    def lost(self) -> float:
        """The share of compute that goes to padding or waiting."""
        return 1 - (1 - self.waste) * (1 - (self.wait or 0))

    @property
    def name(self) -> str:
        """The kind, and the option that sets this trial apart from the others of its kind."""
        if self.options.get("remainder") == "spread":
            return "bucket, least padding"
        for option in ("step_size", "window"):
            if option in self.options:
                return f"{self.kind}, {option}={self.options[option]}"
        return self.kind


@dataclass(frozen=True)
class TuneResult:
    """Every setting that was tried, and the one to use. It prints as a table.

    Attributes:
        num_samples: The number of lengths.
        oversize: How many of them exceed `max_tokens`.
        trials: Every setting that was tried, random batches first.
        recommended: The trial to use.
        rule: Why it was chosen.
        code: Python that builds it as `loader`. The command's code reads your file. The code from
            `tune` expects the variable `lengths`.
        estimated_from: The size of the random sample that was measured, or `None` if all was.
        quadratic: The argument of that name.
        window: The argument of that name.
        stored_padding: The share of the command's file that is padding already.
    """

    num_samples: int
    oversize: int
    trials: list[Trial]
    recommended: Trial
    rule: str
    code: str
    estimated_from: int | None = None
    quadratic: float | None = None
    window: int | None = None
    stored_padding: float = 0

    def __str__(self) -> str:
        title = f"{self.num_samples:,} samples"
        if self.estimated_from:
            title += f"; the figures are estimated from a random sample of {self.estimated_from:,}"
        choice = [f"Recommended (*): {self.recommended.name}", self.rule]
        parts = [[title], self._table(), self._legend(), self._notes(), choice, [self.code]]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _table(self) -> list[str]:
        wait = [] if self.recommended.wait is None else ["wait"]
        table = [["  setting", "steps", "batches", "largest", "waste", "repeats", *wait]]
        for trial in self.trials:
            name = f"{'*' if trial is self.recommended else ' '} {trial.name}"
            sizes = map(amount, (trial.num_steps, trial.num_batches, trial.largest_batch))
            shares = (trial.waste, trial.repeat_rate, trial.wait)
            table.append([name, *sizes, *(f"{each:.1%}" for each in shares if each is not None)])
        first, *widths = (max(map(len, column)) + 2 for column in zip(*table, strict=True))
        return [name.ljust(first) + "".join(map(str.rjust, row, widths)) for name, *row in table]

    def _legend(self) -> list[str]:
        packs = "; for packs, the room left empty" * (self.trials[-1].kind == "packing")
        return [
            "largest: the padded size of the largest batch",
            f"waste:   the share of compute that goes to padding{packs}",
            "repeats: how often two samples that share a batch share one in the next epoch too",
            *["wait:    the share of time that ranks wait for the slowest one"]
            * (self.recommended.wait is not None),
        ]

    def _notes(self) -> list[str]:
        notes = []
        if self.stored_padding:
            notes.append(
                f"The rows are padded already, and waste {self.stored_padding:.1%} as they are. "
                "The table and the code take that padding off."
            )
        for least in (t.options for t in self.trials if "remainder" in t.options):
            notes.append(
                f"For the least padding, use Buckets({least['batch_size']}, remainder='spread') "
                f"with window={least['window']}."
            )
        if self.quadratic:
            notes.append(f"A length n counts as n + n**2 / {self.quadratic} of compute.")
        if self.window:
            notes.append("The figures are estimates for a stream of these samples in random order.")
        if self.oversize:
            notes.append(
                f"{self.oversize:,} sample(s) exceed max_tokens, so each gets a batch of its own."
            )
        return notes
