"""Stage II: makes the responses of different sizes comparable (the paper's Eq. 3)."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from proposal_jax.methods.cascade.layout import Layout

_TIE_BREAK_FACTOR = 1.001  # assigns a box to the first of several levels with its exact side


def find_nearest_windows(
    boxes: Float[Array, "n 4"],
    size: Int[Array, "2"],
    nearest_trained_size: Int[Array, "levels levels"],
    layout: Layout,
) -> tuple[Int[Array, "n"], Int[Array, "n 2"]]:
    """Returns the size index and position of the window nearest each box; exact for candidates."""
    filter_size = layout.settings.filter_size
    lengths = jnp.asarray(layout.compute_lengths(size))
    low, high = (boxes[:, corner] / size[None].astype(jnp.float32) for corner in ([1, 0], [3, 2]))
    sides = filter_size / lengths.astype(jnp.float32)
    thresholds = jnp.sqrt(sides[:, 1:] * sides[:, :-1]) * _TIE_BREAK_FACTOR
    levels = sum((high - low > threshold[None]).astype(jnp.int32) for threshold in thresholds.T)
    levels = jnp.broadcast_to(levels, low.shape)
    size_index = nearest_trained_size[levels[:, 0], levels[:, 1]]
    cell_counts = lengths[np.arange(2), layout.sizes][size_index].astype(jnp.float32)
    position = jnp.clip(
        jnp.round((low + high) / 2 * cell_counts - filter_size / 2), 0, cell_counts - filter_size
    )
    return size_index, position.astype(jnp.int32)


def find_nearest_trained_sizes(
    trained: np.ndarray, layout: Layout
) -> Int[np.ndarray, "levels levels"]:
    """Returns the index of the nearest trained size, for each (height, width) pair of levels."""
    level_pairs = np.moveaxis(np.indices((len(layout.sides),) * 2), 0, -1)
    distance = np.abs(level_pairs[:, :, None] - layout.sizes).sum(axis=-1)
    return np.where(trained, distance, np.inf).argmin(axis=-1).astype(np.int32)


def calibrate_responses(
    calibration: Float[Array, "sizes terms"],
    size_index: Int[Array, "n"],
    responses: Float[Array, "n segments"],
) -> Float[Array, "n"]:
    """Returns `z_k . v + e_k`, where row k of `calibration` is `z_k` followed by `e_k`."""
    row = jnp.asarray(calibration)[size_index]
    return (row[:, :-1] * responses).sum(axis=1) + row[:, -1]
