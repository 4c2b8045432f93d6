"""Finding the file that a table cell refers to."""

import collections
import functools
import itertools
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from cigt_tf.data.images.reading import has_image_suffix
from cigt_tf.data.sources.split_names import get_split
from cigt_tf.files import walk_files

# Label Studio's URLs. It prefixes the name of an uploaded file with eight hexadecimal digits.
_LABEL_STUDIO_PREFIX = re.compile(r".*/data/(upload/\d+/([0-9a-f]{8}-)?|local-files/\?d=)")


class FileLocator:
    """Resolves paths, file names and bare IDs to the files below `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def resolve_path(self, cell: str) -> Path:
        """Interpret `cell` as a path, with either type of slash."""
        return self.directory / cell.replace("\\", "/")

    def find_exact(self, cell: str) -> list[Path]:
        path = self.resolve_path(cell)
        return [path] if os.path.isfile(path) else []

    def find_files(self, cell: str, hints: Sequence[str] = ()) -> list[Path]:
        """Return the best matches, allowing for another directory, letter case or extension.

        Args:
            cell: A path, a file name or a stem.
            hints: Directory names to prefer among several matches, in order of priority.
        """
        if exact := self.find_exact(cell):
            return exact
        text, is_url = _LABEL_STUDIO_PREFIX.subn("", cell.replace("\\", "/"))
        path = PurePosixPath(_normalize(urllib.parse.unquote(text) if is_url else text))
        names = [path.name, _normalize(cell.rpartition("/")[2])]
        names += [path.stem] if path.suffix[1:2].isalpha() else []
        # If the directory exists, a/1.jpg must not match b/1.jpg.
        parent = path.parent.name if (path.parent.name, "") in self._index else ""
        matches = next(
            (self._index[key] for name in names if (key := (parent, name)) in self._index), []
        )
        # A search for the path column has no hints, and needs only to know that there is a match.
        for hint in map(_normalize, [*reversed(path.parent.parts), *hints] if hints else ()):
            preferred = [match for match in matches if hint in self._get_directory_names(match)]
            matches = preferred or matches
        return matches

    def is_shadowed_by_test(self, cell: str, matches: list[Path]) -> bool:
        """Return whether `cell` matched a test image only because the training one is missing."""
        directories = [name for path in matches for name in self._get_directory_names(path)]
        is_test = any(
            get_split(name) == "test" and name not in _normalize(cell) for name in directories
        )
        return is_test and self._has_repeated_names

    @functools.cached_property
    def _has_repeated_names(self) -> bool:
        return any(len(paths) > 1 for paths in self._index.values())

    def _get_directory_names(self, path: Path) -> list[str]:
        return [_normalize(name) for name in path.parts[len(self.directory.parts) : -1]]

    @functools.cached_property
    def _index(self) -> dict[tuple[str, str], list[Path]]:
        """By the parent's name or "", and by the file's name or stem. (parent, "") is empty."""
        index = collections.defaultdict[tuple[str, str], list[Path]](list)
        for path in filter(has_image_suffix, walk_files(self.directory)):
            parent = _normalize(path.parent.name)
            index.setdefault((parent, ""), [])
            for key in itertools.product((parent, ""), map(_normalize, (path.name, path.stem))):
                index[key].append(path)
        return dict(index)


def _normalize(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
