"""Anti-aliased resizing where the true lengths are traced, so one program serves every image size.

Weights and results lie on fixed-point grids chosen so that every sum is exact in float32. The
order of summation then cannot matter, and neither padding nor batching changes a pixel.

Everything works on whole rows, which are contiguous; columns are resize_rows by transposing first.
Index arithmetic given NumPy arrays stays in NumPy, and so enters a program as constants.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from proposal_jax.ops.boxes import get_array_namespace

_WEIGHT_STEPS = 256  # 8 bits of weight times 16 bits of pixel fill float32's 24
_PIXEL_STEPS = 256

type Indices = Array | np.ndarray


def compute_area_taps(
    target: Indices, target_length: Indices | int, source_length: Indices | int, tap_count: int
) -> tuple[Indices, Float[Array | np.ndarray, "taps n"]]:
    """Returns the first source index of each `target` index, and the weights starting there.

    This averages by area when downsampling and interpolates linearly when upsampling. Sources past
    `source_length` have zero weight, and targets outside `target_length` replicate the edge.
    """
    xp = get_array_namespace(target, target_length, source_length)
    # Lengths are in source pixels times `unit`, which makes every boundary an integer.
    unit = 2 * target_length
    center = (2 * xp.clip(target, 0, target_length - 1) + 1) * source_length
    radius = xp.maximum(source_length, target_length)
    low = xp.maximum(center - radius, 0)
    high = xp.minimum(center + radius, unit * source_length)
    first = low // unit
    edges = xp.stack([unit * (first + tap) - low for tap in range(tap_count + 1)])
    width = (high - low)[None]
    cumulative_weights = (xp.clip(edges, 0, width) * _WEIGHT_STEPS + width // 2) // width
    return first, (cumulative_weights[1:] - cumulative_weights[:-1]).astype(
        np.float32
    ) / _WEIGHT_STEPS


def resample_rows(
    rows: Shaped[Array, "*planes h w"],
    first: Indices,
    weights: Float[Array | np.ndarray, "taps n"],
    stride: int = 1,
) -> Float[Array, "*planes n w"]:
    """Returns weighted sums of the rows `first`, `first + stride`, ..., for values in 0..255."""
    leading_axes = (None,) * (rows.ndim - 2)

    def add_tap(total: Array, tap: tuple[Indices, Array | np.ndarray]) -> tuple[Array, None]:
        index, weight = tap
        source_rows = jnp.take(rows, index, axis=-2, mode="clip").astype(jnp.float32)
        return total + weight[*leading_axes, :, None] * source_rows, None

    # Unrolled, XLA would recompute the producer of `rows` inside every gather.
    index = first[None] + stride * np.arange(len(weights), dtype=np.int32)[:, None]
    zeros = jnp.zeros((*rows.shape[:-2], len(first), rows.shape[-1]), jnp.float32)
    return round_to_fixed_point(jax.lax.scan(add_tap, zeros, (index, weights))[0])


def round_to_fixed_point(pixels: Array | int) -> Array:
    """Rounds values in 0..255 to the grid that keeps the next resampling pass exact."""
    return jnp.round(pixels * _PIXEL_STEPS) / _PIXEL_STEPS


def resize_square(
    image: Shaped[Array, "h w c"], size: Int[Array, "2"], side: int
) -> Float[Array, "side c side"]:
    """Stretches the top-left `size` pixels of a padded image to a square, laid out `[x, c, y]`."""

    def resize_rows(rows: Array, length: Array) -> Array:
        tap_count = -(-rows.shape[0] // side) + 1
        return resample_rows(
            rows, *compute_area_taps(np.arange(side, dtype=np.int32), side, length, tap_count)
        )

    height, width, channels = image.shape
    rows = resize_rows(image.reshape(height, -1), size[0])
    return resize_rows(rows.T.reshape(width, -1), size[1]).reshape(side, channels, side)


def reduce_padded(
    image: Shaped[Array, "h w c"], size: Int[Array, "2"], side: int
) -> tuple[Shaped[Array, "y x c"], Int[Array, "2"]]:
    """Downsamples a padded image and its `size` to at most `side`, keeping the aspect ratio.

    An image whose `size` already fits keeps its pixels.
    """
    long_side = jnp.maximum(size.max(), side)
    new_size = jnp.maximum((2 * size * side + long_side) // (2 * long_side), 1)
    max_ratio = -(-max(image.shape[:2]) // side)
    rows = image
    for axis in (0, 1):
        length, width, channels = rows.shape
        target = np.arange(min(length, side), dtype=np.int32)
        # Rounding a very short side can raise its ratio by half.
        taps = compute_area_taps(target, new_size[axis], size[axis], -(-3 * max_ratio // 2) + 1)
        rows = (
            resample_rows(rows.reshape(length, -1), *taps)
            .reshape(-1, width, channels)
            .swapaxes(0, 1)
        )
    return jnp.round(rows).astype(image.dtype), new_size


def reduce_padded_labels(
    labels: Int[Array, "h w"], size: Int[Array, "2"], new_size: Int[Array, "2"], side: int
) -> Int[Array, "y x"]:
    """Returns the label map of `reduce_padded`'s image, renumbered consecutively from 0."""
    label_count = labels.size
    for axis in (0, 1):
        target = jnp.minimum(jnp.arange(min(labels.shape[axis], side)), new_size[axis] - 1)
        centers = (2 * target + 1) * size[axis] // (2 * new_size[axis])
        labels = jnp.take(labels, centers, axis=axis, mode="clip")
    is_used = jnp.zeros(label_count, jnp.int32).at[labels].set(1)
    return jnp.cumsum(is_used)[labels] - 1


def resize_multiscale(
    rows: Float[Array, "*planes h w"],
    target: Indices,
    target_length: Indices,
    min_length: int,
    group: Indices | int = 0,
    group_count: int = 1,
) -> Float[Array, "*planes n w"]:
    """Returns row `target[i]` of `rows` resized to `target_length[i]` rows, for every i.

    Each row is sampled from the smallest level of a 2x pyramid that is at least that long, so it
    needs about three taps at any scale. No `target_length` may be below `min_length`. If `rows`
    interleaves `group_count` images row by row, `group[i]` selects the image.
    """
    xp = get_array_namespace(target_length)
    *planes, height, width = rows.shape
    levels = [rows.reshape(*planes, height // group_count, group_count * width)]
    while (length := levels[-1].shape[-2]) % 2 == 0 and length > 2 * min_length:
        pairs = levels[-1].reshape(*planes, length // 2, 2, -1)
        levels.append(round_to_fixed_point((pairs[..., 0, :] + pairs[..., 1, :]) / 2))
    lengths = xp.asarray([level.shape[-2] for level in levels], np.int32)
    level = (lengths[None, 1:] >= target_length[:, None]).sum(axis=1, dtype=np.int32)
    tap_count = max(3, -(-length // min_length) + 1)
    first, weights = compute_area_taps(target, target_length, lengths[level], tap_count)
    first += (xp.cumsum(lengths, dtype=np.int32) - lengths)[level]
    pyramid = jnp.concatenate(levels, axis=-2).reshape(*planes, -1, width)
    return resample_rows(pyramid, first * group_count + group, weights, stride=group_count)
