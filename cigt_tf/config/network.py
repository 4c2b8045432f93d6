"""A network as data: blocks of units, each a list of layers."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from cigt_tf.config.backbone import DEFAULT_BACKBONE, BackboneTable, load_backbone_tables
from cigt_tf.config.base import FractionBelowOne, ImageSize, Integer, Positive, Settings
from cigt_tf.errors import suggest_choices

Variant = Literal["cigt", "thick", "slim", "random"]
Width = Annotated[Integer, Field(ge=1, le=16_384)]
Window = Annotated[Integer, Field(ge=1, le=64)]


class _Convolutional(Settings):
    type: str
    filters: Width
    size: Annotated[Integer, Field(ge=1, le=15)] = 3
    stride: Window = 1

    @field_validator("size")
    @classmethod
    def _check_odd(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError("should be odd")
        return size


class ConvSpec(_Convolutional):
    type: Literal["conv"]
    norm: bool = False
    pool: Window = 1
    symmetric: bool = False
    trainable: bool = True


class SeparableSpec(_Convolutional):
    type: Literal["separable"]


class ResidualSpec(_Convolutional):
    type: Literal["residual"]
    repeat: Annotated[Integer, Field(ge=1, le=200)] = 1
    cbam: bool = False


class BottleneckSpec(Settings):
    type: Literal["bottleneck"]
    filters: Width
    width: Width
    start: Literal[0, 3, 5, 7] = 0
    middle: Literal[0, 3, 5, 7] = 0
    stride: Window = 1

    @model_validator(mode="after")
    def _check_stride(self) -> Self:
        if self.stride > 1 and not self.middle:
            raise ValueError("a stride needs a middle convolution")
        return self


class DenseSpec(Settings):
    type: Literal["dense"]
    width: Width
    norm: bool = False
    relu: bool = True
    dropout: FractionBelowOne = 0.0


class PoolSpec(Settings):
    type: Literal["max_pool", "average_pool"]
    size: Window | None = None  # None pools the whole feature map


LayerSpec = Annotated[
    ConvSpec | SeparableSpec | ResidualSpec | BottleneckSpec | DenseSpec | PoolSpec,
    Field(discriminator="type"),
]


class BlockSpec(Settings):
    units: Annotated[Integer, Field(ge=1, le=256)] = 1
    router: list[LayerSpec] = []
    layers: list[LayerSpec] = []
    frozen: bool = False


class BackboneSpec(Settings):
    name: str = DEFAULT_BACKBONE
    directory: str | None = None
    stages: Annotated[Integer, Field(ge=1)] | None = None
    frozen_stages: Annotated[Integer, Field(ge=0)] = 0
    routed_stages: Annotated[Integer, Field(ge=1)] = 1
    units: Annotated[Integer, Field(ge=1, le=256)] = 1

    @property
    def table(self) -> BackboneTable:
        return load_backbone_tables()[self.name]

    @model_validator(mode="after")
    def _check_table(self) -> Self:
        if self.name not in (tables := load_backbone_tables()):
            raise ValueError(f"'{self.name}' is not known. {suggest_choices(self.name, tables)}")
        count = len(self.table.stages)
        if (self.stages or count) > count:
            raise ValueError(f"stages should be at most {count}, but is {self.stages}")
        if self.units > 1 and self.routed_stages >= (self.stages or count):
            raise ValueError(f"routed_stages should be below {self.stages or count}")
        return self

    def build_blocks(self) -> list[BlockSpec]:
        """Return the frozen stages, the other unrouted stages and the routed ones, as blocks."""
        end = self.stages or len(self.table.stages)
        routed = end - self.routed_stages if self.units > 1 else end
        frozen, list_layers = min(self.frozen_stages, routed), self.table.list_layers
        pool, dense = {"type": "average_pool"}, {"type": "dense", "width": 32, "norm": True}
        blocks: list[dict[str, Any]] = [
            {"layers": list_layers(slice(frozen)), "frozen": True},
            {"layers": list_layers(slice(frozen, routed))},
            {
                "layers": list_layers(slice(routed, end)),
                "units": self.units,
                "router": [pool, dense],
            },
        ]
        blocks = [block for block in blocks if block["layers"]]
        blocks += [{"layers": []}] * (frozen == end)  # the head must be trainable
        if pool not in list_layers(slice(end)):
            blocks[-1]["layers"].append(pool)
        return [BlockSpec.model_validate(block) for block in blocks]


class NetworkSpec(Settings):
    backbone: BackboneSpec | None = None
    blocks: Annotated[list[BlockSpec], Field(max_length=64)] = []
    thick: list[LayerSpec] | None = None
    tied: bool = False
    delta_scale: Positive = 1.0
    shared_norms: bool = False
    frozen_norms: bool = False
    head_only: bool = False
    unknown_score: bool = False
    input_size: ImageSize | None = None

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if bool(self.backbone) == bool(self.blocks):
            raise ValueError("it needs either blocks or a backbone")
        if self.blocks and self.blocks[0].units != 1:
            raise ValueError(f"the first block must have 1 unit, not {self.blocks[0].units}")
        if self.blocks and self.blocks[-1].frozen:
            raise ValueError("the last block has the head, and cannot be frozen")
        return self

    def as_variant(self, variant: Variant) -> NetworkSpec:
        """Return the blocks of the trellis itself, or of a baseline's unrouted network."""
        common = self.model_dump(include={"head_only", "input_size"})
        return self._build_variant(variant).model_copy(update=common)

    def compute_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size at which the layers get an image of `height` x `width`."""
        scale = min(1, self.input_size / max(height, width)) if self.input_size else 1
        return max(1, round(scale * height)), max(1, round(scale * width))

    def _build_variant(self, variant: Variant) -> NetworkSpec:
        if self.backbone:
            backbone = self.backbone.model_copy(update={"units": 1} if variant == "slim" else {})
            blocks = backbone.build_blocks()
            # The last stage has too many channels for the score's covariance matrix.
            frozen_count = min(
                backbone.frozen_stages, backbone.stages or len(backbone.table.stages)
            )
            has_score = (
                self.unknown_score
                and blocks[0].frozen
                and frozen_count < len(backbone.table.stages)
            )
            return NetworkSpec(
                blocks=blocks,
                tied=True,
                delta_scale=self.delta_scale,
                frozen_norms=True,
                unknown_score=has_score,
            )
        if variant == "slim":
            blocks = [BlockSpec(layers=block.layers, frozen=block.frozen) for block in self.blocks]
            return NetworkSpec(blocks=blocks, frozen_norms=self.frozen_norms)
        if variant == "thick":
            layers = self.thick or [
                scale_layer_width(layer, block.units)
                for block in self.blocks
                for layer in block.layers
            ]
            return NetworkSpec(blocks=[BlockSpec(layers=layers)])
        return self


def scale_layer_width(layer: LayerSpec, factor: float) -> LayerSpec:
    """A fractional `factor` gives multiples of 4, which the runtime's kernels are fastest on."""

    def scale(width: int) -> int:
        return int(width * factor) if factor % 1 == 0 else max(4, 4 * round(width * factor / 4))

    return layer.model_copy(
        update={key: scale(value) for key, value in layer if key in ("filters", "width")}
    )
