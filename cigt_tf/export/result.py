"""The return value of an export."""

import dataclasses
from pathlib import Path
from typing import Any

from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.metrics.scores import Score


@dataclasses.dataclass(frozen=True)
class ExportedFile:
    """Latency is on the test images, as in `Timing`. Agreement is on the sample images."""

    path: Path
    size_bytes: int
    median_us: float
    mean_us: float
    worst_case_us: float | None
    exit_fractions: list[float]
    test_score: Score | None  # None if the run's data is no longer available
    route_agreement: float | None  # None if the file outputs neither routes nor a tier
    label_agreement: float
    cascade: OperatingPoint | None  # None if the run is a single network

    @property
    def test_accuracy(self) -> float | None:
        return self.test_score.accuracy if self.test_score else None

    def summarize(self, directory: Path) -> dict[str, Any]:
        """Return the file's row in the report, with its name relative to `directory`."""
        keys = ("size_bytes", "test_accuracy", "mean_us", "worst_case_us", "exit_fractions")
        return {"name": self.path.relative_to(directory).as_posix()} | {
            key: getattr(self, key) for key in keys
        }


@dataclasses.dataclass(frozen=True)
class Export:
    folder: Path
    files: list[ExportedFile]
