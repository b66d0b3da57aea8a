import jax.numpy as jnp
import numpy as np
import pytest
from references import compute_reference_iou, make_random_boxes

from proposal_jax.methods.sas.box_alignment import align_boxes, expand_boxes
from proposal_jax.methods.sas.search import RegionCandidates, align_regions, concatenate_variants
from proposal_jax.methods.sas.settings import SearchSettings

RNG = np.random.default_rng(0)
BOXES = np.round(make_random_boxes(RNG, 100, 400))
CORNERS = RNG.integers(0, 380, (150, 2))
SUPERPIXELS = np.hstack([CORNERS, CORNERS + RNG.integers(8, 50, (150, 2))]).astype(np.float32)
PADDED_SUPERPIXELS = jnp.asarray(np.vstack([SUPERPIXELS, np.zeros((5, 4), np.float32)]))


def enclose_boxes(*boxes):
    return [*np.min(boxes, axis=0)[:2], *np.max(boxes, axis=0)[2:]]


def compute_coverage(superpixel, box):
    overlap = np.minimum(superpixel[2:], box[2:]) - np.maximum(superpixel[:2], box[:2])
    return overlap.clip(0).prod() / (superpixel[2:] - superpixel[:2]).prod()


def compute_reference_alignment(box):
    inner = [superpixel for superpixel in SUPERPIXELS if compute_coverage(superpixel, box) == 1]
    if not inner:
        return box
    aligned = enclose_boxes(*inner)
    overlapping = [
        superpixel for superpixel in SUPERPIXELS if compute_coverage(superpixel, box) > 0
    ]
    while True:
        extensions = (enclose_boxes(aligned, superpixel) for superpixel in overlapping)
        best = max(extensions, key=lambda extension: compute_reference_iou(extension, box))
        if compute_reference_iou(best, box) <= compute_reference_iou(aligned, box):
            return aligned
        aligned = best


def test_align_boxes_random_boxes_matches_reference():
    expected = np.array([compute_reference_alignment(box) for box in BOXES])
    assert 0.5 < (expected != BOXES).any(axis=1).mean() < 1
    np.testing.assert_array_equal(align_boxes(jnp.asarray(BOXES), PADDED_SUPERPIXELS), expected)


@pytest.mark.parametrize("min_coverage", [0.1, 0.5])
def test_expand_boxes_random_boxes_matches_reference(min_coverage):
    expected = [
        enclose_boxes(
            box,
            *(
                superpixel
                for superpixel in SUPERPIXELS
                if compute_coverage(superpixel, box) >= min_coverage
            ),
        )
        for box in BOXES
    ]
    np.testing.assert_array_equal(
        expand_boxes(jnp.asarray(BOXES), PADDED_SUPERPIXELS, min_coverage), expected
    )


def test_concatenate_variants_all_options_adjust_only_valid_boxes():
    valid = np.arange(3 * len(BOXES)) % 3 > 0
    boxes = jnp.tile(jnp.asarray(BOXES), (3, 1))
    regions = RegionCandidates(boxes, jnp.asarray(valid), *jnp.zeros((2, len(boxes))))
    settings = SearchSettings(tighten=True, keep_unaligned=True, expansions=(30,))
    aligned = align_regions(regions, PADDED_SUPERPIXELS)
    actual = concatenate_variants(regions, aligned, PADDED_SUPERPIXELS, settings)
    expected = align_boxes(boxes[valid], PADDED_SUPERPIXELS)
    expected = [expected, expand_boxes(expected, PADDED_SUPERPIXELS, 0.3), boxes[valid]]
    assert len(actual.boxes) == settings.variant_count * len(boxes)
    np.testing.assert_array_equal(actual.boxes[actual.valid], np.concatenate(expected))
