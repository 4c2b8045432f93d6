"""The trellis, drawn with what reaches each unit: the paper's Figures 2, 4 and 6."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from cigt_tf.data.dataset import Split
from cigt_tf.metrics.scores import Score
from cigt_tf.report.charts import truncate_name

# In inches
_WIDTH, _HEIGHT, _GAP, _ROUTER_HEIGHT = 2.3, 2.19, 0.15, 0.75
_MAX_UNITS_DRAWN = 16
_MAX_LINES = 6
_EXAMPLES = 6
_LINE_COLOR, _BAR_COLOR = "#56677a", "#b3d3f0"


def draw_trellis(units: Sequence[int], score: Score, samples: Split, routes: np.ndarray) -> Figure:
    """`units` has the count of each block, and `routes` the routes of the samples."""
    width = min(max(units), _MAX_UNITS_DRAWN) * (_WIDTH + _GAP) + _GAP
    height = len(units) * (_HEIGHT + _ROUTER_HEIGHT) - _ROUTER_HEIGHT + 2 * _GAP
    figure = Figure((width, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    axes.set_autoscale_on(False)

    router, above = 0, list[float]()
    for block, count in enumerate(units):
        counts = score.class_route_counts[router] if count > 1 else score.confusion.sum(1)[:, None]
        chosen = routes[:, router] if count > 1 else np.zeros(len(samples))
        router += count > 1
        shown_units = np.sort(np.argsort(-counts.sum(0), kind="stable")[:_MAX_UNITS_DRAWN])
        centers = width / 2 + (_WIDTH + _GAP) * (
            np.arange(len(shown_units)) - (len(shown_units) - 1) / 2
        )
        top = _GAP + block * (_HEIGHT + _ROUTER_HEIGHT)
        if above:
            _draw_links(axes, above, centers.tolist(), top, f"router {router}" if count > 1 else "")
        for unit, center in zip(shown_units, centers, strict=True):
            title = f"Block {block}, unit {unit}: {counts[:, unit].sum() / counts.sum():.0%}"
            left = center - _WIDTH / 2
            _draw_unit(axes, left, top, title, counts[:, unit], score.class_names)
            _draw_examples(axes, left, top, _select_examples(samples.select(chosen == unit)))
        above = centers.tolist()
    return figure


def _draw_links(axes: Axes, above: list[float], below: list[float], top: float, name: str) -> None:
    middle = (float(np.mean(above)), top - _ROUTER_HEIGHT / 2)
    for centers, y in ((above, top - _ROUTER_HEIGHT), (below, top)):
        for center in centers:
            axes.plot([center, middle[0]], [y, middle[1]], color=_LINE_COLOR, linewidth=1, zorder=0)
    if name:
        box_style = {"boxstyle": "round,pad=0.4", "facecolor": _LINE_COLOR, "linewidth": 0}
        axes.text(*middle, name, ha="center", va="center", color="white", bbox=box_style)


def _draw_unit(
    axes: Axes, left: float, top: float, title: str, counts: np.ndarray, names: Sequence[str]
) -> None:
    corners = "round,pad=0,rounding_size=0.08"
    axes.add_patch(
        FancyBboxPatch((left, top), _WIDTH, _HEIGHT, corners, fc="white", ec=_LINE_COLOR, zorder=0)
    )
    axes.text(left + 0.1, top + 0.18, title, va="center", weight="bold")
    for line, (name, fraction) in enumerate(list_top_classes(counts, names)):
        y = top + 0.45 + 0.22 * line
        axes.barh(y, fraction * (_WIDTH - 0.2), 0.18, left + 0.1, color=_BAR_COLOR)
        axes.text(left + 0.13, y, truncate_name(name), va="center")
        axes.text(left + _WIDTH - 0.1, y, f"{fraction:.0%}", va="center", ha="right")


def list_top_classes(counts: np.ndarray, names: Sequence[str]) -> list[tuple[str, float]]:
    """Each with its fraction of the unit. Those that do not fit are summed in the last line."""
    fractions = counts / max(counts.sum(), 1)
    lines = [(names[n], fractions[n]) for n in np.argsort(-counts, kind="stable") if counts[n]]
    if len(lines) > _MAX_LINES:
        lines, rest = lines[: _MAX_LINES - 1], lines[_MAX_LINES - 1 :]
        lines.append((f"{len(rest)} others", sum(fraction for _, fraction in rest)))
    return [(name, fraction) for name, fraction in lines if fraction >= 0.005]


def _select_examples(members: Split) -> np.ndarray:
    """Evenly spaced through the classes, so that each shows about as often as it comes."""
    indices = ((np.arange(_EXAMPLES) + 0.5) * len(members) / _EXAMPLES).astype(int)
    return members.read_images(
        np.argsort(members.labels, kind="stable")[np.unique(indices)[: len(members)]]
    )


def _draw_examples(axes: Axes, left: float, top: float, images: np.ndarray) -> None:
    pitch, bottom = (_WIDTH - 0.18) / _EXAMPLES, top + _HEIGHT - 0.1
    for index, image in enumerate(images):
        start, size = left + 0.1 + index * pitch, pitch - 0.02
        extent = (start, start + size, bottom, bottom - size)
        axes.imshow(np.broadcast_to(image, (*image.shape[:2], 3)), extent=extent, aspect="auto")
