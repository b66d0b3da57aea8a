"""Candidates from contours alone: sliding windows, refined by coordinate ascent."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from proposal_jax.methods.budget import Budget
from proposal_jax.methods.contour_symmetry.edge_score import (
    EdgeScoreTable,
    compute_edge_score,
    normalize_by_perimeter,
    sum_enclosed_edges_on_grid,
)
from proposal_jax.ops.boxes import clip_boxes
from proposal_jax.ops.indexing import (
    compute_log_levels,
    gather_rows,
    select_top_k_unsorted,
    unravel_index,
)
from proposal_jax.ops.padding import shift_grid
from proposal_jax.ops.platform import materialize

_LENGTH_RATIO = 1.3  # between consecutive window sides
_STRIDE = 0.22  # as a fraction of a window's side
_MIN_LENGTH = 0.027  # as a fraction of the image's side
_MAX_ASPECT_RATIO = 5
_KAPPA = 1.7  # higher than the score's, since the regions already cover most large objects
_LOCAL_MAXIMUM_GAIN = 4.5
_MIN_SCORE = 2**-14  # lower scores are tied
_LEVEL_SHIFT = 16  # leaves 128 levels per doubling of the score
_MAX_LEVEL = 2047
_INITIAL_STEP = 0.12  # as a fraction of a window's side
_SMALL_WINDOW_RATIO = 7  # the image's perimeter exceeds a small window's by this factor


@functools.cache
def _list_intervals() -> Float[np.ndarray, "n 2"]:
    """Returns the normalized start and end of every window along one axis."""
    intervals = []
    length = 1.0
    while length >= _MIN_LENGTH:
        starts = np.linspace(0, 1 - length, 1 + int(np.ceil((1 - length) / (_STRIDE * length))))
        intervals.append(np.stack([starts, starts + length], axis=1))
        length /= _LENGTH_RATIO
    return np.concatenate(intervals).astype(np.float32)


def select_top_windows(
    table: EdgeScoreTable, size: Int[Array, "2"], capacity: int, limit: int | Array
) -> tuple[Int[Array, "n 4"], Int[Array, "n"]]:
    """Returns the `limit` best windows, and their approximate score levels; 0 marks padding.

    Local maxima get a gain; otherwise the windows of a few large objects would fill the result.
    """
    rows, columns = (
        jnp.round(_list_intervals() * side).astype(jnp.int32) for side in size.astype(jnp.float32)
    )
    heights = (rows[:, 1] - rows[:, 0])[:, None]
    widths = (columns[:, 1] - columns[:, 0])[None]
    long_sides = jnp.maximum(heights, widths)
    aspect_ratio_valid = long_sides < _MAX_ASPECT_RATIO * jnp.minimum(heights, widths)
    scores = normalize_by_perimeter(
        sum_enclosed_edges_on_grid(table, rows, columns), heights + widths, _KAPPA
    )
    scores = materialize(jnp.where(aspect_ratio_valid, scores, 0))
    is_local_maximum = jnp.ones(scores.shape, bool)
    for offset in ((0, 1), (1, 0), (0, -1), (-1, 0)):
        is_local_maximum &= scores > shift_grid(scores, *offset, 0)
    scores = jnp.where(is_local_maximum, _LOCAL_MAXIMUM_GAIN * scores, scores)
    levels = compute_log_levels(scores, _MIN_SCORE)
    levels = jnp.clip(levels >> _LEVEL_SHIFT, (scores > 0).astype(jnp.int32), _MAX_LEVEL)
    levels = materialize(levels).ravel()
    index, valid = select_top_k_unsorted(levels, _MAX_LEVEL, capacity, limit)
    row, column = unravel_index(index, len(columns))
    corners = jnp.stack([gather_rows(columns, column), gather_rows(rows, row)], axis=2)
    return corners.reshape(capacity, 4), jnp.where(valid, gather_rows(levels, index), 0)


def refine_by_coordinate_ascent(
    table: EdgeScoreTable,
    boxes: Int[Array, "n 4"],
    size: Int[Array, "2"],
    round_count: int,
    kappa: float,
) -> Int[Array, "n 4"]:
    """Moves each side in or out if that increases Eq. 8, and halves the step after each round."""
    step_sizes = _INITIAL_STEP / 2 ** np.arange(round_count)
    deltas = jnp.asarray(np.kron(step_sizes[:, None], np.eye(4)), jnp.float32)

    def score_boxes(boxes: Array) -> Array:
        # The setting `hollow` applies only to the final score.
        return compute_edge_score(table, boxes, kappa, subtract_center=True)

    def try_delta(state: tuple[Array, Array], delta: Array) -> tuple[tuple[Array, Array], None]:
        boxes, scores = state
        sides = jnp.tile(boxes[:, 2:] - boxes[:, :2], 2).astype(jnp.float32)
        step = jnp.ceil(delta[None] * sides).astype(jnp.int32)
        trials = materialize(clip_boxes(jnp.stack([boxes - step, boxes + step]), size))
        trial_scores = materialize(score_boxes(trials.reshape(-1, 4)).reshape(2, -1))
        for trial, score in zip(trials, trial_scores, strict=True):
            is_better = (score > scores) & (trial[:, 2] > trial[:, 0]) & (trial[:, 3] > trial[:, 1])
            boxes = jnp.where(is_better[:, None], trial, boxes)
            scores = jnp.where(is_better, score, scores)
        return (boxes, scores), None

    return jax.lax.scan(try_delta, (boxes, score_boxes(boxes)), deltas)[0][0]


def generate_windows(
    table: EdgeScoreTable,
    size: Int[Array, "2"],
    count: int,
    budget: Budget,
    round_count: int,
    kappa: float,
) -> tuple[Int[Array, "n 4"], Bool[Array, "n"]]:
    """Returns the top `count` windows after refinement, and a valid mask.

    The best small windows are also returned unrefined: contours are too coarse at their scale.
    """
    boxes, levels = select_top_windows(
        table, size, budget.get_capacity(count), budget.get_limit(count)
    )
    valid = levels > 0
    if not round_count:
        return boxes, valid
    half_perimeters = (boxes[:, 2:] - boxes[:, :2]).sum(axis=1)
    small_levels = jnp.where(_SMALL_WINDOW_RATIO * half_perimeters < size.sum(), levels, 0)
    small_count = -(-count // 2)
    small_index, small_valid = select_top_k_unsorted(
        small_levels, _MAX_LEVEL, budget.get_capacity(small_count), budget.get_limit(small_count)
    )
    refined = refine_by_coordinate_ascent(table, boxes, size, round_count, kappa)
    boxes = jnp.concatenate([refined, gather_rows(boxes, small_index)])
    return boxes, jnp.concatenate([valid, small_valid])
