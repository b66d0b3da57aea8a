"""Composes training images from crops and pasted objects, and samples boxes with their masks."""

from collections.abc import Callable

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8
from scipy import ndimage

from proposal_jax.data.segmentation import SegmentationExample
from proposal_jax.methods.masks.layers import MASK_SIDE
from proposal_jax.methods.masks.model import INPUT_SIDE
from proposal_jax.training.refined.augmentation import jitter_colors, sample_mosaic_regions

_MOSAIC_PROBABILITY = 0.6
_ROTATION_PROBABILITY = 0.15  # of a quarter or half turn, so that shapes are less class-specific
_MEAN_PASTE_COUNT = 1.5
_SHAPE_PROBABILITY = 0.4  # that a pasted object is a textured superellipse
_LABEL_STRIDE = 1024  # between the labels of two crops
_MIN_AREA = 60
_MAX_BOX_NOISE = 0.06  # of a box's side

Picker = Callable[[], SegmentationExample]


def _sample_crop(
    example: SegmentationExample, size: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns an augmented crop with this (width, height), and its labels."""
    pixels = example.image
    labels = example.labels[rng.integers(len(example.labels))]
    turns = rng.integers(1, 4) if rng.random() < _ROTATION_PROBABILITY else 0
    step = rng.choice([-1, 1])
    shape = np.array(labels.shape)
    height, width = np.ceil(shape * np.minimum(rng.uniform(0.6, 1.25, 2), 1)).astype(int)
    y, x = rng.integers(0, shape - (height, width) + 1)
    pixels, labels = (
        np.ascontiguousarray(np.rot90(array[y : y + height, x : x + width], turns)[:, ::step])
        for array in (pixels, labels)
    )
    pixels = jitter_colors(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), rng)
    return pixels, cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT).astype(np.int32)


def _sample_patch(example: SegmentationExample, rng: np.random.Generator) -> np.ndarray:
    """Returns an RGBA cutout of an object, or of a rotated superellipse, with a random size."""
    size = np.exp(rng.uniform(np.log(24), np.log(160)) + rng.uniform(-0.4, 0.4, 2)).astype(int)
    labels = example.labels[0]
    windows = [entry for entry in enumerate(ndimage.find_objects(labels), 1) if entry[1]]
    if windows and rng.random() >= _SHAPE_PROBABILITY:
        label, window = windows[rng.integers(len(windows))]
        pixels = example.image[window]
        mask = labels[window] == label
    else:
        side = rng.integers(8, min(labels.shape) // 2 + 9)
        y, x = (rng.integers(max(length - side, 1)) for length in labels.shape)
        pixels = cv2.resize(example.image[y : y + side, x : x + side], (128, 128))
        v, u = np.mgrid[-1:1:128j, -1:1:128j]
        points = (u + 1j * v) * np.exp(1j * np.pi * rng.uniform() ** 3) / 0.75
        exponent = rng.choice([2, 2, 4, 20])
        mask = abs(points.real) ** exponent + abs(points.imag / rng.uniform(0.2, 1)) ** exponent < 1
    patch = np.dstack([pixels, np.uint8(255) * mask])
    return cv2.resize(patch, size.tolist(), interpolation=cv2.INTER_AREA)


def compose_image(
    pick_example: Picker, rng: np.random.Generator
) -> tuple[UInt8[np.ndarray, "s s 3"], Int[np.ndarray, "s s"]]:
    """Returns a crop or a mosaic of four, with pasted objects, and its label map."""
    image = np.zeros((INPUT_SIDE, INPUT_SIDE, 3), np.uint8)
    labels = np.zeros(image.shape[:2], np.int32)
    regions = sample_mosaic_regions(INPUT_SIDE, _MOSAIC_PROBABILITY, rng)
    for index, (x0, y0, x1, y1) in enumerate(regions):
        image[y0:y1, x0:x1], crop_labels = _sample_crop(pick_example(), (x1 - x0, y1 - y0), rng)
        labels[y0:y1, x0:x1] = np.where(crop_labels > 0, crop_labels + index * _LABEL_STRIDE, 0)
    for _ in range(rng.poisson(_MEAN_PASTE_COUNT)):
        patch = _sample_patch(pick_example(), rng)
        y, x = rng.integers(0, INPUT_SIDE - np.array(patch.shape[:2]))
        window = np.s_[y : y + patch.shape[0], x : x + patch.shape[1]]
        alpha = cv2.GaussianBlur(patch[:, :, 3], (3, 3), rng.uniform(0.3, 1))[:, :, None] / 255
        image[window] = alpha * patch[:, :, :3] + (1 - alpha) * image[window]
        labels[window][patch[:, :, 3] > 127] = labels.max() + 1
    return image, labels


def sample_targets(
    labels: Int[np.ndarray, "s s"], count: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, "count 4"], Float[np.ndarray, "count m m"]] | None:
    """Returns jittered, normalized boxes and their objects' coverage, if there are objects."""
    areas = np.bincount(labels.ravel())
    windows = ndimage.find_objects(labels)
    object_labels = 1 + np.flatnonzero(areas[1:] >= _MIN_AREA)
    if not len(object_labels):
        return None
    boxes = []
    masks = []
    for label in np.resize(rng.permutation(object_labels), count):
        rows, columns = windows[label - 1]
        box = np.array([columns.start, rows.start, columns.stop, rows.stop])
        noise = rng.uniform(0, _MAX_BOX_NOISE) * rng.normal(0, 1, 4).clip(-3, 3)
        box = np.round(box + noise * np.tile(box[2:] - box[:2], 2)).astype(int)
        x0, y0, x1, y1 = box.clip(0, len(labels))
        mask = (labels[y0:y1, x0:x1] == label).astype(np.float32)
        # OpenCV averages by area only if neither axis is enlarged.
        mask = cv2.resize(mask, (4 * MASK_SIDE, 4 * MASK_SIDE))
        masks.append(cv2.resize(mask, (MASK_SIDE, MASK_SIDE), interpolation=cv2.INTER_AREA))
        boxes.append([x0, y0, x1, y1])
    return np.float32(boxes) / len(labels), np.stack(masks)
