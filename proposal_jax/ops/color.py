"""The color spaces of Selective Search, and average pooling."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from proposal_jax.ops.padding import pad_replicate
from proposal_jax.ops.platform import compute_power, materialize

Planes = tuple[Array, Array, Array]

# Linear sRGB to CIE XYZ, normalized by the D65 white point.
_RGB_TO_XYZ = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)
_RGB_TO_XYZ /= _RGB_TO_XYZ.sum(axis=1, keepdims=True)


def _compute_intensity(red: Array, green: Array, blue: Array) -> Array:
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _convert_to_hsv(red: Array, green: Array, blue: Array) -> Planes:
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    scaled_hue = jnp.select(
        [value == red, value == green],
        [jnp.where(green < blue, 6 * chroma, 0) + green - blue, 2 * chroma + blue - red],
        4 * chroma + red - green,
    )
    hue = 42.5 * scaled_hue / jnp.maximum(chroma, 1e-3)
    return hue, 255 * chroma / jnp.maximum(value, 1e-3), value


def _convert_to_lab(*rgb: Array) -> Planes:
    linear = materialize(
        [
            jnp.where(
                channel > 10.3,
                compute_power((channel / 255 + 0.055) / 1.055, 2.4),
                channel / 3294.6,
            )
            for channel in rgb
        ]
    )
    xyz: list[Array] = [
        row[0] * linear[0] + row[1] * linear[1] + row[2] * linear[2] for row in _RGB_TO_XYZ.tolist()
    ]
    x, y, z = materialize(
        [
            jnp.where(value > 0.008856, compute_power(value, 1 / 3), 7.787 * value + 16 / 116)
            for value in xyz
        ]
    )
    return 2.55 * (116 * y - 16), 128 + 500 * (x - y), 128 + 200 * (y - z)


def _convert_to_rgi(red: Array, green: Array, blue: Array) -> Planes:
    total = jnp.maximum(red + green + blue, 1e-3)
    return 255 * red / total, 255 * green / total, _compute_intensity(red, green, blue)


COLOR_SPACES: dict[str, Callable[..., tuple[Array, ...]]] = {
    "hsv": _convert_to_hsv,
    "lab": _convert_to_lab,
    "rgi": _convert_to_rgi,
    "hue": lambda *rgb: _convert_to_hsv(*rgb)[:1] * 3,
    "intensity": lambda *rgb: (_compute_intensity(*rgb),) * 3,
}


def average_pool(
    plane: Shaped[Array, "h w"], size: Int[Array, "2"], cell_size: int
) -> Float[Array, "y x"]:
    """Returns the mean of each `cell_size` square, after replicating the edge into the padding."""
    height, width = plane.shape
    plane = pad_replicate(jnp.pad(plane, ((0, -height % cell_size), (0, -width % cell_size))), size)
    slices = [
        plane[y::cell_size, x::cell_size].astype(jnp.float32)
        for y, x in np.ndindex(cell_size, cell_size)
    ]
    return materialize(sum(slices[1:], slices[0]) / cell_size**2)


def convert_color(rgb: Float[Array, "3 h w"], space: str) -> Int[Array, "3 h w"]:
    """Converts RGB in 0..255 to `space` in 0..255, as integers so that sums are exact."""
    return jnp.clip(jnp.round(jnp.stack(COLOR_SPACES[space](*rgb))), 0, 255).astype(jnp.int32)
