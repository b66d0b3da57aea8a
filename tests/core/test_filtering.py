import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

import proposal_jax as pj
from lib.filter_study import find_coin_boxes
from proposal_jax.core.filtering import BoxFilter
from proposal_jax.ops.boxes import box_iou


def make_proposals(seed, count=40):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 60, (count, 2))
    boxes = np.float32(np.hstack([corners, corners + rng.integers(0, 40, (count, 2))]))
    return pj.Proposals(boxes, np.float32(rng.integers(-8, 8, count) / 2), (100, 128))


def list_reference_rows(proposals, limits):
    """A loop over sets of pixels."""
    limits = BoxFilter(**limits)
    kept = {}
    for row in sorted(range(len(proposals)), key=lambda row: -proposals.scores[row]):
        x0, y0, x1, y1 = proposals.boxes[row].astype(int).tolist()
        pixels = {(x, y) for x in range(x0, x1) for y in range(y0, y1)}
        short_side, long_side = sorted([x1 - x0, y1 - y0])
        score = proposals.scores[row]
        if (
            score >= limits.min_score
            and all(score >= proposals.scores[other] - limits.max_score_gap for other in kept)
            and limits.smallest_side <= short_side
            and long_side <= limits.largest_side
            and not long_side > limits.widest_aspect * short_side
            and len(pixels) <= limits.max_area_fraction * 12_800
            and all(
                len(pixels & other) <= limits.max_iou * len(pixels | other)
                and len(pixels & other) <= limits.max_containment * min(len(pixels), len(other))
                for other in kept.values()
            )
        ):
            kept[row] = pixels
    return sorted(kept)


LIMITS = {
    "min_score": [-1, 2.5, 9],
    "max_score_gap": [0, 2],
    "max_iou": [0, 0.125, 0.5],
    "max_containment": [0, 0.25, 0.75],
    "max_area_fraction": [1 / 64, 1 / 16],
    "smallest_side": [5, 12],
    "largest_side": [20, 30],
    "widest_aspect": [1, 2.5],
}


@given(
    st.integers(0, 99),
    st.fixed_dictionaries(
        {}, optional={key: st.sampled_from(value) for key, value in LIMITS.items()}
    ),
)
def test_filter_any_limits_matches_reference(seed, limits):
    proposals = make_proposals(seed)
    expected = proposals[np.array(list_reference_rows(proposals, limits), int)]
    actual = proposals.filter(**limits)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_array_equal(actual.scores, expected.scores)
    assert actual.image_size == (100, 128)


def test_filter_distinct_drops_image_parts_and_groups_unless_overridden():
    boxes = [[0, 0, 100, 100], [10, 10, 40, 40], [15, 15, 25, 25], [5, 5, 60, 60], [70, 70, 90, 90]]
    proposals = pj.Proposals(np.float32(boxes), np.float32([9, 4, 3.5, 3, 2]), (100, 100))
    assert proposals.filter(distinct=True).scores.tolist() == [4, 2]
    assert proposals.filter(distinct=True, max_containment=1).scores.tolist() == [4, 3.5, 3, 2]
    assert not len(proposals[:0].filter(distinct=True))


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_iou": 50}, "max_iou must be a number from 0 to 1, not 50"),
        ({"min_score": np.nan}, "min_score must be a number"),
        ({"smallest_side": 9, "largest_side": 8}, "no box could pass"),
        ({"max_area_fraction": 0.5}, "needs the proposals' image_size"),
    ],
)
def test_filter_invalid_limit_names_the_cause(limits, message):
    with pytest.raises(pj.InputError, match=message):
        pj.Proposals(np.zeros((1, 4)), np.zeros(1)).filter(**limits)


@pytest.mark.slow
def test_filter_distinct_default_method_finds_the_coins():
    boxes = pj.propose(data.coins()).filter(distinct=True)[:30].boxes
    assert (box_iou(find_coin_boxes(), boxes).max(axis=1) >= 0.5).sum() >= 23
