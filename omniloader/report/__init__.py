"""Measure padding, and compare batching settings."""

from omniloader.report.padding import PaddingReport, padding_report
from omniloader.report.reading import read_lengths
from omniloader.report.tuning import Trial, TuneResult, tune

__all__ = ["PaddingReport", "Trial", "TuneResult", "padding_report", "read_lengths", "tune"]
