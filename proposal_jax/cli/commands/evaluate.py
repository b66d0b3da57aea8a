"""`proposal-jax evaluate`."""

import argparse
from pathlib import Path

from proposal_jax.cli import ground_truth
from proposal_jax.cli.outputs import add_plot_flags, resolve_drawing_paths
from proposal_jax.errors import InputError
from proposal_jax.evaluation.metrics import tabulate_by_threshold
from proposal_jax.evaluation.precision import PrecisionEvaluation
from proposal_jax.utils.markdown import Row, format_markdown_table
from proposal_jax.visualization import save_drawing

DESCRIPTIONS = {"evaluate": "Print the recall and precision of a proposal file."}

_REPORTED_COUNTS = 1, 10, 100, 1000, 5000
_BOXES_PER_IMAGE = 1, 2, 5, 10, 20, 50, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("file", type=Path, metavar="FILE", help=ground_truth.FILE_HELP)
    parser.add_argument(
        "annotations", type=Path, metavar="ANNOTATIONS", help=ground_truth.ANNOTATIONS_HELP
    )
    ground_truth.add_ground_truth_flags(parser)
    add_plot_flags(parser, "Plot precision, recall, F1 and AP against the score.", default=None)


def run_command(arguments: argparse.Namespace) -> None:
    """Prints the metrics by proposal count, by IoU threshold and by score."""
    if arguments.plot:
        resolve_drawing_paths([arguments.file], arguments.plot, arguments.overwrite)
    dataset, protocol = ground_truth.read_ground_truth(arguments)
    recall, precision, has_scores = ground_truth.evaluate_file(arguments.file, dataset, protocol)
    print(f"{len(dataset)} images, {len(recall.classes)} objects, protocol {protocol}")
    for rows in (
        recall.tabulate_by_count(_REPORTED_COUNTS),
        tabulate_by_threshold(recall),
        precision.tabulate_by_count(_REPORTED_COUNTS[:-1]),
        _tabulate_by_score(precision) if has_scores else [],
    ):
        if rows:
            print(f"\n{format_markdown_table(rows)}")
    if arguments.plot:
        from proposal_jax.evaluation import plots  # imports Matplotlib

        if not has_scores:
            raise InputError(f"{arguments.file}: has no scores, which --plot needs")
        figure = plots.plot_against_score(precision, arguments.file.name)
        save_drawing(plots.render_figure(figure), arguments.plot)


def _tabulate_by_score(precision: PrecisionEvaluation) -> list[Row]:
    best_score = precision.find_best_score()
    if best_score is None:
        return []
    scores = sorted({*precision.list_scores(_BOXES_PER_IMAGE), best_score}, reverse=True)
    return [
        # Nine digits identify a float32, so that --min_score reproduces the row.
        {
            **row,
            "min_score": f"{row['min_score']:.9g}",
            "best F1": "yes" * (row["min_score"] == best_score),
        }
        for row in precision.tabulate_by_score(scores)
    ]
