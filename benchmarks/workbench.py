"""What the sections of speed.py share: synthetic data, runs trained on it, and table rows."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import ProcessResult, run_cigt

from cigt_tf.inference.timing import generate_synthetic_images
from cigt_tf.runs import Run

ROOT = Path(__file__).parents[1]


class Row(NamedTuple):
    what: str
    value: float
    unit: str
    against: str = ""
    other: float | None = None
    peak_gigabytes: float | None = None

    @classmethod
    def from_process(
        cls, what: str, done: ProcessResult, against: str = "", other: float | None = None
    ) -> Row:
        return cls(what, done.seconds, "s", against, other, done.peak_gigabytes)

    def __str__(self) -> str:
        def format_value(value: float) -> str:
            return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {self.unit}"

        compared = (
            [format_value(self.other), f"{self.value / self.other:.2f}"] if self.other else []
        )
        memory = f"{self.peak_gigabytes:.2f} GB" if self.peak_gigabytes else ""
        cells = [self.what, format_value(self.value), self.against, *(compared or ["", ""]), memory]
        return f"| {' | '.join(cells)} |"


def build_blocks(*unit_counts: int) -> list[dict[str, Any]]:
    """The blocks of a small network that no preset uses."""
    stem = [{"type": "conv", "filters": 16, "norm": True, "pool": 2}]
    layers = [{"type": "conv", "filters": 32, "norm": True, "pool": 2}]
    router = [{"type": "average_pool"}, {"type": "dense", "width": 16, "norm": True}]
    routed = ({"units": units, "router": router, "layers": layers} for units in unit_counts)
    return [{"layers": stem}, *routed]


@dataclasses.dataclass(frozen=True)
class Case:
    """Synthetic data, and the settings to train on it with."""

    images: int = 60_000
    shape: tuple[int, int, int] = (28, 28, 1)
    classes: int = 10
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)


USUAL = "60,000 gray images of 28x28"
CASES = {
    USUAL: Case(),
    "600,000 images": Case(600_000),
    "6,000 color images of 96x96": Case(6_000, (96, 96, 3)),
    "200 classes": Case(classes=200),
    "a [1,4,8,16] trellis": Case(settings={"network.blocks": build_blocks(4, 8, 16)}),
    "batches of 1, on 1,000 images": Case(1_000, settings={"training.batch_size": 1}),
    "batches of 4,096": Case(settings={"training.batch_size": 4096}),
}


def generate_arrays(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """A pattern for each class under noise, so that routers have something to learn."""
    random = np.random.default_rng(0)
    labels = np.arange(case.images) % case.classes
    noise = random.integers(0, 128, (case.images, *case.shape), np.uint8)
    return (generate_synthetic_images(case.classes, case.shape) // 2)[labels] + noise, labels


class Workbench:
    def __init__(self, directory: Path, torch_python: str | None) -> None:
        self.directory, self.torch_python = directory, torch_python
        self._trained: dict[str, tuple[Run, ProcessResult]] = {}

    def write_arrays(self, case: Case) -> Path:
        path = self.directory / f"{case.images}-{case.shape[0]}-{case.classes}.npz"
        if not path.exists():
            total = dataclasses.replace(case, images=case.images + case.images // 6)
            (x_train, x_test), (y_train, y_test) = (
                np.split(values, [case.images]) for values in generate_arrays(total)
            )
            np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
        return path

    def train(
        self, case: Case, preset: str = "mnist", epochs: int = 1
    ) -> tuple[Run, ProcessResult]:
        run = Run(Path(tempfile.mkdtemp(dir=self.directory)))
        flags = [f"--config={preset}", f"--epochs={epochs}", f"--dataset={self.write_arrays(case)}"]
        flags += [f"--set={key}={json.dumps(value)}" for key, value in case.settings.items()]
        return run, run_cigt("train", *flags, f"--run_dir={run.path}")

    def get_trained(self, name: str) -> tuple[Run, ProcessResult]:
        """Each of CASES is trained once, by whichever section needs it first."""
        if name not in self._trained:
            self._trained[name] = self.train(CASES[name])
        return self._trained[name]
