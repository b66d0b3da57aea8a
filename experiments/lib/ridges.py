"""An untrained baseline for symmetry maps."""

import numpy as np
from jaxtyping import Float, UInt8
from skimage import color, filters, transform

_DOWNSCALE_FACTOR = 4
_SIGMAS = (1, 2, 4)  # in pixels of the downscaled image
_HALF_SATURATION_RESPONSE = 0.05


def compute_ridge_map(image: UInt8[np.ndarray, "h w 3"]) -> Float[np.ndarray, "h w"]:
    """Returns the multiscale Sato filter's response to dark and light ridges, mapped to 0..1."""
    gray = transform.rescale(color.rgb2gray(image), 1 / _DOWNSCALE_FACTOR)
    dark_response = filters.sato(gray, _SIGMAS, black_ridges=True)
    light_response = filters.sato(gray, _SIGMAS, black_ridges=False)
    response = transform.resize(np.maximum(dark_response, light_response), image.shape[:2])
    return (response / (response + _HALF_SATURATION_RESPONSE)).astype(np.float32)
