"""Every setting of a run. docs/configs.md says what each one does."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from cigt_tf.config.base import (
    Fraction,
    FractionBelowOne,
    ImageSize,
    Integer,
    NonNegative,
    Positive,
    Settings,
)
from cigt_tf.config.network import LayerSpec, NetworkSpec, Variant
from cigt_tf.metadata.description import Resize

Seed = Annotated[Integer, Field(ge=0, lt=2**31)]
OptionalAugmentation = Literal["shift", "flip", "zoom", "color", "cutout"]
OPTIONAL_AUGMENTATIONS = get_args(OptionalAugmentation)


class DataSettings(Settings):
    directory: str | None = None
    validation: Annotated[NonNegative, Field(le=0.5)] = 0.0
    test: Annotated[Positive, Field(le=0.5)] = 0.2
    split_seed: Seed = 0
    image_size: ImageSize | None = None
    resize: Resize = "stretch"


class AugmentSettings(Settings):
    shift: Annotated[Integer, Field(ge=0, le=256)] = 0
    flip: bool = False
    zoom: FractionBelowOne = 0.0
    color: FractionBelowOne = 0.0
    cutout: Fraction = 0.0
    mixup: NonNegative = 0.0
    aliasing: Fraction = 0.0
    split_batch: bool = False
    optional: list[OptionalAugmentation] = []


class RoutingSettings(Settings):
    weight: NonNegative = 0.1
    balance: NonNegative = 2.0
    temperature: Positive = 1.0
    temperature_decay: Annotated[Positive, Field(le=1)] = 1.0
    min_temperature: Positive = 0.1
    warmup: FractionBelowOne = 0.0
    random_share: Fraction = 0.0
    exploration: Annotated[Positive, Field(ge=0.01)] = 1.0


class TrainingSettings(Settings):
    epochs: Annotated[Integer, Field(ge=1, le=1_000_000)] = 10
    max_images: Annotated[Integer, Field(ge=1)] | None = None
    batch_size: Annotated[Integer, Field(ge=1, le=65_536)] = 128
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    optimizer: Literal["sgd", "adam", "adamw", "rmsprop", "lion", "muon"] = "sgd"
    learning_rate: Positive = 0.1
    momentum: FractionBelowOne = 0.9
    nesterov: bool = False
    weight_decay: NonNegative = 0.0
    schedule: Literal["steps", "cosine", "one_cycle"] = "cosine"
    warmup: FractionBelowOne = 0.0
    drops: list[tuple[Fraction, Positive]] = []
    label_smoothing: FractionBelowOne = 0.0
    averaging: Fraction = 0.0
    class_weights: Literal["equal", "balanced"] = "equal"


class TeacherSettings(Settings):
    path: str | None = None
    weight: Fraction = 0.8
    temperature: Positive = 1.0
    # The built-in teacher:
    layers: list[LayerSpec] = []
    duration: Annotated[Positive, Field(le=10)] = 1.0
    # What a third-party .keras file does not declare:
    class_names: list[str] | None = None
    pixels: Literal["0..255", "0..1", "-1..1"] = "0..255"
    outputs: Literal["probabilities", "logits"] = "probabilities"


class TierSettings(Settings):
    """A section that is None is the cascade's own."""

    run: str | None = None
    input_size: ImageSize | None = None
    augment: AugmentSettings | None = None
    routing: RoutingSettings | None = None
    training: TrainingSettings | None = None
    teacher: TeacherSettings | None = None
    network: NetworkSpec | None = None

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        for key, value in self if self.run else ():
            if value is not None and key != "run":
                raise ValueError(f"a finished run is used as it is, so it cannot have `{key}`")
        return self


class CascadeSettings(Settings):
    tiers: Annotated[list[TierSettings], Field(max_length=4)] = []
    distill: bool = False

    @model_validator(mode="after")
    def _check_tiers(self) -> Self:
        if len(self.tiers) == 1:
            raise ValueError("it needs at least 2 tiers, but has 1")
        for index, tier in enumerate(self.tiers):
            if self.shares_weights(index) and not tier.input_size:
                raise ValueError(f"tier {index} needs a config, a run, a network or an input_size")
        return self

    def shares_weights(self, index: int) -> bool:
        """Return whether tier `index` is the last tier's network, at another resolution."""
        tier = self.tiers[index]
        return index < len(self.tiers) - 1 and not (tier.run or tier.network)


class Config(Settings):
    dataset: Annotated[str, Field(min_length=1)]
    variant: Variant = "cigt"
    seed: Seed = 0
    init_from: str | None = None
    data: DataSettings = Field(default_factory=DataSettings)
    augment: AugmentSettings = Field(default_factory=AugmentSettings)
    routing: RoutingSettings = Field(default_factory=RoutingSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    teacher: TeacherSettings = Field(default_factory=TeacherSettings)
    network: NetworkSpec
    cascade: CascadeSettings = Field(default_factory=CascadeSettings)

    @model_validator(mode="after")
    def _check_backbone(self) -> Self:
        conflicts = {
            "a teacher": self.teacher.path or self.teacher.layers,
            "variant thick": self.variant == "thick",
            "augment.mixup": self.augment.mixup,
            "augment.split_batch": self.augment.split_batch,
        }
        if self.network.unknown_score and not self.network.backbone:
            raise ValueError("network.unknown_score needs a network.backbone")
        for name, is_used in conflicts.items() if self.network.backbone else ():
            if is_used:
                raise ValueError(
                    f"network.backbone cannot be used with {name}. Try --config=photos"
                )
        return self

    @property
    def has_builtin_teacher(self) -> bool:
        # A starting point may know far more than a teacher that has seen this data alone.
        return bool(self.teacher.layers) and not (self.teacher.path or self.init_from)

    def disable_augmentations(self, names: Iterable[str]) -> Self:
        """Return a config in which `names` are off, and no augmentation is optional."""
        changes = {name: getattr(AugmentSettings(), name) for name in (*names, "optional")}
        return self.model_copy(update={"augment": self.augment.model_copy(update=changes)})
