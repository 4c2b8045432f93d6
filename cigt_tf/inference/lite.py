"""Running TFLite files with LiteRT."""

from pathlib import Path
from typing import Any, override

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from cigt_tf.errors import CigtError, translate_read_errors
from cigt_tf.files import read_json
from cigt_tf.metadata.card import MANIFEST_NAME, Card, read_card
from cigt_tf.metrics.predictions import Prediction
from cigt_tf.startup import suppress_native_logs


def open_interpreter(path: Path) -> Interpreter:
    with translate_read_errors(path, "a TFLite model"), suppress_native_logs():
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1)
        interpreter.allocate_tensors()
    return interpreter


class _Graph:
    """One file, with one input and named outputs."""

    def __init__(self, path: Path) -> None:
        self._interpreter = open_interpreter(path)
        with translate_read_errors(path, "a model from cigt-tf"):
            signature = self._interpreter.get_signature_runner("serving_default")
            (input_details,) = signature.get_input_details().values()
            self.outputs = signature.get_output_details()
        self._input_index = input_details["index"]
        self._output_indices = {name: details["index"] for name, details in self.outputs.items()}

    def __call__(self, tensor: np.ndarray) -> dict[str, np.ndarray]:
        self._interpreter.set_tensor(self._input_index, tensor)
        self._interpreter.invoke()
        return {name: self._interpreter.get_tensor(i) for name, i in self._output_indices.items()}


class LiteModel:
    card: Card
    files: list[Path]

    def run_image(self, image: np.ndarray) -> dict[str, Any]:
        """Return the outputs for a batch of one."""
        raise NotImplementedError

    def __call__(self, images: np.ndarray) -> Prediction:
        return Prediction.concatenate(
            map(Prediction.from_outputs, map(self.run_image, images[:, None]))
        )


class SingleFileModel(LiteModel):
    """The branch and flat layouts."""

    def __init__(self, path: Path) -> None:
        card = read_card(path)
        if card is None:
            open_interpreter(path)  # a truncated file has lost its card too
            raise CigtError(
                f"{path} was not exported by cigt-tf. Only `benchmark` and `compare` take it."
            )
        if card.layout == "staged":
            raise CigtError(f"{path} is one stage of a model. Give its directory, {path.parent}.")
        self.card, self.files, self._graph = card, [path], _Graph(path)

    @override
    def run_image(self, image: np.ndarray) -> dict[str, Any]:
        return self._graph(image)


class StagedModel(LiteModel):
    """A file for each unit. The host follows the routes and, in a cascade, the thresholds."""

    def __init__(self, directory: Path) -> None:
        with translate_read_errors(directory / MANIFEST_NAME, "a manifest"):
            manifest = read_json(directory / MANIFEST_NAME)
            self.card = Card.from_json(manifest, directory)
            tiers = manifest["tiers"] if self.card.tier_count > 1 else [manifest["blocks"]]
            self.files = [directory / name for tier in tiers for block in tier for name in block]
        self._tiers = [[[_Graph(directory / name) for name in b] for b in tier] for tier in tiers]

    @override
    def run_image(self, image: np.ndarray) -> dict[str, Any]:
        point, routes = self.card.cascade, list[int]()
        if not point or len(point.tiers) == 1:
            probabilities = _run_blocks(self._tiers[0], image, routes)
            return {"probabilities": probabilities, "routes": np.array([routes], np.int32)}
        logits = np.float32(0)
        for tier, (previous_weight, own_weight) in enumerate(point.weights):
            logits = previous_weight * logits + own_weight * _run_blocks(
                self._tiers[tier], image, routes
            )
            exponentials = np.exp(logits - logits.max())
            probabilities = exponentials / exponentials.sum()
            if tier == len(point.thresholds) or probabilities.max() >= point.thresholds[tier]:
                break
        routes += [-1] * (len(self.card.unit_counts) - len(routes))
        return {
            "probabilities": probabilities,
            "routes": np.array([routes], np.int32),
            "tier": np.array([tier], np.int32),
        }


def _run_blocks(blocks: list[list[_Graph]], image: np.ndarray, routes: list[int]) -> np.ndarray:
    """Return the last block's one output in float32, and append each route to `routes`."""
    outputs = {"features": image}
    for units in blocks:
        if len(units) > 1:
            routes.append(outputs["route"][0])
        unit = units[routes[-1] if len(units) > 1 else 0]
        outputs = unit(outputs["features"])
    ((name, scores),) = outputs.items()
    scale, zero_point = unit.outputs[name]["quantization"]
    return (scores.astype(np.float32) - zero_point) * scale if scale else scores
