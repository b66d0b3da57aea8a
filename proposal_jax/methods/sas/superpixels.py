"""Superpixels with static shapes: parallel rounds in which regions merge with a nearest neighbor.

Felzenszwalb's threshold overmerges when it is applied in parallel. The cost here is Ward's, the
size-weighted distance between mean colors, and merging stops at a fixed region count. The first
rounds run on the grid's graph, and the others on a contracted copy with the same result.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from proposal_jax.ops.indexing import compute_log_levels, find_roots, gather_rows, scatter_rows
from proposal_jax.ops.padding import make_valid_mask, shift_grid
from proposal_jax.ops.platform import (
    compact_indices,
    compute_prefix_sums,
    materialize,
    run_while_loop,
)

_FULL_MERGE_ROUNDS = 2  # in which every region merges
_MERGE_FRACTION = 0.43  # of the regions, in each later round
_MAX_ROUNDS = 60  # enough for any image; a `boundary_cost` of NaN would otherwise never terminate
_CONTRACTION_RATIO = 8  # cells per node of the contracted graph
_EDGES_PER_NODE = 4  # a planar graph has fewer than 3; hash collisions leave a few duplicates
_INDEX_BITS = 18  # of a key: enough for 512x512 cells. The other 13 hold the cost, to within 0.4%.
_MIN_COST = 1 / 16
_NO_KEY = 2**31 - 1
_NEIGHBOR_OFFSETS = (0, 1), (1, 0)


class _Graph(NamedTuple):
    """Regions and their borders. A border may be listed twice, and a self-loop is no border."""

    sums: Int[Array, "n 4"]  # area, then color; zero for a node that has merged into another
    first: Int[Array, "edges"]
    second: Int[Array, "edges"]
    boundary_costs: Float[Array, "edges"]
    roots: Int[Array, "n"]  # the region of each node
    round_index: Int[Array, ""]


def compute_superpixels(
    colors: Int[Array, "3 h w"],
    size: Int[Array, "2"],
    count: int,
    initial_labels: Int[Array, "h w"] | None = None,
    boundary_cost: Float[Array, "h w"] | None = None,
) -> Int[Array, "h w"]:
    """Returns the one level of `compute_superpixel_levels` for `count`."""
    counts = jnp.full(1, count, jnp.int32)
    return compute_superpixel_levels(colors, size, counts, count, initial_labels, boundary_cost)[0]


def compute_superpixel_levels(
    colors: Int[Array, "3 h w"],
    size: Int[Array, "2"],
    counts: Int[Array, "levels"],
    capacity: int,
    initial_labels: Int[Array, "h w"] | None = None,
    boundary_cost: Float[Array, "h w"] | None = None,
) -> Int[Array, "levels h w"]:
    """Returns nested maps of consecutive labels from 0. The padding gets `capacity`.

    Args:
        counts: each level's maximum number of regions, descending and at most `capacity`.
        initial_labels: the initial regions, labeled below `h * w`; by default, single cells. If
            there are few enough, they are only renumbered.
        boundary_cost: each cell's addition to the color distance across its sides.
    """
    shape = colors.shape[1:]
    valid = make_valid_mask(shape, size)
    node_capacity = max(valid.size // _CONTRACTION_RATIO, capacity)
    graph = _build_grid_graph(colors, valid, initial_labels, boundary_cost)
    graph = _merge_until("superpixels_grid", graph, counts[0], node_capacity)
    graph, nodes = _contract_graph(graph, node_capacity)

    def merge_level(graph: _Graph, count: Array) -> tuple[_Graph, Array]:
        graph = _merge_until("superpixels_graph", graph, count, count)
        labels = gather_rows(compute_prefix_sums(graph.sums[:, 0] > 0) - 1, graph.roots)
        labels = gather_rows(materialize(jnp.minimum(labels, count - 1)), nodes)
        return graph, jnp.where(valid, labels.reshape(shape), capacity)

    return jax.lax.scan(merge_level, graph, counts)[1]


def _build_grid_graph(
    colors: Array, valid: Array, initial_labels: Array | None, boundary_cost: Array | None
) -> _Graph:
    sums = jnp.stack([jnp.ones_like(colors[0]), *colors], axis=-1)
    sums = jnp.where(valid[:, :, None], sums, 0).reshape(-1, 4)
    if initial_labels is None:
        labels = jnp.arange(valid.size, dtype=jnp.int32).reshape(valid.shape)
    else:
        labels = jnp.clip(initial_labels, 0, valid.size - 1)
        sums = scatter_rows(jnp.zeros_like(sums), labels.ravel(), sums, "add")
    if boundary_cost is None:
        boundary_cost = jnp.zeros(valid.shape, jnp.float32)
    second = [
        jnp.where(shift_grid(valid, *offset, False), shift_grid(labels, *offset, 0), labels)
        for offset in _NEIGHBOR_OFFSETS
    ]
    costs = [
        jnp.maximum(boundary_cost, shift_grid(boundary_cost, *offset, 0))
        for offset in _NEIGHBOR_OFFSETS
    ]
    return _Graph(
        sums,
        jnp.tile(labels.ravel(), 2),
        jnp.stack(second).ravel(),
        jnp.stack(costs).ravel(),
        labels.ravel(),
        jnp.int32(0),
    )


def _count_regions(graph: _Graph) -> Int[Array, ""]:
    return (graph.sums[:, 0] > 0).sum(dtype=jnp.int32)


def _merge_until(name: str, graph: _Graph, target_count: Array, stop_count: int | Array) -> _Graph:
    """Merges toward `target_count` regions, until at most `stop_count` remain."""
    node_count = len(graph.sums)
    nodes = jnp.arange(node_count, dtype=jnp.int32)
    index_bits = max(_INDEX_BITS, (node_count - 1).bit_length())

    def run_round(state: tuple[_Graph, Array]) -> tuple[_Graph, Array]:
        graph, region_count = state
        keys = _find_nearest_neighbors(graph, index_bits)
        nearest = keys & (2**index_bits - 1)
        # Of two mutual nearest neighbors the first is the root, so each merge removes one region.
        is_root = (gather_rows(nearest, nearest) == nodes) & (nodes < nearest)
        level_count = 2 ** (31 - index_bits)
        levels = jnp.where((keys == _NO_KEY) | is_root, level_count, keys >> index_bits)
        fraction = jnp.where(graph.round_index < _FULL_MERGE_ROUNDS, 1, _MERGE_FRACTION)
        max_merges = jnp.ceil(fraction * region_count.astype(jnp.float32)).astype(jnp.int32)
        merge_count = jnp.minimum(max_merges, region_count - target_count)
        histogram = scatter_rows(jnp.zeros(level_count, jnp.int32), levels, 1, "add")
        max_level = (compute_prefix_sums(histogram) < merge_count).sum(dtype=jnp.int32)
        should_merge = (levels <= max_level) & (levels < level_count) & (merge_count > 0)
        roots = find_roots(f"{name}_roots", jnp.where(should_merge, nearest, nodes))
        graph = _Graph(
            scatter_rows(jnp.zeros_like(graph.sums), roots, graph.sums, "add"),
            gather_rows(roots, graph.first),
            gather_rows(roots, graph.second),
            graph.boundary_costs,
            gather_rows(roots, graph.roots),
            graph.round_index + (merge_count > 0).astype(jnp.int32),
        )
        return graph, _count_regions(graph)

    return run_while_loop(
        name,
        lambda state: (state[1] > stop_count) & (state[0].round_index < _MAX_ROUNDS),
        run_round,
        (graph, _count_regions(graph)),
    )[0]


def _find_nearest_neighbors(graph: _Graph, index_bits: int) -> Int[Array, "n"]:
    """Returns each region's minimum key: a quantized merge cost, then the neighbor's index.

    Costs are exactly symmetric, so every cycle in the nearest-neighbor graph has length 2.
    """
    sums = graph.sums.astype(jnp.float32)
    numerators = jnp.where(np.array([[True, False, False, False]]), 1, sums)
    table = materialize(numerators / jnp.maximum(sums[:, :1], 1))  # 1 / area, then the mean color
    a, b = (gather_rows(table, nodes) for nodes in (graph.first, graph.second))
    squares = [(a[:, channel] - b[:, channel]) ** 2 for channel in (1, 2, 3)]
    # Apart from the gathers, a CPU vectorizes the square roots.
    squared_distance, inverse_areas = materialize((sum(squares[1:], squares[0]), a[:, 0] + b[:, 0]))
    cost = (jnp.sqrt(squared_distance) + graph.boundary_costs) / jnp.sqrt(inverse_areas)
    bits = compute_log_levels(cost + _MIN_COST, _MIN_COST)  # 28 of them span 32 doublings
    levels = jnp.clip(bits, 0, 2**28 - 1) >> (index_bits - 3) << index_bits
    levels = materialize(jnp.where(graph.first == graph.second, _NO_KEY, levels))
    keys = jnp.full(len(table), _NO_KEY, jnp.int32)
    keys = scatter_rows(keys, graph.first, levels | graph.second, "min")
    return scatter_rows(keys, graph.second, levels | graph.first, "min")


def _contract_graph(graph: _Graph, capacity: int) -> tuple[_Graph, Int[Array, "n"]]:
    """Returns the graph on `capacity` nodes in the same order, and each old node's new index."""
    is_region = graph.sums[:, 0] > 0
    new_indices = materialize(jnp.minimum(compute_prefix_sums(is_region), capacity) - 1)
    sums = scatter_rows(
        jnp.zeros((capacity, 4), jnp.int32), jnp.maximum(new_indices, 0), graph.sums, "add"
    )
    low = jnp.minimum(graph.first, graph.second)
    high = jnp.maximum(graph.first, graph.second)
    edge_count = len(low)
    edges = jnp.arange(edge_count, dtype=jnp.int32)
    slot_bits = edge_count.bit_length()
    hashes = low.astype(jnp.uint32) * np.uint32(0x9E3779B1) + high.astype(jnp.uint32) * np.uint32(
        0x85EBCA6B
    )
    slots = jnp.where(low == high, 2**slot_bits, (hashes >> (32 - slot_bits)).astype(jnp.int32))
    slot_edges = scatter_rows(jnp.full(2**slot_bits, edge_count, jnp.int32), slots, edges, "min")
    winner = gather_rows(slot_edges, slots)
    is_same_border = (gather_rows(low, winner) == low) & (gather_rows(high, winner) == high)
    representative = materialize(jnp.where(is_same_border, winner, edges))
    costs = scatter_rows(graph.boundary_costs, representative, graph.boundary_costs, "min")
    index, _ = compact_indices(
        (representative == edges) & (low != high), _EDGES_PER_NODE * capacity
    )
    first, second = (
        jnp.where(index < edge_count, gather_rows(new_indices, gather_rows(nodes, index)), 0)
        for nodes in (low, high)
    )
    nodes = jnp.arange(capacity, dtype=jnp.int32)
    contracted = _Graph(sums, first, second, gather_rows(costs, index), nodes, graph.round_index)
    return contracted, gather_rows(new_indices, graph.roots)
