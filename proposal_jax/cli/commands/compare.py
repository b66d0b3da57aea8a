"""`proposal-jax compare`."""

import argparse
from pathlib import Path

from proposal_jax.cli import ground_truth
from proposal_jax.cli.common import print_status
from proposal_jax.cli.outputs import add_plot_flags, resolve_drawing_paths
from proposal_jax.utils.markdown import Row, format_markdown_table
from proposal_jax.visualization import save_drawing

DESCRIPTIONS = {"compare": "Put several tools' proposal files in one table and one plot."}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help=ground_truth.FILE_HELP)
    parser.add_argument(
        "--annotations", type=Path, required=True, help=ground_truth.ANNOTATIONS_HELP
    )
    ground_truth.add_ground_truth_flags(parser)
    add_plot_flags(parser, "The plot of recall. Default: comparison.png.", Path("comparison.png"))


def run_command(arguments: argparse.Namespace) -> None:
    """Prints one row per file, and plots their recall."""
    from proposal_jax.evaluation import plots  # imports Matplotlib

    resolve_drawing_paths(arguments.files[:1], arguments.plot, arguments.overwrite)
    dataset, protocol = ground_truth.read_ground_truth(arguments)
    rows = []
    evaluations = {}
    for path in dict.fromkeys(arguments.files):
        result = ground_truth.evaluate_file(path, dataset, protocol)
        rows.append(_build_row(str(path), result))
        evaluations[str(path)] = result.recall
    print(f"{len(dataset)} images, {len(result.recall.classes)} objects, protocol {protocol}")
    print(f"\n{format_markdown_table(rows)}")
    save_drawing(plots.render_figure(plots.plot_comparison(evaluations)), arguments.plot)
    print_status(f"Wrote {arguments.plot}.")


def _build_row(name: str, result: ground_truth.FileEvaluation) -> Row:
    recall, precision, has_scores = result
    return {
        "file": name,
        **{f"AR@{count}": recall.average_recall(count) for count in (10, 100, 1000)},
        **{f"R{iou}@1000": recall.recall(1000, iou) for iou in (0.5, 0.7)},
        "P0.5@10": precision.precision(10),
        "AP@100": precision.average_precision(100) if has_scores else None,
    }
