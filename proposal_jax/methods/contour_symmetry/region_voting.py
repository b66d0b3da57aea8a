"""Scores a box by the weighted votes of the regions that overlap it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from proposal_jax.methods.budget import Budget
from proposal_jax.methods.sas.search import RegionCandidates
from proposal_jax.ops.boxes import box_iou
from proposal_jax.ops.indexing import gather_rows, select_top_k_unsorted
from proposal_jax.ops.platform import materialize, sum_over_rows

_MIN_IOU = 0.6
_MAX_VOTING_REGIONS = 1024  # the remaining regions have negligible weights
_VOTE_SCALE = 1024


class WeightedRegions(NamedTuple):
    """Region boxes, weighted by squared mean contour strength."""

    boxes: Float[Array, "n 4"]
    valid: Bool[Array, "n"]
    weights: Float[Array, "n"]


def weight_regions(regions: RegionCandidates) -> WeightedRegions:
    """Returns every region with its weight."""
    return WeightedRegions(regions.boxes, regions.valid, regions.mean_contour_strength**2)


def deduplicate_regions(
    regions: RegionCandidates, capacity: int, budget: Budget
) -> WeightedRegions:
    """Merges regions with equal boxes, and sums their weights.

    Most boxes are duplicates. If the others exceed `capacity`, those of lowest weight are dropped.
    """
    count = len(regions.boxes)
    x0, y0, x1, y1 = jnp.where(regions.valid[:, None], regions.boxes, 0).astype(jnp.int32).T
    votes = jnp.where(
        regions.valid, jnp.floor(_VOTE_SCALE * weight_regions(regions).weights) + 1, 0
    )
    keys = x0 << 16 | y0, x1 << 16 | y1
    top_left, bottom_right, order = jax.lax.sort((*keys, jnp.arange(count)), num_keys=2)
    is_first = (jnp.diff(top_left, prepend=-1) != 0) | (jnp.diff(bottom_right, prepend=-1) != 0)
    first_index = jax.lax.cummax(jnp.where(is_first, jnp.arange(count), 0))
    totals = jax.ops.segment_sum(gather_rows(votes.astype(jnp.int32), order), first_index, count)
    index, valid = select_top_k_unsorted(
        jnp.minimum(totals, _VOTE_SCALE),
        _VOTE_SCALE,
        budget.get_capacity(capacity),
        budget.get_limit(capacity),
    )
    weights = jnp.where(valid, gather_rows(totals, index), 0).astype(jnp.float32) / _VOTE_SCALE
    return WeightedRegions(gather_rows(regions.boxes, gather_rows(order, index)), valid, weights)


def compute_region_vote(regions: WeightedRegions, boxes: Float[Array, "n 4"]) -> Float[Array, "n"]:
    """Returns the sum over `regions` of weight * (max(IoU - 0.6, 0) / 0.4) ** 2, for each box."""
    voter_count = min(_MAX_VOTING_REGIONS, len(regions.weights))
    weights, order = jax.lax.top_k(regions.weights, voter_count)
    rows = jnp.concatenate([gather_rows(regions.boxes, order), weights[:, None]], axis=1)
    planes = materialize(boxes.T)

    def compute_vote(region: Array) -> Array:
        excess = jnp.maximum(box_iou(region[None, :4], planes.T)[0] - _MIN_IOU, 0)
        return region[4] * excess * excess

    return sum_over_rows(compute_vote, rows) / (1 - _MIN_IOU) ** 2
