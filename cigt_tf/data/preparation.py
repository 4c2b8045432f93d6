"""From a source to the data that a model trains on."""

import dataclasses

import numpy as np

from cigt_tf.config.schema import DataSettings
from cigt_tf.data.class_names import match_classes
from cigt_tf.data.dataset import Dataset, Source, compute_set_digest
from cigt_tf.data.images.decoding import decode_source, fit_pixel_range, infer_input_shape
from cigt_tf.data.leakage import SeenImages, assign_groups
from cigt_tf.data.sources import is_path
from cigt_tf.data.sources.listing import Listing
from cigt_tf.data.splits import (
    check_trainable,
    complete_splits,
    exclude_images,
    mark_leaked_images,
    remove_overlap,
)
from cigt_tf.errors import CigtError
from cigt_tf.metadata.description import Preprocessing, Provenance


@dataclasses.dataclass(frozen=True)
class Ancestry:
    """What a new run takes over from its starting weights, its backbone and its teacher.

    Attributes:
        preprocessing: That of the starting weights, or else of the teacher.
        fixes_shape: The new model must have the input shape of `preprocessing`.
        needs_color: The new model takes three channels, also for grayscale data.
        trained: Those of `seen` that the starting weights were trained on.
    """

    seen: SeenImages = dataclasses.field(default_factory=SeenImages)
    preprocessing: Preprocessing | None = None
    fixes_shape: bool = False
    needs_color: bool = False
    trained: SeenImages = dataclasses.field(default_factory=SeenImages)


def choose_preprocessing(
    raw: Source | Listing, settings: DataSettings, ancestry: Ancestry
) -> Preprocessing:
    """Choose the input shape, before any decoding."""
    if ancestry.preprocessing and ancestry.fixes_shape:
        return Preprocessing(*ancestry.preprocessing.shape, ancestry.preprocessing.resize)
    height, width, channels = infer_input_shape(raw, settings.image_size)
    return Preprocessing(height, width, 3 if ancestry.needs_color else channels, settings.resize)


def prepare_dataset(
    raw: Source | Listing, name: str, settings: DataSettings, ancestry: Ancestry | None = None
) -> Dataset:
    """Decode and split the data that `open_source(name)` returned as `raw`."""
    ancestry = ancestry or Ancestry()
    preprocessing = choose_preprocessing(raw, settings, ancestry)
    if isinstance(raw, Listing):
        preprocessing = fit_pixel_range(
            raw,
            preprocessing,
            ancestry.preprocessing,
            ancestry.seen.digests,
            ancestry.fixes_shape or ancestry.needs_color,
        )
    source = decode_source(raw, preprocessing)
    data_digest = compute_set_digest(source.splits.values())
    source = assign_groups(remove_overlap(source))
    has_given_test = "test" in source.splits
    source = complete_splits(source, settings.test, settings.validation, settings.split_seed)
    check_trainable(source)

    is_seen = ancestry.seen.match(source.splits["test"], exact=source.is_official)
    # In a test split that the user made, a near duplicate is reported and not removed.
    is_removed = (
        ancestry.seen.match(source.splits["test"], exact=True) if has_given_test else is_seen
    )
    if is_removed.all():
        raise CigtError("No image is left to test on: an earlier run was trained on them all.")
    source = mark_leaked_images(source)
    for split_name, split in source.splits.items():
        is_leaked = (
            is_seen if split_name == "test" else ancestry.trained.match(split, source.is_official)
        )
        source.splits[split_name] = dataclasses.replace(split, leaked=split.leaked | is_leaked)
    reason = "an earlier run was trained on it or on a near duplicate"
    source = exclude_images(source, "test", is_removed, reason)

    provenance = Provenance(
        dataset=None if is_path(name) else name,
        test_share=settings.test,
        split_seed=settings.split_seed,
        data_digest=data_digest,
        test_digest=compute_set_digest([source.splits["test"]]),
    )
    return Dataset(source, preprocessing, provenance)


def relabel_source(source: Source, model_names: tuple[str, ...]) -> Source:
    """Make the labels index `model_names`, which must include every class that has an image."""
    present = np.unique(np.concatenate([split.labels for split in source.splits.values()]))
    indices = np.zeros(len(source.class_names), np.int32)
    indices[present] = match_classes(
        [source.class_names[i] for i in present], model_names, "The model"
    )
    splits = {n: dataclasses.replace(s, labels=indices[s.labels]) for n, s in source.splits.items()}
    return dataclasses.replace(source, class_names=model_names, splits=splits)
