"""Geometry of `(x0, y0, x1, y1)` boxes, for JAX arrays on a device and NumPy arrays on the host."""

from collections.abc import Sequence
from types import ModuleType
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

AnyArray = TypeVar("AnyArray", Array, np.ndarray)

_MAX_COORDINATE = 2**20


def get_array_namespace(*arrays: object) -> ModuleType:
    """Returns `jax.numpy` if any argument is a JAX array, else `numpy`."""
    return jnp if any(isinstance(array, Array) for array in arrays) else np


def _split_coordinates(boxes: AnyArray) -> list[AnyArray]:
    return [boxes[..., index] for index in range(4)]


def _compute_area(coordinates: Sequence[AnyArray]) -> AnyArray:
    x0, y0, x1, y1 = coordinates
    return (x1 - x0) * (y1 - y0)


def _compute_intersection(a: Sequence[AnyArray], b: Sequence[AnyArray]) -> AnyArray:
    xp = get_array_namespace(*a, *b)
    width, height = (
        xp.maximum(xp.minimum(a[axis + 2], b[axis + 2]) - xp.maximum(a[axis], b[axis]), 0)
        for axis in (0, 1)
    )
    return width * height


def _compute_iou(a: Sequence[AnyArray], b: Sequence[AnyArray]) -> AnyArray:
    intersection = _compute_intersection(a, b)
    union = _compute_area(a) + _compute_area(b) - intersection
    return intersection / get_array_namespace(union).where(union > 0, union, 1)


def box_area(boxes: Float[AnyArray, "... 4"]) -> Float[AnyArray, "..."]:
    """Returns width times height."""
    return _compute_area(_split_coordinates(boxes))


def paired_box_intersection(
    a: Float[AnyArray, "*#n 4"], b: Float[AnyArray, "*#n 4"]
) -> Float[AnyArray, "*#n"]:
    """Returns the intersection area of corresponding boxes."""
    return _compute_intersection(_split_coordinates(a), _split_coordinates(b))


def paired_box_iou(
    a: Float[AnyArray, "*#n 4"], b: Float[AnyArray, "*#n 4"]
) -> Float[AnyArray, "*#n"]:
    """Returns the intersection over union of corresponding boxes; 0 if both are empty."""
    return _compute_iou(_split_coordinates(a), _split_coordinates(b))


def box_iou(a: Float[AnyArray, "n 4"], b: Float[AnyArray, "m 4"]) -> Float[AnyArray, "n m"]:
    """Returns the intersection over union of every pair; 0 if both boxes are empty."""
    # Slicing must precede the new axis: in the other order, XLA's CPU code for region voting is
    # 30% slower.
    return _compute_iou(
        [a[:, None, index] for index in range(4)], [b[None, :, index] for index in range(4)]
    )


def flip_boxes_horizontally(
    boxes: Float[np.ndarray, "n 4"], width: float
) -> Float[np.ndarray, "n 4"]:
    """Returns the coordinates of `boxes` after an image of this `width` is flipped."""
    return boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]


def clip_boxes(boxes: Shaped[Array, "*n 4"], size: Int[Array, "2"]) -> Shaped[Array, "*n 4"]:
    """Clips `boxes` to an image whose (height, width) is `size`."""
    limits = jnp.tile(size[::-1], 2).astype(boxes.dtype)
    return jnp.clip(boxes, 0, jnp.expand_dims(limits, range(boxes.ndim - 1)))


def masks_to_boxes(
    labels: Int[Array, "*pixels"],
    x: Int[Array | np.ndarray, "..."],
    y: Int[Array | np.ndarray, "..."],
    label_count: int,
) -> Int[Array, "label_count 4"]:
    """Returns the bounding box of the mask `labels == i`, for every i below `label_count`.

    `x` and `y` are the pixels' coordinates, and broadcast to the shape of `labels`. An empty mask
    gives an inverted box, which is the identity element of box union.
    """
    # With x1 and y1 negated, a single scatter-min computes all four coordinates.
    corners = jnp.stack(jnp.broadcast_arrays(x, y, -x - 1, -y - 1), axis=-1)
    minima = jnp.full((label_count, 4), _MAX_COORDINATE, jnp.int32)
    return minima.at[labels].min(corners, mode="drop") * np.array([[1, 1, -1, -1]], np.int32)
