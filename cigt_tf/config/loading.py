"""From a preset or a YAML file, through overrides, to a checked `Config`."""

import copy
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from cigt_tf.config.schema import CascadeSettings, Config, TierSettings
from cigt_tf.config.tiers import derive_tier_config, expand_tiers, list_override_keys
from cigt_tf.errors import CigtError, suggest_choices, suggest_path, translate_read_errors

MAX_CONFIG_BYTES = 1_000_000
_TIER_SOURCE_KEY = re.compile(r"cascade(\.tiers(\.\d+(\.config|\.run)?)?)?")
_MAX_VALUES = 200_000  # counted with aliases expanded


class _Loader(yaml.SafeLoader):
    """Rejects a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if key.value in keys:
                raise ValueError(f"'{key.value}' is set twice (line {key.start_mark.line + 1})")
            keys.add(key.value)
        return super().construct_mapping(node, deep)


_PRESET_DIRECTORY = Path(__file__).parents[1] / "configs"


def list_presets() -> list[str]:
    return sorted(path.stem for path in _PRESET_DIRECTORY.glob("*.yaml"))


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a preset or a file, then set each `key.path` in `overrides`."""
    values = _read_values(str(source))
    # A requested number of epochs is not limited by the file's training.max_images.
    assignments = dict(overrides or {})
    for key in list(assignments):
        if key.endswith("training.epochs"):
            assignments.setdefault(key.removesuffix("epochs") + "max_images", None)
    for key in filter(_TIER_SOURCE_KEY.fullmatch, assignments):
        _assign_override(values, key, assignments[key])
    expand_tiers(values, _read_tier_values)
    # One tier's own setting is assigned last, so that it wins.
    for key in sorted(assignments, key=lambda key: key.startswith("cascade")):
        for target in () if _TIER_SOURCE_KEY.fullmatch(key) else list_override_keys(values, key):
            _assign_override(values, target, assignments[key])
    config = _validate_values(values)
    overridden = {key.rpartition("augment.")[2] for key in assignments if "augment." in key}
    tiers = [_prune_optional_augmentations(tier, overridden) for tier in config.cascade.tiers]
    config = config.model_copy(
        update={"cascade": config.cascade.model_copy(update={"tiers": tiers})}
    )
    for index in range(len(tiers)):
        _validate_values(derive_tier_config(config, index).model_dump(), f"Tier {index}: ")
    return _prune_optional_augmentations(config, overridden)


def _prune_optional_augmentations[T: (Config, TierSettings)](
    settings: T, overridden: set[str]
) -> T:
    """An augmentation that an override sets is used as given, and one that is off stays off."""
    if (augment := settings.augment) is None:
        return settings
    names = [name for name in augment.optional if name not in overridden and getattr(augment, name)]
    return settings.model_copy(update={"augment": augment.model_copy(update={"optional": names})})


def _read_values(source: str) -> dict[str, Any]:
    path = _locate_config(source)
    with translate_read_errors(path, "a config"):
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_CONFIG_BYTES:,} bytes")
        values = _parse_yaml(path.read_bytes())
        if not isinstance(values, dict):
            raise ValueError("it should contain settings, one `key: value` on each line")
    return values


def _read_tier_values(source: str) -> dict[str, Any]:
    values = _read_values(source)
    if values.pop("cascade", None) not in (None, {}, CascadeSettings().model_dump()):
        raise CigtError(f"{source} is a cascade, so it cannot be a tier. Name one of its tiers.")
    _validate_values({"dataset": "any", **values}, f"{source}: ")
    return values


def _validate_values(values: dict[str, Any], prefix: str = "") -> Config:
    try:
        return Config.model_validate(values)
    except pydantic.ValidationError as error:
        raise CigtError(prefix + _format_error(error.errors()[0])) from None


def dump_config(config: Config) -> str:
    values = config.model_dump(mode="json")
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=100)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `key.path=value` strings, whose values are YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise CigtError(f"--set takes key.path=value, not '{assignment}'.")
        with translate_read_errors(f"The value of --set={key}", "YAML"):
            overrides[key.strip()] = _parse_yaml(value)
    return overrides


def list_differences(before: Any, after: Any, key: str = "") -> list[str]:
    """Name each setting that differs between two dumped configs."""
    if isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys():
        inner = (list_differences(before[name], after[name], f"{key}.{name}") for name in before)
        return [change for changes in inner for change in changes]
    if before == after:
        return []
    if key.endswith(".tiers") and len(before) == len(after):
        return list_differences(dict(enumerate(before)), dict(enumerate(after)), key)
    values = "" if isinstance(before, list) else f" ({before} to {after})"
    return [key.lstrip(".") + values]


def _locate_config(source: str) -> Path:
    if source in list_presets():
        return _PRESET_DIRECTORY / f"{source}.yaml"
    path = Path(source).expanduser()
    if path.is_file():
        return path
    hint = suggest_path(path) if path.suffix else suggest_choices(source, list_presets())
    raise CigtError(f"There is no preset or file '{source}'. {hint}")


def _parse_yaml(text: str | bytes) -> Any:
    """Parse YAML and expand its aliases, so that an override changes only one value."""
    budget = iter(range(_MAX_VALUES))

    def copy_value(value: Any) -> Any:
        if next(budget, None) is None:
            raise ValueError(f"it contains more than {_MAX_VALUES:,} values")
        if isinstance(value, dict):
            return {key: copy_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [copy_value(item) for item in value]
        return value

    return copy_value(yaml.load(text, _Loader))


def _assign_override(values: dict[str, Any], key: str, value: Any) -> None:
    def get_key(parent: Any, name: str) -> str | int:
        if isinstance(parent, dict):
            return name
        if isinstance(parent, list) and name.isdecimal() and int(name) < len(parent):
            return int(name)
        hint = f" Items count from 0 to {len(parent) - 1}." if isinstance(parent, list) else ""
        raise CigtError(f"Cannot set {key}: there is no '{name}' at that level.{hint}")

    def get_child(parent: Any, name: str) -> Any:
        if isinstance(parent, dict) and parent.get(name) is None:
            parent[name] = {}
        return parent[get_key(parent, name)]

    *parents, last = key.split(".")
    parent: Any = functools.reduce(get_child, parents, values)
    parent[get_key(parent, last)] = copy.deepcopy(value)


def _format_error(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    key = re.sub(r"((?:layers|router|thick)\.\d+)\.\w+", r"\1", key)  # drop the layer's type
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    context = error.get("ctx", {})
    if choices := context.get("expected") or context.get("expected_tags"):
        received = str(context.get("tag", error["input"]))
        names = re.findall("'(.*?)'", choices)
        message = f"'{received}' is not known. {suggest_choices(received, names)}"
    elif error["type"] == "missing":
        message = "it is missing."
    elif not isinstance(error["input"], dict):
        message = f"{message}, but is {error['input']!r:.60}."
    return f"Setting {key}: {message}" if key else f"Config: {message}"
