"""Comparing models on the same test images."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cigt_tf.console import logger
from cigt_tf.data.dataset import Split
from cigt_tf.data.images.decoding import decode_source
from cigt_tf.data.leakage import assign_groups
from cigt_tf.data.preparation import relabel_source
from cigt_tf.data.scoring import score_split
from cigt_tf.data.sources import open_source
from cigt_tf.errors import CigtError, check_paths, check_types
from cigt_tf.files import PathLike
from cigt_tf.inference.evaluation import locate_dataset
from cigt_tf.inference.predictor import Predictor, load
from cigt_tf.inference.third_party import ThirdPartyModel, is_third_party
from cigt_tf.inference.timing import Timing, read_timing_images, time_models
from cigt_tf.metrics.paired import compute_paired_p_value
from cigt_tf.metrics.scores import Score

_SIGNIFICANCE_LEVEL = 0.05


@dataclasses.dataclass(frozen=True)
class Difference:
    """`accuracy` is that of `first` minus that of `second`."""

    first: str
    second: str
    accuracy: float
    p_value: float
    is_significant: bool  # at 5%, divided by the number of pairs


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`scores` and `timings` have an item for each model, and `differences` one for each pair."""

    scores: list[Score]
    timings: list[Timing]
    differences: list[Difference]


def compare(
    models: Iterable[PathLike],
    dataset: PathLike | None = None,
    data_dir: PathLike | None = None,
    labels: PathLike | None = None,
    pixels: str | None = None,
) -> Comparison:
    """Score and time `models` on the images that `evaluate` would score for every one of them.

    Args:
        models: At least two: ours in any format, or third parties' .tflite files.
        dataset: As for `evaluate`. By default, the data of the first model of ours.
        data_dir: The directory of a named data set's files.
        labels: The class names of the third parties' files, one on each line.
        pixels: The range that those files take: "0..255", "0..1" or "-1..1".

    Raises:
        CigtError: An argument is invalid, or the models have no test image in common.
    """
    check_types(list | tuple, models=models)
    check_paths(
        dataset=dataset,
        data_dir=data_dir,
        labels=labels,
        **{f"models[{i}]": m for i, m in enumerate(models)},
    )
    paths = [Path(model).expanduser() for model in models]
    if len(paths) < 2:
        raise CigtError(f"A comparison needs at least 2 models. Received: {len(paths)}.")
    labels_path = Path(labels).expanduser() if labels else None
    loaded = [
        ThirdPartyModel(p, labels_path, pixels) if is_third_party(p) else load(p) for p in paths
    ]
    splits = _load_common_images(loaded, dataset, data_dir)
    scores = [
        model.score(split)
        if isinstance(model, Predictor)
        else score_split(model, split, model.class_names, [])
        for model, split in zip(loaded, splits, strict=True)
    ]
    by_path = dict(zip(paths, splits, strict=True))
    timings = time_models(paths, images=lambda model: read_timing_images(by_path[model.path]))
    pairs, differences = list(itertools.combinations(zip(paths, scores, strict=True), 2)), []
    for (first_path, first), (second_path, second) in pairs:
        p_value = compute_paired_p_value(
            first.results.is_correct, second.results.is_correct, splits[0].groups
        )
        difference, is_significant = (
            first.accuracy - second.accuracy,
            p_value * len(pairs) < _SIGNIFICANCE_LEVEL,
        )
        differences.append(
            Difference(str(first_path), str(second_path), difference, p_value, is_significant)
        )
    return Comparison(scores, timings, differences)


def _load_common_images(
    models: list[Predictor | ThirdPartyModel], dataset: PathLike | None, data_dir: PathLike | None
) -> list[Split]:
    """Return the same images for each model, in one order, with its preprocessing and classes."""
    own = [model for model in models if isinstance(model, Predictor)]
    if own:
        dataset, data_dir = locate_dataset(own[0].path, own[0].card.description, dataset, data_dir)
    elif dataset is None:
        raise CigtError("None of these models records its data. Give --dataset.")

    def load_images(model: Predictor | ThirdPartyModel) -> Split:
        if isinstance(model, Predictor):
            return model.load_evaluation_split(dataset, data_dir)
        source = decode_source(
            open_source(str(dataset), str(data_dir) if data_dir else None), model.preprocessing
        )
        has_own_split = not own and "test" in source.splits
        split = (
            source.splits["test"]
            if has_own_split
            else Split.concatenate(list(source.splits.values()))
        )
        if own:
            split = split.select(np.isin(split.digests, own_splits[0].digests))
        source = assign_groups(dataclasses.replace(source, splits={"test": split}))
        return relabel_source(source, model.class_names).splits["test"]

    own_splits = list(map(load_images, own))
    splits = [own_splits[own.index(m)] if m in own else load_images(m) for m in models]
    common = functools.reduce(np.intersect1d, (split.digests for split in splits))
    if not len(common):
        raise CigtError("These models have no test image in common. Give new images as --dataset.")
    if len(common) < max(len(np.unique(split.digests)) for split in splits):
        logger.warning(
            f"The models' test splits differ. They have {len(common):,} images in common."
        )
    return [split.select(_find_indices(split.digests, common)) for split in splits]


def _find_indices(digests: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.intersect1d(digests, expected, return_indices=True)[1]
