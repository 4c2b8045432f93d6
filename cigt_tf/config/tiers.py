"""The tiers of a cascade: reading them from presets, and deriving each one's own config."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from cigt_tf.config.schema import CascadeSettings, Config, TeacherSettings
from cigt_tf.errors import CigtError

RECIPE_SECTIONS = ("augment", "routing", "training", "teacher")
_TIER_SECTIONS = (*RECIPE_SECTIONS, "network")
_RUN_ONLY_KEYS = {"init_from", "variant", "seed"}

type _Values = dict[str, Any]


def expand_tiers(values: _Values, read_values: Callable[[str], _Values]) -> None:
    """Give each tier in the parsed YAML `values` its sections, from its `config` or the top level.

    The top level describes the last tier, so that tier's own settings move there.
    """
    tiers = _list_tier_values(values)
    for index, tier in enumerate(tiers):
        if tier.get("config") is not None and tier.get("run"):
            raise CigtError(f"Setting cascade.tiers.{index}: give `config` or `run`, not both.")
    if tiers:
        _hoist_last_tier(values, tiers[-1], read_values)
    for tier in tiers[:-1]:
        if (source := tier.pop("config", None)) is not None:
            preset = read_values(str(source))
            _merge_defaults(tier, {key: preset.get(key) or {} for key in _TIER_SECTIONS})
            tier.setdefault("input_size", (preset.get("data") or {}).get("image_size"))
        elif not tier.get("run"):
            _merge_defaults(tier, {key: values.get(key) or {} for key in RECIPE_SECTIONS})


def list_override_keys(values: _Values, key: str) -> list[str]:
    """Return the dotted keys that an override of `key` sets, in the expanded `values`."""
    tiers = _list_tier_values(values)
    if key.partition(".")[0] in RECIPE_SECTIONS:
        indices = (index for index, tier in enumerate(tiers[:-1]) if not tier.get("run"))
        return [key, *(f"cascade.tiers.{index}.{key}" for index in indices)]
    own_key = key.removeprefix(f"cascade.tiers.{len(tiers) - 1}.")
    if own_key == key or tiers[-1].get("run"):
        return [key]
    return ["network.input_size" if own_key == "input_size" else own_key]


def derive_tier_config(cascade: Config, index: int) -> Config:
    """Return the config of the single network that tier `index` trains."""
    tier, is_last = cascade.cascade.tiers[index], index == len(cascade.cascade.tiers) - 1
    sections = {key: value for key, value in tier if key in _TIER_SECTIONS and value is not None}
    config = cascade.model_copy(update={**sections, "cascade": CascadeSettings()})
    network: _Values = {"input_size": tier.input_size or config.network.input_size}
    changes: _Values = {} if is_last else {"init_from": None}
    if cascade.cascade.shares_weights(index):
        network["head_only"], changes["teacher"] = True, TeacherSettings()
    elif cascade.cascade.distill and not is_last:
        changes["teacher"] = config.teacher.model_copy(update={"layers": [], "path": None})
    return config.model_copy(
        update={**changes, "network": config.network.model_copy(update=network)}
    )


def list_trained_configs(config: Config) -> list[Config]:
    """Return `config` itself, or that of each of its tiers that is not a finished run."""
    tiers = config.cascade.tiers
    derived = [derive_tier_config(config, i) for i, tier in enumerate(tiers) if not tier.run]
    return derived if tiers else [config]


def _list_tier_values(values: _Values) -> list[_Values]:
    """A name stands for a tier of that config. The schema reports a malformed list."""
    match values.get("cascade"):
        case {"tiers": list(tiers)} if all(isinstance(tier, dict | str) for tier in tiers):
            tiers[:] = [{"config": tier} if isinstance(tier, str) else tier for tier in tiers]
            return tiers
    return []


def _hoist_last_tier(values: _Values, tier: _Values, read_values: Callable[[str], _Values]) -> None:
    if tier.get("run"):
        if "network" not in values:
            stored = read_values(f"{tier['run']}/config.yaml")
            _merge_defaults(values, {key: stored[key] for key in stored.keys() - _RUN_ONLY_KEYS})
        return
    own = {key: section for key in _TIER_SECTIONS if (section := tier.pop(key, None)) is not None}
    if (input_size := tier.pop("input_size", None)) is not None:
        _merge_defaults(own, {"network": {"input_size": input_size}})
    _merge_defaults(own, {key: values.get(key) for key in own})
    values |= own
    if (source := tier.pop("config", None)) is not None:
        _merge_defaults(values, read_values(str(source)))


def _merge_defaults(values: _Values, defaults: Mapping[str, Any]) -> None:
    """Sections are merged one level deep."""
    for key, default in defaults.items():
        if values.get(key) is None:
            values[key] = copy.deepcopy(default)
        elif isinstance(default, dict) and isinstance(values[key], dict):
            values[key] = copy.deepcopy(default) | values[key]
