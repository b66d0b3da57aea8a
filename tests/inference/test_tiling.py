"""Long images, explicit working sizes, and joining tiles."""

import cv2
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import compute_reference_iou, make_random_boxes
from synthetic import SMALL_SETTINGS, write_voc

import proposal_jax as pj
from proposal_jax.inference import deduplication
from proposal_jax.inference.tiling import assign_boxes, split_into_views
from proposal_jax.ops.boxes import box_iou, paired_box_iou
from proposal_jax.training.refined.augmentation import sample_training_image


def draw_blocks(shape, boxes):
    pixels = np.full((*shape, 3), 40, np.uint8)
    for x0, y0, x1, y1 in np.asarray(boxes, int):
        pixels[y0:y1, x0:x1] = 230, 200, 60
    return pixels


def make_strip(length, seed=0):
    corners = np.random.default_rng(seed).integers(20, 200, (length // 400, 2))
    corners[:, 0] += 400 * np.arange(len(corners))
    boxes = np.float32(np.hstack([corners, corners + np.array([110, 90])]))
    return draw_blocks((300, length), boxes), boxes


@pytest.mark.parametrize("shape", [(375, 500), (1080, 1920), (4000, 3000), (500, 1000), (90, 600)])
def test_split_into_views_ordinary_image_has_one_view(shape):
    (view,) = split_into_views(np.zeros((*shape, 3), np.uint8))
    assert max(view.pixels.shape[:2]) == 500


@given(st.integers(1, 1300), st.integers(501, 1300), st.integers(0, 2**31))
def test_split_into_views_small_box_lies_inside_exactly_one_finest_tile(height, width, seed):
    length = max(height, width)
    views = split_into_views(np.zeros((height, width, 3), np.uint8), length)
    random = np.random.default_rng(seed)
    sides = np.minimum(random.uniform(1, 125, (50, 2)), [width, height])
    corners = random.uniform(0, [width, height] - sides)
    boxes = np.hstack([corners, corners + sides])
    tiles = [view for view in views if (view.scale == 1).all()]
    assert (sum(tile.ownership.contains(tile.from_image(boxes)) for tile in tiles) == 1).all()
    for box, index in zip(boxes, assign_boxes(views, boxes), strict=True):
        local = views[index].from_image(box)
        assert (views[index].scale == 1).all()
        assert (local >= 0).all()
        assert (local[2:] <= views[index].pixels.shape[1::-1]).all()


def test_split_into_views_past_length_limit_is_refused():
    with pytest.raises(pj.InputError, match="the limit is 100,000"):
        split_into_views(np.zeros((2, 200_000, 3), np.uint8))


@pytest.mark.parametrize("is_vertical", [False, True])
def test_propose_long_image_finds_its_objects(is_vertical):
    pixels, boxes = make_strip(12_000)
    if is_vertical:
        pixels = pixels.swapaxes(0, 1)
        boxes = boxes[:, [1, 0, 3, 2]]
    assert (box_iou(boxes, pj.propose(pixels, "cascade").boxes).max(axis=1) >= 0.5).all()


@pytest.mark.slow
def test_propose_joined_photos_keep_their_recall(voc_dir):
    dataset = pj.read_voc(voc_dir, "test")
    dataset = [image for image in dataset if image.size == (375, 500)][:12]
    apart = pj.evaluate(dataset, pj.propose_many(image.path for image in dataset))
    boxes = np.vstack([image.boxes + [500 * n, 0] * 2 for n, image in enumerate(dataset)])
    difficult = np.concatenate([image.difficult for image in dataset])
    strip = pj.Annotation("strip", None, boxes, np.full(len(boxes), "object"), difficult)
    proposals = pj.propose(np.hstack([pj.read_image(image.path) for image in dataset]))
    actual = pj.evaluate([strip], [proposals])["best_overlap"].average_recall(1000)
    assert actual >= 0.9 * apart["best_overlap"].average_recall(100)


def test_propose_explicit_working_size_enlarges():
    corners = np.array([[x, y] for x in range(40, 480, 90) for y in (50, 210, 330)])
    boxes = np.float32(np.hstack([corners, corners + 9]))
    pixels = draw_blocks((400, 500), boxes)

    def count_matches(working_size):
        proposals = pj.propose(pixels, pj.load("cascade", working_size=working_size))
        return (box_iou(boxes, proposals.boxes).max(axis=1) >= 0.5).sum()

    assert (count_matches(None), count_matches(1500)) == (0, len(boxes))


def test_rank_and_refine_explicit_working_size_equal_enlarged_image(photo):
    model = pj.load("refined", working_size=900)
    image = photo[:, :450]
    enlarged = cv2.resize(image, (900, 600), interpolation=cv2.INTER_CUBIC)
    boxes = make_random_boxes(np.random.default_rng(0), 20, 100) + np.float32([300, 0, 300, 0])
    for function in (pj.rank, pj.refine):
        actual = function(image, boxes, model)
        expected = function(enlarged, 2 * boxes, model)
        np.testing.assert_allclose(2 * actual.boxes, expected.boxes, atol=1e-3)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
        assert not np.allclose(actual.scores, function(image, boxes, "refined").scores, atol=0.01)


def test_refine_long_image_moves_boxes_onto_objects():
    pixels, boxes = make_strip(4000)
    loose = boxes + np.float32([-14, -12, 14, 12])
    actual = pj.refine(pixels, loose, sort=False)
    assert box_iou(boxes, actual.boxes).diagonal().min() > 0.8 > box_iou(boxes, loose).max()


@pytest.mark.slow
def test_maps_and_superpixels_long_image_keep_resolution():
    pixels, boxes = make_strip(1600)
    contour = pj.contour_and_symmetry(pixels).contour
    labels = pj.superpixels(pixels, 20)
    for x0, y0, x1, y1 in boxes.astype(int):
        profile = contour[(y0 + y1) // 2, x0 - 15 : x0 + 15]
        assert abs(profile.argmax() - 14.5) < 2
        assert profile.max() > 5 * profile[[8, 22]].max()
        assert len(np.unique(labels[y0 + 2 : y1 - 2, x0 + 2 : x1 - 2])) == 1


def test_train_long_images_learns_their_objects(tmp_path):
    strips = {str(seed): make_strip(4000, seed) for seed in range(6)}
    images = {
        name: (pixels, [("block", *np.add(box, [1, 1, 0, 0]), 0) for box in boxes])
        for name, (pixels, boxes) in strips.items()
    }
    directory = write_voc(tmp_path / "voc", images, {})
    model = pj.train(directory, tmp_path / "model", jax.random.key(0), settings=SMALL_SETTINGS)
    pixels, boxes = make_strip(4000, 9)
    assert (box_iou(boxes, pj.propose(pixels, model, 100).boxes).max(axis=1) >= 0.5).all()

    dataset = pj.read_voc(directory, "all")
    _, objects = sample_training_image(dataset[0], dataset, 96, np.random.default_rng(0))
    assert (objects[:, 2] - objects[:, 0]).max() > 0.1


@given(st.integers(0, 2**31))
def test_join_views_equals_greedy_nms_across_parts(seed):
    random = np.random.default_rng(seed)
    objects = make_random_boxes(random, 12) * random.choice([0.3, 1, 9], (12, 1)).astype(np.float32)
    jitter = np.tile(objects[:, 2:] - objects[:, :2], 2) * random.normal(0, 0.015, (3, 12, 4))
    parts = [pj.Proposals(np.float32(objects + offset), random.random(12)) for offset in jitter]
    rows = [
        (score, index, box)
        for index, part in enumerate(parts)
        for box, score in zip(part.boxes, part.scores, strict=True)
    ]
    kept = []
    for score, index, box in sorted(rows, key=lambda row: -row[0]):
        if all(
            index == other or compute_reference_iou(box, better) <= 0.9 for _, other, better in kept
        ):
            kept.append((score, index, box))
    assert deduplication.join_views(parts, 100).scores.tolist() == [row[0] for row in kept]


def test_join_views_compared_pairs_grow_linearly(monkeypatch):
    pair_counts = []
    compute_iou = paired_box_iou
    monkeypatch.setattr(
        deduplication,
        "paired_box_iou",
        lambda a, b: (pair_counts.append(len(a)), compute_iou(a, b))[1],
    )

    def count_pairs(tile_count):
        random = np.random.default_rng(0)
        parts = [
            pj.Proposals(
                make_random_boxes(random, 2000) + [100 * (n // 2), 0] * 2, random.random(2000)
            )
            for n in range(tile_count)
        ]
        pair_counts.clear()
        deduplication.join_views(parts, 100_000)
        return sum(pair_counts)

    assert 0 < count_pairs(50) < 6 * count_pairs(10)
