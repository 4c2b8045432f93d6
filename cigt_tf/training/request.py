"""From the user's arguments to a config and its data. This does not load TensorFlow."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cigt_tf.config import Config, load_config
from cigt_tf.config.limits import check_network_size
from cigt_tf.config.tiers import list_trained_configs
from cigt_tf.console import logger
from cigt_tf.data.dataset import Dataset, Source
from cigt_tf.data.leakage import SeenImages
from cigt_tf.data.preparation import choose_preprocessing, prepare_dataset
from cigt_tf.data.sources import BUILTIN_NAMES, SAMPLE, is_path, open_source
from cigt_tf.data.sources.listing import Listing
from cigt_tf.errors import CigtError
from cigt_tf.files import check_encoding
from cigt_tf.runs.data import load_ancestry
from cigt_tf.runs.directory import Run, compute_teacher_fingerprint
from cigt_tf.runs.keras_files import read_model_description
from cigt_tf.training.weight_files import locate_weights

_SMALL_IMAGE_SIZES = range(16, 49)
# A cascade fits its thresholds on a validation split, or else by cross-validation.
_MIN_IMAGES_TO_HOLD_OUT = 12_000
_CASCADE_VALIDATION = 0.07


@dataclasses.dataclass(frozen=True)
class Request:
    source: str  # the preset or the config file
    config: Config
    data: Dataset
    inherited: SeenImages = dataclasses.field(default_factory=SeenImages)

    @property
    def name(self) -> str:
        path = Path(self.source)
        return path.absolute().parent.name if path.stem == "config" else path.stem


def resolve_new_run(
    source: str | None, overrides: Mapping[str, Any], fetch_weights: bool = False
) -> Request:
    """Load the config and its data.

    Args:
        source: A preset or a config file. Without one, the data selects the preset.
        overrides: Settings by their dotted key.
        fetch_weights: Get a backbone's weights first, so that their absence is reported early.
    """
    dataset, init_from, data_dir = (
        None if overrides.get(key) is None else str(overrides[key])
        for key in ("dataset", "init_from", "data.directory")
    )
    initial = Run.open(Path(init_from).expanduser()) if init_from else None
    raw = None
    if source is None and initial:
        source, inherited = (
            str(initial.path / "config.yaml"),
            {"variant": "cigt", "teacher": {}, "cascade": {}},
        )
        if dataset and _is_new_dataset(dataset, initial):
            raw = open_source(dataset, data_dir)
            inherited |= _choose_fine_tuning_recipe(initial.read_config(), raw)
        overrides = {**inherited, **overrides}
    elif source is None and dataset is not None and dataset not in BUILTIN_NAMES:
        load_config("photos", overrides if _suits_any_preset(overrides) else {})  # fail early
        raw = open_source(dataset, data_dir)
        source = choose_preset(raw, from_scratch=_needs_own_network(overrides))
    elif source in ("photos", "pretrained", "pretrained_cascade") and dataset is None:
        raise CigtError(f"The {source} preset has no data of its own. Give --dataset.")
    source = source or dataset or SAMPLE
    config = _inherit_input_settings(load_config(source, overrides), overrides)
    config = _make_paths_absolute(config)
    trained_configs = list_trained_configs(config)
    for trained in trained_configs if fetch_weights and not initial else ():
        if trained.network.backbone:
            locate_weights(trained.network.backbone)
    ancestry = load_ancestry(config)

    raw = raw or open_source(config.dataset, config.data.directory)
    image_count = (
        len(raw.entries) if isinstance(raw, Listing) else sum(map(len, raw.splits.values()))
    )
    shape = choose_preprocessing(raw, config.data, ancestry).shape
    for trained in trained_configs:
        check_network_size(trained, shape, image_count)
    _check_reused_weights(config, max(shape[:2]))
    if (
        config.cascade.tiers
        and not config.data.validation
        and image_count >= _MIN_IMAGES_TO_HOLD_OUT
    ):
        config = _replace_data_settings(config, validation=_CASCADE_VALIDATION)
    data = prepare_dataset(raw, config.dataset, config.data, ancestry)
    return Request(source, config, data, ancestry.seen)


def resolve_resumed_config(run: Run, source: str | None, overrides: Mapping[str, Any]) -> Config:
    """Flags may repeat the run's settings, and may give new paths for its inputs."""
    stored = run.path / "config.yaml"
    if source is None and not stored.exists():
        run.write_config(run.read_initial_config())  # the run was killed as it started
    config = load_config(source or stored, overrides)
    chosen = {"resize", "validation"} - config.data.model_fields_set  # by the data or a teacher
    config = _replace_data_settings(
        config, **run.read_initial_config().data.model_dump(include=chosen)
    )
    config = _make_paths_absolute(config)
    changes = run.list_changes(config)
    if not run.finished and compute_teacher_fingerprint(config) != run.read_record()["teacher"]:
        changes.append("the teacher")
    if changes:
        raise CigtError(
            f"Cannot resume {run.path} with changed settings: {', '.join(changes)}. "
            "Undo the change, or start a new run with --init_from."
        )
    return config


def choose_preset(raw: Source | Listing, from_scratch: bool = False) -> str:
    if isinstance(raw, Listing):
        return "photos" if from_scratch else "pretrained"
    _, height, width, channels = next(iter(raw.splits.values())).pixels.shape
    is_small = height in _SMALL_IMAGE_SIZES and width in _SMALL_IMAGE_SIZES
    # Unknown grayscale images may be digits or letters, which must not be mirrored.
    return raw.preset or (("cifar10" if channels == 3 else "mnist") if is_small else "photos")


def _check_reused_weights(config: Config, image_size: int) -> None:
    network, last_size = config.network, min(config.network.input_size or image_size, image_size)
    if network.head_only and not (config.init_from or network.backbone or config.cascade.tiers):
        raise CigtError("network.head_only needs weights to keep: give --init_from or a backbone.")
    for index, tier in enumerate(config.cascade.tiers):
        if config.cascade.shares_weights(index) and (tier.input_size or 0) >= last_size:
            raise CigtError(
                f"cascade.tiers.{index}.input_size should be below the last tier's {last_size}. "
                f"Received: {tier.input_size}."
            )


def _is_new_dataset(dataset: str, run: Run) -> bool:
    name = str(Path(dataset).expanduser().absolute()) if is_path(dataset) else dataset
    return name != run.read_config().dataset


def _choose_fine_tuning_recipe(initial: Config, raw: Source | Listing) -> dict[str, Any]:
    """Return the sections of the preset that suits the new data and the initial network."""
    preset = "pretrained" if initial.network.backbone else choose_preset(raw, from_scratch=True)
    return load_config(preset).model_dump(include={"augment", "training"})


def _needs_own_network(overrides: Mapping[str, Any]) -> bool:
    """Return whether `overrides` ask for something that a backbone does not have."""
    prefixes = (
        "teacher",
        "network.blocks",
        "network.t",
        "network.shared",
        "augment.mixup",
        "augment.split",
    )
    if any(key.startswith("network.backbone") for key in overrides):
        return False
    return overrides.get("variant") in ("thick", "random") or any(
        key.startswith(prefixes) and value for key, value in overrides.items()
    )


def _inherit_input_settings(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Starting weights and a teacher must get images fitted as in their own training."""
    if config.init_from:
        run = Run.open(Path(config.init_from).expanduser())
        inherited = run.read_initial_config().data.model_dump(include={"image_size", "resize"})
        for key, value in inherited.items():
            if f"data.{key}" in overrides and getattr(config.data, key) != value:
                raise CigtError(f"data.{key} cannot change: --init_from uses that of {run.path}.")
        return _replace_data_settings(config, **inherited)
    if config.teacher.path and "resize" not in config.data.model_fields_set:
        teacher = read_model_description(Path(config.teacher.path).expanduser())
        if teacher and teacher.preprocessing.resize != config.data.resize:
            logger.info(f"data.resize is {teacher.preprocessing.resize}, as for the teacher.")
            return _replace_data_settings(config, resize=teacher.preprocessing.resize)
    return config


def _replace_data_settings(config: Config, **settings: object) -> Config:
    return config.model_copy(update={"data": config.data.model_copy(update=settings)})


def _suits_any_preset(overrides: Mapping[str, Any]) -> bool:
    return not any(key.startswith(("network", "teacher.layers")) for key in overrides)


def _make_paths_absolute(config: Config) -> Config:
    """This lets a run resume from any working directory."""

    def make_absolute(path: str | None) -> str | None:
        if path:
            check_encoding(path)
        return path and str(Path(path).expanduser().absolute())

    values = config.model_dump()
    if is_path(config.dataset):
        values["dataset"] = make_absolute(config.dataset)
    for tier in values["cascade"]["tiers"]:
        tier["run"] = make_absolute(tier["run"])
    for sections in (values, *values["cascade"]["tiers"]):
        if backbone := (sections["network"] or {}).get("backbone"):
            backbone["directory"] = make_absolute(backbone["directory"])
        if teacher := sections["teacher"]:
            teacher["path"] = make_absolute(teacher["path"])
    values["init_from"] = make_absolute(config.init_from)
    values["data"]["directory"] = make_absolute(config.data.directory)
    return Config.model_validate(values)
