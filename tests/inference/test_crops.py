import cv2
import numpy as np
import pytest

import proposal_jax as pj


def test_crop_boxes_same_size_returns_the_pixels_with_context(photo):
    (crop,) = pj.crop_boxes(photo, [[30, 20, 70, 40]], (30, 60), context=0.25)
    np.testing.assert_array_equal(crop, photo[15:45, 20:80])


def test_crop_boxes_large_reduction_matches_area_average(photo):
    (crop,) = pj.crop_boxes(photo, [[13, 7, 451, 300]], 16)
    expected = cv2.resize(photo[7:, 13:], (16, 16), interpolation=cv2.INTER_AREA)
    assert np.abs(crop.astype(int) - expected).mean() < 4


def test_crop_boxes_empty_and_outside_boxes_take_nearest_pixel(photo):
    crops = pj.crop_boxes(photo, [[900, 900, 950, 950], [0, 0, 0, 0]], 1)
    np.testing.assert_array_equal(crops[:, 0, 0], [photo[-1, -1], photo[0, 0]])
    assert pj.crop_boxes(photo, [], 8).shape == (0, 8, 8, 3)


@pytest.mark.parametrize("options", [{"size": (1, 2, 3)}, {"size": 8, "context": -1}])
def test_crop_boxes_invalid_argument_is_named(photo, options):
    with pytest.raises(pj.InputError, match=f"{list(options)[-1]} must be"):
        pj.crop_boxes(photo, [], **options)
