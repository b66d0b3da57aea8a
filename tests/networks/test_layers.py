import jax
import numpy as np
import pytest
from scipy import ndimage

from proposal_jax.networks.layers import upsample_2x, upsample_bilinear


@pytest.mark.parametrize(("stride", "center_offset"), [(2, 0), (4, 1.5), (16, 7.5)])
def test_upsample_bilinear_padded_input_matches_scipy(stride, center_offset):
    values = np.random.default_rng(0).normal(size=(7, 9)).astype(np.float32)
    height = 4 * stride + 1
    width = 6 * stride
    upsample = jax.jit(upsample_bilinear, static_argnums=(2, 3))
    actual = np.asarray(upsample(values, np.int32([height, width]), stride, center_offset))
    coordinates = (np.indices((height, width)) - center_offset) / stride
    expected = ndimage.map_coordinates(values[:5, :6], coordinates, order=1, mode="nearest")
    np.testing.assert_allclose(actual[:height, :width], expected, atol=1e-5)


def test_upsample_2x_random_input_matches_scipy():
    values = np.random.default_rng(3).normal(size=(3, 4, 1)).astype(np.float32)
    coordinates = np.indices((6, 8)) / 2
    expected = ndimage.map_coordinates(values[:, :, 0], coordinates, order=1, mode="grid-constant")
    np.testing.assert_allclose(jax.jit(upsample_2x)(values), expected[:, :, None], atol=1e-6)
