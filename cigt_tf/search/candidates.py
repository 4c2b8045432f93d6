"""The networks that a search may choose from, as overrides of a config."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cigt_tf.config import Config
from cigt_tf.config.network import BackboneSpec, scale_layer_width

_BACKBONE_SIZES = (48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
_MIN_BACKBONE_STAGES = 2
_WIDTHS = (0.25, 0.35, 0.5, 0.7, 1.0, 1.4)  # a wider network would more than double the training
_MIN_IMAGE_SIZE = 16


class Candidate(NamedTuple):
    """`is_reduced` is false if nothing that its family scales is below the config's own value."""

    name: str
    overrides: dict[str, Any]
    is_reduced: bool


type Family = list[Candidate]  # by ascending cost


def list_family_groups(
    config: Config, image_size: int, fixed: Mapping[str, Any]
) -> Iterator[list[Family]]:
    """Yield groups of families. A later group is of use only if the one before had to be reduced.

    Args:
        config: The default recipe for the data.
        image_size: The longer side of its input.
        fixed: The user's overrides, which no candidate changes.
    """
    has_fixed_size = "data.image_size" in fixed
    if backbone := config.network.backbone:
        sizes = (image_size,) if has_fixed_size else _BACKBONE_SIZES
        depth = backbone.stages or len(backbone.table.stages)
        has_fixed_depth = "network.backbone.stages" in fixed
        for stages in range(depth, 0, -1)[
            : 1 if has_fixed_depth else max(depth - _MIN_BACKBONE_STAGES + 1, 1)
        ]:
            if backbone.units == 1 or stages > backbone.routed_stages:
                yield [[_truncate_backbone(backbone, stages, size, image_size) for size in sizes]]
        return
    is_routed = any(block.units > 1 for block in config.network.blocks)
    variants = (
        ["slim", "cigt"]
        if is_routed and config.variant == "cigt" and "variant" not in fixed
        else [config.variant]
    )
    smaller_size = round(image_size * 2 / 3)
    for size in [None] + [smaller_size] * (smaller_size >= _MIN_IMAGE_SIZE and not has_fixed_size):
        yield [[_scale_blocks(config, v, width, size) for width in _WIDTHS] for v in variants]


def _truncate_backbone(spec: BackboneSpec, stages: int, size: int, default_size: int) -> Candidate:
    overrides = {
        "data.image_size": size,
        "network.backbone.stages": stages,
        "network.backbone.frozen_stages": min(spec.frozen_stages, stages - 1),
    }
    return Candidate(f"{stages} stages at {size} pixels", overrides, size < default_size)


def _scale_blocks(config: Config, variant: str, width: float, size: int | None) -> Candidate:
    blocks = [
        block.model_dump()
        | {"layers": [scale_layer_width(layer, width).model_dump() for layer in block.layers]}
        for block in config.network.blocks
    ]
    overrides = {"variant": variant, "network.blocks": blocks} | (
        {"data.image_size": size} if size else {}
    )
    name = f"{variant} at {width:g} times the width" + (f" and {size} pixels" if size else "")
    return Candidate(name, overrides, width < 1)
