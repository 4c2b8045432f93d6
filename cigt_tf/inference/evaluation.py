"""Selecting the images to score a model on, without those that it was trained on."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from cigt_tf.console import logger
from cigt_tf.data.dataset import Source, Split, compute_set_digest
from cigt_tf.data.images.decoding import decode_source
from cigt_tf.data.leakage import assign_groups
from cigt_tf.data.preparation import relabel_source
from cigt_tf.data.sources import open_source
from cigt_tf.data.sources.listing import Listing
from cigt_tf.data.splits import complete_splits, mark_leaked_images, remove_overlap
from cigt_tf.data.summary import format_exclusions
from cigt_tf.errors import CigtError
from cigt_tf.files import PathLike
from cigt_tf.metadata.description import Description, Provenance
from cigt_tf.runs import Run
from cigt_tf.runs.data import load_seen_images, read_test_digests, restore_dataset


def locate_dataset(
    model_path: Path, description: Description, dataset: PathLike | None, data_dir: PathLike | None
) -> tuple[str, str | None]:
    """A model in its run directory knows where its data is. A lone one knows a public name."""
    name, directory = description.provenance.dataset, None
    if dataset is None and (run := Run.find_owner(model_path, description)):
        config = run.read_config()
        name, directory = config.dataset, config.data.directory
    name = name if dataset is None else os.fspath(dataset)
    if name is None:
        raise CigtError(f"{model_path} does not record the path of its data. Give --dataset.")
    return name, os.fspath(data_dir) if data_dir else directory


def load_evaluation_split(
    model_path: Path, description: Description, dataset: PathLike | None, data_dir: PathLike | None
) -> Split:
    raw = open_source(*locate_dataset(model_path, description, dataset, data_dir))
    run = Run.find_owner(model_path, description)
    own_data = run and restore_dataset(run, raw)
    split = own_data.test if own_data else _select_split(raw, description, run)
    logger.info(f"Using {len(split):,} images of {raw.origin}.")
    return split


def _select_split(raw: Source | Listing, description: Description, run: Run | None) -> Split:
    source = decode_source(raw, description.preprocessing)
    for line in format_exclusions(source.exclusions):
        logger.warning(line)
    split = None if run else _find_own_test_split(source, description.provenance)
    if split is None:
        split = source.splits.get("test") or Split.concatenate(list(source.splits.values()))
        split = assign_groups(dataclasses.replace(source, splits={"test": split})).splits["test"]
        if run:
            split = _remove_seen_images(split, run, exact=source.is_official)
        else:
            logger.warning(
                "This is not the data set that the model was trained on. Outside its run "
                "directory, the model cannot tell whether some of these images were in training."
            )
    selected = dataclasses.replace(source, splits={"test": split})
    return relabel_source(selected, description.class_names).splits["test"]


def _remove_seen_images(split: Split, run: Run, exact: bool) -> Split:
    """The run's own test images stay. Any that have a near duplicate in training are marked."""
    is_seen = load_seen_images(run).match(split, exact)
    is_removed = is_seen & ~np.isin(split.digests, read_test_digests(run))
    reason = "the model was trained on them, or on near duplicates"
    if is_removed.all():
        raise CigtError(f"No image is left to score: {reason}.")
    if is_removed.any():
        logger.warning(f"Excluding {is_removed.sum():,} image(s): {reason}.")
    return dataclasses.replace(split, leaked=is_seen).select(~is_removed)


def _find_own_test_split(source: Source, provenance: Provenance) -> Split | None:
    """Repeat the split of training, and return it if its hash is the stored one."""
    is_own_data = compute_set_digest(source.splits.values()) == provenance.data_digest
    source = assign_groups(remove_overlap(source)) if is_own_data else source
    source = complete_splits(source, provenance.test_share, 0, provenance.split_seed)
    test = source.splits.get("test")
    if test and compute_set_digest([test]) == provenance.test_digest:
        return (mark_leaked_images(source) if "train" in source.splits else source).splits["test"]
    if is_own_data:
        raise CigtError(
            "The model was trained on some of these images, and only its run directory knows "
            "which. Evaluate the copy in there, or give new images."
        )
    return None
