"""The features of superpixels and of their shared borders, from which merging starts."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from proposal_jax.ops.boxes import masks_to_boxes
from proposal_jax.ops.indexing import (
    gather_rows,
    scatter_rows,
    select_top_k_unsorted,
    unravel_index,
)
from proposal_jax.ops.padding import pad_replicate, shift_grid
from proposal_jax.ops.platform import map_rows, materialize

_EDGES_PER_REGION = 3  # a planar graph has fewer
CONTOUR_LEVELS = 255
_GRADIENT_BIN_WIDTH = 6  # in intensity levels per cell


class Regions(NamedTuple):
    """Superpixel features, in cells. Padding rows have zero area. All sums are integers."""

    areas: Int[Array, "n"]
    boxes: Int[Array, "n 4"]
    histograms: tuple[Int[Array, "n _"], ...]  # counts of color, then of any texture
    boundaries: Int[Array, "n 2"]  # length, and contour strength scaled by `CONTOUR_LEVELS`
    edges: Int[Array, "2 edges"]  # adjacent regions, the lower index first; (n, n) is padding
    borders: Int[Array, "edges 2"]  # like `boundaries`, between those regions


def compute_mean_contour(borders: Int[Array, "n 2"]) -> Float[Array, "n"]:
    """Returns the mean strength in 0..1 along `Regions.borders` or `Regions.boundaries`."""
    length, total = borders.astype(jnp.float32).T
    return total / (CONTOUR_LEVELS * jnp.maximum(length, 1))


def compute_required_capacity(regions: Regions) -> Int[Array, ""]:
    """Returns the smallest capacity at which `trim_regions` removes only padding."""
    edge_count = (regions.edges[0] < len(regions.areas)).sum(dtype=jnp.int32)
    return jnp.maximum(
        (regions.areas > 0).sum(dtype=jnp.int32), -(-edge_count // _EDGES_PER_REGION)
    )


def trim_regions(regions: Regions, capacity: int) -> Regions:
    """Returns the first `capacity` rows of `regions`, whose labels must be consecutive."""
    edge_capacity = _EDGES_PER_REGION * capacity
    return Regions(
        regions.areas[:capacity],
        regions.boxes[:capacity],
        tuple(cue[:capacity] for cue in regions.histograms),
        regions.boundaries[:capacity],
        jnp.minimum(regions.edges[:, :edge_capacity], capacity),
        regions.borders[:edge_capacity],
    )


def compute_texture_bins(
    colors: Int[Array, "3 h w"], size: Int[Array, "2"]
) -> Int[Array, "12 h w"]:
    """Bins each channel's gradient in four orientations: 0..9 if positive, 10..19 if negative."""
    bins = []
    for plane in colors:
        padded = pad_replicate(plane, size, 1).astype(jnp.float32)
        dx = padded[:, 2:] - padded[:, :-2]
        dy = padded[2:] - padded[:-2]
        x = (dx[:-2] + 2 * dx[1:-1] + dx[2:]) / 8
        y = (dy[:, :-2] + 2 * dy[:, 1:-1] + dy[:, 2:]) / 8
        for gradient in (x, y, (x + y) * 0.5**0.5, (x - y) * 0.5**0.5):
            level = jnp.minimum(jnp.abs(gradient) / _GRADIENT_BIN_WIDTH, 9).astype(jnp.int32)
            bins.append(jnp.where(gradient < 0, level + 10, level))
    return jnp.stack(bins)


def compute_region_features(
    labels: Int[Array, "h w"],
    count: int,
    colors: Int[Array, "3 h w"],
    textures: Int[Array, "12 h w"] | None,
    contour: Float[Array, "h w"] | None = None,
) -> Regions:
    """Returns the features of the regions whose labels are below `count`."""

    def compute_histograms(bins: Array, bin_count: int) -> Array:
        def count_plane(plane: Array) -> Array:
            counts = jnp.zeros(count * bin_count, jnp.int32)
            return scatter_rows(counts, labels * bin_count + plane, 1, "add")

        return map_rows(count_plane, bins).reshape(len(bins), count, bin_count).swapaxes(0, 1)

    color = compute_histograms(colors * 25 // 256, 25)
    histograms = [color.reshape(count, -1)]
    if textures is not None:
        signed = compute_histograms(textures, 20).reshape(count, 12, 2, 10)
        # Gradients are half-wave rectified: a pixel is also in bin 0 of the opposite direction.
        opposite = jnp.pad(signed.sum(axis=-1)[:, :, ::-1, None], ((0, 0),) * 3 + ((0, 9),))
        histograms.append((signed + opposite).reshape(count, -1))

    y, x = np.indices(labels.shape, np.int32, sparse=True)
    edges, borders = _find_borders(labels, count, contour)
    boundaries = scatter_rows(jnp.zeros((count, 2), jnp.int32), edges, borders[None], "add")
    boxes = masks_to_boxes(labels, x, y, count)
    return Regions(color[:, 0].sum(axis=1), boxes, tuple(histograms), boundaries, edges, borders)


def _find_borders(
    labels: Int[Array, "h w"], count: int, contour: Float[Array, "h w"] | None
) -> tuple[Int[Array, "2 edges"], Int[Array, "edges 2"]]:
    """Returns `Regions.edges` and `Regions.borders`. An overflow drops the shortest borders."""
    offsets = (0, 1), (1, 0)
    neighbors = jnp.stack([shift_grid(labels, *offset, count) for offset in offsets])
    low = jnp.minimum(labels[None], neighbors)
    high = jnp.maximum(labels[None], neighbors)
    # The upper triangle of pairs fits in half of the rows, with the other half rotated.
    table_size = (count + 1) // 2 * count
    pair_index = low * count + high
    pair_index = jnp.where(pair_index < table_size, pair_index, count * count - 1 - pair_index)
    pair_index = materialize(jnp.where((low < high) & (high < count), pair_index, table_size))
    zeros = jnp.zeros(table_size, jnp.int32)
    lengths = scatter_rows(zeros, pair_index, 1, "add")
    strengths = zeros
    if contour is not None:
        sides = jnp.stack(
            [jnp.maximum(contour, shift_grid(contour, *offset, 0)) for offset in offsets]
        )
        levels = jnp.round(CONTOUR_LEVELS * sides).astype(jnp.int32)
        strengths = scatter_rows(zeros, pair_index, levels, "add")
    index, valid = select_top_k_unsorted(jnp.minimum(lengths, 63), 63, _EDGES_PER_REGION * count)
    borders = jnp.stack([gather_rows(lengths, index), gather_rows(strengths, index)], axis=1)
    edges = jnp.stack(unravel_index(index, count))
    edges = jnp.where(edges[:1] < edges[1:], edges, count - 1 - edges)
    return jnp.where(valid[None], edges, count), borders
