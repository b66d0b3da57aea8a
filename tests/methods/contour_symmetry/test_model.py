import dataclasses

import jax
import numpy as np
import pytest
from references import compute_reference_iou
from scipy import ndimage, special
from skimage import data, draw

import proposal_jax as pj
from proposal_jax.methods.contour_symmetry.edge_groups import find_edge_groups
from proposal_jax.methods.contour_symmetry.edge_score import build_score_table
from proposal_jax.methods.contour_symmetry.model import (
    ContourSymmetryFeatures,
    Scoring,
    get_scoring,
)
from proposal_jax.methods.contour_symmetry.region_voting import WeightedRegions
from proposal_jax.methods.contour_symmetry.settings import PAPER_SETTINGS, TUNED_SETTINGS
from proposal_jax.ops.boxes import box_iou

SIZE = np.array([100, 100], np.int32)


@pytest.fixture(scope="module")
def maps():
    """A circular contour, and a horizontal symmetry axis inside it."""
    result = np.zeros((2, 100, 100), np.float32)
    result[0][draw.circle_perimeter(50, 50, 30)] = 2
    result[1, 50, 25:75] = 1.5
    return tuple(ndimage.gaussian_filter(strength, 1) for strength in result)


def compute_edge_strength(strength):
    thinned = pj.thin(strength).strength
    return np.where(thinned > 0.1, np.minimum(thinned, 1), 0)


@pytest.fixture(scope="module")
def score_tables(maps):
    build_table = jax.jit(
        lambda strength: build_score_table(find_edge_groups(pj.thin(strength), 128, 128), 8)
    )
    return tuple(map(build_table, maps))


@pytest.mark.parametrize("kappa", [1.5, 2])
def test_score_boxes_paper_settings_returns_product_of_sigmoids(maps, score_tables, kappa):
    scoring = Scoring(dataclasses.replace(PAPER_SETTINGS, kappa=kappa), "light")
    features = ContourSymmetryFeatures(None, SIZE, *maps, None, score_tables)
    # Both curves are fully inside the box, so u is 0 for every group.
    scores = [
        (edges.sum() - edges[30:70, 30:70].sum()) / (2 * 160**kappa)
        for edges in map(compute_edge_strength, maps)
    ]
    log_scores = jax.jit(scoring.score_boxes)(features, np.float32([[10, 10, 90, 90]]))
    actual = np.exp(log_scores.tolist()[0])
    assert actual - 0.25 == pytest.approx(special.expit(scores).prod() - 0.25, rel=0.01)


def test_score_boxes_default_settings_matches_reference(maps):
    scoring = Scoring(TUNED_SETTINGS, "light")
    contour, tables = jax.jit(scoring.build_score_tables)(maps, SIZE)
    sharpened = 2 * maps[0] ** 1.4
    np.testing.assert_allclose(contour, sharpened, atol=1e-5)
    regions = WeightedRegions(
        np.float32([[12, 10, 88, 92], [0, 0, 95, 100], [22, 44, 80, 56]]),
        np.ones(3, bool),
        np.float32([0.9, 0.4, 0.2]),
    )
    features = ContourSymmetryFeatures(None, SIZE, *maps, regions, tables)
    # No curve is partly counted: each is fully inside a box, or has no complete group in it.
    boxes = np.float32([[10, 10, 90, 90], [-20, 5, 130, 100], [22, 47, 78, 54], [0, 0, 12, 15]])
    edge_maps = [compute_edge_strength(strength) for strength in (sharpened, maps[1])]
    expected = []
    for box in boxes.clip(0, 100).astype(int):
        x0, y0, x1, y1 = box
        length = x1 - x0 + y1 - y0
        contour_score, symmetry_score = (
            (edges[y0:y1, x0:x1].sum() + 0.01 * length) / (2 * length**1.5) for edges in edge_maps
        )
        vote = sum(
            weight * (max(compute_reference_iou(box, region) - 0.6, 0) / 0.4) ** 2
            for region, weight in zip(regions.boxes, regions.weights, strict=True)
        )
        expected.append(np.log(contour_score * symmetry_score * (vote + 0.05) ** 0.75))
    np.testing.assert_allclose(jax.jit(scoring.score_boxes)(features, boxes), expected, atol=0.01)


@pytest.mark.slow
def test_stages_small_image_give_equal_candidates_at_any_padding(photo):
    """The capacities follow the padding, and the counts in use must not."""
    scoring = Scoring(TUNED_SETTINGS, "light")
    image = photo[::3, :300:3]
    maps = pj.contour_and_symmetry(image)

    @jax.jit
    def score_candidates(image, size, *maps):
        contour, tables = scoring.build_score_tables(maps, size)
        regions = scoring.find_regions(image, size, contour)
        features = ContourSymmetryFeatures(image, size, *maps, regions, tables)
        boxes, valid = scoring.generate_candidates(features)
        return boxes, scoring.score_boxes(features, boxes), valid

    results = []
    for margin in (28, 200):
        padded_image = np.pad(image, ((0, margin), (0, margin), (0, 0)))
        padded_maps = [np.pad(plane, (0, margin)) for plane in maps]
        boxes, scores, valid = jax.device_get(score_candidates(padded_image, SIZE, *padded_maps))
        results.append(np.column_stack([boxes, scores])[valid])
    assert len(results[0]) > 1000
    np.testing.assert_allclose(*results, atol=1e-5)


def test_get_scoring_loaded_models_returns_stages_only_for_contour_symmetry():
    assert get_scoring(pj.load("contour_symmetry")) == Scoring(TUNED_SETTINGS, "light")
    assert get_scoring(pj.load("sas")) is None


@pytest.mark.slow
def test_propose_paper_settings_localizes_head():
    """Uses the light network and one level of superpixels, which compile much faster."""
    settings = {"network": "light", "spaces": ["lab"], "superpixel_counts": [300]}
    model = pj.load("contour_symmetry_vgg16", 100, settings=settings)
    boxes = pj.propose(data.astronaut(), model).boxes
    assert box_iou(np.float32([[150, 15, 300, 190]]), boxes).max() >= 0.5
    assert np.triu(box_iou(boxes, boxes), 1).max() <= 0.7501
