"""The report's curves and tables of counts."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.metrics.curve import select_efficient_points
from cigt_tf.metrics.scores import Score
from cigt_tf.runs.directory import History

_MAX_NAMED_CLASSES = 40
_MAX_WRITTEN_CELLS = 400


def truncate_name(name: str) -> str:
    return name if len(name) <= 18 else name[:17] + "…"


def _create_panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure((10, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _plot_curves(axes: Axes, history: History, title: str, labels: dict[str, str]) -> None:
    epochs, marker = [row["epoch"] for row in history], "." if len(history) < 30 else ""
    for column, label in labels.items():
        if column in history[0]:
            axes.plot(epochs, [row[column] for row in history], marker=marker, label=label)
    axes.set(title=title, xlabel="Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if len(labels) <= 8:
        axes.legend()


def plot_learning_curves(history: History) -> Figure:
    figure, (loss, accuracy) = _create_panels(2, 3)
    _plot_curves(loss, history, "Classification loss", {"loss": "training"})
    _plot_curves(
        accuracy, history, "Accuracy", {"accuracy": "training", "validation_accuracy": "validation"}
    )
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_routing_curves(history: History, unit_counts: Sequence[int]) -> Figure:
    figure, (gain, *loads) = _create_panels(1 + len(unit_counts), 3)
    routers = range(1, len(unit_counts) + 1)
    _plot_curves(
        gain, history, "Information gain (nats)", {f"ig_{n}": f"router {n}" for n in routers}
    )
    gain.set_ylim(0, max(0.1, gain.get_ylim()[1]))  # or rounding would fill the control's chart
    for router, units, axes in zip(routers, unit_counts, loads, strict=True):
        labels = {f"load_{router}_{unit}": f"unit {unit}" for unit in range(units)}
        _plot_curves(axes, history, f"Training load after router {router}", labels)
        axes.set_ylim(0, min(1, 1.3 * axes.get_ylim()[1]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def plot_cascade_curve(curve: Sequence[OperatingPoint], default: OperatingPoint) -> Figure:
    figure, (axes,) = _create_panels(1, 3.5)

    def plot_points(points: Sequence[OperatingPoint], style: str, label: str) -> None:
        axes.plot([p.mean_macs for p in points], [p.accuracy for p in points], style, label=label)

    plot_points(select_efficient_points(curve, lambda point: point.mean_macs), "-", "cascade")
    plot_points([point for point in curve if len(point.tiers) == 1], "s", "each tier alone")
    plot_points([default], "o", "default")
    axes.set(xlabel="Mean MACs", ylabel="Held-out accuracy", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


def _plot_counts(axes: Axes, counts: np.ndarray, class_names: Sequence[str]) -> None:
    """A row for each class, shaded by the fraction of that row."""
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    if len(class_names) <= _MAX_NAMED_CLASSES:
        axes.set_yticks(range(len(class_names)), map(truncate_name, class_names))
    if counts.size <= _MAX_WRITTEN_CELLS:
        for row, column in np.argwhere(counts):
            color = "white" if fractions[row, column] > 0.55 else "black"
            count = str(counts[row, column])
            axes.text(column, row, count, ha="center", va="center", color=color, in_layout=False)


def _choose_height(score: Score) -> float:
    return min(1.4 + 0.28 * len(score.class_names), 10)


def plot_class_unit_counts(score: Score) -> Figure:
    figure, panels = _create_panels(len(score.class_route_counts), _choose_height(score))
    for router, (axes, counts) in enumerate(zip(panels, score.class_route_counts, strict=True), 1):
        _plot_counts(axes, counts, score.class_names)
        axes.set(title=f"Router {router}", xlabel="Unit")
        axes.xaxis.set_major_locator(MaxNLocator(16, integer=True))
    return figure


def plot_confusion_matrix(score: Score) -> Figure:
    figure, (axes,) = _create_panels(1, _choose_height(score) + 0.5)
    names = score.class_names
    _plot_counts(axes, score.confusion, names)
    if len(names) <= _MAX_NAMED_CLASSES:
        axes.set_xticks(range(len(names)), map(truncate_name, names), rotation=40, ha="right")
    axes.set(xlabel="Prediction", ylabel="True class")
    return figure
