"""The files of a run. docs/runs.md describes each."""

import contextlib
import csv
import dataclasses
import hashlib
import io
import itertools
import os
import shlex
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from cigt_tf import files
from cigt_tf.config import Config, dump_config, load_config
from cigt_tf.config.loading import list_differences
from cigt_tf.data.dataset import Split
from cigt_tf.errors import CigtError, suggest_match, translate_read_errors
from cigt_tf.metadata.description import Description
from cigt_tf.metadata.migrations import FORMAT_VERSION, migrate_document
from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.metrics.scores import Score

RUNS_DIRECTORY = Path("runs")
DATA_INDEX_NAME = "split_index.npz"

_ERROR_COUNT = 24
_SCORE_FIELDS = ("design_effect", "leaked_images", "leaked_correct", "exit_fractions")

type History = list[dict[str, float]]


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: Path) -> Self:
        files.check_encoding(path)
        if not path.is_dir():
            siblings = (str(record.parent) for record in path.parent.glob("*/run.json"))
            raise CigtError(
                f"There is no run directory {path}. {suggest_match(str(path), siblings)}"
            )
        if not cls(path).is_initialized:
            raise CigtError(f"{path} is not a run directory: it has no run.json.")
        cls(path).read_record()  # rejects a newer format version
        return cls(path)

    @classmethod
    def open_newest(cls) -> Self:
        """Open the run in runs/ that finished last."""
        finished = list(RUNS_DIRECTORY.glob("*/metrics.json"))
        if not finished:
            raise CigtError(
                f"There is no finished run in {RUNS_DIRECTORY}/. Train one, or give --run_dir."
            )
        return cls.open(max(finished, key=lambda path: path.stat().st_mtime_ns).parent)

    @classmethod
    def find_owner(cls, model_path: Path, description: Description) -> Self | None:
        """Return the run whose directory contains the model, if it has the same `description`."""
        directories = (model_path.resolve(), *model_path.resolve().parents)
        runs = (cls.open(path) for path in directories if cls(path).is_initialized)
        return next((run for run in runs if run.read_description() == description), None)

    @classmethod
    def create(cls, path: Path | None, name: str) -> Self:
        """Make the directory of a new run, by default under a name that no other run has."""
        stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        with files.translate_write_errors(path or RUNS_DIRECTORY):
            if path:
                path.mkdir(parents=True, exist_ok=True)
                return cls(path)
            RUNS_DIRECTORY.mkdir(exist_ok=True)
            for attempt in itertools.count(1):
                candidate = RUNS_DIRECTORY / (stem if attempt == 1 else f"{stem}-{attempt}")
                with contextlib.suppress(FileExistsError):
                    candidate.mkdir()
                    break
        return cls(candidate)

    def check_unused(self) -> None:
        if self.is_initialized:
            raise CigtError(
                f"{self.path} contains a run already. Choose another --run_dir, or add --resume."
            )
        # A run that is killed as it starts leaves hidden files and its data index.
        if self.path.is_file() or {*self.path.glob("[!.]*")} - {self.path / DATA_INDEX_NAME}:
            raise CigtError(f"{self.path} is not an empty directory. Choose another --run_dir.")

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with files.lock_directory(self.path, f"Another process is training in {self.path}."):
            files.remove_temporary_files(self.checkpoints)
            yield

    def write_record(
        self,
        config: Config,
        description: Description,
        data_fingerprint: str,
        disabled_augmentations: list[str],
    ) -> None:
        """Writing run.json initializes the run. It has the settings, to detect later edits."""
        record = {
            "format_version": FORMAT_VERSION,
            "data": data_fingerprint,
            "disabled_augmentations": disabled_augmentations,
            "teacher": compute_teacher_fingerprint(config),
            "description": description.to_json(),
            "config": config.model_dump(mode="json"),
        }
        files.write_json(self.path / "run.json", record)

    def read_record(self) -> dict[str, Any]:
        with self._translate_record_errors():
            return migrate_document(files.read_json(self.path / "run.json"), self.path)

    def read_initial_config(self) -> Config:
        with self._translate_record_errors():
            return Config.model_validate(self.read_record()["config"])

    def read_description(self) -> Description:
        with self._translate_record_errors():
            return Description.from_json(self.read_record()["description"])

    def _translate_record_errors(self) -> contextlib.AbstractContextManager[None]:
        return translate_read_errors(self.path / "run.json", "the record of a run")

    def list_changes(self, config: Config) -> list[str]:
        """Return the settings in which `config` differs from the run's initial config."""
        # For the data, the teacher and the weights, the content is checked instead of the path.
        paths: Any = {"dataset": True, "data": {"directory"}, "teacher": {"path"}}
        paths["network"] = {"backbone": {"directory"}}
        paths["cascade"] = {
            "tiers": {"__all__": {key: paths[key] for key in ("teacher", "network")}}
        }
        initial = self.read_initial_config()
        return list_differences(initial.model_dump(exclude=paths), config.model_dump(exclude=paths))

    def read_config(self) -> Config:
        path = self.path / "config.yaml"
        return load_config(path) if path.exists() else self.read_initial_config()

    def write_config(self, config: Config) -> None:
        files.write_text(self.path / "config.yaml", dump_config(config))

    @property
    def model(self) -> Path:
        return self.path / "model.keras"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def teacher(self) -> Run:
        """The run of the built-in teacher."""
        return Run(self.path / "teacher")

    def get_tier(self, index: int) -> Run:
        """Return the run of a cascade's tier."""
        return Run(self.path / f"tier_{index}")

    @property
    def is_initialized(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def finished(self) -> bool:
        return (self.path / "metrics.json").exists()

    @property
    def flag(self) -> str:
        """The flag that names this run, quoted for this platform's shell."""
        return f"--run_dir={quote_argument(str(self.path), os.name == 'nt')}"

    def metrics(self) -> dict[str, Any]:
        """Return the content of metrics.json."""
        if not self.finished:
            raise CigtError(f"{self.path} has not finished. Continue it with --resume {self.flag}")
        return files.read_json(self.path / "metrics.json")

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        files.write_json(self.path / "metrics.json", metrics)

    def read_curve(self) -> list[OperatingPoint]:
        """Return a cascade's operating points, by ascending MACs. A single network has none."""
        if not self.read_initial_config().cascade.tiers:
            return []
        with translate_read_errors(path := self.path / "curve.json", "a cascade's curve"):
            return list(map(OperatingPoint.from_json, files.read_json(path)["points"]))

    def write_curve(self, curve: list[OperatingPoint]) -> None:
        files.write_json(self.path / "curve.json", {"points": list(map(dataclasses.asdict, curve))})

    def read_export_summary(self) -> list[dict[str, Any]]:
        """Return a row for each file of the newest export to export/."""
        path = self.path / "export_summary.json"
        return list(files.read_json(path)["files"]) if path.exists() else []

    def write_export_summary(self, rows: list[dict[str, Any]]) -> None:
        files.write_json(self.path / "export_summary.json", {"files": rows})

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        path = self.path / name
        with translate_read_errors(path, "arrays"), np.load(path, allow_pickle=False) as stored:
            return dict(stored)

    def write_arrays(self, name: str, **arrays: Any) -> None:
        with files.write_atomically(self.path / name) as temporary_path:
            np.savez(temporary_path, **arrays)

    def read_test_score(self) -> tuple[Score, np.ndarray]:
        """Return the score, and the routes of the sample images."""
        stored = self.read_arrays("evaluation.npz")
        routes, names = stored["sample_routes"], self.read_description().class_names
        counts = [stored[f"class_route_counts_{router}"] for router in range(routes.shape[1])]
        fields = {name: stored[name].tolist() for name in stored.keys() & _SCORE_FIELDS}
        return Score(names, stored["confusion"], counts, **fields), routes

    def write_test_score(self, score: Score, sample_routes: np.ndarray) -> None:
        arrays = {name: getattr(score, name) for name in ("confusion", *_SCORE_FIELDS)}
        arrays |= {f"class_route_counts_{i}": c for i, c in enumerate(score.class_route_counts)}
        self.write_arrays("evaluation.npz", sample_routes=sample_routes, **arrays)

    def write_predictions(self, score: Score, test: Split) -> None:
        """Write predictions.csv, and the most confident errors with their images."""
        score.write_csv(self.path / "predictions.csv")
        indices = score.results.find_confident_errors(_ERROR_COUNT)
        errors = score.results.select(indices)
        arrays = {name: getattr(errors, name) for name in ("labels", "predicted", "probabilities")}
        names = np.array([Path(str(name)).name for name in errors.names], str)
        self.write_arrays("errors.npz", images=test.read_images(indices), names=names, **arrays)

    def read_errors(self) -> list[dict[str, Any]]:
        """Return a row for each stored error, with a value from each array of errors.npz."""
        stored = self.read_arrays("errors.npz") if (self.path / "errors.npz").exists() else {}
        return [dict(zip(stored, row, strict=True)) for row in zip(*stored.values(), strict=True)]

    def read_history(self) -> History:
        path = self.path / "history.csv"
        with (
            translate_read_errors(path, "a history"),
            path.open(newline="", encoding="utf-8-sig") as stream,
        ):
            return [{k: float(v) for k, v in row.items()} for row in csv.DictReader(stream)]

    def write_history(self, columns: list[str], history: History) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        files.write_text(self.path / "history.csv", text.getvalue())

    def read_samples(self) -> Split:
        """Return the training images that export and the report use."""
        return Split.from_arrays(**self.read_arrays("samples.npz"))

    def write_samples(self, samples: Split) -> None:
        self.write_arrays("samples.npz", images=samples.read_images(), labels=samples.labels)


def quote_argument(argument: str, for_windows: bool) -> str:
    if not for_windows:
        return shlex.quote(argument)
    # `list2cmdline` quotes for spaces only, and cmd.exe has more special characters.
    quoted = subprocess.list2cmdline([argument])
    return f'"{quoted}"' if quoted == argument and set(argument) & set("&|<>^(),;='$`") else quoted


def compute_teacher_fingerprint(config: Config) -> str | None:
    if not config.teacher.path:
        return None
    path = Path(config.teacher.path)
    model = Run.open(path).model if path.is_dir() else path
    with translate_read_errors(model, "a teacher"), model.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
