"""Edge non-maximum suppression: thins a contour or symmetry map, and estimates orientations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from proposal_jax.ops.padding import make_valid_mask, pad_replicate
from proposal_jax.ops.platform import materialize

_STRENGTH_SIGMA = 1.0
_ORIENTATION_SIGMA = 2.0  # applied after the first blur


class ThinnedEdges(NamedTuple):
    """A thinned map. `normal` is the angle across the edge, in 0..pi from x toward y (down)."""

    strength: Float[Array | np.ndarray, "h w"]
    normal: Float[Array | np.ndarray, "h w"]


def _apply_gaussian_blur(values: Array, sigma: float, radius: int) -> Array:
    """Returns a valid convolution, which is `radius` pixels smaller on each side."""
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    taps = (kernel / kernel.sum()).tolist()
    height, width = (length - 2 * radius for length in values.shape)
    rows = [tap * values[offset : offset + height] for offset, tap in enumerate(taps)]
    values = sum(rows[1:], rows[0])
    columns = [tap * values[:, offset : offset + width] for offset, tap in enumerate(taps)]
    return sum(columns[1:], columns[0])


@jax.jit
def suppress_non_maximum_edges(
    strength: Float[Array, "h w"], size: Int[Array, "2"]
) -> ThinnedEdges:
    """Blurs `strength`, and zeroes the padding and each pixel not maximal along its normal."""
    height, width = strength.shape
    strength_radius = round(3 * _STRENGTH_SIGMA)
    orientation_radius = round(2 * _ORIENTATION_SIGMA)
    margin = strength_radius + orientation_radius + 1
    padded = materialize(pad_replicate(strength, size, margin).astype(jnp.float32))
    fine = _apply_gaussian_blur(padded, _STRENGTH_SIGMA, strength_radius)
    coarse = _apply_gaussian_blur(fine, _ORIENTATION_SIGMA, orientation_radius)

    def crop_at(values: Array, dy: int = 0, dx: int = 0) -> Array:
        border = (len(values) - height) // 2
        return values[border + dy : border + dy + height, border + dx : border + dx + width]

    # The normal is the direction of most negative curvature: an eigenvector of the Hessian.
    yy_minus_xx = (crop_at(coarse, 1) + crop_at(coarse, -1)) - (
        crop_at(coarse, 0, 1) + crop_at(coarse, 0, -1)
    )
    twice_xy = sum(dy * dx * crop_at(coarse, dy, dx) for dy in (-1, 1) for dx in (-1, 1)) / 2
    # Unlike `arctan2`, `arctan` is vectorized on a CPU.
    slope = jnp.where(twice_xy == 0, 0, -twice_xy / yy_minus_xx)
    normal = materialize(jnp.arctan(slope) / 2 + jnp.where(yy_minus_xx < 0, np.pi / 2, 0))
    normal = jnp.where(normal < 0, normal + np.pi, normal)
    normal_x = jnp.cos(normal)
    normal_y = jnp.abs(jnp.sin(normal))

    def compute_difference(sign: int) -> Array:
        """Returns the bilinear sample at `sign` times the normal, minus the pixel's value."""

        def interpolate_row(dy: int) -> Array:
            neighbor = jnp.where(normal_x > 0, crop_at(fine, dy, sign), crop_at(fine, dy, -sign))
            center = crop_at(fine, dy)
            return center - crop_at(fine) + jnp.abs(normal_x) * (neighbor - center)

        return (1 - normal_y) * interpolate_row(0) + normal_y * interpolate_row(sign)

    valid = make_valid_mask((height, width), size)
    # The asymmetric comparison keeps only the first of two equal pixels.
    is_maximum = valid & (compute_difference(1) <= 0) & (compute_difference(-1) < 0)
    return ThinnedEdges(jnp.where(is_maximum, crop_at(fine), 0), jnp.where(valid, normal, 0))
