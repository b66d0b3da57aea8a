"""Measures the recall, throughput and latency of methods and peers, for `benchmark.py`."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
from matplotlib.figure import Figure

from lib import baselines, bootstrap, comparison, latency, outputs, overlap, timing
from lib.baselines import BenchmarkResult
from lib.datasets import DatasetSpec, load_dataset
from lib.fingerprints import fingerprint_dataset, fingerprint_model
from lib.presets import PRESETS, load_method
from lib.result_cache import IMAGES_PER_PART, PartResult, Workdir
from proposal_jax.cli import common
from proposal_jax.data.annotations import Annotation
from proposal_jax.errors import InputError
from proposal_jax.evaluation.metrics import MAX_REPORTED_COUNT, validate_protocols
from proposal_jax.inference.runner import get_default_batch_size
from proposal_jax.registry import load_network
from proposal_jax.utils import files
from proposal_jax.utils.markdown import Row

PEER_LABELS = {
    "bing": "BING",
    "edge_boxes": "EdgeBoxes",
    "selective_search": "SS fast",
    "selective_search_quality": "SS quality",
    "prior": "Blind prior",
}
_FIGURE_NAMES = "by_count", "by_iou", "recall_time", "examples"
_REPORT_KIND = outputs.define_json_kind(
    "a report of benchmark.py", ["about", "throughput", "latency"]
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkConfig:
    """The flags of `benchmark.py`, whose help texts describe them."""

    dataset: DatasetSpec
    methods: Sequence[str]
    max_proposals: int
    batch_size: int | None
    trunk_dir: str | None
    peers: Sequence[str]
    peer_python: str | None
    bing_model: str | None
    contour_network: str
    measure_throughput: bool
    measure_latency: bool
    latency_proposal_counts: Sequence[int]
    latency_batch_sizes: Sequence[int]
    allow_train_overlap: bool


class _Benchmark:
    """Runs each measurement of `config` on `dataset`, or reads it from `workdir`."""

    def __init__(self, config: BenchmarkConfig, dataset: Sequence[Annotation], workdir: Workdir):
        self._config = config
        self._dataset = dataset
        self._workdir = workdir
        self._paths = [image.path for image in dataset]
        # The fingerprint reads every image, so no method is timed with a cold disk cache.
        self._shared_inputs = {
            "data": fingerprint_dataset(dataset),
            "hardware": timing.describe_hardware(),
        }

    def measure_latency(self, method: str) -> Row:
        """Returns the time of each interface of `method`."""
        config = self._config
        model = load_method(method, config.latency_proposal_counts[0], config.trunk_dir)

        def measure_interfaces() -> PartResult:
            row = latency.measure_single_calls(model, self._paths, config.latency_proposal_counts)
            for batch_size in config.latency_batch_sizes:
                row |= latency.measure_batches(model, self._paths, batch_size)
            if jax.default_backend() != "cpu":
                cpu = jax.devices("cpu")[0]
                row["boxes as on the CPU"] = latency.compute_device_agreement(
                    model, self._paths, cpu
                )
            row |= latency.measure_command(method, self._paths[0], config.trunk_dir)
            return PartResult(measurements=row)

        inputs = self._shared_inputs | {
            "model": fingerprint_model(model),
            "counts": config.latency_proposal_counts,
            "batches": config.latency_batch_sizes,
        }
        result = self._workdir.get_or_compute(
            f"{quote(method, '')}_calls", inputs, measure_interfaces
        )
        return {"method": method, **result.measurements}

    def measure_throughput(self, peers: Sequence[str]) -> dict[str, PartResult]:
        """Returns the recall and time of every method and each of `peers`, by table label."""
        jobs: list[tuple[str, Callable[[str], PartResult], str]]
        jobs = [(method, self._measure_method, method) for method in self._config.methods]
        jobs += [(PEER_LABELS[peer], self._measure_peer, peer) for peer in peers]
        return {
            label: measure(name)
            for label, measure, name in common.show_progress(jobs, "Methods", len(jobs))
        }

    def _measure_method(self, method: str) -> PartResult:
        config = self._config
        model = load_method(method, config.max_proposals, config.trunk_dir)
        inputs = {"model": fingerprint_model(model), "batch_size": config.batch_size}
        batch_size = config.batch_size
        compile_once = functools.cache(
            functools.partial(baselines.compile_model, model, self._paths, batch_size)
        )

        def run_model(paths: Sequence[Path]) -> BenchmarkResult:
            compile_once()
            return baselines.run_model(model, batch_size, paths)

        part_size = IMAGES_PER_PART * (batch_size or get_default_batch_size(model))
        return self._evaluate_cached(method, config.max_proposals, inputs, run_model, part_size)

    def _measure_peer(self, peer: str) -> PartResult:
        config = self._config
        # The other peers always compute all their boxes, so one run serves every count.
        max_proposals = config.max_proposals if peer == "edge_boxes" else MAX_REPORTED_COUNT
        if peer == "prior":
            training_images = _load_prior_dataset(config)
            inputs = {"training data": fingerprint_dataset(training_images)}
            run = functools.partial(baselines.run_prior, training_images, max_proposals)
            return self._evaluate_cached(peer, max_proposals, inputs, run, len(self._dataset))

        job = baselines.PeerJob(str(config.peer_python), peer, max_proposals, config.bing_model)
        inputs = {"peer_python": baselines.fingerprint_interpreter(job)}
        run = functools.partial(baselines.run_opencv, job)
        if peer == "edge_boxes":
            network = load_network(config.contour_network, trunk_dir=config.trunk_dir)
            inputs["contours"] = fingerprint_model(network)
            run = functools.partial(baselines.run_edge_boxes, job, network)
        elif peer == "bing":
            inputs["bing_model"] = files.compute_path_checksum(str(config.bing_model))
        return self._evaluate_cached(peer, max_proposals, inputs, run)

    def _evaluate_cached(
        self,
        name: str,
        max_proposals: int,
        inputs: Mapping[str, Any],
        run: Callable[[Sequence[Path]], BenchmarkResult],
        part_size: int = IMAGES_PER_PART,
    ) -> PartResult:
        protocols = ["coco"] if self._config.dataset.annotations else ["best_overlap", "dollar"]
        validate_protocols(self._dataset, protocols)

        def evaluate_part(images: Sequence[Annotation]) -> PartResult:
            result = run([image.path for image in images])
            return comparison.evaluate_result(images, result, protocols)

        parts = self._workdir.compute_in_parts(
            f"{quote(name, '')}_{max_proposals}_",
            {**self._shared_inputs, **inputs, "protocols": protocols},
            self._dataset,
            evaluate_part,
            part_size,
        )
        return comparison.join_results(parts, len(self._dataset))


def run_benchmark(
    config: BenchmarkConfig, workdir: str | None, overwrite: bool, output_path: str | None
) -> str:
    """Runs the benchmark and returns its tables.

    Args:
        config: what to measure.
        workdir: receives the cached measurements, the tables and the figures, if given.
        overwrite: whether to repeat the measurements that `workdir` has.
        output_path: receives the tables as JSON, if given.
    """
    # Latency includes compilation.
    jax.config.update("jax_enable_compilation_cache", not config.measure_latency)
    if config.measure_latency and (presets := PRESETS.keys() & config.methods):
        raise InputError(f"the command line has no preset {min(presets)}; pass --nolatency")
    dataset = load_dataset(config.dataset)
    peers = _select_peers(config)
    title = f"{len(dataset)} images from files; {timing.describe_hardware()}"
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache = Workdir(Path(workdir or temporary_directory), overwrite)
        report_workdir = dataclasses.replace(
            cache, directory=cache.directory / f"top{config.max_proposals}"
        )
        report_workdir.validate_report(_FIGURE_NAMES if config.measure_throughput else ())
        if output_path:
            files.validate_output_path(output_path, _REPORT_KIND, overwrite=True)
        overlap_counts = _count_overlaps(config, dataset, peers)
        note = overlap.validate_overlap(overlap_counts, len(dataset), config.allow_train_overlap)

        benchmark = _Benchmark(config, dataset, cache)
        # Latency runs first, so that its first calls are cold.
        latency_methods = config.methods if config.measure_latency else []
        latency_rows = [benchmark.measure_latency(method) for method in latency_methods]
        results = benchmark.measure_throughput(peers) if config.measure_throughput else {}

        timed_peers = {peer: PEER_LABELS[peer] for peer in peers if peer != "prior"}
        throughput_rows = comparison.tabulate_throughput(results, timed_peers, config.max_proposals)
        tables = {title: throughput_rows}
        if config.max_proposals >= MAX_REPORTED_COUNT:
            evaluations = comparison.get_matched_evaluations(results)
            tables["Table 1, at IoU 0.7, with 95% intervals"] = bootstrap.tabulate_recall(
                evaluations
            )
        if latency_rows:
            tables["Interfaces"] = latency.transpose_rows(latency_rows)
        figures = _plot_figures(config, dataset, results) if workdir and results else {}
        text = report_workdir.write_report(tables, figures, note)
    if output_path:
        report = {"about": title, "throughput": throughput_rows, "latency": latency_rows}
        outputs.write_json(output_path, report | {"train_overlap": overlap_counts})
    return text


def _select_peers(config: BenchmarkConfig) -> list[str]:
    """Returns the requested peers, without OpenCV's if there is no `peer_python`."""
    peers = [peer for peer in config.peers if config.peer_python or peer == "prior"]
    if "bing" in peers and not Path(config.bing_model or os.devnull).is_dir():
        raise InputError(
            f"--bing_model={config.bing_model or ''}: expected the directory of BING's model"
        )
    return peers


def _load_prior_dataset(config: BenchmarkConfig) -> list[Annotation]:
    return load_dataset(DatasetSpec(config.dataset.data_dir, "trainval"))


def _count_overlaps(
    config: BenchmarkConfig, dataset: Sequence[Annotation], peers: Sequence[str]
) -> dict[str, int]:
    """Returns how many images of `dataset` each evaluated method, and the prior, was trained on."""
    if not config.measure_throughput:
        return {}
    counts = {}
    for method in config.methods:
        trained_on = load_method(method, config.max_proposals, config.trunk_dir).trained_on
        counts[method] = overlap.count_box_overlap(
            trained_on, dataset, config.dataset.data_dir, config.dataset.annotations
        )
    if "prior" in peers:
        training_images = _load_prior_dataset(config)
        counts[PEER_LABELS["prior"]] = overlap.count_shared_images(training_images, dataset)
    return counts


def _plot_figures(
    config: BenchmarkConfig, dataset: Sequence[Annotation], results: Mapping[str, PartResult]
) -> dict[str, Figure]:
    evaluations = comparison.get_matched_evaluations(results)
    figures = (
        comparison.plot_recall_by_count(evaluations, config.max_proposals),
        comparison.plot_recall_by_iou(evaluations, config.max_proposals),
        comparison.plot_recall_against_time(results, config.methods, config.max_proposals),
        comparison.plot_examples(results, dataset),
    )
    return dict(zip(_FIGURE_NAMES, figures, strict=True))
