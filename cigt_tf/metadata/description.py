"""A model's inputs, outputs and data. Every saved or exported copy of the model contains this."""

import dataclasses
import json
from typing import Any, Literal, Self

Resize = Literal["stretch", "crop", "pad"]
# The factor and the offset from 0..255 to each range that a third party's model may take.
PIXEL_SCALES = {"0..255": (1.0, 0.0), "0..1": (1 / 255, 0.0), "-1..1": (2 / 255, -1.0)}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How an image of any size and depth becomes the model's input.

    Attributes:
        background: The gray level that replaces transparent pixels.
        levels: The values that map to 0 and 255 in an image of more than 8 bits. None if the
            training data had no such image.
    """

    height: int
    width: int
    channels: int
    resize: Resize = "stretch"
    background: int = 255
    levels: tuple[float, float] | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.height, self.width, self.channels)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """Identifies the training data as a whole, and no single image of it."""

    dataset: str | None = None  # a public name, never a path
    test_share: float = 0.2
    split_seed: int = 0
    data_digest: str = ""  # of all splits together
    test_digest: str = ""


@dataclasses.dataclass(frozen=True)
class Pretraining:
    """The credit for the weights that a model started from."""

    source: str
    license: str
    sha256: str


@dataclasses.dataclass(frozen=True)
class Description:
    """The model normalizes pixels itself. `pixel_mean` is for all channels, or one for each."""

    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    pixel_mean: float | tuple[float, ...]
    pixel_std: float
    provenance: Provenance = Provenance()
    pretraining: Pretraining | None = None

    # Importing pydantic for these two would add half to the start-up time of `cigt predict`.
    def to_json(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(dataclasses.asdict(self))))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        levels, mean = values["preprocessing"]["levels"], values["pixel_mean"]
        return cls(
            tuple(values["class_names"]),
            Preprocessing(**{**values["preprocessing"], "levels": levels and tuple(levels)}),
            tuple(mean) if isinstance(mean, list | tuple) else float(mean),
            float(values["pixel_std"]),
            Provenance(**values["provenance"]),
            values["pretraining"] and Pretraining(**values["pretraining"]),
        )
