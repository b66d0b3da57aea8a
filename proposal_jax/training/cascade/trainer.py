"""Trains the cascade: for each stage, one pass over the images and one SVM solve."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from proposal_jax.data.annotations import Annotation
from proposal_jax.errors import InputError
from proposal_jax.inference.tiling import list_training_views, open_at_working_length
from proposal_jax.methods.cascade.features import compute_gradient_mosaic, get_channel_count
from proposal_jax.methods.cascade.model import (
    Cascade,
    CascadeParams,
    CascadeWeights,
    WindowCandidates,
)
from proposal_jax.methods.cascade.settings import CascadeSettings, Solver
from proposal_jax.ops import svm
from proposal_jax.ops.boxes import flip_boxes_horizontally
from proposal_jax.training.cascade import fitting
from proposal_jax.training.cascade.sampling import (
    Reservoir,
    assign_labels,
    extract_patches,
    sample_negatives,
    sample_positives,
)
from proposal_jax.training.job import TrainingJob
from proposal_jax.utils import parallel
from proposal_jax.utils.progress import Progress

_PAIR_COUNT = 100_000  # ranking constraints per problem
_PRIOR_POSITIVE_COUNT = 500  # the weight of a pretrained filter in fine-tuning, in positives
_MAX_CALIBRATION_EXAMPLES = 500_000  # of positives, and of negatives


class Examples(NamedTuple):
    """One stage's training set."""

    positives: Reservoir
    negatives: Reservoir


class _TrainingView(NamedTuple):
    padded_image: np.ndarray
    size: np.ndarray
    targets: np.ndarray  # the objects that are not difficult
    objects: np.ndarray  # including the difficult ones, which are positives only in stage I
    rng: np.random.Generator


def _make_rng(key: jax.Array, stream_index: int) -> np.random.Generator:
    bits = jax.random.bits(jax.random.fold_in(key, stream_index), (4,))
    return np.random.default_rng(np.asarray(bits))


def _map_views[Result](
    function: Callable[[_TrainingView], Result],
    dataset: Sequence[Annotation],
    include_flipped: bool,
    key: jax.Array,
    working_size: int | None,
) -> Iterator[list[Result]]:
    """Yields, for each image, `function` of each of its views. Images run in parallel."""
    seed = np.asarray(jax.random.bits(key, (4,))).tolist()

    def process_image(index: int) -> list[Result]:
        annotation = dataset[index]
        rng = np.random.default_rng([*seed, index])
        with open_at_working_length(annotation.path, working_size) as image:
            views = list_training_views(image, annotation.boxes, working_size)
        del image
        results = []
        for view, is_enclosed in views:
            boxes = view.from_image(annotation.boxes[is_enclosed])
            variants = [(view, boxes)]
            if include_flipped:
                flipped = view._replace(pixels=cv2.flip(view.pixels, 1))
                variants.append((flipped, flip_boxes_horizontally(boxes, view.pixels.shape[1])))
            for variant, objects in variants:
                targets = objects[~annotation.difficult[is_enclosed]]
                results.append(function(_TrainingView(*variant.pad(), targets, objects, rng)))
        return results

    return parallel.map_in_parallel(process_image, range(len(dataset)))


def _configure_solver(
    solver: Solver,
    positive_images: np.ndarray,
    negative_images: np.ndarray,
    rng: np.random.Generator,
) -> tuple[fitting.Pairs | None, svm.Norm]:
    """Returns the ranking constraints of `solver`, if it has any, and its norm."""
    pairs = None
    if "ranking" in solver:
        pairs = fitting.sample_pairs(positive_images, negative_images, _PAIR_COUNT, rng)
    return pairs, "l1" if solver.startswith("l1") else "l2"


@functools.partial(jax.jit, static_argnums=0)
def _compute_mosaic(cascade: Cascade, image: jax.Array, size: jax.Array) -> jax.Array:
    return compute_gradient_mosaic(image, size, cascade.layout).astype(jnp.uint8)


@functools.partial(jax.jit, static_argnums=0)
def _run_stage1(
    cascade: Cascade, params: CascadeParams, image: jax.Array, size: jax.Array
) -> WindowCandidates:
    return cascade.extract_windows(cascade.extract_features(params, image, size))


def sample_filter_examples(
    cascade: Cascade,
    dataset: Sequence[Annotation],
    key: jax.Array,
    progress: Progress,
    working_size: int | None = None,
) -> Examples:
    """Returns stage I's examples: feature patches, grouped by window size."""
    layout = cascade.layout
    settings = cascade.settings
    negatives_per_view = math.ceil(settings.negatives / len(dataset) / (1 + settings.mirror))

    def sample_view(view: _TrainingView) -> list[tuple[np.ndarray, np.ndarray]]:
        mosaic = np.asarray(_compute_mosaic(cascade, view.padded_image, view.size))
        samples = (
            sample_positives(layout, view.size, view.objects),
            sample_negatives(layout, view.size, view.objects, negatives_per_view, view.rng),
        )
        return [
            (windows.size_index, extract_patches(layout, mosaic, windows)) for windows in samples
        ]

    size_count = len(layout.sizes)
    patch_length = get_channel_count(settings) * layout.kernel_size**2
    rng = _make_rng(key, 1)
    is_shared = settings.shared_negatives
    positives = Reservoir(size_count, settings.positives, patch_length)
    negatives = Reservoir(1 if is_shared else size_count, settings.negatives, patch_length)
    stream = _map_views(sample_view, dataset, settings.mirror, key, working_size)
    for image_index, views in enumerate(progress(stream, "Stage I: sampling", len(dataset))):
        for (positive_sizes, positive_patches), (negative_sizes, negative_patches) in views:
            positives.add_rows(positive_sizes, positive_patches, image_index, rng)
            negatives.add_rows(negative_sizes * (not is_shared), negative_patches, image_index, rng)
    if (max_count := positives.seen_counts.max()) < settings.min_positives:
        raise InputError(
            f"too few objects: min_positives is {settings.min_positives}, "
            f"but no window size has more than {max_count} positives"
        )
    return Examples(positives, negatives)


def solve_filters(
    cascade: Cascade, examples: Examples, solver: Solver, key: jax.Array, progress: Progress
) -> CascadeWeights:
    """Returns stage I's weights, with a zero calibration."""
    layout = cascade.layout
    settings = cascade.settings
    trained = examples.positives.seen_counts >= settings.min_positives

    def solve_filter(size_index: int) -> np.ndarray:
        positives, positive_images = examples.positives.get_rows(size_index)
        negative_group = 0 if settings.shared_negatives else size_index
        negatives, negative_images = examples.negatives.get_rows(negative_group)
        rng = _make_rng(key, 2 + size_index)
        pairs, norm = _configure_solver(solver, positive_images, negative_images, rng)
        normalized = positives / np.float32(255), negatives / np.float32(255)
        return fitting.fit_filter(*normalized, pairs, norm, settings.stage1_cost)

    size_count = len(layout.sizes)
    filter_shape = get_channel_count(settings), layout.kernel_size, layout.kernel_size
    solutions = np.zeros((size_count, math.prod(filter_shape) + 1), np.float32)
    stream = parallel.map_in_parallel(solve_filter, np.flatnonzero(trained).tolist())
    solutions[trained] = list(progress(stream, "Stage I: solving", int(trained.sum())))
    filters = solutions[:, :-1].reshape(size_count, *filter_shape) / 255
    calibration = np.zeros((size_count, settings.segments + 1), np.float32)
    return CascadeWeights(filters, solutions[:, -1], calibration, trained)


def _interpolate_weights(
    weights: CascadeWeights, positive_counts: np.ndarray, pretrained: Mapping[str, np.ndarray]
) -> CascadeWeights:
    """Returns the mean of each size's pretrained and new filter, weighted by positive counts."""
    counts = positive_counts * weights.trained
    totals = np.maximum(counts + _PRIOR_POSITIVE_COUNT * pretrained["trained"], 1)
    fraction = (counts / totals).astype(np.float32)
    filters = pretrained["filters"]
    biases = pretrained["biases"]
    return weights._replace(
        filters=filters + fraction[:, None, None, None] * (weights.filters - filters),
        biases=biases + fraction * (weights.biases - biases),
        trained=weights.trained | pretrained["trained"],
    )


def _restore_unmatched_sizes(
    weights: CascadeWeights, pretrained: Mapping[str, np.ndarray]
) -> CascadeWeights:
    """Restores the pretrained filter and calibration of the sizes that matched no new object."""
    calibration = pretrained["calibration"]
    segment_count = weights.calibration.shape[1] - 1
    if calibration.shape != weights.calibration.shape:  # `segments` changed
        slopes = calibration[:, :-1].mean(axis=1, keepdims=True)
        calibration = np.hstack([slopes.repeat(segment_count, axis=1), calibration[:, -1:]])
    restored = CascadeWeights(*(array.copy() for array in weights))
    is_unmatched = pretrained["trained"] & ~weights.trained
    sources = {**pretrained, "calibration": calibration}
    for name, array in restored._asdict().items():
        array[is_unmatched] = sources[name][is_unmatched]
    return restored


def sample_calibration_examples(
    run_stage1: Callable[[np.ndarray, np.ndarray], Sequence[WindowCandidates]],
    settings: CascadeSettings,
    dataset: Sequence[Annotation],
    key: jax.Array,
    progress: Progress,
    max_images: int | None = None,
    working_size: int | None = None,
) -> list[Examples]:
    """Returns stage II's examples, whose rows are a window's size index and then its responses.

    Args:
        run_stage1: maps a padded image and its size to one or more sets of candidates. The result
            has an entry for each set.
        max_images: if given, only a random subset of `dataset` of this size is read.
    """
    rng = _make_rng(key, 1)
    max_negatives = math.ceil(_MAX_CALIBRATION_EXAMPLES / len(dataset))
    if max_images is not None and max_images < len(dataset):
        dataset = [dataset[index] for index in rng.permutation(len(dataset))[:max_images].tolist()]

    def sample_view(view: _TrainingView) -> list[list[np.ndarray]]:
        samples = []
        for candidates in run_stage1(view.padded_image, view.size):
            boxes, valid, size_index, responses = map(np.asarray, candidates)
            labeled_indices = assign_labels(
                boxes[valid], view.targets, view.objects, max_negatives, settings, view.rng
            )
            rows = np.column_stack([size_index, responses])[valid]
            samples.append([rows[indices] for indices in labeled_indices])
        return samples

    def make_reservoir() -> Reservoir:
        return Reservoir(1, _MAX_CALIBRATION_EXAMPLES, settings.segments + 1, np.float32)

    examples: list[Examples] = []
    stream = _map_views(sample_view, dataset, False, key, working_size)
    for image_index, views in enumerate(progress(stream, "Stage II: sampling", len(dataset))):
        for samples in views:
            examples = examples or [Examples(make_reservoir(), make_reservoir()) for _ in samples]
            for reservoir, rows in zip(chain(*examples), chain(*samples), strict=True):
                reservoir.add_rows(np.zeros(len(rows), int), rows, image_index, rng)
    for positives, negatives in examples:
        if not (positives.seen_counts[0] and negatives.seen_counts[0]):
            raise InputError(
                f"stage II needs positives and negatives, but stage I gave "
                f"{positives.seen_counts[0]} positives and {negatives.seen_counts[0]} negatives"
            )
    return examples


def solve_calibration(
    cascade: Cascade, weights: CascadeWeights, examples: Examples, solver: Solver, key: jax.Array
) -> CascadeWeights:
    """Returns stage I's `weights` with stage II's calibration."""
    positive_rows, positive_images = examples.positives.get_rows()
    negative_rows, negative_images = examples.negatives.get_rows()
    pairs, norm = _configure_solver(solver, positive_images, negative_images, _make_rng(key, 2))
    positives, negatives = (
        (rows[:, 0].astype(np.int32), rows[:, 1:]) for rows in (positive_rows, negative_rows)
    )
    size_count = len(weights.trained)
    calibration = fitting.fit_calibration(
        positives, negatives, pairs, size_count, norm, cascade.settings.stage2_cost
    )
    # The calibration of a size without positives is meaningless, so that size is disabled.
    has_positives = np.bincount(positives[0], minlength=size_count) > 0
    return weights._replace(calibration=calibration, trained=weights.trained & has_positives)


def train_cascade(job: TrainingJob[CascadeSettings]) -> dict[str, np.ndarray]:
    """Returns the arrays of a trained or fine-tuned cascade."""
    settings = job.settings
    cascade = Cascade(settings)
    stage1_key, stage2_key = jax.random.split(job.key)
    examples = sample_filter_examples(
        cascade, job.dataset, stage1_key, job.progress, job.working_size
    )
    weights = solve_filters(cascade, examples, settings.stage1_solver, stage1_key, job.progress)
    if job.initial_arrays is not None:
        weights = _interpolate_weights(weights, examples.positives.seen_counts, job.initial_arrays)
    params = cascade.make_params(weights)
    (examples,) = sample_calibration_examples(
        lambda image, size: [_run_stage1(cascade, params, image, size)],
        settings,
        job.dataset,
        stage2_key,
        job.progress,
        working_size=job.working_size,
    )
    weights = solve_calibration(cascade, weights, examples, settings.stage2_solver, stage2_key)
    if job.initial_arrays is not None:
        weights = _restore_unmatched_sizes(weights, job.initial_arrays)
    return weights._asdict()
