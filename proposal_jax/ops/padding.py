"""Masks and shifts for padded grids."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped


def make_valid_mask(shape: tuple[int, ...], size: Int[Array, "2"]) -> Bool[Array, "h w"]:
    """Returns the mask of the cells of a padded grid that lie within an image of `size`."""
    return (jnp.arange(shape[0]) < size[0])[:, None] & (jnp.arange(shape[1]) < size[1])[None]


def pad_replicate(
    grid: Shaped[Array, "h w ..."], size: Int[Array, "2"], margin: int = 0
) -> Shaped[Array, "y x ..."]:
    """Fills the padding, and a `margin` on every side, with the image's nearest cells."""
    for axis in (0, 1):
        nearest_indices = jnp.clip(
            jnp.arange(-margin, grid.shape[axis] + margin), 0, size[axis] - 1
        )
        grid = jnp.take(grid, nearest_indices, axis=axis, mode="clip")
    return grid


def shift_grid(
    grid: Shaped[Array, "h w"], dy: int, dx: int, fill_value: float
) -> Shaped[Array, "h w"]:
    """Returns each cell's neighbor at offset (`dy`, `dx`), or `fill_value` outside the grid."""
    height, width = grid.shape
    margin = max(abs(dy), abs(dx))
    padded = jnp.pad(grid, margin, constant_values=fill_value)
    return padded[margin + dy : margin + dy + height, margin + dx : margin + dx + width]


def pad_axis(values: Shaped[Array, "..."], axis: int, length: int) -> Shaped[Array, "..."]:
    """Appends zeros along `axis`, if it is shorter than `length`."""
    padding = [(0, 0)] * values.ndim
    padding[axis] = 0, max(length - values.shape[axis], 0)
    return jnp.pad(values, padding)
