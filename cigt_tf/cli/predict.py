"""cigt predict"""

import dataclasses
import itertools
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import cigt_tf
from cigt_tf.cli.flags import Flags, Invocation
from cigt_tf.errors import CigtError
from cigt_tf.spreadsheets import write_csv

if TYPE_CHECKING:
    from cigt_tf.inference import FilePrediction

_HEADER = ("path", "label", "probability", "routes", "tier")


def run_command(invocation: Invocation) -> None:
    flags = Flags(invocation, "MODEL PATH...")
    flags.add_boolean("json", "Print one JSON object for each image.")
    flags.add_string("csv", "FILE", "Write the predictions to a CSV file.")
    flags.add_integer("top", "List this many classes for each image. By default, 1.")
    flags.add_float(
        "min_probability", "P", 0.0, 'Below this, the label is "unknown", or null in JSON.'
    )
    flags.add_boolean(
        "reject_unknown", "The same for an image that is far from the training images."
    )
    values, (model_path, *paths) = flags.parse()
    if values.json and values.csv:
        raise CigtError("Choose one of --json and --csv.")

    errors = []

    def report_error(error: CigtError) -> None:
        errors.append(error)
        print(f"Skipped: {error}", file=sys.stderr)

    model, top = cigt_tf.load(model_path), 1 if values.top is None else values.top
    predictions = model.predict_files(
        paths, report_error, top, values.min_probability, values.reject_unknown
    )
    if values.csv:
        count = _write_csv(predictions, Path(values.csv), min(top, len(model.class_names)))
    else:
        count = _print_predictions(predictions, values.json)
    if errors:
        raise CigtError(f"{len(errors)} of {count + len(errors)} file(s) could not be read.")
    if not count:
        raise CigtError(f"There is no image in {', '.join(paths)}.")


def _list_labels(prediction: FilePrediction) -> list[tuple[str, float]]:
    """Return the prediction, and then each runner-up."""
    runners_up = [(item.label, item.probability) for item in prediction.top[1:]]
    return [
        ("unknown" if prediction.label is None else prediction.label, prediction.probability),
        *runners_up,
    ]


def _print_predictions(predictions: Iterable[FilePrediction], as_json: bool) -> int:
    count = 0
    for prediction in predictions:
        cells = (f"{label}\t{probability:.3f}" for label, probability in _list_labels(prediction))
        line = "\t".join([prediction.path, *cells])
        print(json.dumps(dataclasses.asdict(prediction)) if as_json else line, flush=True)
        count += 1
    return count


def _write_csv(predictions: Iterable[FilePrediction], path: Path, top: int) -> int:
    def build_row(prediction: FilePrediction) -> list[object]:
        first, *others = _list_labels(prediction)
        return [
            prediction.path,
            *first,
            prediction.routes,
            prediction.tier,
            *itertools.chain(*others),
        ]

    ranked = (f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "probability"))
    return write_csv(path, [*_HEADER, *ranked], map(build_row, predictions))
