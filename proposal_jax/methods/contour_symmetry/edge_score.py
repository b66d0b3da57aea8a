"""Eq. 8 and 9: the edge magnitude that a box fully encloses.

A group contributes m (1 - u), where u is the maximum product of affinities along a path to a group
that is not inside the box. A group is outside because of one of the four sides, so u is the maximum
of four values that each depend on one coordinate. With those tabulated, a box needs four gathers.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from proposal_jax.methods.contour_symmetry.edge_groups import (
    NEIGHBOR_COUNT,
    STRENGTH_SCALE,
    EdgeGroups,
)
from proposal_jax.ops.indexing import gather_rows
from proposal_jax.ops.platform import (
    PRECISION,
    compute_prefix_sums,
    get_block_sizes,
    map_chunks,
    materialize,
    sum_rows,
)

MIN_PATH_AFFINITY = 0.05
_COST_SCALE = 2048  # a link costs -log(affinity) times this, in 16 bits
_MAX_COST = round(-np.log(MIN_PATH_AFFINITY) * _COST_SCALE)
_WEIGHT_UNIT = 16  # of `STRENGTH_SCALE`: 16 bits then hold a line of 2,000 full-strength pixels
_FRACTION_SCALE = 16


class EdgeScoreTable(NamedTuple):
    """The lookup tables that score any box against one edge map."""

    sides: tuple[Int[Array, "coordinates groups"], ...]  # m (1 - u) for each x0, y0, x1 and y1
    integral: Int[Array, "w+1 h+1"]  # the transposed integral image of the groups' strengths


def build_score_table(groups: EdgeGroups, path_length: int) -> EdgeScoreTable:
    """Tabulates each group's contribution, for each side of a box at each coordinate."""
    height, width = groups.labels.shape
    xs = jnp.arange(width + 1)[None]
    ys = jnp.arange(height + 1)[None]
    x0, y0, x1, y1 = groups.boxes.T[:, :, None]
    is_outside = jnp.concatenate([x0 < xs, y0 < ys, x1 > xs, y1 > ys], axis=1)
    link_costs = jnp.round(-jnp.log(groups.affinities) * _COST_SCALE)
    link_costs = jnp.clip(link_costs, 0, _MAX_COST).astype(jnp.int16)

    def relax_costs(costs: Array, _: None) -> tuple[Array, None]:
        min_costs = costs
        for link in range(NEIGHBOR_COUNT):
            path_costs = gather_rows(costs, groups.neighbors[:, link]) + link_costs[:, link, None]
            min_costs = jnp.minimum(min_costs, path_costs)
        return min_costs, None

    costs = jnp.where(is_outside, jnp.int16(0), jnp.int16(_MAX_COST))
    costs = jax.lax.scan(relax_costs, costs, length=path_length)[0]
    path_affinity = jnp.where(
        costs < _MAX_COST, jnp.exp(costs.astype(jnp.float32) / -_COST_SCALE), 0
    )
    weights = jnp.round(
        groups.magnitudes[:, None].astype(jnp.float32) / _WEIGHT_UNIT * (1 - path_affinity)
    )
    sides = jnp.split(
        materialize(materialize(weights.astype(jnp.int16)).T),
        np.cumsum([width + 1, height + 1, width + 1]),
    )
    integral = compute_prefix_sums(compute_prefix_sums(jnp.pad(groups.strengths, (1, 0))).T)
    return EdgeScoreTable(tuple(sides), integral)


def sum_enclosed_edges(table: EdgeScoreTable, boxes: Int[Array, "n 4"]) -> Float[Array, "n"]:
    """Returns the sum of m (1 - u) over the groups inside each box."""

    def sum_chunk(chunk: Array) -> Array:
        left, top, right, bottom = (
            gather_rows(*arguments) for arguments in zip(table.sides, chunk.T, strict=True)
        )
        weights = jnp.minimum(jnp.minimum(left, top), jnp.minimum(right, bottom))
        return sum_rows(weights.astype(jnp.int32))

    totals = map_chunks(sum_chunk, boxes, get_block_sizes().edge_score)
    return totals.astype(jnp.float32) * (_WEIGHT_UNIT / STRENGTH_SCALE)


def sum_enclosed_edges_on_grid(
    table: EdgeScoreTable, rows: Int[Array, "r 2"], columns: Int[Array, "c 2"]
) -> Float[Array, "r c"]:
    """Approximates `sum_enclosed_edges` for all `(y0, y1)` and `(x0, x1)` pairs, by one matmul.

    If paths leave a box along both axes, the two factors (1 - u) are multiplied, whereas the exact
    score uses their minimum.
    """
    left, top, right, bottom = table.sides
    column_weights = jnp.minimum(
        gather_rows(left, columns[:, 0]), gather_rows(right, columns[:, 1])
    ).astype(jnp.float32)
    row_weights = jnp.minimum(gather_rows(top, rows[:, 0]), gather_rows(bottom, rows[:, 1])).astype(
        jnp.float32
    )
    magnitudes = jnp.maximum(top[:1].astype(jnp.float32), 1)
    fractions = jnp.round(_FRACTION_SCALE * row_weights / magnitudes)  # integer sums are exact
    totals = jnp.matmul(fractions, column_weights.T, precision=PRECISION)
    return totals * (_WEIGHT_UNIT / _FRACTION_SCALE / STRENGTH_SCALE)


def sum_center_edges(table: EdgeScoreTable, boxes: Int[Array, "n 4"]) -> Float[Array, "n"]:
    """Returns the edge magnitude in the central box of half the width and height."""
    inset = (boxes[:, 2:] - boxes[:, :2]) >> 2
    x0, y0 = (boxes[:, :2] + inset).T
    x1, y1 = (boxes[:, 2:] - inset).T

    def read_integral(y: Array, x: Array) -> Array:
        return gather_rows(table.integral.ravel(), x * table.integral.shape[1] + y)

    total = (
        read_integral(y1, x1)
        - read_integral(y0, x1)
        - read_integral(y1, x0)
        + read_integral(y0, x0)
    )
    return total.astype(jnp.float32) / STRENGTH_SCALE


def normalize_by_perimeter(edge_magnitude: Array, half_perimeter: Array, kappa: float) -> Array:
    """Divides by the denominator of Eq. 8, 2 (w + h) ** kappa."""
    length = jnp.maximum(half_perimeter, 1).astype(jnp.float32)
    return edge_magnitude * jnp.exp(-kappa * jnp.log(length)) / 2


def compute_edge_score(
    table: EdgeScoreTable,
    boxes: Int[Array, "n 4"],
    kappa: float,
    *,
    subtract_center: bool,
    smoothing: float = 0,
) -> Float[Array, "n"]:
    """Returns Eq. 8 for each box.

    Args:
        subtract_center: whether to discount the edges in the center of a box, as in EdgeBoxes.
        smoothing: if positive, the magnitude is clipped at zero and increased by this much per
            pixel of w + h, so that the score has a finite logarithm.
    """
    edge_magnitude = sum_enclosed_edges(table, boxes)
    half_perimeter = (boxes[:, 2:] - boxes[:, :2]).sum(axis=1)
    if subtract_center:
        edge_magnitude -= sum_center_edges(table, boxes)
    if smoothing:
        half_perimeter = jnp.maximum(half_perimeter, 1).astype(jnp.float32)
        edge_magnitude = jnp.maximum(edge_magnitude, 0) + smoothing * half_perimeter
    return normalize_by_perimeter(edge_magnitude, half_perimeter, kappa)
