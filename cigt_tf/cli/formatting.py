"""Formatting values for tables."""

from collections.abc import Sequence

LATENCY_HEADER = ["Mean latency", "Worst case", "Exits by tier"]


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def format_kilobytes(size_bytes: int) -> str:
    return f"{size_bytes / 1000:,.0f} kB"


def format_microseconds(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:,.1f} us"


def format_latency(
    mean_us: float, worst_case_us: float | None, exit_fractions: Sequence[float]
) -> list[str]:
    """Return the cells of `LATENCY_HEADER`."""
    exits = " / ".join(f"{fraction:.1%}" for fraction in exit_fractions)
    return [format_microseconds(mean_us), format_microseconds(worst_case_us), exits]
