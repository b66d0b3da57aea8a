"""The ground truth of one image, independent of the data set's format."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped

from proposal_jax.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Annotation:
    """An image's file and its ground-truth objects.

    Attributes:
        id: the image's id in its data set.
        path: the image file.
        boxes: one `(x0, y0, x1, y1)` per object, in pixels.
        classes: the class name of every object.
        difficult: whether an object is marked as difficult (VOC) or as a crowd (COCO).
        size: the (height, width) that the annotation file states, if any.
        source: the annotation file, which error messages name.
    """

    id: str
    path: Path
    boxes: Float[np.ndarray, "n 4"]
    classes: Shaped[np.ndarray, "n"]
    difficult: Bool[np.ndarray, "n"]
    size: tuple[int, int] | None = None
    source: Path | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "boxes", np.reshape(self.boxes, (-1, 4)))
        object.__setattr__(self, "classes", np.asarray(self.classes))
        # As integers, the flags would index objects instead of masking them.
        object.__setattr__(self, "difficult", np.asarray(self.difficult, bool))

    def select_objects(self, mask: Bool[np.ndarray, "n"]) -> "Annotation":
        """Returns a copy with the objects where `mask` is true."""
        return dataclasses.replace(
            self, boxes=self.boxes[mask], classes=self.classes[mask], difficult=self.difficult[mask]
        )


def parse_image_size(height: Any, width: Any) -> tuple[int, int] | None:
    """Returns the stated (height, width), or None. Labeling tools can omit it, or write 0."""
    try:
        size = round(float(height)), round(float(width))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


def filter_images_by_class(
    dataset: Sequence[Annotation], classes: Collection[str]
) -> list[Annotation]:
    """Returns `filter_objects_by_class`, without the images that have none of `classes`."""
    annotations = filter_objects_by_class(dataset, classes)
    return [annotation for annotation in annotations if len(annotation.boxes) or not classes]


def filter_objects_by_class(
    dataset: Sequence[Annotation], classes: Collection[str]
) -> list[Annotation]:
    """Returns all images with only the objects of `classes`. Empty `classes` keeps all objects."""
    if not classes:
        return list(dataset)
    known_classes = {name for annotation in dataset for name in annotation.classes.tolist()}
    if unknown_classes := sorted(set(classes) - known_classes):
        raise InputError(
            f"no object has class {unknown_classes[0]!r}; choose from "
            f"{', '.join(sorted(known_classes))}"
        )
    return [
        annotation.select_objects(np.isin(annotation.classes, list(classes)))
        for annotation in dataset
    ]
