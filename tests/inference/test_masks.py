import tracemalloc

import jax
import numpy as np
import pytest
from pycocotools import mask as coco_mask
from skimage import draw

import proposal_jax as pj
from lib import mask_benchmark
from proposal_jax.inference import masks as mask_module
from proposal_jax.inference.masks import BoxMasks
from proposal_jax.ops.platform import assume_platform

BOXES = np.float32([[40, 30, 160, 150], [200, 60, 320, 200]])


def compute_iou(a, b):
    return (a & b).sum(axis=(-2, -1)) / (a | b).sum(axis=(-2, -1))


@pytest.fixture(scope="module")
def scene():
    """A disk and a triangle on noise, and their masks."""
    masks = np.zeros((2, 240, 360), bool)
    masks[0][draw.disk((89.5, 99.5), 60)] = True
    masks[1][draw.polygon([60, 199, 199], [200, 200, 319])] = True
    pixels = np.random.default_rng(0).integers(40, 70, (240, 360, 3), dtype=np.uint8)
    pixels[masks[0]] = 220, 140, 60
    pixels[masks[1]] = 90, 200, 220
    return pixels, masks


def test_predict_masks_plain_shapes_are_segmented_within_their_boxes(scene):
    pixels, expected = scene
    actual = pj.predict_masks(pixels, BOXES)
    assert actual.dtype == bool
    assert compute_iou(actual, expected).min() > 0.9
    assert actual[0, 30:150, 40:160].sum() == actual[0].sum()
    assert "instance masks of VOC2007 trainval" in pj.load_mask_head().trained_on


def test_predict_masks_other_boxes_do_not_change_a_mask(scene):
    others = [[0, 0, 0, 0], [400, 300, 500, 400], [-50, -50, 900, 900]] * 12
    actual = pj.predict_masks(scene[0], [*others, *BOXES])
    np.testing.assert_array_equal(actual[-2:], pj.predict_masks(scene[0], BOXES))
    assert actual[:3].any(axis=(1, 2)).tolist() == [False, False, True]
    assert pj.predict_masks(scene[0], []).shape == (0, 240, 360)


def test_predict_masks_working_size_resolves_small_objects(scene):
    pixels = np.pad(scene[0][::4, ::4], ((1300, 140), (1700, 210), (0, 0)), constant_values=55)
    masks = pj.predict_masks(pixels, BOXES / 4 + [1700, 1300] * 2, working_size=2000)
    assert compute_iou(masks[:, 1300:1360, 1700:1790], scene[1][:, ::4, ::4]).min() > 0.8


@pytest.mark.slow
def test_mask_head_apply_under_jit_matches_predict_masks(scene):
    head = pj.load_mask_head()
    images = np.pad(scene[0], ((0, 16), (0, 24), (0, 0)), constant_values=255)[None]
    logits = jax.jit(head.apply)(head.params, images, np.int32([[240, 360]]), BOXES[None])
    actual = BoxMasks(BOXES, list(np.asarray(logits[0])), (240, 360)).to_array()
    assert compute_iou(actual, pj.predict_masks(scene[0], BOXES)).min() > 0.999


def make_blobs(count=1):
    """Two components, of which one touches the box's edge."""
    y, x = np.mgrid[:24, :24]
    logits = np.float32(np.maximum(7 - np.hypot(y - 8, x - 4), 4 - np.hypot(y - 18, x - 18)))
    return BoxMasks(np.float32([[100, 50, 700, 450]] * count), [logits] * count, (500, 800))


def test_to_polygons_rasterize_to_the_array():
    (polygons,) = make_blobs().to_polygons()
    encoded = coco_mask.frPyObjects([points.ravel().tolist() for points in polygons], 500, 800)
    assert len(polygons) == 2
    assert (
        compute_iou(coco_mask.decode(coco_mask.merge(encoded)) > 0, make_blobs().to_array()) > 0.98
    )


def test_to_array_above_resident_limit_is_equal_and_allocates_one_mask(monkeypatch):
    expected = make_blobs(50).to_array()
    monkeypatch.setattr(mask_module, "_MAX_RESIDENT_BYTES", 1000)
    tracemalloc.start()
    actual = make_blobs(50).to_array()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < expected.nbytes / 8
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_predict_masks_coco_sample_reaches_its_accuracy(data_dir):
    dataset = mask_benchmark.read_coco_masks(
        data_dir / "coco/annotations/instances_val2017.json", data_dir / "coco/val2017"
    )
    row = mask_benchmark.measure_accuracy({"head": pj.predict_masks}, dataset)[0]
    assert row["head"] >= 0.7


@pytest.mark.slow
def test_mask_head_apply_gradient_reaches_decoder_and_boxes(scene):
    head = pj.load_mask_head()
    batch = jax.device_put((scene[0][None], np.int32([[240, 360]])))

    def sum_logits(decoder, boxes):
        params = head.params | {"decoder": decoder}
        return head.apply(params, *batch, boxes).sum()

    with assume_platform():
        gradients = jax.jit(jax.grad(sum_logits, (0, 1)))(head.params["decoder"], BOXES[None])
    assert all(0 < np.abs(leaf).max() < np.inf for leaf in jax.tree.leaves(gradients))
