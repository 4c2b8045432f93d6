"""A run's report: one self-contained page, and its figures as PNG files."""

from cigt_tf.report.page import write_report

__all__ = ["write_report"]
