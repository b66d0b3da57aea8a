import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references

from proposal_jax.ops.boxes import box_iou, clip_boxes, masks_to_boxes


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["numpy", "jit"])
def test_box_iou_random_boxes_matches_reference(transform):
    rng = np.random.default_rng(0)
    first = references.make_random_boxes(rng, 9)
    second = references.make_random_boxes(rng, 14)
    expected = [[references.compute_reference_iou(a, b) for b in second] for a in first]
    np.testing.assert_allclose(transform(box_iou)(first, second), expected, atol=1e-6)


def test_box_iou_empty_boxes_returns_zero():
    empty = np.zeros((1, 4), np.float32)
    assert box_iou(empty, empty).tolist() == [[0]]


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.float32])
def test_clip_boxes_outside_image_clips_to_width_and_height(dtype):
    boxes = jnp.array([[[-3, 2, 50, 50]], [[1, -1, 25, 9]]], dtype)
    actual = jax.jit(clip_boxes)(boxes, jnp.array([10, 30]))
    assert actual.tolist() == [[[0, 2, 30, 10]], [[1, 0, 25, 9]]]
    assert actual.dtype == dtype


def test_masks_to_boxes_label_map_returns_exclusive_bounds():
    labels = jnp.array([[0, 0, 9, 2], [9, 0, 2, 9], [9, 9, 9, 2]])
    y, x = np.indices(labels.shape, np.int32, sparse=True)
    first, empty, last = jax.jit(masks_to_boxes, static_argnums=3)(labels, x, y, 3).tolist()
    assert first == [0, 0, 2, 2]
    assert last == [2, 0, 4, 3]
    assert empty[0] > empty[2]
