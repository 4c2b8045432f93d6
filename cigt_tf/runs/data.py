"""The data of a run: its stored split, and the images that its model has seen."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cigt_tf.config import Config
from cigt_tf.config.tiers import list_trained_configs
from cigt_tf.console import logger
from cigt_tf.data.dataset import SPLITS, Dataset, Source, Split, compute_set_digest
from cigt_tf.data.images.decoding import decode_source
from cigt_tf.data.leakage import SeenImages, Signatures
from cigt_tf.data.preparation import Ancestry, relabel_source
from cigt_tf.data.sources import open_source
from cigt_tf.data.sources.listing import Listing
from cigt_tf.errors import CigtError
from cigt_tf.metadata.description import Description
from cigt_tf.runs import format_1
from cigt_tf.runs.directory import DATA_INDEX_NAME, Run
from cigt_tf.runs.keras_files import read_model_description


def load_ancestry(config: Config) -> Ancestry:
    """Collect what the starting weights, teachers and finished tiers of a new run have seen."""
    configs = list_trained_configs(config)
    starting_runs = [Run.open(Path(item.init_from)) for item in configs if item.init_from]
    runs = starting_runs + [Run.open(Path(t.run)) for t in reversed(config.cascade.tiers) if t.run]
    descriptions = [run.read_description() for run in runs]
    for teacher, description, run in _find_teachers(configs):
        descriptions.append(description)
        runs += filter(None, [run])
        if run is None:
            logger.warning(
                f"{teacher} is outside its run directory, so its training images are not known. "
                "Any that are in the test split will inflate the test accuracy."
            )
    return Ancestry(
        SeenImages.merge([load_seen_images(run) for run in runs]),
        descriptions[0].preprocessing if descriptions else None,
        fixes_shape=bool(starting_runs),
        needs_color=any(item.network.backbone for item in (config, *configs)),
        trained=load_trained_images(starting_runs),
    )


def list_ancestor_runs(configs: Sequence[Config]) -> list[Run]:
    """Return the runs that `configs` start from or learn from."""
    runs = [Run.open(Path(config.init_from)) for config in configs if config.init_from]
    return runs + [run for _, _, run in _find_teachers(configs) if run]


def _find_teachers(configs: Sequence[Config]) -> Iterator[tuple[Path, Description, Run | None]]:
    """Yield each teacher that is one of our models, and its run."""
    for path in map(Path, sorted({item.teacher.path for item in configs if item.teacher.path})):
        if description := read_model_description(path):
            yield path, description, Run.find_owner(path, description)


def write_data_index(run: Run, data: Dataset, inherited: SeenImages) -> None:
    """Store the split and the seen images, so that neither depends on a later release's rules."""
    splits = data.source.splits
    trained = [split for name, split in splits.items() if name != "test"]
    # A published data set can be read again, so its signatures are not worth their size.
    signatures = Signatures() if data.source.is_official else Signatures.from_splits(trained)
    digests = np.concatenate([split.digests for split in trained])
    seen = SeenImages.merge([inherited, SeenImages(digests, signatures)])
    arrays = {f"signature_{name}": array for name, array in seen.signatures._asdict().items()}
    for name, split in splits.items():
        arrays |= {f"{name}_{key}": getattr(split, key) for key in ("digests", "groups", "leaked")}
    run.write_arrays(DATA_INDEX_NAME, seen_digests=seen.digests, **arrays)


def load_seen_images(run: Run) -> SeenImages:
    index = _read_data_index(run)
    signatures = Signatures(*(index[f"signature_{name}"] for name in Signatures._fields))
    seen = SeenImages(index["seen_digests"], signatures)
    if "train_digests" in index and np.isin(index["train_digests"], signatures.digests).all():
        return seen
    try:
        data = load_run_dataset(run, run.read_config(), download=False)
        splits = list(filter(None, (data.train, data.validation)))
    except CigtError:
        logger.warning(f"The data of {run.path} is gone, so re-saved copies of it go unnoticed.")
        return seen
    signatures = Signatures.from_splits(splits)
    return SeenImages.merge([seen, SeenImages(signatures.digests, signatures)])


def load_trained_images(runs: Sequence[Run]) -> SeenImages:
    """Return the seen images of `runs`, without the validation images, which only scored them."""

    def load_images(run: Run) -> SeenImages:
        index, seen = _read_data_index(run), load_seen_images(run)
        if "validation_digests" not in index:
            return seen
        return seen.exclude_digests(index["validation_digests"][~index["validation_leaked"]])

    return SeenImages.merge(list(map(load_images, runs)))


def read_test_digests(run: Run) -> np.ndarray:
    return _read_data_index(run).get("test_digests", np.empty(0, np.uint64))


def load_run_dataset(run: Run, config: Config, download: bool = True) -> Dataset:
    """Load the run's data again, from where `config` says that it is."""
    raw = open_source(config.dataset, config.data.directory, download)
    if data := restore_dataset(run, raw):
        return data
    raise CigtError(f"The data in {raw.origin} has changed since {run.path} began.")


def restore_dataset(run: Run, raw: Source | Listing) -> Dataset | None:
    """Split `raw` as the run did. Returns None if it is not the run's data."""
    record, description = run.read_record(), run.read_description()
    if record["format_version"] == 1:
        return format_1.restore_dataset(run, raw)
    source, index = decode_source(raw, description.preprocessing), _read_data_index(run)
    if compute_set_digest(source.splits.values()) != description.provenance.data_digest:
        return None
    with contextlib.suppress(CigtError, KeyError):  # another class, or another split
        source = relabel_source(source, description.class_names)
        names = [name for name in SPLITS if f"{name}_digests" in index]
        splits = {name: _select_stored_split(source, index, name) for name in names}
        source = dataclasses.replace(source, splits=splits)
        data = Dataset(source, description.preprocessing, description.provenance)
        return data if data.compute_fingerprint() == record["data"] else None
    return None


def _select_stored_split(source: Source, index: dict[str, np.ndarray], name: str) -> Split:
    digests, groups, leaked = (index[f"{name}_{key}"] for key in ("digests", "groups", "leaked"))
    has_split = name in source.splits and np.isin(digests, source.splits[name].digests).all()
    candidates = source.splits[name if has_split else "train"]
    split = candidates.select(np.isin(candidates.digests, digests))
    return dataclasses.replace(split, groups=groups, leaked=leaked)


def _read_data_index(run: Run) -> dict[str, np.ndarray]:
    if run.read_record()["format_version"] == 1:
        return format_1.read_data_index(run)
    return run.read_arrays(DATA_INDEX_NAME)
