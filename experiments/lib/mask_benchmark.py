"""The accuracy of masks given each object's true box, and their time."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import ndimage

from lib import timing
from proposal_jax.data.images import read_image
from proposal_jax.data.segmentation import read_voc_instances
from proposal_jax.utils.markdown import Row

_MIN_SIDE = 32
_GRABCUT_ITERATIONS = 5

Segmenter = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps an image and its `[N, 4]` boxes to bool `[N, H, W]` masks."""


class MaskedImage(NamedTuple):
    """An image with its ground-truth boxes and masks."""

    pixels: UInt8[np.ndarray, "h w 3"]
    boxes: Float[np.ndarray, "n 4"]
    masks: Bool[np.ndarray, "n h w"]


def read_coco_masks(annotations: str, images: str) -> Iterator[MaskedImage]:
    """Yields each image that has objects other than crowds. It needs pycocotools."""
    from pycocotools.coco import COCO

    dataset = COCO(annotations)
    for image_id, image in dataset.imgs.items():
        if entries := [entry for entry in dataset.imgToAnns[image_id] if not entry["iscrowd"]]:
            corners, sizes = np.hsplit(np.array([entry["bbox"] for entry in entries]), 2)
            yield MaskedImage(
                read_image(Path(images, image["file_name"])),
                np.hstack([corners, corners + sizes]),
                np.array([dataset.annToMask(entry) for entry in entries], bool),
            )


def read_voc_masks(directory: str, split: str) -> Iterator[MaskedImage]:
    """Yields each image of a segmentation split, with the bounding boxes of its masks."""
    for pixels, (labels,) in read_voc_instances(directory, split):
        windows = filter(None, ndimage.find_objects(labels))
        boxes = [[columns.start, rows.start, columns.stop, rows.stop] for rows, columns in windows]
        yield MaskedImage(
            pixels, np.array(boxes), labels == np.unique(labels[labels > 0])[:, None, None]
        )


def fill_boxes(pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The baseline that ignores the image."""
    masks = np.zeros((len(boxes), *pixels.shape[:2]), bool)
    for mask, (x0, y0, x1, y1) in zip(masks, boxes.round().astype(int), strict=True):
        mask[y0:y1, x0:x1] = True
    return masks


def run_grabcut(pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """OpenCV's GrabCut, with the image's first row as background if a box leaves none."""
    masks = fill_boxes(pixels, boxes)
    for mask in masks:
        labels = np.where(mask, cv2.GC_PR_FGD, cv2.GC_BGD).astype(np.uint8)
        if mask.all():
            labels[0] = cv2.GC_BGD
        background, foreground = np.zeros((2, 1, 65))  # the Gaussian mixtures
        cv2.grabCut(
            pixels,
            labels,
            (0, 0, 0, 0),
            background,
            foreground,
            _GRABCUT_ITERATIONS,
            cv2.GC_INIT_WITH_MASK,
        )
        mask &= labels == cv2.GC_PR_FGD
    return masks


def measure_accuracy(
    segmenters: Mapping[str, Segmenter], dataset: Iterable[MaskedImage]
) -> list[Row]:
    """Returns the mean IoU of objects with both sides of at least 32 pixels, and of the others."""
    ious: dict[str, list[float]] = {name: [] for name in segmenters}
    short_sides: list[float] = []
    for pixels, boxes, expected in dataset:
        short_sides.extend((boxes[:, 2:] - boxes[:, :2]).min(axis=1))
        for name, segment in segmenters.items():
            actual = segment(pixels, boxes)
            unions = (actual | expected).sum(axis=(1, 2))
            ious[name].extend((actual & expected).sum(axis=(1, 2)) / np.maximum(unions, 1))
    is_large = np.array(short_sides) >= _MIN_SIDE
    groups = {f"at least {_MIN_SIDE}": is_large, f"under {_MIN_SIDE}": ~is_large}
    return [
        {"short side": label, "objects": int(mask.sum())}
        | {name: float(np.mean(values, where=mask)) for name, values in ious.items()}
        for label, mask in groups.items()
        if mask.any()
    ]


def measure_time(
    name: str, segment: Segmenter, images: list[np.ndarray], boxes: list[np.ndarray], count: int
) -> Row:
    """Returns the median time to segment the first `count` of each image's `boxes`."""
    durations = []
    for pixels, image_boxes in zip(images, boxes, strict=True):
        start = time.perf_counter()
        segment(pixels, image_boxes[:count])
        durations.append(time.perf_counter() - start)
    return {
        "method": name,
        "boxes": count,
        "ms": 1000 * statistics.median(durations),
        "process peak, GB": timing.get_peak_gigabytes(),
    }
