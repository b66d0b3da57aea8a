"""Reads a VOC, COCO or YOLO data set. This is the only module that dispatches on the format."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from proposal_jax.data import coco, voc, yolo
from proposal_jax.data.annotations import Annotation
from proposal_jax.data.entries import ImageSource
from proposal_jax.errors import InputError
from proposal_jax.utils.files import PathLike


class _DatasetReader(NamedTuple):
    read_annotations: Callable[[], list[Annotation]]
    list_images: Callable[[], ImageSource]


def detect_dataset_format(path: PathLike) -> Literal["coco", "voc", "yolo"]:
    """Returns the format of a directory or a file. Raises `InputError` if it is missing."""
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if path.is_dir():
        return "yolo" if yolo.is_yolo_directory(path) else "voc"
    return "yolo" if path.suffix.lower() in yolo.YAML_SUFFIXES else "coco"


def find_training_split(path: PathLike) -> str:
    """Returns the split to train on by default, which is `"all"` if the data set has none."""
    if detect_dataset_format(path) == "yolo":
        return next((name for name in yolo.list_splits(path) if name.startswith("train")), "all")
    return "trainval" if voc.has_split_lists(path) else "all"


def read_dataset(
    path: PathLike, split: str | None = None, images: PathLike | None = None
) -> list[Annotation]:
    """Returns the annotations of a COCO file, or a VOC or YOLO directory.

    Args:
        path: the JSON file or the directory.
        split: for VOC, a list in `ImageSets/Main`; for YOLO, a subdirectory. Default: `"all"`.
        images: for COCO, the directory that its file names are relative to. For YOLO, that of
            the images, if the data set has none.

    Raises:
        InputError: if `images` does not apply to the format, or the annotations are invalid.
    """
    return _create_reader(path, split, images).read_annotations()


def list_dataset_images(
    path: PathLike, split: str | None = None, images: PathLike | None = None
) -> ImageSource:
    """Returns the images of a data set, without objects. Takes the arguments of `read_dataset`."""
    return _create_reader(path, split, images).list_images()


def _create_reader(path: PathLike, split: str | None, images: PathLike | None) -> _DatasetReader:
    dataset_format = detect_dataset_format(path)
    if dataset_format == "yolo":
        return _DatasetReader(
            functools.partial(yolo.read_yolo, path, split or "all", images),
            functools.partial(yolo.list_images, path, split or "all", images),
        )
    if dataset_format == "voc":
        if images is not None:
            raise InputError(
                f"{path}: is not a COCO file, so images={str(images)!r} does not apply"
            )
        return _DatasetReader(
            functools.partial(voc.read_voc, path, split or "all"),
            functools.partial(voc.list_images, path, split or "all"),
        )
    if images is None:
        raise InputError(f"{path}: a COCO file also needs images, the directory of its image files")
    return _DatasetReader(
        functools.partial(coco.read_coco, path, images),
        functools.partial(coco.list_images, path, images),
    )
