"""Converts decoded pixels of any bit depth, with or without alpha, to 8-bit RGB."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from jaxtyping import UInt8

from proposal_jax.errors import InputError

_CHUNK_PIXELS = 2**20  # bounds the size of temporary arrays
_GRID_TEST_SAMPLES = 50_000
_FULL_SCALES = (1, 255, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_OUTLIER_SPAN_RATIO = 4  # values that widen the range by more than this factor are outliers
_BACKGROUND_LEVELS = np.array([255, 0, 128])  # in order of preference
_CONTRAST_SCALE = 48  # in gray levels


def convert_to_rgb8(pixels: np.ndarray) -> UInt8[np.ndarray, "h w 3"]:
    """Returns gray, RGB or RGBA `pixels` of any real dtype as uint8 RGB.

    Raises:
        InputError: if the shape or dtype is not an image's, or if no value is finite.
    """
    shape = pixels.shape
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.size == 0:
        is_channels_first = len(shape) == 3 and shape[0] in (1, 3, 4) and pixels.size
        raise InputError(
            f"an image array must be [H, W] or [H, W, 1, 3 or 4], not {list(shape)}"
            + ("; its channels seem to come first, so transpose it" if is_channels_first else "")
        )
    if pixels.dtype.kind not in "buif":
        raise InputError(f"pixels must be integers or floats, not {pixels.dtype}")
    alpha = _convert_alpha(pixels[:, :, 3]) if pixels.shape[2] == 4 else None
    color = pixels[:, :, :3]
    if color.dtype != np.uint8:
        color = _quantize_color(color, alpha)
    if alpha is not None:
        color = _composite_alpha(color, alpha)
    return color.repeat(3, axis=2) if color.shape[2] == 1 else color


def compute_resized_shape(shape: Sequence[int], long_side: int) -> tuple[int, int]:
    """Returns the (height, width) with this long side and the aspect ratio of `shape`."""
    scale = long_side / max(shape[:2])
    return max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)


def split_rows(height: int, width: int) -> list[slice]:
    """Returns row ranges of about a megapixel each."""
    step = max(_CHUNK_PIXELS // width, 1)
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]


def _get_full_scale(maximum: float) -> float:
    """Returns the white level of the lowest usual bit depth that holds `maximum`."""
    return next((scale for scale in _FULL_SCALES if maximum <= scale), maximum)


def _convert_alpha(alpha: np.ndarray) -> UInt8[np.ndarray, "h w"] | None:
    """Returns None if every pixel is opaque."""
    if alpha.dtype != np.uint8:
        alpha = np.nan_to_num(alpha).clip(0)
        alpha = np.round(alpha * np.float32(255 / _get_full_scale(alpha.max()))).astype(np.uint8)
    return None if alpha.min() == 255 else alpha


def _quantize_color(color: np.ndarray, alpha: np.ndarray | None) -> UInt8[np.ndarray, "h w c"]:
    black, white = _estimate_levels(color, alpha)
    result = np.empty(color.shape, np.uint8)
    for rows in split_rows(*color.shape[:2]):
        chunk = color[rows].astype(np.float32).clip(black, white)
        result[rows] = np.nan_to_num(np.round((chunk - black) * (255 / (white - black))))
    return result


def _iterate_values(
    color: np.ndarray, alpha: np.ndarray | None, use_median: bool
) -> Iterator[np.ndarray]:
    """Yields the finite values of visible pixels in chunks, optionally after a 3x3 median."""
    for rows in split_rows(*color.shape[:2]):
        chunk: np.ndarray = color[rows].astype(np.float32, order="C")
        is_valid = np.isfinite(chunk)
        if alpha is not None:
            is_valid &= alpha[rows, :, None] > 0
        if not is_valid.any():
            continue
        if use_median:
            chunk[~is_valid] = chunk.flat[is_valid.argmax()]
            chunk = cv2.medianBlur(chunk, 3).reshape(is_valid.shape)
        yield chunk.ravel() if is_valid.all() else chunk[is_valid]


def _compute_range(chunks: Iterator[np.ndarray]) -> tuple[float, float]:
    """Returns (inf, -inf) if there are no values."""
    bounds = np.array([(chunk.min(), chunk.max()) for chunk in chunks if chunk.size]).reshape(-1, 2)
    return float(bounds[:, 0].min(initial=np.inf)), float(bounds[:, 1].max(initial=-np.inf))


def _estimate_levels(color: np.ndarray, alpha: np.ndarray | None) -> tuple[float, float]:
    """Returns the values that map to 0 and to 255.

    A container seldom states how many of its bits are used, so the bit depth is inferred from the
    largest value. Data that spans little of that range, as thermal images do, is stretched.
    """
    low, high = _compute_range(_iterate_values(color, alpha, use_median=False))
    if low > high:
        if alpha is None or alpha.any():
            raise InputError("pixels must be finite numbers, but all are NaN or infinite")
        return 0, 1
    if low >= 0 and (white := _find_8_bit_white_level(color, alpha, high)):
        return 0, white
    low, high = _exclude_outliers(color, alpha, low, high)
    full_scale = _get_full_scale(high)
    min_span = full_scale / (4 if full_scale == 255 else 2)
    if low == high or (low >= 0 and high - low >= min_span):
        return 0, full_scale
    return low, high


def _find_8_bit_white_level(color: np.ndarray, alpha: np.ndarray | None, high: float) -> float:
    """Returns the white level if the values are 8-bit ones that were scaled or shifted, else 0."""
    if _get_full_scale(high) == 255:  # every integer would pass
        return 0
    stride = (color.size // _GRID_TEST_SAMPLES) | 1
    chunks = _iterate_values(color, alpha, use_median=False)
    samples = np.concatenate([*(chunk[::stride].astype(float) for chunk in chunks), [high]])
    for scale in _FULL_SCALES:
        if scale < high or scale == 255:
            continue
        # (white level, error in source units), for truncated multiplication and a bit shift
        encodings = [(1, 1e-6)] if scale == 1 else [(scale, 0.999), (255 * (scale + 1) / 256, 1e-6)]
        for white, tolerance in encodings:
            step = white / 255
            if np.abs(samples - step * np.round(samples / step)).max() <= tolerance:
                return white
        if scale == 1:
            break
    return 0


def _exclude_outliers(
    color: np.ndarray, alpha: np.ndarray | None, low: float, high: float
) -> tuple[float, float]:
    """Narrows the range if isolated defective pixels or a constant no-data value dominate it."""
    median_low, median_high = _compute_range(_iterate_values(color, alpha, use_median=True))
    if 0 < _OUTLIER_SPAN_RATIO * (median_high - median_low) < high - low:
        low = median_low
        high = median_high
    chunks = _iterate_values(color, alpha, use_median=True)
    inner_low, inner_high = _compute_range(
        chunk[(chunk > median_low) & (chunk < median_high)] for chunk in chunks
    )
    inner_span = inner_high - inner_low
    if 0 < _OUTLIER_SPAN_RATIO * inner_span < high - low:
        margin = inner_span / 8  # keeps the excluded values distinct from the data
        return max(low, inner_low - margin), min(high, inner_high + margin)
    return low, high


def _choose_background(color: np.ndarray, alpha: np.ndarray) -> int:
    """Returns the gray level that contrasts most with the visible pixels beside transparency."""
    histogram = np.zeros(256)
    for rows in split_rows(*alpha.shape):
        opacity = np.ascontiguousarray(alpha[rows])
        is_border = (cv2.erode(opacity, np.ones((7, 7), np.uint8)) < 255) & (opacity > 0)
        levels = color[rows][is_border].mean(axis=1).astype(np.uint8)
        histogram += np.bincount(levels, opacity[is_border], 256)
    distances = (np.arange(256) - _BACKGROUND_LEVELS[:, None]) / _CONTRAST_SCALE
    return int(_BACKGROUND_LEVELS[(np.exp(-(distances**2)) @ histogram).argmin()])


def _composite_alpha(color: np.ndarray, alpha: np.ndarray) -> UInt8[np.ndarray, "h w 3"]:
    background = _choose_background(color, alpha)
    result = np.empty(color.shape, np.uint8)
    for rows in split_rows(*alpha.shape):
        opacity = alpha[rows, :, None].astype(np.uint16)
        result[rows] = (color[rows] * opacity + background * (255 - opacity) + 127) // 255
    return result
