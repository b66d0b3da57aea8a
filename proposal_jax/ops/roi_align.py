"""RoIAlign on one feature map, and bilinear sampling of a pyramid with one level per box."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Shaped

from proposal_jax.errors import InputError, parse_size, validate_integer
from proposal_jax.ops.indexing import gather_rows
from proposal_jax.ops.platform import PRECISION, get_block_sizes, map_chunks, materialize

# Adaptive samples are over half a cell apart, and a cell supports an interval of two.
_ADAPTIVE_TAP_COUNT = 5
_MAX_SAMPLING_RATIO = 32


def roi_align(
    feature_map: Shaped[Array | np.ndarray, "..."],
    boxes: ArrayLike,
    output_size: int | tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Float[Array, "n y x c"]:
    """Pools each box to a fixed grid, like torchvision's `roi_align` with `aligned=True`.

    It is pure, and differentiable in `feature_map` and `boxes`. Under `jax.jit`, `output_size` and
    `sampling_ratio` must be static. Its time is proportional to the box count and the map's size.

    Args:
        feature_map: one image's `[H, W, C]` features. Use `jax.vmap` for a batch.
        boxes: `[N, 4]`, as `(x0, y0, x1, y1)`; or `Proposals`.
        output_size: the side of the grid, or its (height, width).
        spatial_scale: the factor from `boxes` to the map's cells: 1/16 for a stride of 16.
        sampling_ratio: the bilinear samples along each side of a bin. If it is 0 or less, the
            side's length in cells, rounded up.

    Returns:
        The mean of each bin's samples, as float32 `[N, height, width, C]`.

    Raises:
        InputError: if a shape, `output_size` or `sampling_ratio` is invalid.
    """
    bin_counts = parse_size("output_size", output_size)
    validate_integer("sampling_ratio", sampling_ratio, -1, _MAX_SAMPLING_RATIO)
    features = jnp.asarray(feature_map, jnp.float32)
    corners = jnp.asarray(boxes, jnp.float32)
    if features.ndim != 3:
        raise InputError(f"feature_map must be [H, W, C], not {list(features.shape)}")
    if corners.ndim != 2 or corners.shape[1] != 4:
        raise InputError(f"boxes must be [N, 4], not {list(corners.shape)}")

    def pool_chunk(chunk: Array) -> Array:
        x0, y0, x1, y1 = chunk.T
        row_weights, column_weights = materialize(
            (
                _compute_bin_weights(y0, y1, bin_counts[0], features.shape[0], sampling_ratio),
                _compute_bin_weights(x0, x1, bin_counts[1], features.shape[1], sampling_ratio),
            )
        )
        rows = jnp.einsum("nyh,hwc->nywc", row_weights, features, precision=PRECISION)
        return jnp.einsum("nxw,nywc->nyxc", column_weights, rows, precision=PRECISION)

    return map_chunks(pool_chunk, corners * spatial_scale - 0.5, get_block_sizes().roi_align)


def _compute_bin_weights(
    start: Float[Array, "n"], stop: Float[Array, "n"], bin_count: int, length: int, ratio: int
) -> Float[Array, "n bins length"]:
    """Returns each cell's weight in each bin along one axis. Cell i is centered on i."""
    bin_size = ((stop - start) / bin_count)[:, None, None]
    bin_start = start[:, None, None] + bin_size * np.arange(bin_count, dtype="f4")[None, :, None]
    cells = np.arange(length, dtype=np.float32)[None, None]
    sample_count = jnp.ceil(bin_size) if ratio <= 0 else jnp.full_like(bin_size, ratio)
    spacing = bin_size / jnp.maximum(sample_count, 1)
    first_sample = jnp.zeros_like(bin_size)
    if ratio <= 0:  # the count is not static, but only a few samples can reach any one cell
        offsets = (cells - 1 - bin_start) / jnp.maximum(spacing, 0.5)
        first_sample = jnp.where(sample_count > 1, jnp.maximum(jnp.floor(offsets), 0), 0)
    weights = jnp.zeros((len(start), bin_count, length), jnp.float32)
    for tap in range(_ADAPTIVE_TAP_COUNT if ratio <= 0 else ratio):
        sample = first_sample + tap
        position = bin_start + (sample + 0.5) * spacing
        is_valid = (sample < sample_count) & (position >= -1) & (position <= length)
        distance = jnp.abs(jnp.clip(position, 0, length - 1) - cells)
        weights += jnp.where(is_valid, jnp.maximum(1 - distance, 0), 0)
    return weights / jnp.maximum(sample_count, 1)


class FlatPyramid(NamedTuple):
    """One image's square feature maps, zero-padded by one cell and flattened into one table."""

    features: Float[Array, "rows c"]
    offsets: Int[Array, "levels"]  # the first row of each level
    sides: Int[Array, "levels"]  # without the padding


def flatten_pyramid(levels: Sequence[Float[Array, "_ _ c"]]) -> FlatPyramid:
    """Flattens the feature maps `levels`, which are ordered finest first."""
    rows = [
        jnp.pad(level, ((1, 1), (1, 1), (0, 0))).reshape(-1, level.shape[2]) for level in levels
    ]
    offsets = np.cumsum([0, *map(len, rows[:-1])], dtype=np.int32)
    sides = jnp.asarray([len(level) for level in levels], jnp.int32)
    return FlatPyramid(materialize(jnp.concatenate(rows)), jnp.asarray(offsets), sides)


def sample_bilinear(
    pyramid: FlatPyramid, level: Int[Array, "n"], x: Float[Array, "n p"], y: Float[Array, "n p"]
) -> Float[Array, "n p c"]:
    """Returns bilinear samples at normalized coordinates. Cell i of a map lies at `i / side`."""
    offset = gather_rows(pyramid.offsets, level)[:, None]
    side = gather_rows(pyramid.sides, level)[:, None]
    max_index = side.astype(jnp.float32)

    def split_coordinate(normalized: Array) -> tuple[Array, Array]:
        position = jnp.clip(normalized * max_index + 1, 0, max_index + 1)
        index = jnp.minimum(jnp.floor(position), max_index)
        return index.astype(jnp.int32), (position - index)[:, :, None]

    column, x_weight = split_coordinate(x)
    row, y_weight = split_coordinate(y)
    top = offset + row * (side + 2) + column
    top, bottom, x_weight, y_weight = materialize((top, top + side + 2, x_weight, y_weight))

    def interpolate_row(left_index: Array) -> Array:
        return (
            gather_rows(pyramid.features, left_index) * (1 - x_weight)
            + gather_rows(pyramid.features, left_index + 1) * x_weight
        )

    return interpolate_row(top) * (1 - y_weight) + interpolate_row(bottom) * y_weight
