import numpy as np
import pytest

from proposal_jax.data.bsds import BoundaryExample
from proposal_jax.training.scsdn.augmentation import sample_crops


def make_cross_example(vote_count):
    """Returns an image of a cross, which `vote_count` of four annotations mark."""
    image = np.zeros((90, 120, 3), np.uint8)
    image[37] = 150
    image[:, 70] = 150
    ground_truth = np.zeros((4, 90, 120), bool)
    ground_truth[:vote_count] = image[:, :, 0] > 0
    return BoundaryExample("cross", image, ground_truth)


def test_sample_crops_random_warps_keep_labels_aligned():
    crops = sample_crops([make_cross_example(4)] * 30, 64, False, np.random.default_rng(0))
    assert len(np.unique(crops.positive, axis=0)) == 30
    for image, (height, width), positive, negative in zip(*crops, strict=True):
        is_labeled = positive + negative > 0.999
        assert not is_labeled[height:].any()
        assert not is_labeled[:, width:].any()
        assert np.corrcoef(image[is_labeled][:, 1], positive[is_labeled])[0, 1] > 0.99


def test_sample_crops_outside_image_is_unlabeled():
    crops = sample_crops([make_cross_example(4)] * 8, 256, False, np.random.default_rng(1))
    area_ratios = (crops.positive + crops.negative).sum(axis=(1, 2)) / (90 * 120)
    assert (area_ratios > 0.45).all()
    assert (area_ratios < 2.1).all()


@pytest.mark.parametrize(
    ("vote_count", "consensus", "expected"), [(2, True, 0), (3, True, 1), (1, False, 0.25)]
)
def test_sample_crops_partial_votes_give_expected_label(vote_count, consensus, expected):
    examples = [make_cross_example(vote_count)] * 8
    crops = sample_crops(examples, 64, consensus, np.random.default_rng(2))
    assert crops.positive.max() == pytest.approx(expected, abs=0.03)
