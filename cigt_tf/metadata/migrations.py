"""Upgrading stored JSON documents to the current format version."""

import copy
from typing import Any

from cigt_tf.errors import CigtError

FORMAT_VERSION = 2


def migrate_document(stored: dict[str, Any], origin: object) -> dict[str, Any]:
    """Upgrade a `run.json`, a card, a manifest or a network's Keras config.

    Args:
        stored: The document, which is not modified.
        origin: What to call it in an error message.

    Returns:
        The document with every current field. Its `format_version` stays that of `stored`.
    """
    document = {"format_version": 1, **copy.deepcopy(stored)}  # absent from version 1 networks
    version = document["format_version"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise CigtError(
            f"{origin} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade cigt-tf."
        )
    if version < 2:
        # Its settings need no change: they are explicit, and each new one is off by default.
        description = document["description"]
        description["preprocessing"] |= {"background": 255, "levels": None}
        description["provenance"] |= {"data_digest": ""}
        description["pretraining"] = None
        del description["provenance"]["sketch"]
        document |= {"disabled_augmentations": [], "weights_digest": "", "cascade": None}
        document |= {"precision_thresholds": [], "unknown_threshold": None}
    return document
