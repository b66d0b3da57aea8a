"""Compares methods: recall against time, and Ke et al.'s Table 1 and Fig. 6 to 9."""

from collections.abc import Collection, Mapping, Sequence

from matplotlib.figure import Figure

from lib.baselines import BenchmarkResult
from lib.bootstrap import TABLE_IOU
from lib.result_cache import PartResult, concatenate_parts
from proposal_jax.data.annotations import Annotation
from proposal_jax.evaluation import plots
from proposal_jax.evaluation.metrics import Evaluation, match_dataset
from proposal_jax.utils.markdown import Row
from proposal_jax.visualization import draw_matches

_EXAMPLE_IMAGE_COUNT = 5
_EXAMPLE_BOX_COUNT = 1000


def evaluate_result(
    dataset: Sequence[Annotation], result: BenchmarkResult, protocols: Sequence[str]
) -> PartResult:
    """Returns the inputs of the tables and figures.

    Average recall uses the first of `protocols`, and the curves use the last.
    """
    example_boxes = result.boxes[:_EXAMPLE_IMAGE_COUNT]
    measurements = {
        "seconds": result.seconds,
        "version": result.version,
        "examples": [boxes[:_EXAMPLE_BOX_COUNT].tolist() for boxes in example_boxes],
    }
    return PartResult(match_dataset(dataset, result.boxes, protocols), measurements)


def join_results(parts: Sequence[PartResult], image_count: int) -> PartResult:
    """Joins the `evaluate_result` of consecutive parts of a data set, and adds the mean `ms`."""
    milliseconds = 1000 * sum(part.measurements["seconds"] for part in parts) / image_count
    return PartResult(concatenate_parts(parts), {**parts[0].measurements, "ms": milliseconds})


def _get_evaluation(result: PartResult, protocol_index: int) -> Evaluation:
    return list(result.evaluations.values())[protocol_index]


def _limit_counts(counts: Sequence[int], max_proposals: int) -> list[int]:
    return [count for count in counts if count <= max_proposals] or [1]


def get_matched_evaluations(results: Mapping[str, PartResult]) -> dict[str, Evaluation]:
    """Returns each method's evaluation under the one-to-one matching of the paper's curves."""
    return {name: _get_evaluation(result, -1) for name, result in results.items()}


def tabulate_throughput(
    results: Mapping[str, PartResult], peer_labels: Mapping[str, str], max_proposals: int
) -> list[Row]:
    """Returns each method's recall, time, and speedup over each peer.

    `peer_labels` maps a peer's name to its key in `results`.
    """
    counts = _limit_counts((10, 100, 1000), max_proposals)

    def build_row(name: str, result: PartResult) -> Row:
        evaluation = _get_evaluation(result, 0)
        milliseconds = result.measurements["ms"]
        return {
            "method": name,
            f"R0.5@{counts[-1]}": evaluation.recall(counts[-1], 0.5),
            f"ABO@{counts[-1]}": evaluation.average_best_overlap(counts[-1]),
            **{f"AR@{count}": evaluation.average_recall(count) for count in counts},
            "ms": milliseconds,
            "OpenCV": result.measurements["version"] or None,
            **{
                f"times {peer}": results[label].measurements["ms"] / milliseconds
                for peer, label in peer_labels.items()
            },
        }

    return [build_row(name, result) for name, result in results.items()]


def plot_recall_against_time(
    results: Mapping[str, PartResult], library_methods: Collection[str], max_proposals: int
) -> Figure:
    """Plots one point per method, for 100 and 1,000 boxes, and highlights `library_methods`."""
    counts = _limit_counts((100, 1000), max_proposals)
    figure = Figure(figsize=(5.5 * len(counts), 4), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for axes, count in zip(panels, counts, strict=True):
        points = {
            name: (result.measurements["ms"], _get_evaluation(result, 0).average_recall(count))
            for name, result in results.items()
        }
        for name, (x, y) in points.items():
            is_library_method = name in library_methods
            has_right_neighbor = any(
                x < other_x < 40 * x and abs(other_y - y) < 0.04
                for other_x, other_y in points.values()
            )
            is_label_left = is_library_method or has_right_neighbor
            color = "C0" if is_library_method else "dimgray"
            axes.plot(x, y, "o" if is_library_method else "s", color=color)
            label_offset = (-6 if is_label_left else 6, -3)
            label = axes.annotate(name, (x, y), label_offset, textcoords="offset points")
            label.set(
                color=color, size=9, ha="right" if is_label_left else "left", parse_math=False
            )
        axes.set(xscale="log", ylim=(0, 1), title=f"Top {count:,} boxes")
        axes.set_xlabel("Milliseconds per image")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(x=0.22)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Average recall")
    return figure


def plot_recall_by_count(evaluations: Mapping[str, Evaluation], max_proposals: int) -> Figure:
    """Plots recall against the proposal count at three IoU thresholds, as in Fig. 6 to 9."""
    panels = {
        f"IoU {iou}": plots.compute_count_curves(evaluations, iou, max_proposals)
        for iou in (0.5, 0.6, 0.7)
    }
    return plots.plot_panels(panels, plots.COUNT_LABEL, "Recall")


def plot_recall_by_iou(evaluations: Mapping[str, Evaluation], max_proposals: int) -> Figure:
    """Plots recall against IoU at three proposal counts, as in Fig. 6 to 9."""
    panels = {
        f"{count:,} proposals": plots.compute_iou_curves(evaluations, count)
        for count in _limit_counts((100, 500, 1000), max_proposals)
    }
    return plots.plot_panels(panels, plots.IOU_LABEL, "Recall")


def plot_examples(results: Mapping[str, PartResult], dataset: Sequence[Annotation]) -> Figure:
    """Plots Fig. 8: one row per method, with its matches at IoU 0.7 on the first images."""
    images = dataset[:_EXAMPLE_IMAGE_COUNT]
    figure = Figure(figsize=(3 * len(images), 2.6 * len(results)), dpi=100, layout="constrained")
    grid = figure.subplots(len(results), len(images), squeeze=False)
    for row, (name, result) in zip(grid, results.items(), strict=True):
        for axes, image, boxes in zip(row, images, result.measurements["examples"], strict=True):
            axes.imshow(draw_matches(image.path, boxes, image.boxes[~image.difficult], TABLE_IOU))
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(name, parse_math=False)
    return figure
