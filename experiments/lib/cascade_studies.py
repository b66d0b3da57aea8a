"""Runs Zhang and Torr's studies of the cascade: solvers, class-specific models and speed."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from lib import cascade_speed, cascade_sweep, cascade_sweep_report, overlap, timing
from lib.datasets import DatasetSpec, get_training_split, load_dataset
from lib.fingerprints import fingerprint_dataset
from lib.result_cache import PartResult, Workdir
from proposal_jax.cli import common
from proposal_jax.core.settings import apply_overrides
from proposal_jax.data.annotations import Annotation, filter_images_by_class
from proposal_jax.evaluation.metrics import Evaluation
from proposal_jax.methods.cascade.settings import CascadeSettings


class SweepConfig(NamedTuple):
    """The inputs of a study that trains cascades. `size_counts` are the values of K."""

    data_dir: str
    split: str
    settings: CascadeSettings
    size_counts: Sequence[int]
    calibration_image_count: int
    allow_train_overlap: bool


def run_solver_sweep(config: SweepConfig, seed_count: int, workdir: Workdir) -> str:
    """Writes Fig. 5 to 9 and Tables 2 and 3 to `workdir`, and returns the tables."""
    training_images, test_images = _load_splits(config)
    overlap_counts = {"cascade": overlap.count_shared_images(training_images, test_images)}
    note = overlap.validate_overlap(overlap_counts, len(test_images), config.allow_train_overlap)
    workdir.validate_report(cascade_sweep_report.FIGURE_NAMES)

    def evaluate_solvers(size_count: int, seed: int) -> dict[str, Evaluation]:
        sweep = cascade_sweep.Sweep(
            _apply_size_count(config.settings, size_count),
            cascade_sweep.SOLVERS,
            cascade_sweep.SOLVERS,
            training_images,
            test_images,
            config.calibration_image_count,
            seed,
        )
        return cascade_sweep.run_sweep(
            sweep, workdir, f"K{size_count}_seed{seed}", common.show_progress
        )

    results = {
        size_count: [evaluate_solvers(size_count, seed) for seed in range(seed_count)]
        for size_count in config.size_counts
    }
    tables = cascade_sweep_report.tabulate_sweep(results)
    return workdir.write_report(tables, cascade_sweep_report.plot_sweep(results), note)


def run_class_sweep(config: SweepConfig, classes: Sequence[str], workdir: Workdir) -> str:
    """Writes Fig. 3, from one cascade per class and K, to `workdir`, and returns its table."""
    training_images, test_images = _load_splits(config)
    class_splits = {
        name: (
            filter_images_by_class(training_images, [name]),
            filter_images_by_class(test_images, [name]),
        )
        for name in classes
    }
    overlap_counts = {
        name: overlap.count_shared_images(*splits) for name, splits in class_splits.items()
    }
    note = overlap.validate_overlap(overlap_counts, len(test_images), config.allow_train_overlap)
    workdir.validate_report(["fig3"])

    def evaluate_class(name: str, size_count: int) -> Evaluation:
        sweep = cascade_sweep.Sweep(
            _apply_size_count(config.settings, size_count),
            [config.settings.stage1_solver],
            [config.settings.stage2_solver],
            *class_splits[name],
            config.calibration_image_count,
        )
        part_name = f"K{size_count}_{quote(name, '')}"
        (evaluation,) = cascade_sweep.run_sweep(
            sweep, workdir, part_name, common.show_progress
        ).values()
        return evaluation

    results = {
        name: {f"K = {count}": evaluate_class(name, count) for count in config.size_counts}
        for name in class_splits
    }
    tables = cascade_sweep_report.tabulate_classes(results)
    return workdir.write_report(tables, {"fig3": cascade_sweep_report.plot_classes(results)}, note)


def run_speed_sweep(
    dataset: Sequence[Annotation],
    base_settings: CascadeSettings,
    size_counts: Sequence[int],
    segment_counts: Sequence[int],
    filter_sizes: Sequence[int],
    workdir: Workdir,
) -> str:
    """Writes Fig. 4, the time for each K, R and filter size, to `workdir`; returns its table."""
    workdir.validate_report(["fig4"])
    paths = [image.path for image in dataset]
    inputs = {"data": fingerprint_dataset(dataset), "hardware": timing.describe_hardware()}

    def measure_case(size_count: int, segment_count: int, filter_size: int) -> Mapping[str, float]:
        overrides = {"segments": segment_count, "filter_size": filter_size}
        settings = _apply_size_count(base_settings, size_count, **overrides)
        return workdir.get_or_compute(
            f"K{size_count}_R{segment_count}_W{filter_size}",
            inputs | {"settings": dataclasses.asdict(settings)},
            lambda: PartResult(measurements=cascade_speed.measure_latency(settings, paths)),
        ).measurements

    cases = list(itertools.product(size_counts, segment_counts, filter_sizes))
    timings = {
        case: measure_case(*case) for case in common.show_progress(cases, "Timing", len(cases))
    }
    format_cell = "{mean:.0f} ± {deviation:.0f}".format_map
    rows = [
        {"K": size_count, "R": segment_count}
        | {
            f"{size}x{size}": format_cell(timings[size_count, segment_count, size])
            for size in filter_sizes
        }
        for size_count, segment_count in itertools.product(size_counts, segment_counts)
    ]
    title = f"Fig. 4, in ms from a file to 1,000 boxes; {timing.describe_hardware()}"
    return workdir.write_report({title: rows}, {"fig4": cascade_speed.plot_latency(timings)})


def _load_splits(config: SweepConfig) -> tuple[list[Annotation], list[Annotation]]:
    training_images = load_dataset(DatasetSpec(config.data_dir, get_training_split(config.split)))
    return training_images, load_dataset(DatasetSpec(config.data_dir, config.split))


def _apply_size_count(
    settings: CascadeSettings, size_count: int, **overrides: int
) -> CascadeSettings:
    return apply_overrides(settings, {"eta": cascade_sweep.ETAS[size_count], **overrides})
