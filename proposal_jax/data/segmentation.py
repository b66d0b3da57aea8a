"""Reads label maps: the instances of PASCAL VOC, and the segments of BSDS500."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image
from scipy import ndimage

from proposal_jax.data.bsds import read_bsds_variable
from proposal_jax.data.images import read_image
from proposal_jax.data.listing import read_lines
from proposal_jax.utils.files import PathLike

_VOID_LABEL = 255
_MIN_SEGMENT_AREA = 300
_MAX_TOUCHED_SIDES = 1  # a segment that touches more sides of its image is usually background


class SegmentationExample(NamedTuple):
    """An image, and one label map per annotator. Objects count from 1, and 0 is none."""

    image: UInt8[np.ndarray, "h w 3"]
    labels: Int[np.ndarray, "annotators h w"]


def read_voc_instances(directory: PathLike, split: str) -> list[SegmentationExample]:
    """Returns a list in `ImageSets/Segmentation`. A void pixel takes the nearest label."""

    def read_example(image_id: str) -> SegmentationExample:
        with Image.open(Path(directory, "SegmentationObject", f"{image_id}.png")) as image:
            labels = np.asarray(image)
        nearest = ndimage.distance_transform_edt(
            labels == _VOID_LABEL, return_distances=False, return_indices=True
        )
        pixels = read_image(Path(directory, "JPEGImages", f"{image_id}.jpg"))
        return SegmentationExample(pixels, labels[*nearest][None])

    ids = read_lines(Path(directory, "ImageSets", "Segmentation", f"{split}.txt"))
    return [read_example(image_id) for image_id in ids]


def read_bsds_segments(directory: PathLike, split: str) -> list[SegmentationExample]:
    """Returns the segments of a BSDS500 split that could be objects."""
    return [
        SegmentationExample(image, np.stack([_remove_background(plane) for plane in segments]))
        for _, image, segments in read_bsds_variable(directory, split, "Segmentation")
    ]


def _remove_background(labels: Int[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    areas = np.bincount(labels.ravel())
    sides = labels[0], labels[-1], labels[:, 0], labels[:, -1]
    touched_counts = sum(np.bincount(side, minlength=len(areas)) > 0 for side in sides)
    is_object = (areas >= _MIN_SEGMENT_AREA) & (touched_counts <= _MAX_TOUCHED_SIDES)
    return (np.cumsum(is_object) * is_object).astype(np.uint16)[labels]
