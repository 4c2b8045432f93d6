"""Recognizing the name of a split, in a directory name, a table cell or an array key."""

import functools
import re
from typing import NamedTuple

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}
_GENERIC_WORDS = "sets?|data(?:set)?|images?|imgs?|split|seg|public|private|final"


class SplitName(NamedTuple):
    split: str | None
    other_words: tuple[str, ...]


@functools.lru_cache
def parse_split_name(name: str) -> SplitName:
    """Parse names such as trainset, PublicTest, seg_test, train2017 or cifar_train."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(f"({_GENERIC_WORDS})(?![a-z])", " ", spaced))
    splits = [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]
    others = tuple(word for word in words if word not in _SPLIT_WORDS)
    return SplitName(splits[0] if splits else None, others)


def get_split(name: str) -> str | None:
    """Return the split that `name` denotes, if it says nothing else: not for "test tube"."""
    split, other_words = parse_split_name(name)
    return None if other_words else split
