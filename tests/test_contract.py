"""What every method promises.

Each shape or count is another compiled program. The default run covers one program of each method.
"""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from skimage import data

import proposal_jax as pj
from proposal_jax.inference.preprocessing import pad_batch
from proposal_jax.ops.boxes import box_iou
from proposal_jax.ops.platform import assume_accelerator, assume_platform
from proposal_jax.registry import METHODS

STORED_DIRECTORY = Path(__file__).parent / "stored"
VGG16 = "contour_symmetry_vgg16"
CASCADES = "cascade", "cascade_paper"
NETWORK_METHODS = "contour_symmetry", VGG16, "refined"
QUICK_METHODS = METHODS.keys() - {VGG16}

# The image count and the measured AR@100, on the first images of `voc_test_sample.txt`.
AVERAGE_RECALLS = {
    "cascade": (198, 0.327),
    "cascade_paper": (198, 0.244),
    "refined": (198, 0.678),
    "sas": (198, 0.347),
    "contour_symmetry": (198, 0.516),
    VGG16: (12, 0.427),
}


def parametrize_methods(quick=QUICK_METHODS):
    """Runs a test for every method. Those not in `quick` are marked slow."""
    cases = [
        pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in METHODS
    ]
    return pytest.mark.parametrize("method", cases)


def assert_well_formed(proposals, height, width):
    assert proposals.boxes.dtype == proposals.scores.dtype == np.float32
    assert proposals.boxes.shape == (len(proposals), 4)
    assert len(proposals) <= 1000
    assert np.isfinite(proposals.scores).all()
    assert (np.diff(proposals.scores) <= 0).all()
    assert (proposals.boxes >= 0).all()
    assert (proposals.boxes[:, 2:] <= [width, height]).all()
    assert (proposals.boxes[:, 2:] > proposals.boxes[:, :2]).all()
    assert len(np.unique(proposals.boxes, axis=0)) == len(proposals)


@parametrize_methods()
def test_propose_sample_images_match_golden_proposals(method):
    """A change to these must also increment the method's `results_version`."""
    for name in ("chelsea", "coffee", "rocket"):
        with np.load(STORED_DIRECTORY / "golden_proposals.npz") as golden:
            expected = golden[f"{method}/{name}"]
        actual = pj.propose(getattr(data, name)(), method)[: len(expected)]
        iou = box_iou(expected[:, :4], actual.boxes)
        score_errors = np.abs(actual.scores[iou.argmax(axis=1)] - expected[:, 4])
        # Another CPU can round a convolution differently, which moves a few boxes and scores.
        tolerance, min_fraction = (0.02, 0.8) if method in NETWORK_METHODS else (1e-4, 0.98)
        assert ((iou.max(axis=1) > 0.999) & (score_errors < tolerance)).mean() >= min_fraction, name


@parametrize_methods()
@pytest.mark.parametrize("shape", [(1, 300), (300, 732), (700, 40), (4001, 6003)], ids=str)
def test_propose_any_size_gives_well_formed_boxes(method, photo, shape):
    proposals = pj.propose(np.tile(photo, (14, 14, 1))[: shape[0], : shape[1]], method)
    assert_well_formed(proposals, *shape)
    assert min(shape) < 100 or len(proposals) >= 50


@parametrize_methods(quick=(*CASCADES, "refined"))
def test_propose_small_images_give_well_formed_boxes(method, photo):
    for height, width in ((1, 1), (3, 7), (100, 100)):
        proposals = pj.propose(photo[:height, :width], method)
        assert_well_formed(proposals, height, width)
    assert len(proposals) >= 50


@parametrize_methods()
def test_propose_flat_image_gives_well_formed_boxes(method):
    assert_well_formed(pj.propose(np.full((200, 300, 3), 90, np.uint8), method), 200, 300)


@parametrize_methods()
def test_propose_astronaut_finds_head(method):
    head = np.array([[150, 15, 300, 190]], np.float32)
    assert box_iou(head, pj.propose(data.astronaut(), method).boxes).max() >= 0.5


@parametrize_methods()
def test_propose_enlarged_image_gives_enlarged_boxes(method):
    small = data.coffee()[:375, :500]
    large = small.repeat(3, axis=0).repeat(3, axis=1)
    expected = 3 * pj.propose(small, method).boxes
    np.testing.assert_allclose(pj.propose(large, method).boxes, expected, rtol=1e-6)


def apply_to_padded_crops(method, photo, for_accelerator):
    """Yields each crop's result in a batch with nonzero padding, and its result alone."""
    model = pj.load(method, 700)
    # XLA rounds a network differently at the smallest padded shape, which can reorder near ties.
    narrow = photo[::-1, :150] if method in NETWORK_METHODS else photo[::-3, :250:2]
    images = [photo[:120, :333], photo, narrow]
    batch, sizes = pad_batch(images, 470, 3)
    for padded, (height, width) in zip(batch, sizes, strict=True):
        padded[height:] = 255
        padded[:, width:] = 77
    with assume_accelerator() if for_accelerator else assume_platform():
        outputs = jax.device_get(jax.jit(model.apply)(model.params, batch, sizes))
    assert [output.shape for output in outputs] == [(3, 700, 4), (3, 700), (3, 700)]
    for image, boxes, scores, valid in zip(images, *outputs, strict=True):
        yield pj.Proposals(boxes[valid], scores[valid]), pj.propose(image, method)[:700]


@parametrize_methods(quick=["cascade"])
def test_apply_padding_batch_and_count_leave_boxes_unchanged(method, photo):
    for actual, expected in apply_to_padded_crops(method, photo, method not in NETWORK_METHODS):
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["contour_symmetry", "refined"])
def test_apply_accelerator_program_changes_few_boxes(method, photo):
    """A batched convolution can round differently, which changes edge groups and near ties."""
    for actual, expected in apply_to_padded_crops(method, photo, for_accelerator=True):
        assert (box_iou(expected.boxes, actual.boxes).max(axis=1) > 0.999).mean() > 0.85
        np.testing.assert_allclose(actual.scores[:10], expected.scores[:10], rtol=0.01)


@parametrize_methods(quick=CASCADES)
def test_apply_exports_for_accelerators_in_full_precision(method):
    model = pj.load(method)
    export = jax.export.export(jax.jit(model.apply), platforms=("cuda", "tpu"))
    program = export(model.params, *pad_batch([], 500, 2)).mlir_module()  # refuses host callbacks
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
    assert all(line.count("HIGHEST") == 2 for line in products)
    assert bool(products) == (method in NETWORK_METHODS)
    assert not re.search("xb?f16>", program)


@parametrize_methods()
def test_load_shipped_model_has_default_settings_and_names_its_data(method):
    model = pj.load(method)
    assert model.settings == METHODS[method].settings
    is_trained = "box labels of VOC2007 trainval (5011 images" in model.trained_on
    assert is_trained == (METHODS[method].train is not None)
    assert is_trained != ("tuned on the ground-truth boxes of VOC2007 val" in model.trained_on)


@parametrize_methods(quick=CASCADES)
def test_propose_many_voc_sample_keeps_measured_average_recall(method, voc_dir):
    image_count, expected = AVERAGE_RECALLS[method]
    ids = (STORED_DIRECTORY / "voc_test_sample.txt").read_text().split()[:image_count]
    dataset = [image for image in pj.read_voc(voc_dir, "test") if image.id in ids]
    assert len(dataset) == image_count
    proposals = pj.propose_many((image.path for image in dataset), method)
    actual = pj.evaluate(dataset, proposals)["best_overlap"].average_recall(100)
    assert actual == pytest.approx(expected, abs=0.02)
