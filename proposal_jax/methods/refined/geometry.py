"""Normalized boxes, in fractions of the image size, and deltas, in fractions of the box size."""

import jax.numpy as jnp
from jaxtyping import Array, Float

MIN_BOX_SIDE = 1 / 256


def get_box_sizes(boxes: Float[Array, "n 4"]) -> Float[Array, "n 4"]:
    """Returns (width, height, width, height): the unit of every edge's delta."""
    return jnp.tile(jnp.maximum(boxes[:, 2:] - boxes[:, :2], MIN_BOX_SIDE), (1, 2))


def box_cxcywh_to_xyxy(
    centers: Float[Array, "n 2"], sizes: Float[Array, "n 2"]
) -> Float[Array, "n 4"]:
    """Returns the boxes with these centers and (width, height) sizes."""
    return jnp.concatenate([centers - sizes / 2, centers + sizes / 2], axis=1)


def clip_normalized_boxes(boxes: Float[Array, "n 4"]) -> Float[Array, "n 4"]:
    """Returns `boxes` clipped to the image, with sides of at least `MIN_BOX_SIDE`."""
    top_left = jnp.clip(boxes[:, :2], 0, 1 - MIN_BOX_SIDE)
    return jnp.concatenate([top_left, jnp.clip(boxes[:, 2:], top_left + MIN_BOX_SIDE, 1)], axis=1)


def apply_deltas(boxes: Float[Array, "n 4"], deltas: Float[Array, "n 4"]) -> Float[Array, "n 4"]:
    """Returns `boxes` with their edges shifted by `deltas`, and clipped."""
    return clip_normalized_boxes(boxes + deltas * get_box_sizes(boxes))
