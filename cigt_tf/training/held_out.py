"""Choosing the images that a cascade's thresholds are fitted on."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cigt_tf.config import Config
from cigt_tf.config.tiers import list_trained_configs
from cigt_tf.data.dataset import Dataset, Split
from cigt_tf.data.leakage import SeenImages
from cigt_tf.data.splits import assign_folds
from cigt_tf.errors import CigtError
from cigt_tf.runs import Run
from cigt_tf.runs.data import list_ancestor_runs, load_trained_images

_FOLD_COUNT = 3
_MIN_VALIDATION_IMAGES = 500  # fewer are replaced by cross-validation
_MIN_FOLD_IMAGES = 900  # further folds are skipped
_MAX_IMAGES = 10_000


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """Images, and how to get tiers that were not trained on them.

    Attributes:
        train: What to train the tiers on again. None if they have not seen `images`.
        retrains_runs: Finished runs have seen `images` too, so they are trained again as well.
    """

    images: Split
    train: Split | None = None
    retrains_runs: bool = False


def choose_held_out(config: Config, data: Dataset) -> list[HeldOut]:
    """Return the validation split if it has enough unseen images, and otherwise folds."""
    configs = list_trained_configs(config)
    runs = [Run.open(Path(tier.run)) for tier in config.cascade.tiers if tier.run]
    seen = load_trained_images([*runs, *list_ancestor_runs(configs)])

    def remove_seen(split: Split, seen: SeenImages) -> Split:
        is_seen = split.leaked | seen.match(split, exact=data.source.is_official)
        return split.select(~is_seen).sample_randomly(_MAX_IMAGES)

    if (
        data.validation
        and len(images := remove_seen(data.validation, seen)) >= _MIN_VALIDATION_IMAGES
    ):
        return [HeldOut(images)]
    unseen = remove_seen(data.train, seen)
    retrains_runs = bool(runs) and len(unseen) < min(_MIN_VALIDATION_IMAGES, len(data.train) / 2)
    if retrains_runs:
        seen = load_trained_images(list_ancestor_runs([*configs, *map(Run.read_config, runs)]))
    elif not configs:
        return [HeldOut(unseen)]
    folds: list[HeldOut] = []
    for images, train in _list_folds(data.train):
        is_needed = sum(len(fold.images) for fold in folds) < _MIN_FOLD_IMAGES
        if is_needed and (unseen := remove_seen(images, seen)):
            folds.append(HeldOut(unseen, train, retrains_runs))
    if not folds:
        raise CigtError(
            "A cascade fits its thresholds on images that no teacher or starting run was trained "
            f"on. It needs such training images, or {_MIN_VALIDATION_IMAGES} validation images, "
            "and there are none.\nAdd new images, or train that run with data.validation."
        )
    return folds


def _list_folds(train: Split) -> Iterator[tuple[Split, Split]]:
    """Yield each fold and its complement. A class that is one group stays in the complement."""
    folds = assign_folds(train, _FOLD_COUNT)
    for fold in range(_FOLD_COUNT):
        is_held = folds == fold
        is_held &= np.isin(train.labels, train.labels[~is_held])
        if is_held.any():
            yield train.select(is_held), train.select(~is_held)
