import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import compute_reference_iou, make_random_boxes

from proposal_jax.ops import platform
from proposal_jax.ops.nms import PaddedProposals, SoftNms, select_top_k

BOXES = jnp.arange(20.0).reshape(5, 4) + 1
PROPOSALS = PaddedProposals(
    BOXES, jnp.array([1, 9, jnp.nan, 3, 2]), jnp.array([1, 0, 1, 1, 1], bool)
)


def test_select_top_k_invalid_and_nan_scores_returns_best_valid_boxes():
    np.testing.assert_array_equal(select_top_k(PROPOSALS, 2).boxes, BOXES[jnp.array([3, 4])])


def test_select_top_k_too_few_boxes_pads_result():
    selected = select_top_k(PROPOSALS, 7)
    assert selected.scores.tolist() == [3, 2, 1] + [-np.inf] * 4
    assert selected.valid.tolist() == [True] * 3 + [False] * 4
    assert not selected.boxes[3:].any()


def compute_reference_soft_nms(boxes, scores, threshold, penalty):
    remaining = dict(enumerate(scores))
    selected = []
    while remaining:
        best = max(remaining, key=remaining.get)
        selected.append((best, remaining.pop(best)))
        for index in list(remaining):
            pair_iou = compute_reference_iou(boxes[best], boxes[index])
            remaining[index] = min(
                remaining[index], scores[index] - penalty * (max(pair_iou - 0.3, 0) / 0.7) ** 2
            )
            if pair_iou > threshold:
                del remaining[index]
    return selected


@pytest.mark.parametrize("block_size", [1, 16, 512])
@pytest.mark.parametrize(("threshold", "penalty"), [(0.3, 0), (0.75, 0), (0.7, 4)])
def test_soft_nms_any_block_size_matches_reference(monkeypatch, block_size, threshold, penalty):
    block_sizes = platform.get_block_sizes()._replace(nms=block_size)
    monkeypatch.setattr("proposal_jax.ops.nms.get_block_sizes", lambda: block_sizes)
    rng = np.random.default_rng(0)
    boxes = make_random_boxes(rng, 301)
    scores = rng.integers(0, 64, 301).astype(np.float32) / 64  # with many ties
    valid = rng.random(301) < 0.9
    indices, expected = zip(
        *compute_reference_soft_nms(boxes[valid], scores[valid], threshold, penalty), strict=True
    )
    proposals = jax.device_put(PaddedProposals(boxes, scores, valid))
    nms = SoftNms(threshold, penalty)
    selected, first = jax.device_get(
        jax.jit(lambda rows: (nms(rows, 400), nms(rows, 9)))(proposals)
    )
    np.testing.assert_array_equal(first.boxes, selected.boxes[:9])
    assert selected.valid.tolist() == [True] * len(indices) + [False] * (400 - len(indices))
    np.testing.assert_array_equal(selected.boxes[selected.valid], boxes[valid][list(indices)])
    np.testing.assert_allclose(selected.scores[selected.valid], expected, atol=1e-5)


def test_soft_nms_gradient_reaches_the_selected_scores():
    boxes = jnp.float32([[0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 10, 20], [30, 30, 40, 40]])

    def sum_selected_scores(scores):
        result = SoftNms(0.8, 1.0)(PaddedProposals(boxes, scores, jnp.ones(4, bool)), 4)
        return jnp.where(result.valid, result.scores, 0).sum()

    gradient = jax.jit(jax.grad(sum_selected_scores))(jnp.float32([4, 3, 2, 1]))
    assert gradient.tolist() == [1, 0, 1, 1]
