"""The arithmetic that the padding report and the tuner share."""

from omniloader._core.plan import Plan
from omniloader._run.runner import Runner


def whole_epoch(runner: Runner) -> list[Plan]:
    """Return all ranks' batches in the runner's current epoch, as one plan for each window."""
    course = runner.this_pass().remaining
    # After a resume, the pass starts at the window that was saved.
    first = course.epoch.first(runner.planner) if course.section.step else course.section
    return [section.plan for section in course.epoch.onwards(first)]


def wasted_share(useful: float, spent: float) -> float:
    return max(0.0, 1 - useful / spent) if spent else 0.0


def amount(size: float) -> str:
    return f"{size:,.2f}".removesuffix(".00")
