"""Finding and verifying a backbone's weight file. This does not load TensorFlow."""

import hashlib
import logging
from pathlib import Path

from cigt_tf.config.network import BackboneSpec
from cigt_tf.errors import CigtError, translate_read_errors

_FILE_NAME = "model.safetensors"


def locate_weights(spec: BackboneSpec) -> Path:
    """Return the file in `spec.directory`, or else in the Hugging Face cache, after a download."""
    path = Path(spec.directory, _FILE_NAME) if spec.directory else _download_weights(spec)
    if path.parent.is_file():
        raise CigtError(
            f"network.backbone.directory should be a directory. Received the file {path.parent}."
        )
    with translate_read_errors(path, "weights"), path.open("rb") as stream:
        actual = hashlib.file_digest(stream, "sha256").hexdigest()
    if actual != spec.table.sha256:
        raise CigtError(
            f"{path} does not have the weights of {spec.name}. Replace or delete it.\n"
            f"Expected SHA-256: {spec.table.sha256}. Received: {actual}."
        )
    return path


def _download_weights(spec: BackboneSpec) -> Path:
    import huggingface_hub  # slow to import

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it logs every retry
    try:
        return Path(
            huggingface_hub.hf_hub_download(spec.name, _FILE_NAME, revision=spec.table.revision)
        )
    except Exception as error:  # the client has its own types, and passes on its HTTP library's
        raise CigtError(
            f"The weights of {spec.name} are not cached, and the download from huggingface.co "
            f"failed ({type(error).__name__}).\nGive the directory of its {_FILE_NAME} with "
            "--set=network.backbone.directory=DIR, or train from scratch with --config=photos."
        ) from error
