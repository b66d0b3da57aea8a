"""Augmentation for the head: random crops, flips, color jitter and four-image mosaics."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from proposal_jax.data.annotations import Annotation
from proposal_jax.data.images import open_reduced_image
from proposal_jax.inference.tiling import TILE_SIDE, compute_working_length, list_training_views
from proposal_jax.ops.boxes import box_area, flip_boxes_horizontally

MAX_OBJECTS = 32
_MOSAIC_PROBABILITY = 0.35
_MIN_VISIBLE_FRACTION = 0.3  # of a box's area; a box with less inside the crop is dropped
_MIN_BOX_PIXELS = 3
_MIN_CROP_FRACTION = 0.65  # of an image's side, before the aspect ratio is jittered


def _load_random_crop(
    annotation: Annotation,
    output_size: np.ndarray,
    working_size: int | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `_sample_crop` of the image, or of a random tile if inference would tile it."""

    def get_required_length(size: tuple[int, int]) -> int:
        if (length := compute_working_length(size, working_size)) > TILE_SIDE:
            return length
        short_side = output_size.max() / _MIN_CROP_FRACTION  # so that no crop is enlarged
        return max(length, round(short_side * max(size) / min(size)))

    with open_reduced_image(annotation.path, get_required_length) as image:
        if compute_working_length(image.size, working_size) <= TILE_SIDE:
            scale = np.divide(image.pixels.shape[:2], image.size)[[1, 0, 1, 0]]
            return _sample_crop(image.pixels, annotation.boxes * scale, output_size, rng)
        tiles = list_training_views(image, annotation.boxes, working_size)
    tile, _ = tiles[int(rng.integers(len(tiles)))]
    return _sample_crop(tile.pixels, tile.from_image(annotation.boxes), output_size, rng)


def _sample_crop(
    pixels: np.ndarray, boxes: np.ndarray, output_size: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns an augmented crop of `output_size` (width, height), and its normalized boxes."""
    image_size = np.array(pixels.shape[1::-1])
    fractions = output_size / output_size.max() * rng.uniform(_MIN_CROP_FRACTION, 1.15)
    fractions *= np.exp(rng.normal(0, 0.1, 2))
    crop_size = np.clip(np.round(fractions * image_size).astype(int), 1, image_size)
    origin = rng.integers(0, image_size - crop_size + 1)
    x, y = origin
    crop = pixels[y : y + crop_size[1], x : x + crop_size[0]]
    crop = cv2.resize(crop, output_size.tolist(), interpolation=cv2.INTER_AREA)
    boxes = (boxes - np.tile(origin, 2)) / np.tile(crop_size, 2)
    clipped = np.clip(boxes, 0, 1)
    is_large = ((clipped[:, 2:] - clipped[:, :2]) * output_size >= _MIN_BOX_PIXELS).all(axis=1)
    is_visible = box_area(clipped) >= _MIN_VISIBLE_FRACTION * box_area(boxes)
    boxes = clipped[is_large & is_visible]
    if rng.random() < 0.5:
        crop = cv2.flip(crop, 1)
        boxes = flip_boxes_horizontally(boxes, 1)
    return jitter_colors(crop, rng), boxes


def jitter_colors(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns uint8 RGB `pixels` with a random contrast and color balance."""
    gains = np.exp(rng.normal(0, 0.12) + rng.normal(0, 0.05, 3))
    return cv2.transform(pixels, np.column_stack([np.diag(gains), 100 * (1 - gains)]))


def sample_mosaic_regions(
    side: int, probability: float, rng: np.random.Generator
) -> list[tuple[int, int, int, int]]:
    """Returns the boxes of four parts of a square with this `probability`, and else the square."""
    if rng.random() >= probability:
        return [(0, 0, side, side)]
    x, y = rng.integers(side // 3, 2 * side // 3, 2).tolist()
    return [(0, 0, x, y), (x, 0, side, y), (0, y, x, side), (x, y, side, side)]


def sample_training_image(
    annotation: Annotation,
    dataset: Sequence[Annotation],
    side: int,
    rng: np.random.Generator,
    working_size: int | None = None,
) -> tuple[UInt8[np.ndarray, "side side 3"], Float[np.ndarray, "m 4"]]:
    """Returns a square crop of `annotation`'s image, and its normalized boxes.

    With `_MOSAIC_PROBABILITY`, it is a mosaic with three more images from `dataset`, which gives
    smaller objects and more of them per backbone pass.
    """
    regions = sample_mosaic_regions(side, _MOSAIC_PROBABILITY, rng)
    image = np.zeros((side, side, 3), np.uint8)
    region_boxes = []
    for x0, y0, x1, y1 in regions:
        region_size = np.array([x1 - x0, y1 - y0])
        image[y0:y1, x0:x1], boxes = _load_random_crop(annotation, region_size, working_size, rng)
        region_boxes.append((boxes * np.tile(region_size, 2) + [x0, y0, x0, y0]) / side)
        annotation = dataset[int(rng.integers(len(dataset)))]
    return image, rng.permutation(np.concatenate(region_boxes))[:MAX_OBJECTS]
