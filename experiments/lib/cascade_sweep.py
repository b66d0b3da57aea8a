"""Trains and evaluates many cascades that differ only in their solvers, with shared computation.

All of them share stage I's examples and each image's mosaic. Those with one stage I solver also
share its responses, its suppression and stage II's examples.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lib.fingerprints import fingerprint_dataset
from lib.result_cache import PartResult, Workdir
from proposal_jax.data.annotations import Annotation
from proposal_jax.evaluation.metrics import Evaluation, concatenate_evaluations, match_image
from proposal_jax.inference.tiling import read_whole_view
from proposal_jax.methods.cascade import stage1, stage2
from proposal_jax.methods.cascade.features import compute_gradient_mosaic
from proposal_jax.methods.cascade.model import (
    Cascade,
    CascadeFeatures,
    CascadeParams,
    CascadeWeights,
    WindowCandidates,
)
from proposal_jax.methods.cascade.settings import CASCADE_PAPER_SETTINGS, CascadeSettings, Solver
from proposal_jax.ops.nms import PaddedProposals, select_top_k
from proposal_jax.training.cascade.trainer import (
    sample_calibration_examples,
    sample_filter_examples,
    solve_calibration,
    solve_filters,
)
from proposal_jax.utils import parallel
from proposal_jax.utils.progress import Progress

MAX_PROPOSALS = 1000  # the maximum d2
ETAS = {36: 1 / 2, 121: 2 / 3, 196: 3 / 4}  # for each of the paper's K
SOLVERS: tuple[Solver, ...] = get_args(Solver)
# Exact suppression takes several times as long, for little more recall.
BASE_SETTINGS = dataclasses.replace(CASCADE_PAPER_SETTINGS, nms_rounds=4)


class Sweep(NamedTuple):
    """All pairs of these solvers. Stage II trains on `calibration_images` of `train_set`."""

    settings: CascadeSettings
    first_solvers: Sequence[Solver]
    second_solvers: Sequence[Solver]
    train_set: Sequence[Annotation]
    test_set: Sequence[Annotation]
    calibration_images: int
    seed: int = 0


def format_solver_pair(first: str, second: str) -> str:
    """Returns the name of the cascade with these solvers."""
    return f"{first} + {second}"


def run_sweep(
    sweep: Sweep, workdir: Workdir, name: str, progress: Progress
) -> dict[str, Evaluation]:
    """Returns each solver pair's evaluation, cached in `workdir` as the part `name`."""
    run_config = sweep._asdict() | {
        "settings": dataclasses.asdict(sweep.settings),
        "train_set": fingerprint_dataset(sweep.train_set),
        "test_set": fingerprint_dataset(sweep.test_set),
    }

    def show_progress(items: Iterable[Any], description: str, count: int) -> Iterable[Any]:
        return progress(items, f"{name}: {description}", count)

    def compute_result() -> PartResult:
        weights = _train_cascades(sweep, show_progress)
        return PartResult(_evaluate_cascades(sweep, weights, show_progress))

    return dict(workdir.get_or_compute(name, run_config, compute_result).evaluations)


def _stack_params(cascade: Cascade, weights: Sequence[CascadeWeights]) -> CascadeParams:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(cascade.make_params, weights))


@functools.partial(jax.jit, static_argnums=0)
def _run_stage1(
    cascade: Cascade, stacked_params: CascadeParams, image: Array, size: Array
) -> WindowCandidates:
    """Returns the stacked candidates of each of `stacked_params`, computed from one mosaic."""
    mosaic = compute_gradient_mosaic(image, size, cascade.layout)

    def extract_windows(params: CascadeParams) -> WindowCandidates:
        responses = stage1.compute_responses(mosaic, params.kernels, cascade.layout)
        return cascade.extract_windows(CascadeFeatures(image, size, responses, params))

    return jax.lax.map(extract_windows, stacked_params)


def _train_cascades(sweep: Sweep, progress: Progress) -> list[list[CascadeWeights]]:
    """Returns weights indexed by stage I solver, then by stage II solver."""
    cascade = Cascade(sweep.settings)
    stage1_key, stage2_key = jax.random.split(jax.random.key(sweep.seed))
    filter_examples = sample_filter_examples(cascade, sweep.train_set, stage1_key, progress)
    stage1_weights = [
        solve_filters(cascade, filter_examples, solver, stage1_key, progress)
        for solver in sweep.first_solvers
    ]
    stacked_params = _stack_params(cascade, stage1_weights)

    def list_candidates(image: np.ndarray, size: np.ndarray) -> list[WindowCandidates]:
        stacked = jax.device_get(_run_stage1(cascade, stacked_params, image, size))
        return list(itertools.starmap(WindowCandidates, zip(*stacked, strict=True)))

    calibration_examples = sample_calibration_examples(
        list_candidates,
        sweep.settings,
        sweep.train_set,
        stage2_key,
        progress,
        sweep.calibration_images,
    )
    return [
        [
            solve_calibration(cascade, weights, examples, solver, stage2_key)
            for solver in sweep.second_solvers
        ]
        for weights, examples in zip(stage1_weights, calibration_examples, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _run_cascades(
    cascade: Cascade,
    stacked_params: CascadeParams,
    calibrations: Float[Array, "first second sizes terms"],
    image: Array,
    size: Array,
) -> PaddedProposals:
    def run_stage2(windows: WindowCandidates, calibration: Array) -> PaddedProposals:
        scores = stage2.calibrate_responses(calibration, windows.size_index, windows.responses)
        return select_top_k(PaddedProposals(windows.boxes, scores, windows.valid), MAX_PROPOSALS)

    candidates = _run_stage1(cascade, stacked_params, image, size)
    return jax.vmap(jax.vmap(run_stage2, (None, 0)))(candidates, calibrations)


def _evaluate_cascades(
    sweep: Sweep, weights: list[list[CascadeWeights]], progress: Progress
) -> dict[str, Evaluation]:
    cascade = Cascade(sweep.settings)
    stacked_params = _stack_params(cascade, [row[0] for row in weights])
    calibrations = jax.device_put(
        np.array([[entry.calibration for entry in row] for row in weights])
    )

    def evaluate_image(annotation: Annotation) -> list[Evaluation]:
        view = read_whole_view(annotation.path)
        proposals = _run_cascades(cascade, stacked_params, calibrations, *view.pad())
        boxes, _, valid = jax.device_get(proposals)
        return [
            match_image(annotation, view.to_image(boxes[index][valid[index]]), "best_overlap")
            for index in np.ndindex(valid.shape[:2])
        ]

    stream = parallel.map_in_parallel(evaluate_image, sweep.test_set)
    by_cascade = zip(*progress(stream, "Evaluating", len(sweep.test_set)), strict=True)
    names = itertools.starmap(
        format_solver_pair, itertools.product(sweep.first_solvers, sweep.second_solvers)
    )
    return dict(zip(names, map(concatenate_evaluations, by_cascade), strict=True))
