"""Gradient magnitudes of an image at every scale, tiled into one mosaic."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from proposal_jax.methods.cascade.layout import Layout
from proposal_jax.methods.cascade.settings import CascadeSettings
from proposal_jax.ops.resize import resize_multiscale, resize_square, round_to_fixed_point

_LUMA_WEIGHTS = (77 / 256, 150 / 256, 29 / 256)
_HALF_SATURATION = 8  # the color difference, in gray levels, that gives half the maximum feature


def get_channel_count(settings: CascadeSettings) -> int:
    """Returns the number of feature channels."""
    return 2 if settings.colour else 1


def _resize_to_mosaic(
    planes: Float[Array, "x p y"], lengths: Array | np.ndarray, layout: Layout
) -> Float[Array, "p rows columns"]:
    """Returns every plane at every scale."""
    side, plane_count, _ = planes.shape
    min_length = layout.settings.filter_size
    group_count = layout.group_count
    level, cell = np.concatenate(layout.columns, axis=1)
    columns = resize_multiscale(planes.reshape(side, -1), cell, lengths[1][level], min_length)
    rows = columns.T.reshape(plane_count, side * group_count, -1)
    level, cell = layout.rows
    return resize_multiscale(
        rows, cell, lengths[0][level], min_length, level % group_count, group_count
    )


def _compute_gray_gradient(square: Array, lengths: Array | np.ndarray, layout: Layout) -> Array:
    """Returns the paper's feature: min(|gx| + |gy|, 255) by central differences."""
    gray = round_to_fixed_point(
        sum(weight * square[:, index : index + 1] for index, weight in enumerate(_LUMA_WEIGHTS))
    )
    mosaic = _resize_to_mosaic(gray, lengths, layout)
    gradient_x = mosaic[:, 1:-1, 2:] - mosaic[:, 1:-1, :-2]
    gradient_y = mosaic[:, 2:, 1:-1] - mosaic[:, :-2, 1:-1]
    return jnp.minimum(jnp.abs(gradient_x) + jnp.abs(gradient_y), 255)


def _compute_color_gradients(square: Array, lengths: Array | np.ndarray, layout: Layout) -> Array:
    """Returns horizontal and vertical forward differences in opponent color space.

    Chroma has more weight than luminance, which also varies with shading and texture. The result
    saturates, so that a long weak contour outweighs a short strong edge.
    """
    mosaic = _resize_to_mosaic(square, lengths, layout)

    def compute_difference(neighbors: Array) -> Array:
        red, green, blue = neighbors - mosaic[:, 1:-1, 1:-1]
        chroma = jnp.abs(red - green) + jnp.abs(red + green - 2 * blue) / 2
        magnitude = chroma + jnp.abs(red + 2 * green + blue) / 8
        return 255 * magnitude / (magnitude + _HALF_SATURATION)

    return jnp.stack(
        [compute_difference(mosaic[:, 1:-1, 2:]), compute_difference(mosaic[:, 2:, 1:-1])]
    )


def compute_gradient_mosaic(
    image: UInt8[Array, "h w 3"], size: Int[Array, "2"], layout: Layout
) -> Float[Array, "channels rows columns"]:
    """Returns integer-valued features in 0..255, which are zero outside the image."""
    lengths = layout.compute_lengths(size)
    square = resize_square(image, size, layout.settings.resolution)
    compute_gradient = (
        _compute_color_gradients if layout.settings.colour else _compute_gray_gradient
    )
    channels = compute_gradient(square, lengths, layout)
    valid = layout.make_mask(lengths, layout.rows[:, 1:-1], layout.columns[:, :, 1:-1])
    return jnp.where(valid[None], jnp.round(channels), 0)
