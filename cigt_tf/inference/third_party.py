"""Running a third party's TFLite classifier, whose labels and pixel range the user gives."""

from pathlib import Path

import numpy as np
import scipy  # it imports a subpackage on first use

from cigt_tf.data.class_names import clean_name
from cigt_tf.errors import CigtError, suggest_choices, translate_read_errors
from cigt_tf.inference.lite import open_interpreter
from cigt_tf.metadata.card import read_card
from cigt_tf.metadata.description import PIXEL_SCALES, Preprocessing
from cigt_tf.metrics.predictions import Prediction


def is_third_party(path: Path) -> bool:
    return path.suffix == ".tflite" and path.is_file() and read_card(path) is None


class ThirdPartyModel:
    """Outputs that are not probabilities are taken as logits.

    Args:
        path: A file with one image input, and one output of class scores.
        labels: A text file with a class name on each line, in the order of the outputs.
        pixels: The range that the file takes before any quantization: a key of `PIXEL_SCALES`.
    """

    def __init__(self, path: Path, labels: Path | None, pixels: str | None) -> None:
        self._interpreter = open_interpreter(path)
        if labels is None or pixels is None:
            raise CigtError(f"{path} was not exported by cigt-tf. Give its --labels and --pixels.")
        if pixels not in PIXEL_SCALES:
            hint = suggest_choices("", PIXEL_SCALES)
            raise CigtError(f"--pixels: '{pixels}' is not known. {hint}")
        with translate_read_errors(labels, "a list of class names"):
            lines = labels.read_text(encoding="utf-8-sig").splitlines()
        self.class_names = tuple(clean_name(line) for line in lines if line.strip())
        inputs, outputs = (
            self._interpreter.get_input_details(),
            self._interpreter.get_output_details(),
        )
        shapes = [details["shape"].tolist() for details in (*inputs, *outputs)]
        match shapes:
            case [[1, height, width, 1 | 3 as channels], [1, count]] if count == len(
                self.class_names
            ):
                self.preprocessing = Preprocessing(height, width, channels)
            case _:
                raise CigtError(
                    f"{path} should take [1, height, width, 1 or 3] and, for {labels}, return "
                    f"[1, {len(self.class_names)}]. Received: {shapes}."
                )
        self._input, self._output = inputs[0], outputs[0]
        self._scale, self._offset = PIXEL_SCALES[pixels]

    def __call__(self, images: np.ndarray) -> Prediction:
        values, dtype = images * self._scale + self._offset, self._input["dtype"]
        if np.issubdtype(dtype, np.integer):
            step, zero_point = self._input["quantization"]
            limits = np.iinfo(dtype)
            values = np.rint(values / (step or 1) + zero_point).clip(limits.min, limits.max)
        scores = []
        for image in values.astype(dtype):
            self._interpreter.set_tensor(self._input["index"], image[None])
            self._interpreter.invoke()
            scores.append(self._interpreter.get_tensor(self._output["index"]))
        step, zero_point = self._output["quantization"]
        values = (np.concatenate(scores, dtype=float) - zero_point) * (step or 1)
        is_softmax = values.min() >= 0 and values.max() <= 1
        probabilities = values if is_softmax else scipy.special.softmax(values, 1)
        return Prediction.from_outputs({"probabilities": probabilities})
