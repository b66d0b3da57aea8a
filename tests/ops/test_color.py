import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from proposal_jax.ops.color import average_pool, convert_color


@pytest.mark.parametrize("space", ["lab", "hsv", "hue"])
def test_convert_color_natural_image_matches_opencv(photo, space):
    normalized = photo.astype(np.float32) / 255
    lab = cv2.cvtColor(normalized, cv2.COLOR_RGB2Lab) * [2.55, 1, 1] + [0, 128, 128]
    hsv = cv2.cvtColor(normalized, cv2.COLOR_RGB2HSV) * [255 / 360, 255, 255]
    expected = {"lab": lab, "hsv": hsv, "hue": hsv[:, :, [0, 0, 0]]}[space]
    rgb = np.moveaxis(photo, 2, 0).astype(np.float32)
    actual = np.asarray(jax.jit(convert_color, static_argnums=1)(rgb, space))
    np.testing.assert_allclose(np.moveaxis(actual, 0, 2), expected, atol=1.2)


def test_average_pool_odd_size_ignores_padding():
    plane = jnp.array([[2, 4, 10, 99], [4, 6, 20, 99], [99] * 4], jnp.uint8)
    actual = jax.jit(average_pool, static_argnums=2)(plane, jnp.array([2, 3]), 2)
    assert actual.tolist()[0] == [4, 15]
