"""Felzenszwalb superpixels, as in the paper. The algorithm is sequential, and runs on the host."""

import jax
import numpy as np
from jaxtyping import Int, UInt8

from proposal_jax.ops.color import convert_color

_SIGMA = 0.8
_PIXEL_COUNT_MULTIPLE = 2**18  # pixels are padded to this, so that image sizes share a program

_convert_color = jax.jit(convert_color, static_argnums=1)


def segment_felzenszwalb(
    spaces: tuple[str, ...], scales: tuple[int, ...], pixels: UInt8[np.ndarray, "h w 3"]
) -> Int[np.ndarray, "spaces k h w"]:
    """Returns Felzenszwalb and Huttenlocher's labels for each color space and each scale k."""
    from skimage.segmentation import felzenszwalb  # slow to import, and rarely used

    pixel_count = pixels.size // 3
    rgb = np.pad(
        pixels.reshape(pixel_count, 3).T, ((0, 0), (0, -pixel_count % _PIXEL_COUNT_MULTIPLE))
    ).astype(np.float32)

    def segment_in_space(space: str) -> list[np.ndarray]:
        colors = np.asarray(_convert_color(rgb[:, None], space))[:, 0, :pixel_count]
        image = colors.T.reshape(pixels.shape).astype(np.uint8)
        return [felzenszwalb(image, scale=k, sigma=_SIGMA, min_size=k) for k in scales]

    return np.array([segment_in_space(space) for space in spaces], np.int32)
