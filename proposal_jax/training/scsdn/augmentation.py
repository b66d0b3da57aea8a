"""Augmentation for the branches: random crops with flip, rotation, scale and color jitter."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8

from proposal_jax.data.bsds import BoundaryExample

_MAX_TRIMMED_PIXELS = 31
_MAX_LOG_SCALE = 0.35
_MAX_ROTATION_DEGREES = 20
_RIGHT_ANGLE_PROBABILITY = 0.25
_MAX_LOG_BRIGHTNESS = 0.25
_MAX_LOG_CHANNEL_GAIN = 0.08


class Crops(NamedTuple):
    """Crops with soft labels. Pixels outside the image are neither positive nor negative."""

    images: UInt8[np.ndarray, "... side side 3"]
    sizes: Int[np.ndarray, "... 2"]
    positive: Float[np.ndarray, "... side side"]
    negative: Float[np.ndarray, "... side side"]


def sample_crops(
    examples: Sequence[BoundaryExample], side: int, consensus: bool, rng: np.random.Generator
) -> Crops:
    """Returns one augmented crop per example. `consensus` binarizes the annotators' votes."""
    crops = [_sample_crop(example, side, consensus, rng) for example in examples]
    return Crops(*map(np.stack, zip(*crops, strict=True)))


def _sample_crop(
    example: BoundaryExample, side: int, consensus: bool, rng: np.random.Generator
) -> Crops:
    votes = example.ground_truth.mean(axis=0, dtype=np.float32)
    if consensus:
        votes = (votes > 0.5).astype(np.float32)
    scale = np.exp(rng.uniform(-_MAX_LOG_SCALE, _MAX_LOG_SCALE))
    angle = rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES)
    angle += 90 * rng.integers(1, 4) * (rng.random() < _RIGHT_ANGLE_PROBABILITY)
    linear = cv2.getRotationMatrix2D((0, 0), angle, scale)[:, :2] * [rng.choice([-1, 1]), 1]
    # A crop may extend slightly beyond the image, whose border would otherwise rarely be sampled.
    half_size = np.array(votes.shape[::-1]) / 2
    center = half_size + rng.uniform(-1, 1, 2) * np.maximum(half_size - 0.4 * side / scale, 0)
    affine = np.column_stack([linear, side / 2 - linear @ center])

    def warp_array(values: np.ndarray, border_mode: int = cv2.BORDER_CONSTANT) -> np.ndarray:
        return cv2.warpAffine(values, affine, (side, side), borderMode=border_mode)

    log_brightness = rng.uniform(-_MAX_LOG_BRIGHTNESS, _MAX_LOG_BRIGHTNESS)
    gains = np.exp(log_brightness + rng.uniform(-_MAX_LOG_CHANNEL_GAIN, _MAX_LOG_CHANNEL_GAIN, 3))
    image = warp_array(example.image, cv2.BORDER_REFLECT) * gains.astype(np.float32)
    # Image sizes are rarely multiples of the largest stride, so crop sizes must not be either.
    size = side - rng.integers(0, min(_MAX_TRIMMED_PIXELS, side // 4) + 1, 2, np.int32)
    labels = np.stack([warp_array(votes), warp_array(1 - votes)])
    labels[:, size[0] :] = 0
    labels[:, :, size[1] :] = 0
    return Crops(image.clip(0, 255).round().astype(np.uint8), size, *labels)
