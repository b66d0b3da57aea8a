"""Cuts boxes out of an image, at one size for a classifier."""

import math

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from proposal_jax.core.proposals import BoxesLike, convert_to_boxes
from proposal_jax.data.images import ImageLike, read_image
from proposal_jax.errors import InputError, parse_size
from proposal_jax.utils import parallel

_MIN_REDUCTION = 2  # from a pyramid level to the crop, which keeps the box filter's error small


def crop_boxes(
    image: ImageLike, boxes: BoxesLike, size: int | tuple[int, int], *, context: float = 0.0
) -> UInt8[np.ndarray, "n h w 3"]:
    """Resizes each box's pixels to `size`, with anti-aliased bilinear interpolation.

    Args:
        image: a path, a PIL image, or an RGB array. It is read at full resolution.
        boxes: `[N, 4]`, as `(x0, y0, x1, y1)` in the image's pixels; or `Proposals`.
        size: the side of a crop, or its (height, width).
        context: the fraction of a box's width and height to add on each side. The result is
            clipped to the image, and spans at least one pixel.

    Returns:
        uint8 `[N, height, width, 3]` RGB crops.

    Raises:
        InputError: if the image, the boxes, `size` or `context` is invalid.
    """
    height, width = parse_size("size", size)
    if not 0 <= context < math.inf:
        raise InputError(f"context must be a finite number of at least 0, not {context!r}")
    corners = convert_to_boxes(boxes, np.float64)
    pyramid = [Image.fromarray(read_image(image))]
    limits = np.array(pyramid[0].size)
    margins = context * (corners[:, 2:] - corners[:, :2])
    starts = np.clip(corners[:, :2] - margins, 0, limits - 1)
    stops = np.clip(corners[:, 2:] + margins, starts + 1, limits)
    reductions = ((stops - starts) / (width, height)).min(axis=1)
    levels = np.log2(np.maximum(reductions / _MIN_REDUCTION, 1)).astype(int)
    while len(pyramid) <= levels.max(initial=0):
        pyramid.append(pyramid[-1].reduce(2))
    regions = np.hstack([starts, stops]) / 2.0 ** levels[:, None]
    crops = np.empty((len(corners), height, width, 3), np.uint8)

    def fill_crop(index: int) -> None:
        level = pyramid[levels[index]]
        crops[index] = level.resize(
            (width, height), Image.Resampling.BILINEAR, tuple(regions[index])
        )

    list(parallel.map_in_parallel(fill_crop, range(len(corners))))
    return crops
