import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from lib.boundary_metrics import BoundaryEvaluation, count_matches, match_points
from lib.ridges import compute_ridge_map


def solve_dense_assignment(distances, radius):
    """Returns the distances of the matched pairs."""
    rows, columns = linear_sum_assignment(np.where(distances <= radius, distances, 1e6))
    matched_distances = distances[rows, columns]
    return matched_distances[matched_distances <= radius]


def sample_points(rng):
    return np.argwhere(rng.random((30, 30)) < rng.uniform(0, 0.1))


@pytest.mark.parametrize("seed", range(20))
def test_match_points_random_points_equals_dense_assignment(seed):
    rng = np.random.default_rng(seed)
    predicted = sample_points(rng)
    ground_truth = sample_points(rng)
    distances = cdist(predicted, ground_truth)
    indices = match_points(KDTree(predicted), KDTree(ground_truth), 3.3)
    expected = solve_dense_assignment(distances, 3.3)
    actual = solve_dense_assignment(distances[indices], 3.3)
    assert len(set(indices)) == len(indices) == len(actual) == len(expected)
    assert actual.sum() == pytest.approx(expected.sum(), rel=0.02)


def test_count_matches_duplicate_edge_halves_precision():
    strength = np.zeros((60, 80))
    strength[28, 10:50] = 0.9
    strength[32, 10:50] = 0.4
    ground_truth = np.zeros((1, 60, 80), bool)
    ground_truth[0, 30, 10:50] = True
    counts = count_matches(strength, ground_truth, np.array([0.3, 0.6, 0.95]), 0.03)
    assert counts.tolist() == [[40, 40, 40, 80], [40, 40, 40, 40], [0, 40, 0, 0]]
    strict_counts = count_matches(strength, ground_truth, np.array([0.3]), 0.019)
    assert strict_counts.tolist() == [[0, 40, 0, 80]]


def test_count_matches_several_annotators_recalls_all_and_accepts_any():
    strength = np.zeros((60, 80))
    strength[10, :20] = 1
    strength[40, :30] = 1
    ground_truth = np.zeros((3, 60, 80), bool)
    ground_truth[:2, 10, :20] = True
    ground_truth[1, 40, :30] = True
    ground_truth[0, 55, :7] = True
    counts = count_matches(strength, ground_truth, np.array([0.5]), 0.02)
    assert counts.tolist() == [[70, 77, 50, 50]]


def test_summarize_known_counts_matches_definitions():
    counts = [
        [[10, 10, 10, 10], [2, 10, 2, 2], [0, 10, 0, 0]],
        [[10, 10, 10, 30], [8, 10, 8, 8], [0, 10, 0, 0]],
    ]
    summary = BoundaryEvaluation(np.array(counts)).summarize()
    # The curve runs from recall 1 and precision 1/2 to the reverse, so F peaks at the midpoint.
    assert summary == pytest.approx({"ODS": 0.75, "OIS": 18 / 19, "AP": 0.375}, abs=1e-3)
    assert set(BoundaryEvaluation(np.array(counts)[:, 2:]).summarize().values()) == {0}


@pytest.mark.parametrize(("background", "foreground"), [(30, 220), (220, 30)])
def test_compute_ridge_map_horizontal_bar_peaks_on_axis(background, foreground):
    image = np.full((160, 200, 3), background, np.uint8)
    image[70:91] = foreground
    assert abs(compute_ridge_map(image)[:, 100].argmax() - 80) <= 3
