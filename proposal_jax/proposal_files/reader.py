"""Reads the proposals of every annotated image from a file of any tool."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from proposal_jax.core.proposals import Proposals
from proposal_jax.data.annotations import Annotation
from proposal_jax.data.images import read_image_size
from proposal_jax.errors import InputError
from proposal_jax.proposal_files.formats.registry import read_saved_proposals
from proposal_jax.proposal_files.pairing import find_rows
from proposal_jax.proposal_files.records import sort_by_score

_MAX_OUTSIDE_FRACTION = 0.25  # of an image's boxes, whose centers may lie outside it


class Pairing(NamedTuple):
    """The proposals of a data set's images.

    Attributes:
        iterate_proposals: streams one entry per image, in the data set's order.
        missing_count: the number of images that the file lacks.
        unreadable_count: the number of images that the file records as unreadable.
    """

    iterate_proposals: Callable[[], Iterator[Proposals]]
    missing_count: int
    unreadable_count: int


def pair_proposals(dataset: Sequence[Annotation], path: Path) -> Pairing:
    """Returns the proposals in `path` for the images of `dataset`, paired by `find_rows`.

    Raises:
        InputError: if no image pairs, or if the file's names or sizes conflict with `dataset`.
    """
    saved = read_saved_proposals(path)
    rows = find_rows(dataset, saved, path)
    sizes = [saved.sizes[row] if saved.sizes and row is not None else None for row in rows]

    def read_proposals(
        annotation: Annotation, row: int | None, size: tuple[int, int] | None
    ) -> Proposals:
        proposals = sort_by_score(np.zeros((0, 4))) if row is None else saved.read_proposals(row)
        boxes = proposals.boxes
        if saved.is_normalized and len(boxes):
            size = annotation.size or read_image_size(annotation.path)
            boxes = boxes * np.tile(size[::-1], 2)
        subject = f"{path}: the boxes of image {annotation.id}"
        _validate_coordinates(boxes, subject)
        if not size and annotation.size and len(boxes):
            _validate_extent(boxes, annotation.size, subject)
        image_size = size if size and any(size) else None
        return Proposals(boxes, proposals.scores, image_size)

    return Pairing(
        lambda: map(read_proposals, dataset, rows, sizes), rows.count(None), sizes.count((0, 0))
    )


def _validate_coordinates(boxes: np.ndarray, subject: str) -> None:
    is_valid = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
    if not is_valid.all():
        raise InputError(
            f"{subject} include {boxes[is_valid.argmin()].tolist()}, but a box must be finite, "
            "with x0 <= x1 and y0 <= y1"
        )


def _validate_extent(boxes: np.ndarray, size: tuple[int, int], subject: str) -> None:
    """Detects boxes for another image size, or normalized ones, in a file without image sizes."""
    height, width = size
    is_outside = ((boxes[:, :2] + boxes[:, 2:]) / 2 > [width, height]).any(axis=1)
    is_normalized = boxes.max() <= 1 < min(size) / 4
    if is_outside.mean() > _MAX_OUTSIDE_FRACTION or is_normalized:
        right, bottom = boxes[:, 2:].max(axis=0)
        raise InputError(f"{subject} span {right:g}x{bottom:g}, but the image is {width}x{height}")
