import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import ndimage

import proposal_jax as pj

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(13, 21, 2)).astype(np.float32)
CORNERS = RNG.uniform(-12, 40, (40, 2))
BOXES = np.float32(np.hstack([CORNERS, CORNERS + RNG.uniform(0, 7, (40, 2)) ** 2]))
BOXES[:3] = [0, 0, 42, 26], [9, 9, 9, 9], [-200, -90, 300, 150]


def pool_reference(box, shape, scale, ratio):
    """Averages each bin's samples one by one, by the rules of torchvision's kernel."""
    x0, y0, x1, y1 = box.astype(float) * scale - 0.5
    bin_size = np.array([y1 - y0, x1 - x0]) / shape
    counts = [ratio if ratio > 0 else math.ceil(length) for length in bin_size]
    result = np.zeros((*shape, 2))
    for index, sample in itertools.product(np.ndindex(shape), np.ndindex(*counts)):
        point = [y0, x0] + bin_size * (index + (np.array(sample) + 0.5) / counts)
        if (point >= -1).all() and (point <= FEATURES.shape[:2]).all():
            points = [[point[0]] * 2, [point[1]] * 2, [0, 1]]
            result[index] += ndimage.map_coordinates(FEATURES, points, order=1, mode="nearest")
    return result / max(math.prod(counts), 1)


@pytest.mark.parametrize("ratio", [-1, 2])
def test_roi_align_any_box_matches_reference(ratio):
    pool = jax.jit(pj.roi_align, static_argnums=(2, 4))
    expected = [pool_reference(box, (3, 4), 0.5, ratio) for box in BOXES]
    np.testing.assert_allclose(pool(FEATURES, BOXES, (3, 4), 0.5, ratio), expected, atol=2e-5)


def test_roi_align_gradients_match_finite_differences():
    boxes = jnp.array([[2.3, 1.4, 15.2, 9.9]])
    pool = jax.jit(lambda features, boxes: pj.roi_align(features, boxes, 2))
    check_grads(pool, (jnp.asarray(FEATURES), boxes), 1, ["rev"], atol=0.02, rtol=0.02, eps=1e-3)


def test_roi_align_whole_map_under_vmap_is_identity():
    batch = np.stack([FEATURES, -FEATURES])
    pool = jax.jit(jax.vmap(lambda features: pj.roi_align(features, [[0, 0, 21, 13]], (13, 21))[0]))
    np.testing.assert_allclose(pool(batch), batch, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FEATURES[None], BOXES, 2), r"feature_map must be \[H, W, C\], not \[1, 13, 21, 2\]"),
        ((FEATURES, np.zeros((1, 5)), 2), r"boxes must be \[N, 4\], not \[1, 5\]"),
        ((FEATURES, BOXES, 0), "output_size must be an integer from 1"),
    ],
)
def test_roi_align_invalid_argument_is_named(arguments, message):
    with pytest.raises(pj.InputError, match=message):
        pj.roi_align(*arguments)
