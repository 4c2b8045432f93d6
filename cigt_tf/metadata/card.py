"""The card: the metadata inside an exported file, which makes the file self-contained."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any, Self

from cigt_tf.errors import translate_read_errors
from cigt_tf.metadata.description import Description
from cigt_tf.metadata.migrations import FORMAT_VERSION, migrate_document
from cigt_tf.metadata.operating_point import (
    OperatingPoint,
    PrecisionThreshold,
    parse_precision_thresholds,
)

CARD_NAME = "cigt.json"
MANIFEST_NAME = "manifest.json"  # the card of the staged layout, with its list of files
SAVED_MODEL_CARD = Path("assets.extra", CARD_NAME)
UNKNOWN_THRESHOLD = 1.0


@dataclasses.dataclass(frozen=True)
class Card:
    description: Description
    unit_counts: list[int]  # for each router
    macs_per_image: int
    layout: str
    quantization: str
    versions: dict[str, str]
    weights_digest: str  # the same in all exports of one trained model
    cascade: OperatingPoint | None
    precision_thresholds: tuple[PrecisionThreshold, ...]
    unknown_threshold: float | None  # None if the file has no "unknown_score"

    @property
    def tier_count(self) -> int:
        return len(self.cascade.tiers) if self.cascade else 1

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    def to_text(self) -> str:
        return json.dumps(self.to_json(), indent=2, ensure_ascii=False)

    def format_labels(self) -> str:
        return "".join(f"{name}\n" for name in self.description.class_names)

    @classmethod
    def from_json(cls, stored: dict[str, Any], origin: Path) -> Self:
        values = migrate_document(stored, origin)
        fields = {field.name: values[field.name] for field in dataclasses.fields(cls)}
        fields["description"] = Description.from_json(fields["description"])
        fields["cascade"] = fields["cascade"] and OperatingPoint.from_json(fields["cascade"])
        fields["precision_thresholds"] = parse_precision_thresholds(fields)
        return cls(**fields)


def read_card(path: Path) -> Card | None:
    """Read the card of a TFLite file, a staged directory or a SavedModel, if it has one."""
    with translate_read_errors(path, "a model from cigt-tf"):
        for card_path in (path / MANIFEST_NAME, path / SAVED_MODEL_CARD):
            if card_path.is_file():
                return Card.from_json(json.loads(card_path.read_bytes()), path)
        if not zipfile.is_zipfile(path):
            return None
        with zipfile.ZipFile(path) as archive:
            member = zipfile.Path(archive, CARD_NAME)
            return (
                Card.from_json(json.loads(member.read_bytes()), path) if member.exists() else None
            )
