"""One interface to a run, a SavedModel or any TFLite layout."""

import dataclasses
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cigt_tf.console import logger
from cigt_tf.data.dataset import Split, choose_batch_size
from cigt_tf.data.images.reading import NotAnImageError, decode_image, fit_array, fit_image
from cigt_tf.data.scoring import score_split
from cigt_tf.errors import CigtError, check_paths, check_types, translate_read_errors
from cigt_tf.files import PathLike, walk_files
from cigt_tf.inference.loading import load_model
from cigt_tf.metrics.predictions import Prediction
from cigt_tf.metrics.scores import Score

_FILES_PER_BATCH = 32


@dataclasses.dataclass(frozen=True)
class ClassProbability:
    label: str
    probability: float


@dataclasses.dataclass(frozen=True)
class FilePrediction:
    """`label` is None for a rejected image. `top` starts with the best class."""

    path: str
    label: str | None
    probability: float
    routes: list[int]
    tier: int
    top: list[ClassProbability]


def load(model: PathLike) -> Predictor:
    """Open a run directory, a model.keras, a SavedModel, a .tflite file or a staged directory."""
    check_types(str | os.PathLike, model=model)
    return Predictor(Path(model).expanduser())


def _raise_error(error: CigtError) -> None:
    raise error


class Predictor:
    """A loaded model. It is not thread-safe: load one for each thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.classify, self.card, self.files = load_model(path)
        self.class_names = self.card.description.class_names
        self.preprocessing = self.card.description.preprocessing

    @property
    def unit_counts(self) -> list[int]:
        """For each router whose choice this format outputs. The flat layout outputs none."""
        return [] if self.card.layout == "flat" else self.card.unit_counts

    def predict(self, images: np.ndarray) -> Prediction:
        """Classify a batch, after fitting it to the model's input as in training.

        Args:
            images: uint8, of shape [N, height, width, 1 or 3] or [N, height, width], or one image.

        Returns:
            `probabilities` [N, classes], `routes` [N, routers] and, each [N], `tiers` and
            `unknown_scores`.
        """
        with translate_read_errors("`images`", "an array"):
            batch = np.asarray(images)
        shape = batch.shape
        if batch.ndim == 3:
            batch = batch[None] if shape[-1] in (1, 3) else batch[..., None]
        if batch.dtype != np.uint8 or batch.shape[3:] not in ((1,), (3,)) or not batch.size:
            raise CigtError(
                "`images` should be uint8 of shape (N, height, width, 1 or 3). "
                f"Received: {batch.dtype} of shape {shape}."
            )
        if batch.shape[1:] != self.preprocessing.shape:
            batch = np.stack([fit_array(image, self.preprocessing) for image in batch])
        size = choose_batch_size(self.preprocessing.shape)
        chunks = (batch[start : start + size] for start in range(0, len(batch), size))
        return Prediction.concatenate(map(self.classify, chunks))

    def predict_files(
        self,
        paths: Iterable[PathLike] | PathLike,
        on_error: Callable[[CigtError], None] = _raise_error,
        top: int = 1,
        min_probability: float = 0.0,
        reject_unknown: bool = False,
    ) -> Iterator[FilePrediction]:
        """Classify image files, and those below directories, lazily.

        Args:
            paths: Files and directories.
            on_error: Called for each unreadable image. By default, it raises the error.
            top: How many classes to list for each image.
            min_probability: Below this, the label is None.
            reject_unknown: The label is None for an image that is far from the training images.
        """
        check_types(Iterable | os.PathLike, paths=paths)
        if not callable(on_error):
            raise CigtError(f"`on_error` should be a function. Received: {on_error!r:.60}")
        check_types(numbers.Integral, top=top)
        check_types(numbers.Real, min_probability=min_probability)
        if top < 1:
            raise CigtError(f"`top` should be at least 1. Received: {top}.")
        if not 0 <= min_probability <= 1:
            raise CigtError(
                f"`min_probability` should be from 0 to 1. Received: {min_probability}."
            )
        if reject_unknown and self.card.unknown_threshold is None:
            raise CigtError(
                f"{self.path} has no unknown_score. It needs a pretrained backbone, and a layout "
                "other than flat and staged."
            )
        max_score = self.card.unknown_threshold if reject_unknown else None
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        return self._predict_paths(paths, on_error, top, min_probability, max_score or math.inf)

    def evaluate(self, dataset: PathLike | None = None, data_dir: PathLike | None = None) -> Score:
        """Score the model on the held-out images of `dataset`, by default its own data set."""
        return self.score(self.load_evaluation_split(dataset, data_dir))

    def load_evaluation_split(
        self, dataset: PathLike | None = None, data_dir: PathLike | None = None
    ) -> Split:
        """Return the images that `evaluate` scores."""
        from cigt_tf.inference.evaluation import load_evaluation_split  # slow to import

        check_paths(dataset=dataset, data_dir=data_dir)
        return load_evaluation_split(self.path, self.card.description, dataset, data_dir)

    def score(self, split: Split) -> Score:
        return score_split(
            self.classify, split, self.class_names, self.unit_counts, self.card.tier_count
        )

    def _predict_paths(
        self,
        paths: Iterable[PathLike],
        on_error: Callable[[CigtError], None],
        top: int,
        min_probability: float,
        max_score: float,
    ) -> Iterator[FilePrediction]:
        for batch in itertools.batched(
            self._read_files(paths, on_error), _FILES_PER_BATCH, strict=False
        ):
            batch_paths, images = zip(*batch, strict=True)
            prediction = self.predict(np.stack(images))
            rows = zip(
                batch_paths, *prediction, prediction.tiers, prediction.unknown_scores, strict=True
            )
            for path, probabilities, routes, tier, score in rows:
                ranking = [
                    ClassProbability(self.class_names[index], round(float(probabilities[index]), 6))
                    for index in np.argsort(-probabilities, kind="stable")[:top]
                ]
                best = ranking[0]
                label = (
                    best.label
                    if best.probability >= min_probability and score <= max_score
                    else None
                )
                yield FilePrediction(
                    str(path), label, best.probability, routes.tolist(), int(tier), ranking
                )

    def _read_files(
        self, paths: Iterable[PathLike], on_error: Callable[[CigtError], None]
    ) -> Iterator[tuple[Path, np.ndarray]]:
        def read_file(item: tuple[Path, bool]) -> tuple[Path, bool, np.ndarray | CigtError]:
            try:
                image, _, page_count = decode_image(item[0], self.preprocessing)
            except CigtError as error:
                return *item, error
            if page_count > 1:
                logger.warning(f"{item[0]} has {page_count} pages or frames. The first is used.")
            return *item, fit_image(image, self.preprocessing)

        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            for path, is_named, result in pool.map(
                read_file, _expand_paths(paths), buffersize=_FILES_PER_BATCH
            ):
                if isinstance(result, np.ndarray):
                    yield path, result
                elif is_named or not isinstance(result, NotAnImageError):
                    on_error(result)


def _expand_paths(paths: Iterable[PathLike]) -> Iterator[tuple[Path, bool]]:
    """Yield each file, and whether it is one of `paths` itself."""
    for item in paths:
        check_types(str | os.PathLike, paths=item)
        if (path := Path(item)).is_dir():
            with translate_read_errors(path, "a directory"):
                yield from ((file, False) for file in walk_files(path))
        else:
            yield path, True
