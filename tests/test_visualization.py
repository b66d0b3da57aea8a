import numpy as np
import pytest
from PIL import ImageDraw

import proposal_jax as pj
from proposal_jax.ops.boxes import box_iou


def test_draw_matches_matched_objects_are_green_and_missed_ones_red():
    image = np.zeros((100, 200, 3), np.uint8)
    objects = [[10, 10, 60, 90], [110, 10, 160, 90]]
    drawing = np.asarray(pj.draw_matches(image, [[14, 10, 66, 90], [140, 50, 190, 99]], objects))
    assert drawing[60, [10, 65, 110, 189]].tolist() == [
        [0, 200, 90],
        [255] * 3,
        [255, 50, 50],
        [0] * 3,
    ]
    assert np.asarray(pj.draw_matches(image, [], objects))[60, 10].tolist() == [255, 50, 50]
    assert not image.any()


def test_draw_superpixels_two_regions_give_one_boundary():
    image = np.zeros((600, 800, 3), np.uint8)
    image[:, 320:] = 200
    labels = pj.superpixels(image, 2)
    np.testing.assert_array_equal(labels, image[:, :, 0] > 0)
    is_changed = (np.asarray(pj.draw_superpixels(image, labels)) != image).any(axis=2)
    assert np.unique(np.nonzero(is_changed)[1]).tolist() == [319]


def test_draw_overlapping_boxes_puts_first_on_top():
    drawing = pj.draw(np.zeros((100, 200, 3), np.uint8), [[10, 10, 60, 90], [10, 10, 90, 90]])
    assert np.asarray(drawing)[60, [10, 89]].tolist() == [[255, 51, 51], [51, 111, 255]]


def test_draw_maps_strength_is_drawn_dark_beside_image():
    image = np.full((4, 6, 3), 70, np.uint8)
    drawing = pj.draw_maps(image, np.zeros((4, 6)), np.ones((4, 6)))
    assert np.asarray(drawing)[0, ::6, 0].tolist() == [70, 255, 0]


@pytest.mark.parametrize("draw", [pj.draw_maps, pj.draw_superpixels])
def test_draw_array_of_other_shape_names_both_shapes(draw):
    with pytest.raises(pj.InputError, match=r"has shape \[5, 6\], but .* \[4, 6\]"):
        draw(np.zeros((4, 6, 3), np.uint8), np.zeros((5, 6), int))


def test_draw_crowded_labels_never_overlap(monkeypatch):
    areas = []

    def record_text(context, origin, text, color, font):
        areas.append(context.textbbox(origin, text, font))

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_text)
    corners = np.random.default_rng(0).uniform(0, 12, (30, 2))
    proposals = pj.Proposals(np.hstack([corners, corners + 280]), -np.arange(30.0))
    pj.draw(np.zeros((300, 300, 3), np.uint8), proposals, scores=True)
    assert len(areas) >= 8
    assert not np.triu(box_iou(np.float32(areas), np.float32(areas)), 1).any()


def test_draw_masks_blend_in_their_boxes_colors_with_first_on_top():
    masks = np.zeros((2, 100, 100), bool)
    masks[0, 40:60] = masks[1, 50:70] = True
    drawing = pj.draw(np.full((100, 100, 3), 100, np.uint8), [[0, 0, 100, 100]] * 2, masks=masks)
    assert np.asarray(drawing)[[30, 55, 65], 50].tolist() == [
        [100] * 3,
        [177, 75, 75],
        [75, 105, 177],
    ]
    with pytest.raises(
        pj.InputError, match=r"masks has shape \[2, 100, 100\], not \[1, 100, 100\]"
    ):
        pj.draw(drawing, [[0, 0, 1, 1]], masks=masks)
