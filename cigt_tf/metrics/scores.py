"""Accuracy, its confidence interval, and per-class and per-unit counts."""

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cigt_tf.files import PathLike
from cigt_tf.metrics.calibration import compute_calibration_error
from cigt_tf.metrics.results import COLUMNS, ImageResults
from cigt_tf.spreadsheets import write_csv

_STARVED_FRACTION = 0.1  # of an even load
_Z_95 = 1.959964


@dataclasses.dataclass(frozen=True)
class Score:
    """A classifier's results on one split.

    Attributes:
        confusion: Image counts, [true class, predicted class].
        class_route_counts: For each router, image counts [true class, unit].
        design_effect: How many images count as one independent sample. Above 1 if the split
            has near duplicates within it.
        leaked_images: How many images have a near duplicate in the training data.
        leaked_correct: How many of those were classified correctly.
        exit_fractions: For each tier, the fraction of the images that it returned.
        image_results: None for a score that was read from a run directory.
    """

    class_names: Sequence[str]
    confusion: np.ndarray
    class_route_counts: list[np.ndarray]
    design_effect: float = 1.0
    leaked_images: int = 0
    leaked_correct: int = 0
    exit_fractions: Sequence[float] = (1.0,)
    image_results: ImageResults | None = None

    @property
    def results(self) -> ImageResults:
        assert self.image_results, "a stored score has no results for single images"
        return self.image_results

    @property
    def image_count(self) -> int:
        return int(self.confusion.sum())

    @property
    def accuracy(self) -> float:
        return float(self.confusion.trace() / self.image_count)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `accuracy`."""
        return compute_wilson_interval(self.accuracy, self.image_count / self.design_effect)

    @property
    def mean_recall(self) -> float:
        """Over the classes that have images."""
        return float(np.mean([row["recall"] for row in self.per_class() if row["images"]]))

    @property
    def accuracy_without_duplicates(self) -> float | None:
        """Over the images with no near duplicate in training. None if there are none."""
        count = self.image_count - self.leaked_images
        return float(self.confusion.trace() - self.leaked_correct) / count if count else None

    @property
    def unpredicted_classes(self) -> list[str]:
        """The classes that have images and were never predicted."""
        is_missing = self.confusion.any(1) & ~self.confusion.any(0)
        return list(itertools.compress(self.class_names, is_missing))

    @property
    def route_counts(self) -> list[list[int]]:
        return [counts.sum(0).tolist() for counts in self.class_route_counts]

    def find_starved_units(self) -> list[tuple[int, int]]:
        """Return (router, unit) for each unit with far less than an even load."""
        return [
            (router, unit)
            for router, counts in enumerate(self.route_counts)
            for unit, count in enumerate(counts)
            if count < _STARVED_FRACTION * sum(counts) / len(counts)
        ]

    def per_class(self) -> list[dict[str, Any]]:
        """Return a row for each class, with "class", "images", "precision", "recall" and "f1"."""
        correct, actual = self.confusion.diagonal(), self.confusion.sum(1)
        predicted = self.confusion.sum(0)
        return [
            {
                "class": name,
                "images": int(actual[index]),
                "precision": float(correct[index] / max(predicted[index], 1)),
                "recall": float(correct[index] / max(actual[index], 1)),
                "f1": float(2 * correct[index] / max(actual[index] + predicted[index], 1)),
            }
            for index, name in enumerate(self.class_names)
        ]

    def list_confused_pairs(self, count: int) -> list[tuple[str, str, int]]:
        """Return the `count` most frequent of (true class, predicted class, images)."""
        errors, names = self.confusion - np.diag(self.confusion.diagonal()), self.class_names
        cells = sorted(np.argwhere(errors).tolist(), key=lambda cell: -errors[*cell])[:count]
        return [(names[row], names[column], int(errors[row, column])) for row, column in cells]

    def summarize_threshold(self, min_probability: float) -> dict[str, float | None]:
        """Return the precision and the fraction of the predictions that reach `min_probability`."""
        is_kept = self.results.probabilities >= min_probability
        precision = float(self.results.is_correct[is_kept].mean()) if is_kept.any() else None
        return {"test_precision": precision, "test_kept_fraction": float(is_kept.mean())}

    def write_csv(self, path: PathLike) -> None:
        """Write a row for each image."""
        write_csv(Path(path), COLUMNS, self.results.iterate_rows(self.class_names))

    @property
    def calibration_error(self) -> float:
        return compute_calibration_error(self.results.probabilities, self.results.is_correct)

    def to_json(self) -> dict[str, Any]:
        """Return the headline metrics."""
        return {
            "accuracy": self.accuracy,
            "images": self.image_count,
            "accuracy_interval": list(self.interval),
            "mean_recall": self.mean_recall,
            "calibration_error": self.calibration_error,
            "unpredicted_classes": self.unpredicted_classes,
            "near_duplicate_images": self.leaked_images,
            "accuracy_without_near_duplicates": self.accuracy_without_duplicates,
        }

    def format_headline(self) -> str:
        accuracy = _format_accuracy(self.accuracy, self.image_count, self.design_effect)
        return f"{accuracy}, mean recall {self.mean_recall:.2%}"

    def format_caveats(self) -> list[str]:
        """Return the sentences that must accompany the headline."""
        caveats, clean_accuracy = [], self.accuracy_without_duplicates
        if clean_accuracy is None:
            caveats.append("Every one of these images has a near duplicate in training.")
        elif self.leaked_images:
            count = self.image_count - self.leaked_images
            caveats.append(
                f"Without the {self.leaked_images:,} image(s) that have a near duplicate in "
                f"training: {_format_accuracy(clean_accuracy, count, self.design_effect)}."
            )
        if self.design_effect > 1.5:
            count = round(self.image_count / self.design_effect)
            caveats.append(f"Near duplicates make these images worth {count:,} independent ones.")
        if names := self.unpredicted_classes:
            listing = textwrap.shorten(", ".join(map(repr, names)), 200, placeholder=" ...")
            caveats.append(f"The model never predicts {len(names)} of its classes: {listing}.")
        return caveats


def compute_wilson_interval(proportion: float, count: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a `proportion` among `count` independent samples."""
    weight = _Z_95**2 / count
    center = proportion + weight / 2
    radius = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4)
    return max((center - radius) / (1 + weight), 0.0), min((center + radius) / (1 + weight), 1.0)


def _format_accuracy(accuracy: float, count: int, design_effect: float) -> str:
    low, high = compute_wilson_interval(accuracy, max(count / design_effect, 1))
    return f"{accuracy:.2%} on {count:,} images (95% interval {low:.2%} to {high:.2%})"
