"""Decodes a JPEG file at a reduced scale, which takes a third of the time for a large one."""

import numpy as np
from PIL import Image

FORMATS = "JPEG", "MPO"  # cameras and phones write MPO, which is a JPEG with previews
# Resizing by a ratio near 1 blurs, which costs recall, so libjpeg leaves at least this one.
_OVERSAMPLING = 2
MIN_REDUCTION = 2 * _OVERSAMPLING  # libjpeg scales by 1/2, 1/4 or 1/8


def decode_reduced(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Decodes an unloaded `image` to gray or RGB pixels of a smaller (height, width)."""
    height, width = size
    # The last row and column can cover fewer pixels, so the image's extent can be fractional.
    _, extent = image.draft(None, (_OVERSAMPLING * width, _OVERSAMPLING * height)) or (None, None)
    converted = image if image.mode in ("L", "RGB") else image.convert("RGB")
    # libjpeg has already averaged over areas, and doing so twice would blur.
    return np.asarray(converted.resize((width, height), Image.Resampling.BICUBIC, extent))
