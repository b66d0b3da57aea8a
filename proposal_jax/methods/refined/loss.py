"""Samples one image's training boxes, and computes the head's loss on them.

A predicted box that overlaps no ground truth may contain an unlabeled object, so its loss is
down-weighted. A random box is almost never tight around an object, so its loss has full weight.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from proposal_jax.core.params import Params
from proposal_jax.methods.refined import geometry
from proposal_jax.methods.refined.box_head import IOU_EXPONENT, apply_box_head
from proposal_jax.methods.refined.fpn import (
    ANCHOR_SCALE,
    PyramidFeatures,
    apply_fpn,
    generate_anchor_points,
    get_input_side,
)
from proposal_jax.methods.refined.params import BOX_HEAD_KEY, FPN_KEY
from proposal_jax.networks.backbones.base import FeatureMaps
from proposal_jax.ops.boxes import box_iou

_FOREGROUND_IOU = 0.2

# The training boxes per image, by origin.
_RANDOM_COUNT = 16
_JITTERED_COUNT = 32  # ground truth with noise
_ASSIGNED_COUNT = 24  # dense predictions of anchor points that are assigned to an object
_CONFIDENT_COUNT = 24  # dense predictions with a high predicted IoU
_REGRESSED_COUNT = 48  # any of the above, after the box head's deltas


class GroundTruth(NamedTuple):
    """An image's normalized boxes, padded with empty ones."""

    boxes: Float[Array, "m 4"]
    valid: Bool[Array, "m"]


def _match_ground_truth(
    boxes: Float[Array, "n 4"], ground_truth: GroundTruth
) -> tuple[Float[Array, "n"], Float[Array, "n 4"]]:
    """Returns the highest IoU of every box, and the ground-truth box that gives it."""
    ious = box_iou(stop_gradient(boxes), ground_truth.boxes)
    return ious.max(axis=1), ground_truth.boxes[ious.argmax(axis=1)]


def compute_quality_loss(
    logits: Float[Array, "n"], ious: Float[Array, "n"], background_weight: Array | float
) -> Float[Array, "n"]:
    """Returns the cross-entropy of the predicted IoU, scaled for background boxes."""
    weights = jnp.where(ious >= _FOREGROUND_IOU, 1, background_weight)
    return weights * optax.sigmoid_binary_cross_entropy(logits, ious**IOU_EXPONENT)


def compute_assignment_weights(
    ground_truth: GroundTruth, input_side: int
) -> Float[Array, "m anchors"]:
    """Returns every object's distribution over anchor points, Gaussian in position and scale."""
    anchor_points, anchor_strides = generate_anchor_points(input_side)
    sizes = geometry.get_box_sizes(ground_truth.boxes)[:, :2]
    centers = (ground_truth.boxes[:, :2] + ground_truth.boxes[:, 2:]) / 2
    position_cost = sum(
        jnp.square(anchor_points[None, :, axis] - centers[:, axis, None])
        / (jnp.square(0.15 * sizes[:, axis, None]) + jnp.square(0.4 * anchor_strides[None]))
        for axis in (0, 1)
    )
    ideal_strides = jnp.clip(
        jnp.sqrt(sizes.prod(axis=1)) / ANCHOR_SCALE, anchor_strides.min(), anchor_strides.max()
    )
    octave_differences = jnp.log2(ideal_strides)[:, None] - jnp.log2(anchor_strides)[None]
    scale_cost = jnp.square(octave_differences / 0.5)
    weights = jax.nn.softmax(-(position_cost + scale_cost) / 2, axis=1)
    return weights * ground_truth.valid[:, None].astype(float)


def _compute_dense_loss(
    pyramid: PyramidFeatures,
    ground_truth: GroundTruth,
    assignment: Float[Array, "m anchors"],
    background_weight: float,
) -> Float[Array, ""]:
    targets = ground_truth.boxes[assignment.argmax(axis=0)]
    errors = jnp.abs(pyramid.boxes - targets) / geometry.get_box_sizes(targets)
    regression_loss = (assignment.max(axis=0) * jnp.log1p(4 * errors).sum(axis=1)).sum() / 16
    ious, _ = _match_ground_truth(geometry.clip_normalized_boxes(pyramid.boxes), ground_truth)
    quality_loss = compute_quality_loss(pyramid.iou_logits, ious, background_weight).sum() / 300
    return regression_loss + quality_loss


def _sample_indices(key: Array, weights: Array, count: int) -> Array:
    return jax.random.choice(key, len(weights), (count,), p=weights + 1e-9)


def _sample_training_boxes(
    box_head_params: Params,
    pyramid: PyramidFeatures,
    ground_truth: GroundTruth,
    assignment: Float[Array, "m anchors"],
    key: Array,
) -> Float[Array, "n 4"]:
    """Returns the boxes to train the box head on. The `_RANDOM_COUNT` random ones come first."""
    keys = iter(jax.random.split(key, 8))
    sizes = jnp.exp(jax.random.uniform(next(keys), (_RANDOM_COUNT, 2), minval=-2.8, maxval=0))
    centers = jax.random.uniform(next(keys), (_RANDOM_COUNT, 2))
    random_boxes = geometry.box_cxcywh_to_xyxy(centers, sizes)
    log_stds = jax.random.uniform(next(keys), (_JITTERED_COUNT, 1), minval=-3.5, maxval=-1)
    object_indices = _sample_indices(next(keys), ground_truth.valid.astype(float), _JITTERED_COUNT)
    jitter = jnp.exp(log_stds) * jax.random.normal(next(keys), (_JITTERED_COUNT, 4))
    jittered_boxes = geometry.apply_deltas(ground_truth.boxes[object_indices], jitter)
    assigned_indices = _sample_indices(next(keys), assignment.max(axis=0), _ASSIGNED_COUNT)
    confidences = jax.nn.sigmoid(pyramid.iou_logits)
    confident_indices = _sample_indices(next(keys), confidences, _CONFIDENT_COUNT)
    dense_boxes = [pyramid.boxes[assigned_indices], pyramid.boxes[confident_indices]]
    boxes = jnp.concatenate([random_boxes, jittered_boxes, *dense_boxes])
    boxes = geometry.clip_normalized_boxes(boxes)
    subset = jax.random.permutation(next(keys), boxes)[:_REGRESSED_COUNT]
    deltas = apply_box_head(box_head_params, pyramid, subset).deltas
    return jnp.concatenate([boxes, geometry.apply_deltas(subset, deltas)])


def compute_image_loss(
    params: Params,
    feature_maps: FeatureMaps,
    ground_truth: GroundTruth,
    key: Array,
    background_weight: float,
) -> Float[Array, ""]:
    """Returns the loss of the dense predictor, plus the box head's on boxes sampled with `key`."""
    pyramid = apply_fpn(params[FPN_KEY], feature_maps)
    assignment = compute_assignment_weights(ground_truth, get_input_side(feature_maps))
    boxes = _sample_training_boxes(
        stop_gradient(params[BOX_HEAD_KEY]), stop_gradient(pyramid), ground_truth, assignment, key
    )
    predictions = apply_box_head(params[BOX_HEAD_KEY], pyramid, boxes)

    ious, targets = _match_ground_truth(boxes, ground_truth)
    refined_boxes = geometry.apply_deltas(boxes, predictions.deltas)
    refined_ious, _ = _match_ground_truth(refined_boxes, ground_truth)
    weights = jnp.where(jnp.arange(len(boxes)) < _RANDOM_COUNT, 1, background_weight)
    quality_loss = compute_quality_loss(predictions.iou_logits, ious, weights)
    quality_loss += compute_quality_loss(predictions.refined_iou_logits, refined_ious, weights) / 2
    # The Laplace negative log-likelihood gives ambiguous edges smaller gradients than clear ones.
    errors = jnp.abs(predictions.deltas - (targets - boxes) / geometry.get_box_sizes(boxes))
    nll = (errors / predictions.laplace_scales + jnp.log(predictions.laplace_scales)).mean(axis=1)
    regression_loss = jnp.where(ious >= _FOREGROUND_IOU, ious, 0) * nll
    box_head_loss = (2 * quality_loss + regression_loss).mean()
    return box_head_loss + _compute_dense_loss(pyramid, ground_truth, assignment, background_weight)
