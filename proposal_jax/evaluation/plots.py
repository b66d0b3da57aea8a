"""Plots recall and precision curves, without pyplot's global state."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from PIL import Image

from proposal_jax.evaluation.metrics import COUNTS, MAX_REPORTED_COUNT, THRESHOLDS, Evaluation
from proposal_jax.evaluation.precision import PrecisionEvaluation

Curve = tuple[np.ndarray, np.ndarray | list[float]]
Curves = Mapping[str, Curve]

COUNT_LABEL = "Proposals"
IOU_LABEL = "IoU threshold"
_MAX_COLUMN_COUNT = 5
_COLOR_COUNT = 10  # in Matplotlib's cycle


def _draw_curves(axes: Axes, curves: Curves, title: str, x_label: str) -> list[Line2D]:
    axes.set(ylim=(0, 1), xscale="log" if x_label == COUNT_LABEL else "linear")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    styles = itertools.cycle(style for style in ("-", "--", ":") for _ in range(_COLOR_COUNT))
    return [axes.plot(x, y, next(styles), marker=".")[0] for x, y in curves.values()]


def _disable_mathtext(legend: Legend) -> None:
    for label in legend.get_texts():
        label.set_parse_math(False)


def plot_curves(curves: Curves, title: str, x_label: str, y_label: str = "Recall") -> Figure:
    """Plots `curves` in one panel, with their names as its legend."""
    figure = Figure(figsize=(5.5, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    _disable_mathtext(axes.legend(_draw_curves(axes, curves, title, x_label), list(curves)))
    return figure


def plot_panels(panels: Mapping[str, Curves], x_label: str | Sequence[str], y_label: str) -> Figure:
    """Plots one subplot per title in `panels`, with one legend: all need the same curve names."""
    row_count = math.ceil(len(panels) / _MAX_COLUMN_COUNT)
    column_count = min(len(panels), _MAX_COLUMN_COUNT)
    width = min(2 + 3.4 * column_count, 11)
    height = (3 if row_count == 1 else 2) * row_count + 1
    figure = Figure(figsize=(width, height), dpi=100, layout="constrained")
    x_labels = [x_label] * len(panels) if isinstance(x_label, str) else x_label
    for index, (title, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        lines = _draw_curves(axes, curves, title, x_labels[index])
        axes.set(xlabel=x_labels[index], ylabel=y_label)
        axes.label_outer()
    _disable_mathtext(figure.legend(lines, list(curves), loc="outside lower center", ncols=4))
    return figure


def compute_iou_curve(evaluation: Evaluation, count: int) -> Curve:
    """Returns recall against the IoU threshold, for the top `count` proposals."""
    return THRESHOLDS, [evaluation.recall(count, iou) for iou in THRESHOLDS]


def compute_count_curve(
    evaluation: Evaluation, iou: float, max_count: int = MAX_REPORTED_COUNT
) -> Curve:
    """Returns recall at `iou` against the proposal count, up to `max_count`."""
    counts = COUNTS[: np.searchsorted(COUNTS, max_count, side="right")]
    return counts, [evaluation.recall(count, iou) for count in counts.tolist()]


def compute_iou_curves(evaluations: Mapping[str, Evaluation], count: int) -> Curves:
    """Returns `compute_iou_curve` of each evaluation, by name."""
    return {name: compute_iou_curve(evaluation, count) for name, evaluation in evaluations.items()}


def compute_count_curves(
    evaluations: Mapping[str, Evaluation], iou: float, max_count: int = MAX_REPORTED_COUNT
) -> Curves:
    """Returns `compute_count_curve` of each evaluation, by name."""
    return {
        name: compute_count_curve(evaluation, iou, max_count)
        for name, evaluation in evaluations.items()
    }


def plot_recall_against_iou(evaluation: Evaluation, title: str) -> Figure:
    """Plots one curve for each of 1,000, 100, 10 and 1 proposals."""
    curves = {
        f"top {count:,}": compute_iou_curve(evaluation, count) for count in (1000, 100, 10, 1)
    }
    return plot_curves(curves, title, IOU_LABEL)


def plot_recall_against_count(evaluation: Evaluation, title: str) -> Figure:
    """Plots one curve for each of four IoU thresholds."""
    curves = {f"IoU {iou}": compute_count_curve(evaluation, iou) for iou in (0.5, 0.6, 0.7, 0.8)}
    return plot_curves(curves, title, COUNT_LABEL)


def plot_comparison(evaluations: Mapping[str, Evaluation]) -> Figure:
    """Plots each evaluation's recall against the proposal count, and against the IoU."""
    panels = {f"IoU {iou}": compute_count_curves(evaluations, iou) for iou in (0.5, 0.7)}
    panels["100 proposals"] = compute_iou_curves(evaluations, 100)
    return plot_panels(panels, (COUNT_LABEL, COUNT_LABEL, IOU_LABEL), "Recall")


def plot_against_score(evaluation: PrecisionEvaluation, title: str) -> Figure:
    """Plots precision, recall, F1 and AP against the score threshold, from 0.05 boxes an image."""
    scores = evaluation.list_scores(np.geomspace(0.05, 1000, 80))
    rows = evaluation.tabulate_by_score(scores)
    labels = {"P0.5": "Precision", "R0.5": "Recall", "F1": "F1", "AP0.5": "AP"}
    curves = {
        label: (np.array(scores), [row[key] for row in rows]) for key, label in labels.items()
    }
    return plot_curves(curves, title, "min_score", "At IoU 0.5")


def render_figure(figure: Figure) -> Image.Image:
    """Returns `figure` as an RGB image."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
