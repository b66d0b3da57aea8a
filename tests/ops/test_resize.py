import cv2
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from proposal_jax.ops.resize import compute_area_taps, resize_square


@given(st.integers(16, 300), st.integers(1, 2000))
def test_compute_area_taps_any_lengths_returns_normalized_weights_within_source(
    target_length, source_length
):
    first, weights = compute_area_taps(
        np.arange(-2, target_length + 2),
        target_length,
        source_length,
        -(-source_length // target_length) + 1,
    )
    assert (weights.sum(axis=0) == 1).all()
    assert (weights >= 0).all()
    source_indices = (first + np.arange(len(weights))[:, None])[weights > 0]
    assert source_indices.min() == 0
    assert source_indices.max() == source_length - 1


@pytest.mark.parametrize(("side", "interpolation"), [(64, cv2.INTER_AREA), (480, cv2.INTER_LINEAR)])
def test_resize_square_padded_image_matches_opencv(photo, side, interpolation):
    padded_image = np.full((460, 460, 3), 255, np.uint8)
    padded_image[:300, :451] = photo
    square = jax.jit(resize_square, static_argnums=2)(
        padded_image, np.array([300, 451], np.int32), side
    )
    expected = cv2.resize(photo.astype(np.float32), (side, side), interpolation=interpolation)
    np.testing.assert_allclose(np.transpose(square, (2, 0, 1)), expected, atol=1)
