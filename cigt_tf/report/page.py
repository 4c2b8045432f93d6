"""Assembling the report."""

import base64
import io
import warnings
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from cigt_tf import files
from cigt_tf.config import Config, dump_config
from cigt_tf.errors import translate_read_errors
from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.report import charts
from cigt_tf.report.diagram import draw_trellis
from cigt_tf.report.findings import list_limits
from cigt_tf.runs import Run

_MAX_IMAGE_SIZE = 224
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a class name may contain dollar signs
    "svg.fonttype": "none",  # text stays text, in any script that the browser has a font for
}


def write_report(run: Run) -> Path:
    metrics, config, curve = run.metrics(), run.read_initial_config(), run.read_curve()
    tiers = {
        index: tier
        for index in range(len(config.cascade.tiers))
        if (tier := run.get_tier(index)).finished
    }
    for tier in tiers.values():
        if not tier.report.exists():
            write_report(tier)
    # A cascade's history is that of its last tier.
    trained = run.get_tier(len(config.cascade.tiers) - 1) if curve else run
    (score, _), history = run.read_test_score(), trained.read_history() if trained.finished else []
    with (
        translate_read_errors(run.path, "a finished run"),
        matplotlib.rc_context(_STYLE),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if curve:
            figures = {
                "curve": charts.plot_cascade_curve(
                    curve, OperatingPoint.from_json(metrics["cascade"])
                )
            }
        else:
            figures = _plot_network(run)
        if history:
            figures["learning"] = charts.plot_learning_curves(history)
        figures["confusion"] = charts.plot_confusion_matrix(score)
        figure_urls = {
            name: _save_figure(figure, run.path, name) for name, figure in figures.items()
        }
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("cigt_tf.report", "."), autoescape=True
        )
        page = environment.get_template("report.html.jinja").render(
            name=run.path.absolute().name,
            config=config,
            config_text=_dump_without_directories(config),
            limits=list(list_limits(score, history)),
            errors=[row | {"url": _encode_image(row["images"])} for row in run.read_errors()],
            metrics=metrics,
            score=score,
            trained_tiers=list(tiers),
            exports=run.read_export_summary(),
            figure_urls=figure_urls,
        )
    files.write_text(run.report, page)
    return run.report


def _dump_without_directories(config: Config) -> str:
    """A report is shared, and an absolute path would show its owner's name."""

    def shorten_paths(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shorten_paths(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(shorten_paths, value))
        is_absolute = isinstance(value, str) and PureWindowsPath(value).root
        return f".../{PureWindowsPath(value).name}" if is_absolute else value

    return dump_config(Config.model_validate(shorten_paths(config.model_dump())))


def _encode_image(pixels: np.ndarray) -> str:
    image, stream = (
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels),
        io.BytesIO(),
    )
    image.thumbnail((_MAX_IMAGE_SIZE,) * 2)
    image.save(stream, "WEBP", quality=90)
    return f"data:image/webp;base64,{base64.b64encode(stream.getvalue()).decode()}"


def _plot_network(run: Run) -> dict[str, Figure]:
    history, (score, sample_routes) = run.read_history(), run.read_test_score()
    units = [block["units"] for block in run.metrics()["blocks"]]
    figures = {}
    if score.class_route_counts:
        figures["trellis"] = draw_trellis(units, score, run.read_samples(), sample_routes)
        figures["class_units"] = charts.plot_class_unit_counts(score)
    if score.class_route_counts and history:
        figures["routing"] = charts.plot_routing_curves(history, [n for n in units if n > 1])
    return figures


def _save_figure(figure: Figure, directory: Path, name: str) -> str:
    """Write the PNG file, and return the figure as a data URL."""
    with files.write_atomically(directory / "figures" / f"{name}.png") as temporary_path:
        figure.savefig(temporary_path, dpi=130)
    figure.set_layout_engine("none")  # the layout is done, and is most of the work
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=130)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
