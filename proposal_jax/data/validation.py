"""Checks that annotations fit their images, before training or evaluation uses them."""

import dataclasses
import logging
import os
from collections.abc import Iterable

import numpy as np

from proposal_jax.data.annotations import Annotation
from proposal_jax.data.images import ImageError, read_image_size
from proposal_jax.errors import InputError

_ROUNDING_PIXELS = 0.05  # a smaller overshoot is the rounding of decimal coordinates
_OFF_BY_ONE_PIXELS = 2  # overshoots up to this are common conventions, however many there are
_MAX_OVERSHOOT_FRACTION = 0.1  # of the image's side
_MAX_CLIPPED_FRACTION = 0.2  # of all boxes
_ALWAYS_ALLOWED_CLIPPED_COUNT = 3
_MAX_NORMALIZED_COORDINATE = 2  # a normalized corner plus a normalized side

_logger = logging.getLogger(__name__)


def describe_size_mismatch(actual: tuple[int, int], stated: tuple[int, int]) -> str:
    """Returns an error message's predicate for two different (height, width) sizes."""
    is_transposed = actual == stated[::-1]
    hint = "; it may have been labeled with the other EXIF setting" if is_transposed else ""
    return f"is {actual[1]}x{actual[0]}, but its annotation says {stated[1]}x{stated[0]}{hint}"


class AnnotationValidator:
    """Validates a data set one image at a time. Call `finish` after the last one."""

    def __init__(self) -> None:
        self._box_count = 0
        self._clipped_count = 0
        self._outside_count = 0
        self._first_outside_message = ""

    def validate(
        self, annotation: Annotation, image_size: tuple[int, int] | None = None
    ) -> Annotation:
        """Returns `annotation` with its boxes clipped to the image.

        Args:
            annotation: one image's ground truth.
            image_size: (height, width) of the pixels that are used. Default: the image file's, or
                the stated one if that file cannot be read.

        Raises:
            InputError: if the sizes differ, or boxes are normalized or far outside the image.
        """
        name = os.path.basename(annotation.path or annotation.id)  # noqa: PTH119
        prefix = f"{annotation.source}: image {name}" if annotation.source else f"image {name}"
        size = image_size or _try_read_size(annotation) or annotation.size
        if size and annotation.size and size != annotation.size:
            raise InputError(f"{prefix} {describe_size_mismatch(size, annotation.size)}")
        prefix += f" ({size[1]}x{size[0]})" if size else ""
        boxes = np.asarray(annotation.boxes)
        self._box_count += len(boxes)
        if not len(boxes):
            return annotation
        is_tiny_image = size and max(size) <= 2 * _MAX_NORMALIZED_COORDINATE
        if 0 < boxes.max() <= _MAX_NORMALIZED_COORDINATE and not is_tiny_image:
            raise InputError(
                f"{prefix} has no box coordinate above {boxes.max():g}; boxes must be in pixels, "
                "not normalized to 0..1"
            )
        if not size:
            return annotation
        limits = np.tile(size[::-1], 2)
        clipped = boxes.clip(0, limits).astype(boxes.dtype)
        overshoots = np.abs(boxes - clipped)
        is_outside = (overshoots > _OFF_BY_ONE_PIXELS).any(axis=1)
        if is_outside.any():
            fractions = np.where(is_outside, (overshoots / limits).max(axis=1), 0)
            corners = ", ".join(f"{value:g}" for value in boxes[fractions.argmax()])
            message = (
                f"{prefix} has the box ({corners}), which is out of bounds; the boxes may be for "
                "another image size or orientation, or a COCO bbox may hold corners, not a width "
                "and height"
            )
            if fractions.max() > _MAX_OVERSHOOT_FRACTION:
                raise InputError(message)
            self._first_outside_message = self._first_outside_message or message
            self._outside_count += int(is_outside.sum())
        is_clipped = (overshoots > _ROUNDING_PIXELS).any(axis=1)
        self._clipped_count += int(is_clipped.sum())
        return dataclasses.replace(annotation, boxes=np.where(is_clipped[:, None], clipped, boxes))

    def finish(self) -> None:
        """Logs the number of clipped boxes. Raises `InputError` if they are too many."""
        allowed_count = max(_ALWAYS_ALLOWED_CLIPPED_COUNT, _MAX_CLIPPED_FRACTION * self._box_count)
        if self._outside_count > allowed_count:
            raise InputError(
                f"{self._first_outside_message} ({self._outside_count} of {self._box_count} "
                "boxes are out of bounds)"
            )
        if self._clipped_count:
            _logger.warning(
                "Clipped %d of %d ground-truth boxes to their images.",
                self._clipped_count,
                self._box_count,
            )


def validate_annotations(dataset: Iterable[Annotation]) -> list[Annotation]:
    """Returns `dataset` with clipped boxes. Raises `InputError` if it does not fit its images."""
    validator = AnnotationValidator()
    validated = [validator.validate(annotation) for annotation in dataset]
    validator.finish()
    return validated


def _try_read_size(annotation: Annotation) -> tuple[int, int] | None:
    """Returns None if the image is unreadable: evaluation needs no pixels; training reports it."""
    try:
        return read_image_size(annotation.path) if annotation.path else None
    except ImageError:
        return None
