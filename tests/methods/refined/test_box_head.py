"""Feature sampling, box deltas, label assignment and the loss, against independent references."""

import jax
import numpy as np
from scipy import ndimage

from proposal_jax.methods.refined import geometry
from proposal_jax.methods.refined.fpn import generate_anchor_points
from proposal_jax.methods.refined.loss import (
    GroundTruth,
    compute_assignment_weights,
    compute_quality_loss,
)
from proposal_jax.ops.roi_align import flatten_pyramid, sample_bilinear


def test_sample_bilinear_inside_and_outside_matches_scipy():
    rng = np.random.default_rng(0)
    maps = [rng.normal(size=(side, side, 1)).astype(np.float32) for side in (12, 6, 3)]
    levels = np.arange(9, dtype=np.int32) % 3
    x, y = rng.uniform(-0.6, 1.6, (2, 9, 50)).astype(np.float32)
    sample = jax.jit(lambda *inputs: sample_bilinear(flatten_pyramid(maps), *inputs))
    actual = np.asarray(sample(levels, x, y))
    for row, level in enumerate(levels):
        coordinates = np.array([y[row], x[row]]) * len(maps[level])
        expected = ndimage.map_coordinates(
            maps[level][:, :, 0], coordinates, order=1, mode="grid-constant"
        )
        np.testing.assert_allclose(actual[row, :, 0], expected, atol=1e-5)


def test_apply_deltas_random_input_stays_inside_image():
    boxes, deltas = np.random.default_rng(0).normal(0.5, 1, (2, 500, 4)).astype(np.float32)
    actual = np.asarray(jax.jit(geometry.apply_deltas)(boxes, deltas))
    assert actual.min() >= 0
    assert actual.max() <= 1
    assert (actual[:, 2:] > actual[:, :2]).all()


def test_apply_deltas_one_box_shifts_by_fractions_of_its_size():
    boxes = np.float32([[0.2, 0.2, 0.6, 0.4]])
    actual = jax.jit(geometry.apply_deltas)(boxes, np.float32([[-0.25, 0.5, 0, 1]]))
    np.testing.assert_allclose(actual, [[0.1, 0.3, 0.6, 0.6]], atol=1e-6)


def test_assignment_weights_two_objects_match_their_centers_and_scales():
    boxes = np.float32([[0.7, 0.1, 0.75, 0.16], [0.05, 0.2, 0.8, 0.9], [0, 0, 0, 0]])
    compute_weights = jax.jit(compute_assignment_weights, static_argnums=1)
    weights = np.asarray(compute_weights(GroundTruth(boxes, boxes[:, 2] > 0), 384))
    points, strides = generate_anchor_points(384)
    np.testing.assert_allclose(weights.sum(axis=1), [1, 1, 0], atol=1e-5)
    np.testing.assert_allclose(weights[:2] @ points, [[0.725, 0.13], [0.425, 0.55]], atol=0.01)
    np.testing.assert_allclose(1 / strides[weights[:2].argmax(axis=1)], [48, 12], rtol=1e-5)


def test_quality_loss_background_box_is_down_weighted():
    p = 1 / (1 + np.exp(-2))
    expected = [-0.2 * np.log(1 - p), -np.log(p) / 8 - 7 * np.log(1 - p) / 8]
    actual = jax.jit(compute_quality_loss)(np.float32([2, 2]), np.float32([0, 0.5]), 0.2)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
