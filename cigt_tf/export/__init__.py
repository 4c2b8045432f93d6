"""Exporting a run or a Keras model as a SavedModel and as TFLite files."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cigt_tf.config.budget import Budget, Quantity
from cigt_tf.console import logger
from cigt_tf.errors import CigtError, check_onnx_extra, check_paths, check_types, suggest_choices
from cigt_tf.export.result import Export, ExportedFile
from cigt_tf.files import PathLike, check_encoding
from cigt_tf.runs import Run
from cigt_tf.startup import load_tensorflow

if TYPE_CHECKING:
    import keras

__all__ = ["Export", "ExportedFile", "export_model", "export_run"]

QUANTIZATIONS = ("float16", "dynamic", "int8")
LAYOUTS = ("branch", "staged", "flat")
FORMATS = ("tflite", "onnx")


def export_run(
    run_dir: PathLike | None = None,
    output_dir: PathLike | None = None,
    quantize: Iterable[str] | str = (),
    layout: str = "branch",
    latency: Quantity = None,
    macs: Quantity = None,
    format: str = "tflite",
) -> Export:
    """Write, verify and publish the exports of a run.

    Args:
        run_dir: The run. By default, the newest finished one in runs/.
        output_dir: By default, export/ in the run directory.
        quantize: Any of "float16", "dynamic" and "int8", to write beside float32.
        layout: "branch", "staged" or "flat", for the TFLite files.
        latency: A limit on the mean latency on this machine, as in "40us", or in microseconds. It
            is for the int8 file if there is one, and otherwise for float32.
        macs: A limit on the mean MACs, as in "4M". With a limit, a cascade is exported at its most
            accurate point that meets it.
        format: "onnx" also writes model.onnx, in float32.

    Returns:
        The output directory, and each file's size, latency and accuracy.

    Raises:
        CigtError: An argument is invalid, the run cannot meet a limit, or a file disagrees with
            the trained model.
    """
    check_paths(run_dir=run_dir, output_dir=output_dir)
    quantizations, budget = _parse_formats(quantize, layout), Budget.parse(latency, macs)
    if format not in FORMATS:
        raise CigtError(
            f"--format: '{format}' is not known. {suggest_choices(str(format), FORMATS)}"
        )
    if has_onnx := format == "onnx":
        check_onnx_extra("tf2onnx", "onnxruntime")
    run = Run.open(Path(run_dir).expanduser()) if run_dir else Run.open_newest()
    logger.info(f"Exporting {run.path}{'' if run_dir else ', the newest finished run'}.")
    if run.read_initial_config().variant == "random":
        raise CigtError(f"{run.path} routes at random. It is a control, and cannot be exported.")
    directory = Path(output_dir).expanduser() if output_dir else run.path / "export"
    check_encoding(directory)

    load_tensorflow()
    from cigt_tf.export.job import export_cascade
    from cigt_tf.runs.networks import load_cascade

    cascade, samples = load_cascade(run), run.read_samples()
    export = export_cascade(
        cascade, samples, directory, layout, quantizations, run, budget, has_onnx
    )
    if run.finished and not output_dir:
        from cigt_tf.report import write_report  # matplotlib is slow to import

        run.write_export_summary([file.summarize(directory) for file in export.files])
        write_report(run)
    return export


def export_model(
    model: keras.Model,
    images: np.ndarray,
    output_dir: PathLike,
    class_names: Sequence[str] | None = None,
    quantize: Iterable[str] | str = (),
    layout: str = "branch",
) -> Export:
    """Write, verify and publish the exports of your own Keras model.

    Args:
        model: A functional model that takes raw pixels of 0 to 255, [N, height, width, 1 or 3].
            It returns logits or probabilities, alone or in a dict under one of those two keys.
        images: Training images in uint8. Up to 512 of them calibrate and verify the files.
        output_dir: Where to write.
        class_names: In the order of the outputs. By default, their indices.
        quantize: Any of "float16", "dynamic" and "int8", to write beside float32.
        layout: "branch" or "flat", for the TFLite files.

    Returns:
        The output directory, and each file's size, latency and agreement with `model`.

    Raises:
        CigtError: An argument is invalid, or a file disagrees with `model`.
    """
    check_types(str | os.PathLike, output_dir=output_dir)
    check_encoding(output_dir)
    quantizations = _parse_formats(quantize, layout)
    if layout == "staged":
        raise CigtError("The staged layout needs the network of a run. Use branch or flat.")

    load_tensorflow()
    from cigt_tf.export.custom import wrap_model
    from cigt_tf.export.job import export_cascade
    from cigt_tf.model import Cascade

    network, samples = wrap_model(model, images, class_names)
    directory = Path(output_dir).expanduser()
    return export_cascade(Cascade.from_network(network), samples, directory, layout, quantizations)


def _parse_formats(quantize: Iterable[str] | str, layout: str) -> list[str]:
    """Validate both arguments, and return the requested ones of `QUANTIZATIONS`."""
    check_types(Iterable, quantize=quantize)
    check_types(str, layout=layout)
    names = quantize.split(",") if isinstance(quantize, str) else map(str, quantize)
    requested = {name.strip().lower() for name in names} - {"", "float32"}
    for name in sorted(requested - {*QUANTIZATIONS}):
        raise CigtError(
            f"--quantize: '{name}' is not known. {suggest_choices(name, QUANTIZATIONS)}"
        )
    if layout not in LAYOUTS:
        raise CigtError(f"--layout: '{layout}' is not known. {suggest_choices(layout, LAYOUTS)}")
    return [name for name in QUANTIZATIONS if name in requested]
