"""Builds the cascade paper's tables and figures from a sweep's results."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from lib.cascade_sweep import MAX_PROPOSALS, SOLVERS, format_solver_pair
from proposal_jax.evaluation import plots
from proposal_jax.evaluation.metrics import Evaluation, concatenate_evaluations
from proposal_jax.utils.markdown import Row

SweepResults = Mapping[int, Sequence[Mapping[str, Evaluation]]]
"""Indexed by K, then by seed, then by solver pair."""
ClassResults = Mapping[str, Mapping[str, Evaluation]]
"""Indexed by class, then by curve label."""

FIGURE_NAMES = "fig5", "fig6", "fig7", "fig8", "fig9"
_PROPOSAL_COUNTS = 1, 10, 100, MAX_PROPOSALS
_PAPER_SOLVER_PAIR = format_solver_pair("l1", "l1")


def _format_mean_std(fractions: Sequence[float] | np.ndarray) -> str:
    """Returns the mean and the standard deviation, in percent."""
    return f"{100 * np.mean(fractions):.1f} ± {100 * np.std(fractions):.1f}"


def _list_solver_pairs(results: SweepResults) -> list[str]:
    return list(next(iter(results.values()))[0])


def _compute_aucs(runs: Sequence[Mapping[str, Evaluation]], pair: str, count: int) -> np.ndarray:
    """Returns each run's area under the recall-IoU curve, which is the average best overlap."""
    return np.array([run[pair].average_best_overlap(count) for run in runs])


def _concatenate_seeds(results: SweepResults, pair: str) -> dict[str, Evaluation]:
    """Returns one evaluation per K, whose recall is the mean over seeds."""
    return {
        f"K = {size_count}": concatenate_evaluations([run[pair] for run in runs])
        for size_count, runs in results.items()
    }


def tabulate_sweep(results: SweepResults) -> dict[str, list[Row]]:
    """Returns the values of Fig. 5, and Tables 2 and 3, by title."""
    solver_rows: list[Row] = [
        {
            "K": size_count,
            "stage I + stage II": pair,
            **{
                f"AUC@{count}": _format_mean_std(_compute_aucs(runs, pair, count))
                for count in _PROPOSAL_COUNTS
            },
            "recall@1000": _format_mean_std([run[pair].recall(MAX_PROPOSALS, 0.5) for run in runs]),
        }
        for size_count, runs in results.items()
        for pair in _list_solver_pairs(results)
    ]
    size_rows: list[Row] = []
    for label, evaluation in _concatenate_seeds(results, _PAPER_SOLVER_PAIR).items():
        subsets = evaluation.per_class().values()
        class_aucs = [subset.average_best_overlap(MAX_PROPOSALS) for subset in subsets]
        class_recalls = [subset.recall(MAX_PROPOSALS, 0.5) for subset in subsets]
        size_rows.append(
            {
                "sizes": label,
                "AUC, objects": 100 * evaluation.average_best_overlap(MAX_PROPOSALS),
                "AUC, classes": _format_mean_std(class_aucs),
                "recall, objects": 100 * evaluation.recall(MAX_PROPOSALS, 0.5),
                "recall, classes": _format_mean_std(class_recalls),
            }
        )
    size_title = f"Tables 2 and 3, for {_PAPER_SOLVER_PAIR}"
    return {
        "Fig. 5, in percent, with the standard deviation over seeds": solver_rows,
        f"{size_title}, with the standard deviation over classes": size_rows,
    }


def _plot_solver_pairs(results: SweepResults) -> Figure:
    figure = Figure(figsize=(11, 4.6), dpi=100, layout="constrained")
    pairs = _list_solver_pairs(results)
    panels = figure.subplots(1, len(_PROPOSAL_COUNTS), sharey=True)
    for axes, count in zip(panels, _PROPOSAL_COUNTS, strict=True):
        for size_count, runs in results.items():
            aucs = 100 * np.array([_compute_aucs(runs, pair, count) for pair in pairs])
            style = {"fmt": "o", "markersize": 4, "label": f"K = {size_count}"}
            axes.errorbar(aucs.mean(axis=1), pairs, xerr=aucs.std(axis=1), **style)
        axes.set(title=f"d2 = {count:,}", xlabel="AUC, %")
        axes.grid(alpha=0.3)
    axes.invert_yaxis()
    figure.supylabel("Stage I + stage II", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def plot_classes(results: ClassResults) -> Figure:
    """Plots recall against IoU, with one panel per class and one curve per evaluation."""
    panels = {
        name: plots.compute_iou_curves(evaluations, MAX_PROPOSALS)
        for name, evaluations in results.items()
    }
    return plots.plot_panels(panels, plots.IOU_LABEL, "Recall of 1,000")


def _plot_count_panels(panel_evaluations: Mapping[str, Mapping[str, Evaluation]]) -> Figure:
    panels = {
        title: plots.compute_count_curves(evaluations, 0.5, MAX_PROPOSALS)
        for title, evaluations in panel_evaluations.items()
    }
    return plots.plot_panels(panels, plots.COUNT_LABEL, "Recall at IoU 0.5")


def plot_sweep(results: SweepResults) -> dict[str, Figure]:
    """Returns Fig. 5 to 9, by file name."""
    paper_results = _concatenate_seeds(results, _PAPER_SOLVER_PAIR)
    class_results: dict[str, dict[str, Evaluation]] = {}
    for label, evaluation in paper_results.items():
        for name, subset in evaluation.per_class().items():
            class_results.setdefault(name, {})[label] = subset
    same_solver_results: dict[str, dict[str, Evaluation]] = {}
    for pair in map(format_solver_pair, SOLVERS, SOLVERS):
        for label, evaluation in _concatenate_seeds(results, pair).items():
            same_solver_results.setdefault(label, {})[pair] = evaluation
    iou_panels = {
        f"d2 = {count:,}": plots.compute_iou_curves(paper_results, count)
        for count in _PROPOSAL_COUNTS
    }
    figures = (
        _plot_solver_pairs(results),
        plots.plot_panels(iou_panels, plots.IOU_LABEL, "Recall"),
        _plot_count_panels(same_solver_results),
        plot_classes(class_results),
        _plot_count_panels(class_results),
    )
    return dict(zip(FIGURE_NAMES, figures, strict=True))


def tabulate_classes(results: ClassResults) -> dict[str, list[Row]]:
    """Returns the values of Fig. 3, by title. The last row covers the objects of all classes."""

    def build_row(name: str, evaluations: Mapping[str, Evaluation]) -> Row:
        row: dict[str, str | float] = {"class": name}
        for label, evaluation in evaluations.items():
            row[f"recall, {label}"] = 100 * evaluation.recall(MAX_PROPOSALS, 0.5)
        for label, evaluation in evaluations.items():
            row[f"AUC, {label}"] = 100 * evaluation.average_best_overlap(MAX_PROPOSALS)
        return row

    all_classes = {
        label: concatenate_evaluations([evaluations[label] for evaluations in results.values()])
        for label in next(iter(results.values()))
    }
    rows = [build_row(name, evaluations) for name, evaluations in results.items()]
    return {"Fig. 3, in percent, for 1,000 proposals": [*rows, build_row("all", all_classes)]}
