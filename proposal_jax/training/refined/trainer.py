"""Trains the head on a frozen backbone, in sharded batches or with one image per CPU core."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from proposal_jax.core.params import Params
from proposal_jax.data.annotations import Annotation
from proposal_jax.inference.tiling import TILE_SIDE
from proposal_jax.methods.refined.fpn import extract_backbone_features
from proposal_jax.methods.refined.loss import GroundTruth, compute_image_loss
from proposal_jax.methods.refined.params import (
    PREDICTOR_PATHS,
    flatten_head,
    init_head_params,
    unflatten_head,
)
from proposal_jax.methods.refined.settings import RefinedSettings
from proposal_jax.networks.backbones.base import Backbone, FeatureMaps
from proposal_jax.networks.backbones.registry import build_backbone
from proposal_jax.ops.platform import assume_platform, map_batch
from proposal_jax.registry import get_method_spec
from proposal_jax.training.cascade.trainer import train_cascade
from proposal_jax.training.job import TrainingJob
from proposal_jax.training.loop import RunConfig, TrainState, run_training_loop
from proposal_jax.training.optimizer import build_optimizer
from proposal_jax.training.refined.augmentation import MAX_OBJECTS, sample_training_image
from proposal_jax.training.sampler import get_shuffled_item
from proposal_jax.training.steps import make_train_step
from proposal_jax.utils.files import compute_checksum
from proposal_jax.utils.progress import Progress, Report, no_report

_SAVE_EVERY = 500
_FINE_TUNING_LR_SCALE = 0.25

_init_head_params = jax.jit(init_head_params, static_argnums=0)


class _Examples(NamedTuple):
    """The inputs of `compute_image_loss`, with a leading batch axis."""

    feature_maps: FeatureMaps
    ground_truth: GroundTruth


@functools.partial(jax.jit, static_argnums=0)
def _build_example(
    backbone: Backbone, params: Params, image: jax.Array, ground_truth: GroundTruth
) -> _Examples:
    example = _Examples(extract_backbone_features(backbone, params, image), ground_truth)
    return jax.tree.map(lambda leaf: leaf[None], example)


@jax.jit
@jax.value_and_grad
def _compute_loss_and_gradients(
    params: Params,
    examples: _Examples,
    indices: jax.Array,
    key: jax.Array,
    background_weight: float,
) -> jax.Array:
    """Sums over `examples`. Their `indices` select the random numbers, whatever the batching."""

    def compute_loss(example: _Examples, index: jax.Array) -> jax.Array:
        example_key = jax.random.fold_in(key, index)
        return compute_image_loss(params, *example, example_key, background_weight)

    with assume_platform():
        return map_batch(compute_loss, examples, indices).sum()


def _compute_input_checksum(dataset: Sequence[Annotation], initial_params: Params | None) -> int:
    annotations = (image.id.encode() + image.boxes.tobytes() for image in dataset)
    arrays = (leaf.tobytes() for leaf in jax.tree.leaves(initial_params))
    return compute_checksum(itertools.chain(annotations, arrays))


def train_head(
    dataset: Sequence[Annotation],
    settings: RefinedSettings,
    backbone_params: Params,
    initial_params: Params | None,
    key: jax.Array,
    checkpoint_directory: Path,
    progress: Progress,
    *,
    report: Report = no_report,
    working_size: int | None = None,
    min_step_count: int = 0,
) -> Params:
    """Returns the head's parameters, fine-tuned from `initial_params` or trained from scratch."""
    seed = jax.random.key_data(key).tolist()
    init_key, sampling_key = jax.random.split(key)
    backbone = build_backbone(settings.backbone)
    backbone_params = jax.device_put(backbone_params)
    batch_size = settings.step_images
    labeled_images = [image for image in dataset if len(image.boxes)]
    tiles_per_image = max((working_size or 0) / TILE_SIDE, 1) ** 2
    epoch_step_count = math.ceil(
        settings.epochs * len(labeled_images) * tiles_per_image / batch_size
    )
    step_count = max(epoch_step_count, min_step_count)
    learning_rate_scale = 1 if initial_params is None else _FINE_TUNING_LR_SCALE
    optimizer = build_optimizer(
        settings.learning_rate * learning_rate_scale, step_count, PREDICTOR_PATHS
    )

    def make_example(index: int) -> _Examples:
        annotation = get_shuffled_item(labeled_images, index, seed)
        rng = np.random.default_rng([*seed, 1, index])
        image, boxes = sample_training_image(
            annotation, labeled_images, settings.input_side, rng, working_size
        )
        padded_boxes = np.pad(boxes.astype(np.float32), ((0, MAX_OBJECTS - len(boxes)), (0, 0)))
        ground_truth = GroundTruth(
            *jax.device_put((padded_boxes, np.arange(MAX_OBJECTS) < len(boxes)))
        )
        return _build_example(backbone, backbone_params, image, ground_truth)

    train_step, sharding = make_train_step(
        functools.partial(
            _compute_loss_and_gradients,
            key=sampling_key,
            background_weight=settings.unlabelled_weight,
        ),
        make_example,
        optimizer,
        batch_size,
        settings.reuse,
    )
    input_checksum = _compute_input_checksum(labeled_images, initial_params)
    values = dataclasses.asdict(settings) | {"seed": seed, "input_checksum": input_checksum}
    if working_size:
        values["working_size"] = working_size
    if step_count > epoch_step_count:
        values["min_step_count"] = min_step_count
    run_config = RunConfig(get_method_spec(settings).family, values)
    params = _init_head_params(backbone, init_key) if initial_params is None else initial_params
    state = TrainState(params, jax.jit(optimizer.init)(params))
    state = jax.device_put(state, sharding)
    state = run_training_loop(
        train_step,
        state,
        step_count,
        checkpoint_directory,
        run_config,
        _SAVE_EVERY,
        progress,
        report,
    )
    return jax.device_get(state.params)


def train_refined(job: TrainingJob[Any]) -> dict[str, np.ndarray]:
    """Returns the arrays of the cascade and of the head."""
    settings: RefinedSettings = job.settings
    backbone_params = job.load_backbone(settings.backbone)  # first, so that a failure comes early
    cascade_arrays = train_cascade(job)
    initial_params = None
    if job.initial_arrays is not None:
        initial_params = unflatten_head(build_backbone(settings.backbone), job.initial_arrays)
    head_params = train_head(
        job.dataset,
        settings,
        backbone_params,
        initial_params,
        jax.random.fold_in(job.key, 3),
        job.checkpoint_directory,
        job.progress,
        report=job.report,
        working_size=job.working_size,
        min_step_count=job.min_step_count,
    )
    return cascade_arrays | flatten_head(head_params)
