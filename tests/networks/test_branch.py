import math

import jax
import numpy as np
import pytest

from proposal_jax.networks.scsdn.architectures import build_architecture
from proposal_jax.networks.scsdn.branch import BranchLogits
from proposal_jax.networks.scsdn.loss import compute_balanced_loss


@pytest.mark.parametrize(("positive_weight", "side_weight"), [(1, 1), (0.3, 0.1)])
def test_balanced_loss_random_logits_matches_equation(positive_weight, side_weight):
    rng = np.random.default_rng(1)
    outputs = rng.normal(0, 3, (3, 1, 6, 7)).astype(np.float32)
    labels = rng.choice(["positive", "negative", "ignored"], (1, 6, 7), p=[0.2, 0.7, 0.1])
    beta = (labels == "negative").sum() / (labels != "ignored").sum()
    expected = 0
    for weight, output in zip((1, side_weight, side_weight), outputs, strict=True):
        for logit, label in zip(output.ravel(), labels.ravel(), strict=True):
            p = 1 / (1 + math.exp(-logit))
            expected -= (label == "positive") * weight * positive_weight * beta * math.log(p)
            expected -= (label == "negative") * weight * (1 - beta) * math.log(1 - p)
    fused, *side_outputs = outputs
    masks = (np.float32(labels == name) for name in ("positive", "negative"))
    compute_loss = jax.jit(compute_balanced_loss, static_argnums=(3, 4))
    actual = compute_loss(BranchLogits(fused, side_outputs), *masks, positive_weight, side_weight)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_branch_paper_architecture_has_independent_equally_fused_side_outputs():
    branch = build_architecture("vgg16").branches["contour"]
    rng = np.random.default_rng(2)
    size = np.int32([32, 32])
    feature_maps = [
        rng.random((32 // stride, 32 // stride, min(64 * stride, 512)), np.float32)
        for stride in (1, 2, 4, 8, 16)
    ]
    variables = jax.jit(branch.init)(jax.random.key(0), feature_maps, size)
    apply_branch = jax.jit(branch.apply)
    before = apply_branch(variables, feature_maps, size)
    feature_maps[3] = 2 * feature_maps[3]
    after = apply_branch(variables, feature_maps, size)
    np.testing.assert_allclose(before.fused, 0.2 * np.sum(before.side_outputs, axis=0), atol=1e-5)
    is_unchanged = list(map(np.array_equal, before.side_outputs, after.side_outputs))
    assert is_unchanged == [True, True, True, False, True]
