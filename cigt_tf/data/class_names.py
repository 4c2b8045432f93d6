"""Class names: how they are cleaned, ordered and matched."""

import collections
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from cigt_tf.errors import CigtError, suggest_choices

_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling in Persian and in emoji
_MISSING_VALUE = re.compile(r"|n/?a|nan|null|<na>|#[a-z/0_]+[!?]|#n/a|err:\d+|##+", re.IGNORECASE)


class Classes(NamedTuple):
    names: tuple[str, ...]
    indices: dict[str, int]  # for every spelling in the data
    notes: list[str]  # one for each class that has several spellings


def clean_name(name: str) -> str:
    """Remove invisible characters and extra whitespace, and compose accents, which macOS splits."""
    visible = "".join(
        c
        for c in name
        if c in _JOINERS or c.isspace() or unicodedata.category(c) not in ("Cc", "Cf")
    )
    return " ".join(unicodedata.normalize("NFC", visible).split())


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort alphabetically, but with 2 before 10."""

    def get_sort_key(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name

    return sorted(names, key=get_sort_key)


def normalize_name(name: str) -> str:
    """Return what the spellings of one class have in common, apart from letter case."""
    text = re.sub(f"[{_JOINERS}]", "", unicodedata.normalize("NFKC", name))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", clean_name(text))


def fold_name(name: str) -> str:
    """Also ignore letter case, except in a single letter, where it may be the class."""
    normalized = normalize_name(name)
    return normalized if len(normalized) == 1 else normalized.casefold()


def find_case_conflicts(names: Iterable[str]) -> set[str]:
    """Return each folded name that several of `names` have, and only letter case separates."""
    counts = collections.Counter(map(fold_name, set(map(normalize_name, names))))
    return {folded for folded, count in counts.items() if count > 1}


def index_classes(labels: Iterable[str], case_sensitive: Collection[str] = ()) -> Classes:
    """Assign class indices. A class is named by its most frequent spelling.

    Args:
        labels: One for each image.
        case_sensitive: The folded names whose letter case separates classes.
    """
    spellings = collections.defaultdict(list)
    for label, _ in collections.Counter(labels).most_common():
        folded = fold_name(label)
        spellings[normalize_name(label) if folded in case_sensitive else folded].append(label)
    by_name = {clean_name(variants[0]): variants for variants in spellings.values()}
    names = tuple(sort_naturally(by_name))
    notes = [
        f"{' and '.join(map(repr, variants))} are read as one class, '{name}'."
        for name, variants in by_name.items()
        if len({unicodedata.normalize("NFC", variant) for variant in variants}) > 1
    ]
    notes += [
        f"Letter case separates the classes named '{name}'." for name in sorted(case_sensitive)
    ]
    indices = {label: index for index, name in enumerate(names) for label in by_name[name]}
    return Classes(names, indices, notes)


def find_class_indices(names: Sequence[str], known_names: Sequence[str]) -> list[int | None]:
    """Return the index in `known_names` of each of `names`, or None if no single one matches."""
    conflicts = find_case_conflicts(known_names)
    exact = {normalize_name(name): index for index, name in enumerate(known_names)}
    folded = {fold_name(name): i for name, i in exact.items() if fold_name(name) not in conflicts}
    return [exact.get(normalize_name(name), folded.get(fold_name(name))) for name in names]


def match_classes(names: Sequence[str], known_names: Sequence[str], owner: str) -> list[int]:
    """Like `find_class_indices`, but a name that `owner` does not have is an error."""
    indices = find_class_indices(names, known_names)
    if None in indices:
        name = names[indices.index(None)]
        raise CigtError(f"{owner} has no class '{name}'. {suggest_choices(name, known_names)}")
    return [index for index in indices if index is not None]


def find_missing_labels(labels: Iterable[str]) -> set[str]:
    """Return those that are empty, a spreadsheet's error, or a placeholder such as "?"."""
    names = {label: clean_name(label) for label in set(labels)}
    placeholders = {"?", "-", "--"}
    if any(len(name) == 1 for name in set(names.values()) - placeholders):
        placeholders = set()  # the classes may be characters
    return {
        label
        for label, name in names.items()
        if name in placeholders or _MISSING_VALUE.fullmatch(name)
    }


def find_unlabeled_markers(labels: Iterable[str], origin: object) -> set[str]:
    """Return those that mark an image as unlabeled: that word, and -1 unless it is a class."""
    names = {label: fold_name(label) for label in set(labels)}
    values, markers = set(names.values()), {"unlabeled", "unlabelled"}
    if values == {"-1", "0", "1"}:
        raise CigtError(
            f"{origin} has the labels -1, 0 and 1, so -1 could be a class or mean 'unlabeled'. "
            "Give that class another name, or remove its images."
        )
    if {name for name in values if re.fullmatch(r"-\d+", name)} == {"-1"} and values != {"-1", "1"}:
        markers.add("-1")
    return {label for label, name in names.items() if name in markers}
