"""One export: write every file to a staging directory, verify each, and only then publish."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from cigt_tf import files
from cigt_tf.config.budget import Budget
from cigt_tf.console import logger
from cigt_tf.data.dataset import Split
from cigt_tf.errors import CigtError
from cigt_tf.export import publishing
from cigt_tf.export.latency import build_latency_function
from cigt_tf.export.layouts import TfliteWriter, get_layout_path
from cigt_tf.export.onnx_file import write_onnx
from cigt_tf.export.points import choose_point
from cigt_tf.export.reference import Reference
from cigt_tf.export.result import Export, ExportedFile
from cigt_tf.export.saved_model import write_saved_model
from cigt_tf.export.verification import verify_export
from cigt_tf.inference import Predictor
from cigt_tf.inference.timing import generate_synthetic_images, read_timing_images, time_models
from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.model import Cascade
from cigt_tf.model.network import Network
from cigt_tf.runs import Run
from cigt_tf.runs.data import load_run_dataset


def export_cascade(
    cascade: Cascade,
    samples: Split,
    directory: Path,
    layout: str,
    quantizations: list[str],
    run: Run | None = None,
    budget: Budget | None = None,
    has_onnx: bool = False,
) -> Export:
    """Calibrate and verify on `samples`. A `run` gives the curve, and the test split to score."""
    requested = [("branch", "float32"), *((layout, name) for name in ("float32", *quantizations))]
    formats = {get_layout_path(*item): item for item in requested}
    names, writer = [Path(publishing.SAVED_MODEL), *formats], TfliteWriter(cascade, samples)
    names += [Path(publishing.ONNX)] * has_onnx
    # On a GPU, TF32 rounding can exceed the tolerance of the verification.
    with tf.device("/CPU:0"):
        publishing.check_output_directory(directory, names)
        flat = cascade.select_tier(cascade.point.tiers[-1], every_unit=True)
        if run and budget:
            curve = run.read_curve() or [cascade.point]
            quantization = "int8" if "int8" in quantizations else "float32"
            if layout == "flat":
                flat = _fit_budget(
                    writer, _list_flat_points(cascade, curve), budget, "flat", quantization
                )
            cascade = _fit_budget(writer, curve, budget, "branch", quantization)
        contents = [cascade, *(flat if item[0] == "flat" else cascade for item in formats.values())]
        test = _load_test_split(run) if run else None
        with _open_staging_directory(directory) as staging:
            paths = [write_saved_model(cascade, staging / publishing.SAVED_MODEL)]
            for content, item in zip(contents[1:], formats.values(), strict=True):
                paths.append(writer.write_layout(content.point, staging, *item))
            if has_onnx:
                contents.append(cascade)
                paths.append(write_onnx(cascade, staging / publishing.ONNX))
            exported = _inspect_files(writer, contents, paths, test, staging)
            card = cascade.build_card(layout)
            files.write_text(staging / publishing.LABELS, card.format_labels())
            paths = [
                publishing.publish_export(staging, directory, card),
                *map(directory.joinpath, names[1:]),
            ]
    pairs = zip(exported, paths, strict=True)
    return Export(directory, [dataclasses.replace(file, path=path) for file, path in pairs])


def _fit_budget(
    writer: TfliteWriter,
    curve: list[OperatingPoint],
    budget: Budget,
    layout: str,
    quantization: str,
) -> Cascade:
    measure_latency = build_latency_function(writer, curve, layout, quantization)
    return writer.cascade.select_point(choose_point(curve, budget, measure_latency))


def _list_flat_points(cascade: Cascade, curve: list[OperatingPoint]) -> list[OperatingPoint]:
    """Return the points of one tier, with the MACs of all its units."""
    return [
        dataclasses.replace(
            point, path_macs=(cascade.networks[point.tiers[0]].count_macs(every_unit=True),)
        )
        for point in curve
        if len(point.tiers) == 1
    ]


def _inspect_files(
    writer: TfliteWriter,
    contents: list[Cascade],
    paths: list[Path],
    test: Split | None,
    staging: Path,
) -> list[ExportedFile]:
    """Verify, score and time the files at `paths`, and write their samples."""

    @functools.cache
    def compute_expected(content: Cascade) -> tuple[Reference, np.ndarray]:
        first, *others = content.point.tiers
        reference = (
            Reference.compute(content, writer.samples) if others else writer.get_reference(first)
        )
        return reference, _choose_sample_image(content)

    results = []
    for content, path in zip(contents, paths, strict=True):
        model, name = Predictor(path), path.relative_to(staging)
        reference, sample = compute_expected(content)
        agreement = verify_export(model, reference, name)
        _write_sample(model, sample, staging / publishing.get_sample_name(name))
        results.append((model.score(test) if test else None, *agreement, model.card.cascade))
    images = read_timing_images(test or writer.samples)
    timings = time_models(paths, 0.3 * len(contents[0].point.tiers), images)
    rows = zip(paths, timings, results, strict=True)
    return [
        ExportedFile(
            path,
            timing.size_bytes,
            timing.median_us,
            timing.mean_us,
            timing.worst_case_us,
            timing.exit_fractions,
            *result,
        )
        for path, timing, result in rows
    ]


@contextlib.contextmanager
def _open_staging_directory(directory: Path) -> Iterator[Path]:
    with (
        files.lock_directory(directory, f"Another export is writing to {directory}."),
        files.translate_write_errors(directory),
        tempfile.TemporaryDirectory(prefix=files.TEMPORARY_PREFIX, dir=directory) as staging,
    ):
        yield Path(staging)


def _load_test_split(run: Run) -> Split | None:
    try:
        return load_run_dataset(run, run.read_config(), download=False).test
    except CigtError as error:
        logger.warning(f"Test accuracy is omitted, as the run's data is not available. {error}")
        return None


def _choose_sample_image(network: Network) -> np.ndarray:
    """Return a synthetic image whose routes and tier a device's own rounding will not change."""
    images = generate_synthetic_images(32, network.description.preprocessing.shape)
    reference = Reference.compute(network, Split.from_arrays(images, np.zeros(len(images))))
    return np.asarray(images[reference.compute_margins().argmax()])


def _write_sample(model: Predictor, image: np.ndarray, stem: Path) -> None:
    prediction = model.predict(image)
    probabilities, routes = (values[0].tolist() for values in prediction)
    expected = {"input_shape": [1, *image.shape], "probabilities": probabilities, "routes": routes}
    expected |= {"tier": int(prediction.tiers[0])} if model.card.tier_count > 1 else {}
    files.write_json(stem.with_suffix(".json"), expected)
    image.tofile(stem.with_suffix(".bin"))
