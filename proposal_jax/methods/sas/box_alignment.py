"""Aligns boxes with the superpixels that they straddle (Chen et al.), from bounding boxes only."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from proposal_jax.ops.boxes import box_area, paired_box_intersection, paired_box_iou
from proposal_jax.ops.indexing import gather_rows
from proposal_jax.ops.platform import materialize, run_while_loop

_MAX_COORDINATE = 1e6


def _compute_coverage(boxes: Array, superpixel_boxes: Array) -> Float[Array, "n m"]:
    """Returns the fraction of each superpixel box's area that lies inside each box."""
    intersection = paired_box_intersection(boxes[:, None], superpixel_boxes[None])
    return intersection / jnp.maximum(box_area(superpixel_boxes), 1)[None]


def _enclose_selected(is_selected: Array, superpixel_boxes: Array) -> Array:
    """Returns the box that encloses each row's selected superpixels; inverted if there are none."""
    x0, y0, x1, y1 = (superpixel_boxes[None, :, index] for index in range(4))
    low = [jnp.where(is_selected, values, _MAX_COORDINATE).min(axis=1) for values in (x0, y0)]
    high = [jnp.where(is_selected, values, -_MAX_COORDINATE).max(axis=1) for values in (x1, y1)]
    return jnp.stack(low + high, axis=1)


def _enclose_pairs(a: Array, b: Array) -> Array:
    return jnp.concatenate([jnp.minimum(a, b)[:, :2], jnp.maximum(a, b)[:, 2:]], axis=1)


def align_boxes(
    boxes: Float[Array, "n 4"], superpixel_boxes: Float[Array, "m 4"]
) -> Float[Array, "n 4"]:
    """Returns the box around the fully contained superpixels, extended by straddling ones.

    The straddling superpixel that most increases the IoU with the input box is added, until none
    increases it. A box that contains no superpixel is unchanged. Padding rows of
    `superpixel_boxes` must have zero area.
    """
    coverage = materialize(_compute_coverage(boxes, superpixel_boxes))
    inner_boxes = _enclose_selected(coverage == 1, superpixel_boxes)
    initial_boxes = jnp.where(inner_boxes[:, :1] < _MAX_COORDINATE, inner_boxes, boxes)
    superpixels = superpixel_boxes.T[:, None]  # [4, 1, m]

    def extend_boxes(state: tuple[Array, Array]) -> tuple[Array, Array]:
        aligned = state[0]
        targets = boxes[:, None]
        current = aligned.T[:, :, None]  # [4, n, 1]
        # XLA folds the stack into the slices that read it, so it is never written to memory.
        extended = jnp.stack(
            [
                *jnp.minimum(current[:2], superpixels[:2]),
                *jnp.maximum(current[2:], superpixels[2:]),
            ],
            axis=-1,
        )
        iou = materialize(jnp.where(coverage > 0, paired_box_iou(targets, extended), 0))
        best_superpixel = gather_rows(superpixel_boxes, iou.argmax(axis=1))
        improves = iou.max(axis=1, keepdims=True) > paired_box_iou(targets, aligned[:, None])
        updated = jnp.where(improves, _enclose_pairs(aligned, best_superpixel), aligned)
        return updated, (updated != aligned).any()

    initial_state = initial_boxes, jnp.bool_(True)
    return run_while_loop("align_boxes", lambda state: state[1], extend_boxes, initial_state)[0]


def expand_boxes(
    boxes: Float[Array, "n 4"], superpixel_boxes: Float[Array, "m 4"], min_coverage: float
) -> Float[Array, "n 4"]:
    """Extends each box over every superpixel with at least `min_coverage` of its area inside."""
    is_selected = materialize(_compute_coverage(boxes, superpixel_boxes) >= min_coverage)
    return _enclose_pairs(boxes, _enclose_selected(is_selected, superpixel_boxes))
