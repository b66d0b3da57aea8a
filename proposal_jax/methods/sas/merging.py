"""Similarity Adaptive Search: merges the most similar neighbors until one region remains.

In a round, every region picks its most similar neighbor. The best of those merges happen, and so
do all mutual ones. In the paper's sequential order, only the single best one does.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from proposal_jax.methods.sas import appearance
from proposal_jax.methods.sas.appearance import Appearance
from proposal_jax.methods.sas.region_features import (
    Regions,
    compute_mean_contour,
    compute_required_capacity,
    trim_regions,
)
from proposal_jax.methods.sas.settings import SimilarityWeights
from proposal_jax.ops.indexing import find_roots, gather_rows, scatter_rows
from proposal_jax.ops.padding import pad_axis
from proposal_jax.ops.platform import (
    SIMD_LANES,
    get_block_sizes,
    map_rows,
    materialize,
    run_last_valid,
    run_while_loop,
    update_selected,
)

# The columns of `_State.statistics` after x0, y0, -x1 and -y1. A merge sums these.
_AREA, _SUPERPIXEL_COUNT, _BOUNDARY = 4, 5, 6
_BOX_SIGNS = np.array([[1, 1, -1, -1]], np.int32)
MERGE_FRACTION = 0.12  # of the regions, in a parallel round
_INDEX_BITS = 12  # of a key, for up to 3,000 regions. The others hold a similarity below 16.
_INDEX_MASK = 2**_INDEX_BITS - 1
_SIMILARITY_SCALE = 2**15
_MAX_CAPACITY_COUNT = 3  # for sequential merging; each is compiled separately
_MIN_CAPACITY = 64


class Hierarchy(NamedTuple):
    """The region that each merge created, in the row of the superpixel that it absorbed."""

    boxes: Int[Array, "... n 4"]
    depth: Int[Array, "... n"]  # 1 for the last merge, 2 for the previous one, and so on
    valid: Bool[Array, "... n"]
    mean_contour_strength: Float[Array, "... n"]  # along the region's boundary


class _State(NamedTuple):
    """The region adjacency graph. The row of an absorbed region holds a `Hierarchy` record."""

    statistics: Int[Array, "n 8"]
    appearance: Appearance
    roots: Int[Array, "n"]  # the region of each superpixel
    merge_similarity: Int[Array, "n"]  # the minimum over the merges that formed a region
    merge_round: Int[Array, "n"]
    first: Int[Array, "edges"]  # below `second`; both are n for a removed edge
    second: Int[Array, "edges"]
    borders: Int[Array, "edges 2"]
    pair_edges: Int[Array, "n*n"]  # scratch space, to find parallel edges
    appearance_similarity: Float[Array, "edges"]
    is_stale: Bool[Array, "edges"]  # whether `appearance_similarity` is out of date
    round_index: Int[Array, ""]


def merge_regions(
    regions: Regions, mixes: SimilarityWeights, *, adaptive: bool, sequential: bool
) -> Hierarchy:
    """Returns one hierarchy for each row of `mixes`, whose fields are arrays.

    Args:
        adaptive: b2; if it is false, this is Selective Search.
        sequential: whether to merge one pair per round.
    """
    if not sequential:
        return _build_hierarchies(regions, mixes, adaptive, sequential)
    # A round's time is proportional to the capacity, and there is one round per region.
    count = len(regions.areas)
    capacities = [count]
    while len(capacities) < _MAX_CAPACITY_COUNT and capacities[-1] >= 2 * _MIN_CAPACITY:
        capacities.append(SIMD_LANES * -(-capacities[-1] // (2 * SIMD_LANES)))

    def build_at_capacity(capacity: int) -> Hierarchy:
        hierarchies = _build_hierarchies(trim_regions(regions, capacity), mixes, adaptive, True)
        return jax.tree.map(lambda field: pad_axis(field, 1, count), hierarchies)

    branches = [functools.partial(build_at_capacity, capacity) for capacity in capacities]
    return run_last_valid(compute_required_capacity(regions) <= jnp.array(capacities), branches)


def _build_hierarchies(
    regions: Regions, mixes: SimilarityWeights, adaptive: bool, sequential: bool
) -> Hierarchy:
    count = len(regions.areas)
    first, second = regions.edges
    histograms, pairwise = appearance.describe_superpixels(regions, adaptive)
    is_region = (regions.areas > 0).astype(jnp.int32)
    columns = regions.boxes * _BOX_SIGNS, regions.areas[:, None], is_region[:, None]
    statistics = jnp.concatenate([*columns, regions.boundaries], axis=1)
    totals = statistics.sum(axis=0).astype(jnp.float32)

    def build_hierarchy(weights: SimilarityWeights) -> Hierarchy:
        cue_weights = jnp.stack([weights.color, weights.texture])

        def run_round(state: _State) -> _State:
            state = _refresh_appearance_similarity(
                state, cue_weights, jnp.asarray(weights.linkage), totals[_SUPERPIXEL_COUNT]
            )
            similarity = _compute_similarity(state, weights, totals[_AREA])
            parents, ranks = _select_merges(state, similarity, sequential)
            return _merge_trees(state, parents, ranks, cue_weights.any())

        state = _State(
            statistics,
            appearance.add_linkage(histograms, pairwise, cue_weights),
            roots=jnp.arange(count),
            merge_similarity=jnp.full(count, 16 * _SIMILARITY_SCALE, jnp.int32),
            merge_round=jnp.zeros(count, jnp.int32),
            first=first,
            second=second,
            borders=regions.borders,
            pair_edges=jnp.zeros(count * count, jnp.int16),
            appearance_similarity=jnp.zeros(len(first), jnp.float32),
            is_stale=first < count,
            round_index=jnp.int32(0),
        )
        return _read_hierarchy(
            run_while_loop(
                "merge_regions", lambda state: (state.first < count).any(), run_round, state
            )
        )

    return map_rows(build_hierarchy, mixes)


def _refresh_appearance_similarity(
    state: _State, cue_weights: Array, linkage_weight: Array, total_count: Array
) -> _State:
    superpixel_counts = state.statistics[:, _SUPERPIXEL_COUNT]

    def update_edges(similarity: Array, index: Array) -> Array:
        a, b = (gather_rows(nodes, index) for nodes in (state.first, state.second))
        pair_counts = gather_rows(superpixel_counts, a) + gather_rows(superpixel_counts, b)
        fractions = pair_counts.astype(jnp.float32) / total_count
        values = appearance.compare_appearances(
            state.appearance, a, b, cue_weights, linkage_weight, state.roots, fractions
        )
        return scatter_rows(similarity, index, values)

    similarity = update_selected(
        update_edges,
        state.appearance_similarity,
        state.is_stale & cue_weights.any(),
        get_block_sizes().histograms,
    )
    return state._replace(appearance_similarity=similarity)


def _compute_similarity(state: _State, weights: SimilarityWeights, image_area: Array) -> Array:
    """Returns Eq. 7 for every edge, in fixed point."""
    a, b = (gather_rows(state.statistics, nodes) for nodes in (state.first, state.second))
    x0, y0, negated_x1, negated_y1 = (jnp.minimum(a[:, side], b[:, side]) for side in range(4))
    area = a[:, _AREA] + b[:, _AREA]
    # Apart from the gathers, a CPU vectorizes the divisions.
    area, gap_area = materialize((area, (x0 + negated_x1) * (y0 + negated_y1) - area))
    similarity = (
        state.appearance_similarity
        + weights.size * (1 - area.astype(jnp.float32) / image_area)
        + weights.fill * (1 - gap_area.astype(jnp.float32) / image_area)
        + weights.contour * (1 - compute_mean_contour(state.borders))
    )
    fixed_point = (similarity * _SIMILARITY_SCALE).astype(jnp.int32)
    return jnp.clip(fixed_point, 1, 16 * _SIMILARITY_SCALE - 1)


def _select_merges(
    state: _State, similarity: Int[Array, "edges"], sequential: bool
) -> tuple[Int[Array, "n"], Int[Array, "n"]]:
    """Returns the neighbor that each region merges into, or itself, and that merge's unique rank.

    Similarities are symmetric and ties go to the last neighbor, so a cycle of best neighbors has
    length 2. Its first region stays a root.
    """
    nodes = jnp.arange(len(state.roots))
    similarity = materialize(similarity << _INDEX_BITS)
    keys = scatter_rows(jnp.zeros_like(nodes), state.first, similarity | state.second, "max")
    keys = scatter_rows(keys, state.second, similarity | state.first, "max")
    nearest = keys & _INDEX_MASK
    is_mutual = gather_rows(nearest, nearest) == nodes
    is_child = (keys > 0) & ~(is_mutual & (nodes < nearest))
    ranks = jnp.where(is_child, keys & ~_INDEX_MASK | nodes, 0)
    if sequential:
        should_merge = ranks == ranks.max()
    else:
        region_count = (keys > 0).sum(dtype=jnp.float32)
        merge_count = jnp.ceil(MERGE_FRACTION * region_count).astype(jnp.int32)
        should_merge = is_mutual | (ranks >= gather_rows(jnp.sort(ranks), len(nodes) - merge_count))
    return jnp.where(is_child & should_merge, nearest, nodes), ranks


def _merge_trees(state: _State, parents: Array, ranks: Array, uses_appearance: Array) -> _State:
    """Merges each tree of `parents` into its root.

    Its least similar child records the whole union, and any other the union with its parent.
    """
    count = len(parents)
    nodes = jnp.arange(count)
    is_child = parents != nodes
    roots = find_roots("merge_regions_roots", parents)
    child_roots = jnp.where(is_child, roots, count)
    is_box_column = np.arange(8)[None] < _AREA

    def remove_interior(statistics: Array, borders: Array) -> Array:
        return statistics - jnp.pad(2 * borders, ((0, 0), (_BOUNDARY, 0)))

    edge_children = jnp.where(gather_rows(parents, state.first) == state.second, state.first, count)
    edge_children = jnp.where(
        gather_rows(parents, state.second) == state.first, state.second, edge_children
    )
    parent_edges = scatter_rows(jnp.zeros_like(nodes), edge_children, jnp.arange(len(state.first)))
    parent_borders = gather_rows(state.borders, parent_edges)
    parent_statistics = gather_rows(state.statistics, parents)
    pair_unions = jnp.where(
        is_box_column,
        jnp.minimum(state.statistics, parent_statistics),
        remove_interior(state.statistics + parent_statistics, parent_borders),
    )
    pair_similarity = jnp.minimum(
        state.merge_similarity, gather_rows(state.merge_similarity, parents)
    )
    pair_similarity = jnp.minimum(pair_similarity, ranks >> _INDEX_BITS)

    # One scatter finds each tree's box, its lowest rank and its lowest similarity.
    minima = jnp.concatenate(
        [state.statistics[:, :_AREA], ranks[:, None], pair_similarity[:, None]], axis=1
    )
    minima = scatter_rows(jnp.full_like(minima, 2**31 - 1), child_roots, minima, "min")
    sums = scatter_rows(state.statistics, child_roots, state.statistics, "add")
    contracted, interior_borders = _contract_edges(state, roots, minima[:, _AREA + 1] < 2**31 - 1)
    boxes = jnp.pad(jnp.minimum(state.statistics[:, :_AREA], minima[:, :_AREA]), ((0, 0), (0, 4)))
    tree_unions = jnp.where(is_box_column, boxes, remove_interior(sums, interior_borders))
    tree_unions = gather_rows(tree_unions, roots)
    lowest_rank, tree_similarity = gather_rows(minima[:, _AREA:], roots).T
    records_pair = is_child & (ranks != lowest_rank)
    statistics = jnp.where(records_pair[:, None], pair_unions, tree_unions)

    def merge_histograms(histograms: Appearance, children: Array) -> Appearance:
        targets = jnp.where(children < count, gather_rows(roots, children), count)
        areas = gather_rows(statistics[:, _AREA], targets)
        return appearance.merge_appearances(histograms, targets, children, areas)

    return contracted._replace(
        statistics=statistics,
        appearance=update_selected(
            merge_histograms,
            state.appearance,
            is_child & uses_appearance,
            get_block_sizes().histograms // 2,
        ),
        roots=gather_rows(roots, state.roots),
        merge_similarity=jnp.where(
            records_pair, pair_similarity, jnp.minimum(state.merge_similarity, tree_similarity)
        ),
        merge_round=jnp.where(is_child, state.round_index, state.merge_round),
        round_index=state.round_index + 1,
    )


def _contract_edges(
    state: _State, roots: Int[Array, "n"], has_grown: Bool[Array, "n"]
) -> tuple[_State, Int[Array, "n 2"]]:
    """Moves the edges to `roots` and joins parallel ones. Also returns each root's interior."""
    count = len(roots)
    edge_count = len(state.first)
    a, b = (gather_rows(roots, nodes) for nodes in (state.first, state.second))
    first = jnp.where(state.first < count, jnp.minimum(a, b), count)
    second = jnp.maximum(a, b)
    pairs = first * count + second
    # Any one of several parallel edges wins the write, and no result depends on which.
    pair_edges = scatter_rows(state.pair_edges, pairs, jnp.arange(edge_count, dtype=jnp.int16))
    # The sums have a row for each edge, then one for each root's interior.
    rows = jnp.where(
        first < second, gather_rows(pair_edges, pairs).astype(jnp.int32), edge_count + first
    )
    sums = scatter_rows(jnp.zeros((edge_count + count, 2), jnp.int32), rows, state.borders, "add")
    is_live = rows == jnp.arange(edge_count)
    contracted = state._replace(
        first=jnp.where(is_live, first, count),
        second=jnp.where(is_live, second, count),
        borders=sums[:edge_count],
        pair_edges=pair_edges,
        is_stale=is_live & (gather_rows(has_grown, first) | gather_rows(has_grown, second)),
    )
    return contracted, sums[edge_count:]


def _read_hierarchy(state: _State) -> Hierarchy:
    """Orders the merges by similarity, as the sequential algorithm would have made them."""
    count = len(state.roots)
    valid = state.roots != jnp.arange(count)
    similarity = jnp.where(valid, state.merge_similarity, 2**31 - 1)
    position = state.merge_round * count + jnp.arange(count)
    is_later = (similarity[:, None] < similarity[None]) | (
        (similarity[:, None] == similarity[None]) & (position[:, None] >= position[None])
    )
    return Hierarchy(
        state.statistics[:, :_AREA] * _BOX_SIGNS,
        is_later.sum(axis=0, dtype=jnp.int32),
        valid,
        compute_mean_contour(state.statistics[:, _BOUNDARY:]),
    )
