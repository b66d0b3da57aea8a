"""The BSDS boundary benchmark: precision and recall of thinned maps under bipartite matching."""

import dataclasses
from collections.abc import Iterable, Iterator

import joblib
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse, spatial
from scipy.sparse import csgraph
from skimage import morphology

from proposal_jax.utils.parallel import get_core_count

TOLERANCES = {"contour": 0.0075, "symmetry": 0.01}
"""The maximum distance between matched pixels, as a fraction of the image's diagonal."""

_COST_SCALE = 100  # the cost of one radius; integer costs keep the solver's sums exact
_UNMATCHED_COST = 100 * _COST_SCALE
_PAIRS_PER_CHUNK = 1500


def match_points(
    predicted: spatial.KDTree, ground_truth: spatial.KDTree, radius: float
) -> Int[np.ndarray, "matches"]:
    """Returns the indices of `predicted` in a minimum-distance maximum matching within `radius`."""
    pairs = ground_truth.sparse_distance_matrix(predicted, radius, output_type="ndarray")
    if not len(pairs):
        return np.zeros(0, np.intp)
    # The solver's time is quadratic, so it receives only a few connected components per call.
    adjacency = sparse.coo_array(
        (pairs["v"] + 1, (pairs["i"], ground_truth.n + pairs["j"])),
        (ground_truth.n + predicted.n,) * 2,
    )
    component_ids = csgraph.connected_components(adjacency, directed=False)[1][pairs["i"]]
    chunk_ids = (np.cumsum(np.bincount(component_ids)) // _PAIRS_PER_CHUNK)[component_ids]
    return np.concatenate(
        [
            _solve_assignment(pairs[chunk_ids == chunk_id], radius)
            for chunk_id in np.unique(chunk_ids)
        ]
    )


def _solve_assignment(pairs: np.ndarray, radius: float) -> np.ndarray:
    """Returns the matched predictions. Each ground-truth point also has a high-cost dummy match."""
    ground_truth_ids, rows = np.unique(pairs["i"], return_inverse=True)
    predicted_ids, columns = np.unique(pairs["j"], return_inverse=True)
    dummies = np.arange(len(ground_truth_ids))
    costs = np.append(
        1 + np.round(pairs["v"] / radius * _COST_SCALE), np.full(len(dummies), _UNMATCHED_COST)
    )
    edges = np.array(
        [np.append(rows, dummies), np.append(columns, len(predicted_ids) + dummies)], np.int32
    )
    matches = csgraph.min_weight_full_bipartite_matching(sparse.csr_array((costs, edges)))[1]
    return predicted_ids[matches[matches < len(predicted_ids)]]


def count_matches(
    edge_strength: Float[np.ndarray, "h w"],
    ground_truth: Bool[np.ndarray, "annotators h w"],
    thresholds: Float[np.ndarray, "t"],
    tolerance: float,
) -> Int[np.ndarray, "t 4"]:
    """Returns per threshold the matched and total pixel counts: ground truth, then predicted.

    Recall counts every annotator's pixels. A predicted pixel is a true positive if it matches for
    any annotator.
    """
    radius = tolerance * np.hypot(*edge_strength.shape)
    annotator_trees = [spatial.KDTree(np.argwhere(mask)) for mask in ground_truth]
    ground_truth_count = ground_truth.sum()
    counts = []
    for threshold in thresholds:
        predicted = spatial.KDTree(np.argwhere(morphology.thin(edge_strength >= threshold)))
        matches = np.concatenate(
            [match_points(predicted, tree, radius) for tree in annotator_trees]
        )
        counts.append((len(matches), ground_truth_count, len(np.unique(matches)), predicted.n))
    return np.array(counts)


def _compute_recall_precision(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    fractions = counts[..., ::2] / counts[..., 1::2].clip(1)
    return fractions[..., 0], fractions[..., 1]


def _compute_f_measure(recall: np.ndarray, precision: np.ndarray) -> np.ndarray:
    return 2 * recall * precision / np.maximum(recall + precision, 1e-12)


@dataclasses.dataclass(frozen=True, eq=False)
class BoundaryEvaluation:
    """The `count_matches` of each image of a data set."""

    counts: Int[np.ndarray, "images t 4"]

    def compute_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns recall and precision over all images, at each threshold with any prediction."""
        totals = self.counts.sum(axis=0)
        return _compute_recall_precision(totals[totals[:, 3] > 0])

    def compute_ods(self) -> float:
        """Returns the best F-measure at one threshold for all images, interpolating the curve."""
        weights = np.linspace(0, 1, 100)[:, None]
        recall, precision = (
            values + weights * np.diff(values, append=values[-1:])
            for values in self.compute_curve()
        )
        return float(_compute_f_measure(recall, precision).max(initial=0))

    def compute_ois(self) -> float:
        """Returns the F-measure at each image's best threshold."""
        best_indices = _compute_f_measure(*_compute_recall_precision(self.counts)).argmax(axis=1)
        totals = self.counts[np.arange(len(best_indices)), best_indices].sum(axis=0)
        return float(_compute_f_measure(*_compute_recall_precision(totals)))

    def compute_average_precision(self) -> float:
        """Returns the area under the curve, over only the recall range that it covers."""
        recall, precision = self.compute_curve()
        order = np.argsort(recall, kind="stable")
        return float(np.trapezoid(precision[order], recall[order]))

    def summarize(self) -> dict[str, float]:
        """Returns ODS, OIS and AP."""
        return {
            "ODS": self.compute_ods(),
            "OIS": self.compute_ois(),
            "AP": self.compute_average_precision(),
        }


def count_matches_in_parallel(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]], thresholds: np.ndarray, tolerance: float
) -> Iterator[np.ndarray]:
    """Yields `count_matches` of each `(edge_strength, ground_truth)`, using a process per core."""
    jobs = (joblib.delayed(count_matches)(*pair, thresholds, tolerance) for pair in pairs)
    return joblib.Parallel(get_core_count(), return_as="generator")(jobs)
