"""Labeled image files that have been found, but not yet decoded."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from cigt_tf.data.dataset import Exclusion


class Entry(NamedTuple):
    path: Path
    label: str
    split: str


@dataclasses.dataclass
class Listing:
    """The other attributes are those of `Source`.

    Attributes:
        case_sensitive: The folded class names whose letter case separates classes.
    """

    origin: str
    entries: list[Entry] = dataclasses.field(default_factory=list)
    exclusions: list[Exclusion] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    case_sensitive: set[str] = dataclasses.field(default_factory=set)
    is_official: bool = False

    def exclude(self, item: object, reason: str) -> None:
        self.exclusions.append(Exclusion(str(item), reason))
