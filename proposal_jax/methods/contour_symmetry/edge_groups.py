"""Edge groups, as in EdgeBoxes: connected edge pixels of low curvature, and their affinities."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from proposal_jax.ops.boxes import masks_to_boxes
from proposal_jax.ops.edge_nms import ThinnedEdges
from proposal_jax.ops.indexing import (
    gather_rows,
    scatter_rows,
    select_top_k_unsorted,
    unravel_index,
)
from proposal_jax.ops.platform import compact_indices, materialize

STRENGTH_SCALE = 255  # strengths are integers up to this, so that sums are exact
MIN_STRENGTH = 0.1
NEIGHBOR_COUNT = 4  # per group
_PIXELS_PER_GROUP = 16  # the pixel capacity, relative to the group capacity
_MERGE_ROUNDS = 12
_FIXED_POINT_PI = 1024  # angles are integers too
_ADJACENT_OFFSETS = (0, 1), (1, -1), (1, 0), (1, 1)
_NEIGHBOR_OFFSETS = (*_ADJACENT_OFFSETS, (0, 2), (1, -2), (1, 2), *((2, dx) for dx in range(-2, 3)))
_MAX_EDGES = 2**15  # between adjacent pixels
_AFFINITY_SCALE = 4096
_INVALID_KEY = 2**30

type _MergeState = tuple[Array, Array, Array, Array]


class EdgeGroups(NamedTuple):
    """One map's edge groups. Padding rows have zero magnitude."""

    labels: Int[Array, "h w"]  # each pixel's group, or n if it has none
    strengths: Int[Array, "h w"]  # scaled by `STRENGTH_SCALE`; zero for a pixel with no group
    magnitudes: Int[Array, "n"]  # m: the sum of a group's strengths
    boxes: Int[Array, "n 4"]
    neighbors: Int[Array, "n neighbors"]
    affinities: Float[Array, "n neighbors"]


def trim_groups(groups: EdgeGroups, capacity: int) -> EdgeGroups:
    """Returns the first `capacity` rows, which must include every group."""
    labels, strengths, *rows = groups
    return EdgeGroups(jnp.minimum(labels, capacity), strengths, *(row[:capacity] for row in rows))


def find_edge_groups(edges: ThinnedEdges, capacity: int, limit: int | Array) -> EdgeGroups:
    """Groups the strongest pixels, and returns the `limit` strongest groups in `capacity` rows."""
    shape = edges.strength.shape
    pixel_count = _PIXELS_PER_GROUP * capacity
    pixel_limit = _PIXELS_PER_GROUP * limit
    strength = jnp.minimum(edges.strength, 1).ravel()
    levels = jnp.where(strength > MIN_STRENGTH, jnp.round(STRENGTH_SCALE * strength), 0)
    levels = levels.astype(jnp.int32)
    index, valid = select_top_k_unsorted(levels, STRENGTH_SCALE, pixel_count, pixel_limit)
    y, x = unravel_index(index, shape[1])
    weights = jnp.where(valid, gather_rows(levels, index), 0)
    normals = gather_rows(jnp.ravel(edges.normal), index)
    angles = jnp.round(normals * (_FIXED_POINT_PI / np.pi)).astype(jnp.int32)

    def scatter_to_grid(values: Array, fill_value: int) -> Array:
        grid = jnp.full(len(levels), fill_value, jnp.int32)
        return scatter_rows(grid, jnp.where(valid, index, len(levels)), values).reshape(shape)

    def gather_neighbors(grid: Array, offsets: Sequence[tuple[int, int]], fill_value: int) -> Array:
        """Returns `[offsets, pixels]`: the value of `grid` at each offset from each pixel."""
        padded = jnp.pad(grid, 2, constant_values=fill_value)
        stride = padded.shape[1]
        flat_offsets = np.array([dy * stride + dx for dy, dx in offsets], np.int32)
        flat_index = ((y + 2) * stride + x + 2)[None] + flat_offsets[:, None]
        return jnp.where(valid[None], gather_rows(padded.ravel(), flat_index), fill_value)

    index_grid = scatter_to_grid(jnp.arange(pixel_count), pixel_count)
    neighbor_pixels = materialize(gather_neighbors(index_grid, _NEIGHBOR_OFFSETS, pixel_count))
    roots = _merge_pixels(neighbor_pixels[: len(_ADJACENT_OFFSETS)], angles, pixel_limit)
    totals = scatter_rows(jnp.zeros_like(weights), roots, weights, "add")
    group_levels = jnp.minimum(-(-totals // 16), 1023)
    group_roots, is_group = select_top_k_unsorted(group_levels, 1023, capacity, limit)
    root_labels = scatter_rows(
        jnp.full(pixel_count, capacity),
        jnp.where(is_group, group_roots, pixel_count),
        jnp.arange(capacity),
    )
    pixel_labels = gather_rows(root_labels, roots)
    labels = scatter_to_grid(pixel_labels, capacity)
    boxes = jnp.where(is_group[:, None], masks_to_boxes(pixel_labels, x, y, capacity), 0)

    # Orientations have period pi, so the mean is taken over doubled angles.
    doubled = angles.astype(jnp.float32) * (2 * np.pi / _FIXED_POINT_PI)
    cosine = jnp.round(255 * jnp.cos(doubled)).astype(jnp.int32)
    sine = jnp.round(255 * jnp.sin(doubled)).astype(jnp.int32)
    terms = weights[:, None] * jnp.stack([jnp.ones_like(x), x, y, cosine, sine], axis=1)
    moments = scatter_rows(jnp.zeros((capacity, 5), jnp.int32), pixel_labels, terms, "add")

    neighbor_labels = materialize(gather_rows(jnp.append(pixel_labels, capacity), neighbor_pixels))
    is_contact = (neighbor_labels != pixel_labels[None]) & (
        jnp.maximum(neighbor_labels, pixel_labels[None]) < capacity
    )
    contact_index, is_pair = select_top_k_unsorted(
        jnp.where(is_contact, weights[None], 0).ravel(), STRENGTH_SCALE, pixel_count, pixel_limit
    )
    first = gather_rows(pixel_labels, unravel_index(contact_index, pixel_count)[1])
    second = gather_rows(neighbor_labels.ravel(), contact_index)
    pairs = materialize(jnp.where(is_pair[None], jnp.stack([first, second]), capacity))
    neighbors, affinities = _select_neighbors(moments.astype(jnp.float32), pairs)
    strengths = scatter_to_grid(jnp.where(pixel_labels < capacity, weights, 0), 0)
    return EdgeGroups(labels, strengths, moments[:, 0], boxes, neighbors, affinities)


@functools.cache
def _get_tie_breakers() -> Int[np.ndarray, "edges"]:
    return np.random.default_rng(0).permutation(_MAX_EDGES).astype(np.int32)


def _merge_pixels(
    adjacent: Int[Array, "4 pixels"], angles: Int[Array, "pixels"], pixel_limit: int | Array
) -> Int[Array, "pixels"]:
    """Returns each pixel's group, as the index of the group's first pixel.

    In each round, two groups merge if each is the other's neighbor of lowest curvature, and if the
    orientation changes within both and between them sum to less than pi / 2.
    """
    pixel_count = len(angles)
    indices = jnp.arange(pixel_count)
    edge_index, edge_count = compact_indices((adjacent < pixel_count).ravel(), 5 * pixel_count // 4)
    valid = jnp.arange(len(edge_index)) < jnp.minimum(edge_count, 5 * pixel_limit // 4)
    first = unravel_index(edge_index, pixel_count)[1]
    second = gather_rows(adjacent.ravel(), edge_index)
    difference = jnp.abs(gather_rows(angles, first) - gather_rows(angles, second))
    difference = jnp.minimum(difference, _FIXED_POINT_PI - difference)
    difference = jnp.where(valid, difference, _FIXED_POINT_PI)
    # With ties broken in raster order, a straight line would merge only at one end per round.
    tie_breaker = _get_tie_breakers()[: len(edge_index)]

    def run_round(state: _MergeState, _: None) -> tuple[_MergeState, None]:
        roots, curvatures, a, b = state
        curvature = gather_rows(curvatures, a) + gather_rows(curvatures, b) + difference
        is_eligible = (a != b) & (curvature < _FIXED_POINT_PI // 2)
        key = jnp.where(is_eligible, curvature * _MAX_EDGES + tie_breaker, _INVALID_KEY)
        min_keys = jnp.full(pixel_count, _INVALID_KEY)
        min_keys = scatter_rows(scatter_rows(min_keys, a, key, "min"), b, key, "min")
        should_merge = (
            (key < _INVALID_KEY)
            & (gather_rows(min_keys, a) == key)
            & (gather_rows(min_keys, b) == key)
        )
        parent = jnp.minimum(a, b)
        child = jnp.maximum(a, b)
        parents = scatter_rows(indices, jnp.where(should_merge, child, pixel_count), parent)
        updated_index = jnp.where(should_merge, parent, pixel_count)
        curvatures = scatter_rows(curvatures, updated_index, curvature)
        roots, a, b = (gather_rows(parents, nodes) for nodes in (roots, a, b))
        return (roots, curvatures, a, b), None

    initial_state = indices, jnp.zeros_like(indices), first, second
    return jax.lax.scan(run_round, initial_state, length=_MERGE_ROUNDS)[0][0]


def _select_neighbors(
    moments: Float[Array, "n 5"], pairs: Int[Array, "2 pairs"]
) -> tuple[Array, Array]:
    """Returns each group's top neighbors, by affinity |cos(theta_i - phi) cos(theta_j - phi)|^2."""
    group_count = len(moments)
    normal = jnp.arctan2(moments[:, 4], moments[:, 3]) / 2
    centroids = moments[:, 1:3].T / jnp.maximum(moments[None, :, 0], 1)
    table = materialize(jnp.stack([*centroids, -jnp.sin(normal), jnp.cos(normal)]))
    x, y, tangent_x, tangent_y = (gather_rows(row, pairs) for row in table)
    dx = x[1] - x[0]
    dy = y[1] - y[0]
    first_projection, second_projection = tangent_x * dx[None] + tangent_y * dy[None]
    affinity = (first_projection * second_projection / jnp.maximum(dx * dx + dy * dy, 1e-6)) ** 2
    # A key sorts by affinity, encodes the neighbor's index, and is equal for duplicate pairs.
    keys = jnp.round(affinity * _AFFINITY_SCALE).astype(jnp.int32)[None] * group_count + pairs[::-1]

    def pop_max_keys(keys: Array, _: None) -> tuple[Array, Array]:
        max_keys = scatter_rows(jnp.zeros(group_count, jnp.int32), pairs, keys, "max")
        return jnp.where(keys == gather_rows(max_keys, pairs), 0, keys), max_keys

    top_keys = jax.lax.scan(pop_max_keys, keys, length=NEIGHBOR_COUNT)[1].T
    scaled_affinities, neighbors = jnp.divmod(top_keys, group_count)
    return neighbors, scaled_affinities.astype(jnp.float32) / _AFFINITY_SCALE
