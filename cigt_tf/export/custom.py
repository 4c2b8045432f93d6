"""Preparing a user's own Keras model for export."""

from collections.abc import Sequence

import keras
import numpy as np

from cigt_tf.data.dataset import Split
from cigt_tf.errors import CigtError, translate_read_errors
from cigt_tf.layers.base import Shape
from cigt_tf.metadata.description import Description, Preprocessing
from cigt_tf.model.functional import FunctionalNetwork, get_graph

_MAX_SAMPLES = 512


def wrap_model(
    model: keras.Model, images: np.ndarray, class_names: Sequence[str] | None
) -> tuple[FunctionalNetwork, Split]:
    """Return the network and its sample images. The arguments are those of `export_model`."""
    graph = get_graph(model)
    shapes = [tuple(tensor.shape[1:]) for tensor in graph.inputs] if graph else []
    if not graph or len(shapes) != 1 or shapes[0][2:] not in ((1,), (3,)) or None in shapes[0]:
        raise CigtError(
            "`model` should be a functional Keras model with one input of shape "
            f"(height, width, 1 or 3). Received: {type(model).__name__} with the inputs {shapes}."
        )
    samples = _select_samples(images, shapes[0])
    keys = [
        key
        for key in ("probabilities", "logits")
        if isinstance(graph.output, dict) and key in graph.output
    ]
    output_key = keys[0] if keys else None
    shape: Shape = getattr(graph.output[output_key] if output_key else graph.output, "shape", ())
    if len(shape) != 2 or shape[1] < 2:
        raise CigtError(
            "`model` should output class scores [N, 2 or more], alone or in a dict under the key "
            f"'logits' or 'probabilities'. Received: {graph.output}"
        )
    with translate_read_errors("`class_names`", "a list"):
        names = tuple(map(str, range(shape[1]) if class_names is None else class_names))
    if (
        isinstance(class_names, str)
        or not len(set(names)) == len(names) == shape[1]
        or "\n" in "".join(names)
    ):
        raise CigtError(
            f"`class_names` should be {shape[1]} different names of one line each. "
            f"Received: {class_names!r:.100}"
        )
    network = FunctionalNetwork(
        model, Description(names, Preprocessing(*shapes[0]), 0.0, 1.0), output_key
    )
    scores = np.asarray(network.infer(samples.read_images(slice(8))).probabilities)
    network.outputs_logits = scores.min() < 0 or not np.allclose(scores.sum(1), 1, atol=1e-2)
    if network.outputs_logits and output_key == "probabilities":
        raise CigtError(f"`model`'s 'probabilities' should sum to 1. Received: {scores[0]!s:.60}")
    return network, samples


def _select_samples(images: np.ndarray, shape: tuple[int, ...]) -> Split:
    with translate_read_errors("`images`", "an array"):
        pixels = np.asarray(images)
    pixels = pixels[..., None] if pixels.ndim == 3 else pixels
    if pixels.dtype != np.uint8 or pixels.shape[1:] != shape or not len(pixels):
        raise CigtError(
            f"`images` should be uint8 of shape (N, {', '.join(map(str, shape))}). "
            f"Received: {pixels.dtype} of shape {pixels.shape}."
        )
    indices = np.random.default_rng(0).permutation(len(pixels))[:_MAX_SAMPLES]
    return Split.from_arrays(pixels[indices], np.zeros(len(indices)))
