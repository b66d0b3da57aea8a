"""Boxes and superpixels that users pass."""

import numpy as np
import pytest
from references import make_random_boxes
from skimage import data, segmentation

import proposal_jax as pj
from proposal_jax.inference.preprocessing import pad_batch
from proposal_jax.ops.boxes import box_iou

SMALL_SETTINGS = {
    "spaces": ["lab"],
    "mixes": ["all"],
    "superpixel_counts": [120],
    "nms_threshold": 0.99,
}


@pytest.mark.parametrize(
    "method",
    [
        "cascade",
        "refined",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("sas", "contour_symmetry")),
    ],
)
def test_rank_best_proposal_gets_score_of_propose(method):
    image = data.coffee().repeat(2, axis=0).repeat(2, axis=1)
    proposals = pj.propose(image, method)
    others = make_random_boxes(np.random.default_rng(0), 1500, 1300)  # some leave the image
    input_boxes = np.vstack([others, proposals.boxes[::-1]])
    ranked = pj.rank(image, input_boxes, method)
    assert sorted(map(tuple, ranked.boxes)) == sorted(map(tuple, input_boxes))
    assert np.isfinite(ranked.scores).all()
    assert (np.diff(ranked.scores) <= 0).all()
    best_scores = ranked.scores[(ranked.boxes == proposals.boxes[0]).all(axis=1)]
    assert best_scores == pytest.approx(proposals.scores[0], abs=1e-3)
    assert len(pj.rank(image, [], method)) == 0


@pytest.mark.slow
def test_rank_cascade_boxes_by_contours_improves_recall(voc_dir):
    dataset = pj.read_voc(voc_dir, "test")[:12]
    proposals = [pj.propose(image.path, "cascade") for image in dataset]
    ranked = [pj.rank(image.path, item) for image, item in zip(dataset, proposals, strict=True)]

    def count_matches(proposals):
        pairs = zip(dataset, proposals, strict=True)
        return sum(
            (box_iou(image.boxes, item.boxes[:100]).max(axis=1) >= 0.7).sum()
            for image, item in pairs
        )

    assert count_matches(ranked) > count_matches(proposals)


def test_refine_jittered_boxes_gain_iou(voc_dir):
    random = np.random.default_rng(0)
    before = []
    after = []
    for image in pj.read_voc(voc_dir, "test")[:20]:
        objects = 2 * image.boxes[~image.difficult]
        sides = np.tile(objects[:, 2:] - objects[:, :2], 2)
        jittered = objects + sides * random.uniform(-0.2, 0.2, objects.shape)
        pixels = pj.read_image(image.path).repeat(2, axis=0).repeat(2, axis=1)
        proposals = pj.refine(pixels, jittered, sort=False)
        before.extend(box_iou(objects, jittered).diagonal())
        after.extend(box_iou(objects, proposals.boxes).diagonal())
    assert np.mean(after) > np.mean(before) + 0.05


def test_refine_any_boxes_are_kept_and_scored_as_by_rank(photo):
    input_boxes = np.vstack(
        [make_random_boxes(np.random.default_rng(0), 1100, 600), [[5, 5, 5, 5]]]
    )
    rows = pj.refine(photo, input_boxes, sort=False)
    best = pj.refine(photo, input_boxes)
    np.testing.assert_array_equal(best.boxes, rows.boxes[np.argsort(-rows.scores, kind="stable")])
    assert len(best) == 1101
    assert (best.boxes >= 0).all()
    assert (best.boxes[:, 2:] <= [451, 300]).all()
    np.testing.assert_allclose(pj.rank(photo, best, "refined").scores, best.scores, atol=1e-4)
    assert len(pj.refine(photo, [])) == 0
    with pytest.raises(pj.InputError, match="no box regressor"):
        pj.refine(photo, input_boxes, "cascade")


def test_propose_given_superpixels_bound_the_boxes(photo):
    image = photo[:300, :450].repeat(2, axis=0).repeat(2, axis=1)
    model = pj.load("sas", settings=SMALL_SETTINGS)
    tiles = np.add.outer(np.arange(600) // 54 * 10**12, np.arange(900) // 90) - 7
    proposals = pj.propose(image, model, labels=tiles)
    assert len(proposals) > 120
    assert not (np.round(proposals.boxes[:, ::2]) % 90).any()


@pytest.mark.slow
def test_propose_felzenszwalb_regions_become_boxes(photo):
    image = photo[:150, :200]
    settings = SMALL_SETTINGS | {"spaces": ["intensity"], "superpixel_counts": [300, 200]}
    model = pj.load("sas", settings=settings | {"felzenszwalb": True})
    gray = np.round(image @ np.float32([0.299, 0.587, 0.114])).astype(np.uint8)
    expected = segmentation.felzenszwalb(np.dstack([gray] * 3), scale=100, sigma=0.8, min_size=100)
    labels = model.segmenter(image)
    assert labels.shape == (1, 2, 150, 200)
    assert (labels[0, 1] == expected).mean() > 0.9

    y, x = np.nonzero(labels[0, 1] == 3)
    proposals = next(pj.propose_many([image], model))
    assert [x.min(), y.min(), x.max() + 1, y.max() + 1] in proposals.boxes.tolist()
    batch = pad_batch([image], image.shape[:2], 1)
    with pytest.raises(pj.InputError, match="runs on the host"):
        model.apply(model.params, *batch)
