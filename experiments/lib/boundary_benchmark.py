"""Evaluates contour or symmetry maps on BSDS500 or SYMMAX300, for `boundaries.py`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from lib import outputs, overlap
from lib.boundary_metrics import TOLERANCES, BoundaryEvaluation, count_matches_in_parallel
from lib.ridges import compute_ridge_map
from proposal_jax.cli import common
from proposal_jax.data.bsds import BoundaryExample, read_bsds, read_symmax
from proposal_jax.errors import InputError
from proposal_jax.evaluation import plots
from proposal_jax.inference.maps import contour_and_symmetry, thin
from proposal_jax.registry import NetworkLike, load_network
from proposal_jax.utils import files
from proposal_jax.utils.markdown import format_markdown_table

_REPORT_KIND = outputs.define_json_kind("a report of boundaries.py", ["about", "results"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoundaryConfig:
    """The flags of `boundaries.py`, whose help texts describe them."""

    bsds_dir: str
    symmax_dir: str | None
    branch: str
    networks: Sequence[str]
    trunk_dir: str | None
    split: str
    limit: int | None
    threshold_count: int
    allow_train_overlap: bool


class _Detector(NamedTuple):
    """A function from an image to a map before thinning, and its training data."""

    compute_map: Callable[[np.ndarray], np.ndarray]
    trained_on: str


def run_boundary_benchmark(config: BoundaryConfig, workdir: Path, overwrite: bool) -> str:
    """Writes `BRANCH.json` and `BRANCH.png` to `workdir`, and returns the table."""
    report_path = workdir / f"{config.branch}.json"
    plot_path = workdir / f"{config.branch}.png"
    files.validate_output_path(report_path, _REPORT_KIND, overwrite)
    files.validate_output_path(plot_path, outputs.PLOT_KIND, overwrite=True)
    examples = _read_examples(config, config.split, config.limit)
    detectors = {name: _load_detector(config, name) for name in config.networks}
    overlap_counts = {
        name: _count_overlap(config, detector, examples) for name, detector in detectors.items()
    }
    note = overlap.validate_overlap(overlap_counts, len(examples), config.allow_train_overlap)
    workdir.mkdir(parents=True, exist_ok=True)

    evaluations = {
        name: _evaluate_detector(config, name, detector, examples)
        for name, detector in detectors.items()
    }
    dataset_name = "BSDS500" if config.branch == "contour" else "SYMMAX300"
    title = f"{config.branch}, {dataset_name} {config.split}, {len(examples)} images"
    table_rows = []
    report_rows = []
    for name, evaluation in evaluations.items():
        row = {"network": name, **evaluation.summarize()}
        recall, precision = evaluation.compute_curve()
        table_rows.append(row)
        report_rows.append(
            {
                **row,
                "recall": recall.tolist(),
                "precision": precision.tolist(),
                "trained_on": detectors[name].trained_on,
                "train_overlap": overlap_counts[name],
            }
        )
    outputs.write_plot(plot_path, plot_precision_recall(evaluations, title))
    outputs.write_json(report_path, {"about": title, "results": report_rows})
    return outputs.join_paragraphs(title, note, format_markdown_table(table_rows))


def _read_examples(
    config: BoundaryConfig, split: str, limit: int | None = None
) -> list[BoundaryExample]:
    if config.branch == "contour":
        return read_bsds(config.bsds_dir, split, limit)
    if not config.symmax_dir:
        raise InputError("--branch=symmetry requires --symmax_dir")
    return read_symmax(config.symmax_dir, config.bsds_dir, split, limit)


def _compute_network_map(network: NetworkLike, branch: str, image: np.ndarray) -> np.ndarray:
    maps = contour_and_symmetry(image, network)
    return maps.contour if branch == "contour" else maps.symmetry


def _load_detector(config: BoundaryConfig, name: str) -> _Detector:
    if name == "ridges":
        return _Detector(compute_ridge_map, "nothing")
    network = load_network(name, trunk_dir=config.trunk_dir)
    compute_map = functools.partial(_compute_network_map, network, config.branch)
    return _Detector(compute_map, network.trained_on)


def _count_overlap(
    config: BoundaryConfig, detector: _Detector, examples: Sequence[BoundaryExample]
) -> int:
    return overlap.count_boundary_overlap(
        detector.trained_on,
        config.branch,
        config.split,
        [example.id for example in examples],
        lambda split: [example.id for example in _read_examples(config, split)],
    )


def _evaluate_detector(
    config: BoundaryConfig, name: str, detector: _Detector, examples: Sequence[BoundaryExample]
) -> BoundaryEvaluation:
    thresholds = np.linspace(0, 1, config.threshold_count + 2)[1:-1]
    pairs = [
        (np.asarray(thin(detector.compute_map(example.image)).strength), example.ground_truth)
        for example in common.show_progress(examples, f"{name}: maps", len(examples))
    ]
    counts = count_matches_in_parallel(pairs, thresholds, TOLERANCES[config.branch])
    return BoundaryEvaluation(
        np.stack(list(common.show_progress(counts, f"{name}: matching", len(examples))))
    )


def plot_precision_recall(evaluations: Mapping[str, BoundaryEvaluation], title: str) -> Figure:
    """Plots one precision-recall curve for each boundary evaluation."""
    curves = {
        f"ODS {evaluation.compute_ods():.3f}: {name}": evaluation.compute_curve()
        for name, evaluation in evaluations.items()
    }
    figure = plots.plot_curves(curves, title, "Recall", "Precision")
    figure.axes[0].set_xlim(0, 1)
    return figure
