"""Reads YOLO's text labels, in the layouts of Ultralytics, Roboflow, CVAT and labelImg."""

import collections
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from proposal_jax.data.annotations import Annotation
from proposal_jax.data.entries import ImageEntry, ImageSource
from proposal_jax.data.images import get_image_suffixes, read_image_size
from proposal_jax.data.listing import list_files, read_lines
from proposal_jax.errors import InputError, format_error
from proposal_jax.utils.files import PathLike, open_regular_file

YAML_SUFFIXES = ".yaml", ".yml"
_NAME_FILES = "classes.txt", "obj.names", "labels/classes.txt"
_ROLE_DIRECTORIES = "images", "labels"
_LIST_STEMS = "labels", "train", "val", "valid", "test", "readme"  # outside `labels`
_MAX_COORDINATE = 1.5  # a larger one is in pixels


class YoloLabels(NamedTuple):
    """One file's objects. `boxes` are `(x0, y0, x1, y1)` in fractions of the image."""

    class_indices: Int[np.ndarray, "n"]
    boxes: Float[np.ndarray, "n 4"]
    scores: Float[np.ndarray, "n"]  # NaN for a line that has none


def is_yolo_directory(directory: Path) -> bool:
    """Returns whether `directory` has YOLO's labels or class names, and nothing of VOC's."""
    markers = "labels", "data.yaml", "train/labels", *_NAME_FILES
    return (
        any((directory / name).exists() for name in markers)
        and not (directory / "ImageSets").exists()
        and not any(directory.rglob("*.xml", case_sensitive=False))
    )


def read_yolo(
    path: PathLike, split: str = "all", images: PathLike | None = None
) -> list[Annotation]:
    """Reads the annotations of a YOLO data set. A polygon gives its bounding box.

    Args:
        path: the data set's directory, or its YAML file.
        split: the name of a subdirectory, such as `train`, or `"all"`.
        images: the directory of the images, if the data set has none of its own. Only those with a
            label file are then read. Otherwise an image beside those has no objects.

    Returns:
        One `Annotation` per image, sorted by id.

    Raises:
        InputError: if a file is malformed, or a label file has no image.
    """
    config = _read_config(Path(path))
    names = _get_class_names(Path(path), config)

    def build_annotation(image_id: str, image_path: Path, label_path: Path | None) -> Annotation:
        class_indices, boxes, _ = read_labels(label_path, has_keypoints="kpt_shape" in config)
        size = read_image_size(image_path)
        classes = np.array([names.get(index, index) for index in class_indices.tolist()], str)
        boxes = boxes * np.tile(size[::-1], 2)
        return Annotation(
            image_id, image_path, boxes, classes, np.zeros(len(boxes), bool), size, label_path
        )

    return [build_annotation(*entry) for entry in _pair_files(Path(path), split, images)]


def list_images(path: PathLike, split: str, images: PathLike | None = None) -> ImageSource:
    """Returns the images of `read_yolo`, without parsing the labels."""
    pairs = _pair_files(Path(path), split, images)
    entries = [ImageEntry(image_id, str(image.absolute())) for image_id, image, _ in pairs]
    return ImageSource(entries, {"kind": "yolo"})


def list_splits(path: PathLike) -> list[str]:
    """Returns the top-level directories of the labels, if one is named like a training split."""
    label_ids = index_label_files(_get_root(Path(path)))
    names = sorted({label_id.partition("/")[0] for label_id in label_ids if "/" in label_id})
    return names if any(name.startswith("train") for name in names) else []


def index_label_files(root: Path) -> dict[str, Path]:
    """Returns the label files by id: the relative path, without `labels` and the extension."""

    def is_label_file(path: Path) -> bool:
        is_list = path.name.lower().partition(".")[0] in _LIST_STEMS
        return path.name != "classes.txt" and (
            not is_list or "labels" in path.relative_to(root).parts
        )

    return {key: path for key, path in _index_files(root, [".txt"]).items() if is_label_file(path)}


def read_labels(path: Path | None, has_keypoints: bool = False) -> YoloLabels:
    """Parses lines of a class index, then a box or a polygon, and then any score."""
    rows = []
    for line in read_lines(path) if path else []:
        try:
            class_index, *values = map(float, line.split()[: 5 if has_keypoints else None])
            score = values.pop() if len(values) % 2 else np.nan
            points = np.reshape(values, (-1, 2))
            if not class_index.is_integer() or len(points) < 2:
                raise ValueError("expected a class index, and then a box or a polygon")
            if not (abs(points) <= _MAX_COORDINATE).all():
                raise ValueError("coordinates must be fractions of the image, from 0 to 1")
            if len(points) == 2:
                if (points[1] < 0).any():
                    raise ValueError("a width or height is negative")
                points = points[0] + np.outer([-0.5, 0.5], points[1])
        except ValueError as error:
            raise InputError(f"{path}: cannot read the line {line[:80]!r}: {error}") from error
        rows.append([class_index, *points.min(axis=0), *points.max(axis=0), score])
    table = np.reshape(rows, (-1, 6))
    return YoloLabels(table[:, 0].astype(int), table[:, 1:5], table[:, 5])


def _get_root(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    return path if path.is_dir() else path.parent


def _read_config(path: Path) -> dict[str, Any]:
    """Returns the content of the data set's YAML file, which is optional."""
    import yaml

    path = path / "data.yaml" if path.is_dir() else path
    if not path.exists():
        return {}
    try:
        with open_regular_file(path) as file:
            return dict(yaml.safe_load(file) or {})
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path}: cannot read it as a YAML mapping: {format_error(error)}"
        ) from error


def _get_class_names(path: Path, config: dict[str, Any]) -> dict[int, str]:
    name_paths = (_get_root(path) / name for name in _NAME_FILES)
    names = config.get("names") or next(
        (read_lines(file) for file in name_paths if file.exists()), []
    )
    try:
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(index): str(name) for index, name in pairs}
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{path}: names must be a list, or a mapping from class indices"
        ) from error


def _index_files(root: Path, suffixes: Collection[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for name in map(PurePosixPath, list_files(root).files):
        if name.suffix.lower() in suffixes:
            directories = (part for part in name.parts[:-1] if part not in _ROLE_DIRECTORIES)
            key = "/".join([*directories, name.stem])
            if paths.setdefault(key, root / name) != root / name:
                raise InputError(f"{root / name}: has the same id as {paths[key]}")
    return paths


def _pair_files(
    path: Path, split: str, images: PathLike | None
) -> list[tuple[str, Path, Path | None]]:
    """Returns each image's id, file and label file. They pair by id, or else by a unique stem."""
    root = _get_root(path)
    image_paths = _index_files(Path(images or root), get_image_suffixes())
    ids_by_stem = collections.defaultdict(list)
    for image_id, image_path in image_paths.items():
        ids_by_stem[image_path.stem].append(image_id)

    def is_in_split(file_id: str) -> bool:
        return split == "all" or file_id.startswith(f"{split}/")

    pairs: dict[str, Path | None] = {}
    for label_id, label_path in index_label_files(root).items():
        if is_in_split(label_id):
            image_ids = [label_id] if label_id in image_paths else ids_by_stem[label_path.stem]
            if len(image_ids) != 1 or image_ids[0] in pairs:
                raise InputError(
                    f"{label_path}: has no image of its own in {images or root}; "
                    "pass the directory of the labeled images as images"
                )
            pairs[image_ids[0]] = label_path
    if not pairs:
        choices = ", ".join([*list_splits(path), "all"])
        raise InputError(f"{path}: split {split!r} has no label files; choose from {choices}")
    if images is None:
        directories = {image_paths[image_id].parent for image_id in pairs}  # not plots elsewhere
        pairs = {
            key: None for key, file in image_paths.items() if file.parent in directories
        } | pairs
    return [(image_id, image_paths[image_id], pairs[image_id]) for image_id in sorted(pairs)]
