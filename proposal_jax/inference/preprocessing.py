"""Resizes and pads images and label maps to the static shapes that compiled programs take."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Int, UInt8

from proposal_jax.data.pixels import compute_resized_shape
from proposal_jax.errors import InputError
from proposal_jax.inference.platform import get_batching_policy


def resize_long_side(pixels: UInt8[np.ndarray, "h w 3"], side: int) -> UInt8[np.ndarray, "y x 3"]:
    """Returns the image with this long side, from `resize_pixels`."""
    return resize_pixels(pixels, compute_resized_shape(pixels.shape, side))


def resize_pixels(
    pixels: UInt8[np.ndarray, "h w 3"], shape: tuple[int, int]
) -> UInt8[np.ndarray, "y x 3"]:
    """Returns the image at this (height, width): itself, an anti-aliased copy, or a bicubic one."""
    if pixels.shape[:2] == shape:
        return pixels
    is_reduced = max(shape) < max(pixels.shape[:2])
    interpolation = cv2.INTER_AREA if is_reduced else cv2.INTER_CUBIC
    return cv2.resize(pixels, shape[::-1], interpolation=interpolation)


def resize_labels(
    labels: np.ndarray, shape: tuple[int, ...], target_shape: tuple[int, ...]
) -> Int[np.ndarray, "y x"]:
    """Returns the label map of an image of `shape`, resized by nearest neighbor."""
    if labels.shape != shape or labels.dtype.kind not in "iu":
        raise InputError(
            f"labels must be integer {list(shape)}, as large as the image, "
            f"not {labels.dtype} {list(labels.shape)}"
        )
    centers = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(shape, target_shape, strict=True)
    )
    return labels[np.ix_(*centers)]


def get_bucket_shape(shape: Sequence[int], side: int) -> tuple[int, int]:
    """Returns the smallest padded shape that holds an image of at most `side` a side.

    Time grows with the padded area, and most images are 4:3 or narrower. For a `side` of 500 the
    shapes are 128x128, 256x256, 384x500, 500x384 and 500x500, or on an accelerator only 256x256
    and 500x500.
    """
    quarter = -(-side // 128) * 32
    small, medium, narrow = (min(count * quarter, side) for count in (1, 2, 3))
    buckets = [(small, small), (medium, medium), (narrow, side), (side, narrow), (side, side)]
    if get_batching_policy().uses_square_buckets:
        buckets = [(medium, medium), (side, side)]
    return next(bucket for bucket in buckets if shape[0] <= bucket[0] and shape[1] <= bucket[1])


def pad_batch(
    images: Sequence[UInt8[np.ndarray, "_ _ 3"]], shape: int | tuple[int, int], batch_size: int
) -> tuple[UInt8[np.ndarray, "b h w 3"], Int[np.ndarray, "b 2"]]:
    """Returns the images, each in the top left of `shape`, and their true (height, width)."""
    batch = np.zeros((batch_size, *np.broadcast_to(shape, 2), 3), np.uint8)
    sizes = np.ones((batch_size, 2), np.int32)
    for index, pixels in enumerate(images):
        height, width = sizes[index] = pixels.shape[:2]
        batch[index, :height, :width] = pixels
    return batch, sizes


def pad_labels(
    maps: Sequence[np.ndarray], shape: tuple[int, int], batch_size: int
) -> Int[np.ndarray, "b ... h w"]:
    """Returns label maps, padded as `pad_batch` pads their images."""
    batch = np.zeros((batch_size, *maps[0].shape[:-2], *shape), np.int32)
    for padded, labels in zip(batch, maps, strict=False):
        padded[..., : labels.shape[-2], : labels.shape[-1]] = labels
    return batch
