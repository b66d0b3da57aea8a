import jax
import numpy as np
import pytest
from scipy import ndimage

import proposal_jax as pj


@pytest.mark.parametrize("degrees", range(0, 180, 15))
def test_thin_wide_line_returns_centerline_and_normal(degrees):
    normal = np.radians(degrees)
    y, x = np.indices((61, 61))
    distance = (x - 30.2) * np.cos(normal) + (y - 30.1) * np.sin(normal)
    edges = jax.device_get(pj.thin(np.exp(-(distance**2) / 18).astype(np.float32)))
    is_edge = (edges.strength > 0.05)[10:-10, 10:-10]
    assert np.abs(distance[10:-10, 10:-10][is_edge]).max() < 0.75
    assert ndimage.label(is_edge, np.ones((3, 3)))[1] == 1
    assert is_edge.sum() >= 40
    assert np.abs(np.sin(edges.normal[10:-10, 10:-10][is_edge] - normal)).max() < 0.03
    assert edges.normal.min() >= 0
    assert edges.normal.max() <= np.float32(np.pi)


def test_thin_random_map_matches_scipy():
    strength = np.random.default_rng(0).random((30, 40), np.float32)
    edges = jax.device_get(pj.thin(strength))
    blurred = ndimage.gaussian_filter(strength, 1, mode="nearest", radius=3)
    step = np.stack([np.sin(edges.normal), np.cos(edges.normal)])
    neighbors = [
        ndimage.map_coordinates(blurred, np.indices((30, 40)) + offset, order=1)
        for offset in (step, -step)
    ]
    expected = np.where(blurred > np.maximum(*neighbors), blurred, 0)
    np.testing.assert_allclose(edges.strength[1:-1, 1:-1], expected[1:-1, 1:-1], atol=1e-5)


def test_thin_padded_batch_matches_single_maps():
    maps = np.random.default_rng(1).random((3, 30, 40), np.float32)
    sizes = np.array([[30, 40], [17, 25], [1, 1]], np.int32)
    batched = np.asarray(jax.vmap(pj.thin)(maps, sizes).strength)
    for padded, actual, (height, width) in zip(maps, batched, sizes, strict=True):
        expected = pj.thin(padded[:height, :width]).strength
        np.testing.assert_allclose(actual[:height, :width], expected, atol=1e-6)
        assert not actual[height:].any()
        assert not actual[:, width:].any()


def test_thin_constant_map_returns_no_edges():
    assert not pj.thin(np.full((20, 20), 0.7, np.float32)).strength.any()


def test_thin_three_dimensional_input_raises():
    with pytest.raises(pj.InputError, match=r"a map must be \[H, W\], not \[4, 4, 3\]"):
        pj.thin(np.zeros((4, 4, 3)))
