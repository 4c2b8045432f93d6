"""Pretrained networks as data: each file in backbones/ has a table of layers and weight names."""

import functools
from pathlib import Path
from typing import Any

import pydantic
import yaml

DEFAULT_BACKBONE = "timm/mobilenetv4_conv_small.e2400_r224_in1k"


class BackboneTable(pydantic.BaseModel):
    """A network whose weights are in a safetensors file, in PyTorch's layout.

    Attributes:
        name: Its repository on huggingface.co.
        revision: The commit of that repository.
        sha256: Of its model.safetensors.
        weight_names: Templates for a kernel's and a norm's name, by the layer's type or, inside
            a composite layer, by the sublayer's name.
        stages: Layer specs. Each has `weights`: the value for its templates, or the two names.
    """

    name: str
    license: str
    revision: str
    sha256: str
    pixel_mean: tuple[float, float, float]
    pixel_std: tuple[float, float, float]
    weight_names: dict[str, tuple[str, str]]
    stages: list[list[dict[str, Any]]]

    def list_layers(self, stages: slice) -> list[dict[str, Any]]:
        """Return the layer specs of `stages`, without their `weights`."""
        rows = (row for stage in self.stages[stages] for row in stage)
        return [{key: value for key, value in row.items() if key != "weights"} for row in rows]


@functools.cache
def load_backbone_tables() -> dict[str, BackboneTable]:
    paths = Path(__file__).with_name("backbones").glob("*.yaml")
    tables = (BackboneTable.model_validate(yaml.safe_load(path.read_bytes())) for path in paths)
    return {table.name: table for table in tables}
