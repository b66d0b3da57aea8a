"""The class-balanced cross-entropy of Eq. 1 and 2."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from proposal_jax.networks.scsdn.branch import BranchLogits


def compute_balanced_loss(
    logits: BranchLogits,
    positive: Float[Array, "b h w"],
    negative: Float[Array, "b h w"],
    positive_weight: float = 1,
    side_weight: float = 1,
) -> Float[Array, ""]:
    """Returns the loss, summed over pixels and outputs and averaged over the batch.

    `positive` and `negative` are soft labels; a pixel where both are zero is ignored. A class is
    weighted by the other class's fraction of the batch. In the paper, `positive_weight` and
    `side_weight` are 1.
    """
    negative_fraction = negative.sum() / jnp.maximum(positive.sum() + negative.sum(), 1)
    positive = positive_weight * negative_fraction * positive
    negative = (1 - negative_fraction) * negative
    # With p = sigmoid(x), -log(1 - p) is softplus(x), and -log(p) is softplus(x) - x.
    fused_loss, *side_losses = [
        jnp.sum((positive + negative) * jax.nn.softplus(output) - positive * output)
        for output in (logits.fused, *logits.side_outputs)
    ]
    return (fused_loss + side_weight * sum(side_losses)) / len(positive)
