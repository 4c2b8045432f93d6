"""The summary of a data set that `cigt inspect` and training print."""

import collections
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cigt_tf.console import format_table
from cigt_tf.data.dataset import SPLITS, Dataset, Exclusion, Split
from cigt_tf.data.splits import format_names

_MAX_TABLE_ROWS = 30
_MAX_EXAMPLES = 5


def summarize_dataset(data: Dataset) -> dict[str, Any]:
    """Return the JSON object of `cigt inspect --json`."""
    source, class_count = data.source, len(data.class_names)
    counts = {name: np.zeros(class_count, int) for name in SPLITS}
    counts |= {n: np.bincount(s.labels, minlength=class_count) for n, s in source.splits.items()}
    return {
        "origin": source.origin,
        "input_shape": list(data.preprocessing.shape),
        "classes": {
            class_name: {name: int(counts[name][index]) for name in SPLITS}
            for index, class_name in enumerate(data.class_names)
        },
        "exclusions": [exclusion._asdict() for exclusion in source.exclusions],
        "near_duplicates": _list_near_duplicates(source.splits),
        "test_images_with_near_duplicates": int(data.test.leaked.sum()),
        "notes": [*source.notes, *_describe_pixel_range(data), *_find_label_errors(data)],
    }


def format_summary(summary: dict[str, Any]) -> str:
    classes, groups = summary["classes"], summary["near_duplicates"]
    totals = {name: sum(counts[name] for counts in classes.values()) for name in SPLITS}
    sizes = ", ".join(f"{total:,} {name}" for name, total in totals.items() if total)
    shape = "x".join(map(str, summary["input_shape"]))
    lines = [f"Data: {summary['origin']}: {sizes} images of {shape}, in {len(classes):,} classes."]
    rows = [[name, *(f"{n:,}" for n in counts.values())] for name, counts in classes.items()]
    table = format_table(["Class", *map(str.capitalize, SPLITS)], rows).splitlines()
    lines += _abbreviate(table, 1 + _MAX_TABLE_ROWS)
    lines += format_exclusions(Exclusion(**fields) for fields in summary["exclusions"])
    if groups:
        lines.append(
            f"Near duplicates: {sum(map(len, groups)):,} images in {len(groups):,} groups."
        )
        examples = [", ".join(group[:2] + ["..."] * (len(group) > 2)) for group in groups]
        lines += _abbreviate(examples, _MAX_EXAMPLES)
    if count := summary["test_images_with_near_duplicates"]:
        lines.append(f"{count:,} test image(s) have a near duplicate in training.")
    return "\n".join([*lines, *(f"Note: {note}" for note in summary["notes"])])


def format_exclusions(exclusions: Iterable[Exclusion]) -> list[str]:
    items_by_reason = collections.defaultdict(list)
    for item, reason in exclusions:
        items_by_reason[reason].append(item)
    return [
        line
        for reason, items in items_by_reason.items()
        for line in (f"Excluded ({len(items):,}): {reason}", *_abbreviate(items, _MAX_EXAMPLES))
    ]


def _abbreviate(lines: Sequence[str], max_count: int) -> list[str]:
    if len(lines) > max_count:
        remainder = f"and {len(lines) - max_count:,} more, which `cigt inspect --json` lists"
        lines = [*lines[:max_count], remainder]
    return [textwrap.indent(line, "  ") for line in lines]


def _list_near_duplicates(splits: dict[str, Split]) -> list[list[str]]:
    groups, sizes = np.unique_counts(np.concatenate([split.groups for split in splits.values()]))
    members = collections.defaultdict(list)
    for name, split in splits.items():
        duplicates = split.select(np.isin(split.groups, groups[sizes > 1]))
        for group, item in zip(duplicates.groups, format_names(name, duplicates), strict=True):
            members[group].append(item)
    return sorted(members.values(), key=len, reverse=True)


def _describe_pixel_range(data: Dataset) -> list[str]:
    notes, background, levels = [], data.preprocessing.background, data.preprocessing.levels
    if background != 255:
        notes.append(f"Transparent pixels get the gray level {background}, for contrast.")
    if levels:
        notes.append(f"Images of more than 8 bits are scaled from {levels[0]:g} to {levels[1]:g}.")
    return notes


def _find_label_errors(data: Dataset) -> list[str]:
    """A mistyped label makes a tiny class, and a misplaced copy gives an image two labels."""
    counts = np.bincount(data.train.labels)
    notes = [
        f"The class '{data.class_names[index]}' has only {counts[index]} training image(s). "
        "Is its name mistyped?"
        for index in np.flatnonzero((counts <= 2) & (counts < np.median(counts) / 3))
    ]
    pairs = np.unique(np.c_[data.train.digests, data.train.labels.astype(np.uint64)], axis=0)
    if conflict_count := int(np.sum(pairs[1:, 0] == pairs[:-1, 0])):
        notes.append(f"{conflict_count} training image(s) have more than one label.")
    return notes
