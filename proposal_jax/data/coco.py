"""Reads COCO's instance annotations, and files in that format."""

import collections
import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from proposal_jax.data.annotations import Annotation, parse_image_size
from proposal_jax.data.entries import ImageEntry, ImageSource
from proposal_jax.errors import InputError, format_error
from proposal_jax.utils.files import PathLike, open_regular_file

# Python's `json` writes these literals, which standard JSON lacks. A match skips whole strings.
_NEXT_NON_FINITE_LITERAL = re.compile(
    rb'(?:[^"NI-]++|-(?!I)|"(?:[^"\\]++|\\.)*+")*+(NaN|-?Infinity)'
)

Identifier = int | float | str


# The parser skips every field that these do not declare, so polygons take no memory.
class _Image(msgspec.Struct, gc=False):
    id: Identifier
    file_name: str | None = None
    coco_url: str | None = None  # LVIS v1 has this instead of `file_name`
    height: Any = None
    width: Any = None


class _Category(msgspec.Struct, gc=False):
    id: Identifier
    name: Any = None


class _Object(msgspec.Struct, gc=False):
    image_id: Identifier
    id: Any = None
    category_id: Any = "object"
    bbox: Any = None
    area: Any = None
    iscrowd: Any = 0


class _Index(msgspec.Struct):
    images: list[_Image] = []
    categories: list[_Category] = []


class _Instances(_Index):
    annotations: list[_Object] = []


def read_coco(annotations: PathLike, images: PathLike) -> list[Annotation]:
    """Reads the annotations of a COCO or LVIS file.

    Args:
        annotations: the JSON file. Crowds become `difficult`, which the protocol `coco` ignores.
        images: the directory that its file names are relative to.

    Returns:
        One `Annotation` per image, in the file's order.

    Raises:
        InputError: if the file is not valid annotations.
    """
    with _open_json(annotations, images, _Instances) as content:
        return _build_dataset(content, Path(images), Path(annotations))


def list_images(annotations: PathLike, images: PathLike) -> ImageSource:
    """Returns the images of `read_coco`, without parsing the objects."""
    with _open_json(annotations, images, _Index) as content:
        directory = Path(images).absolute()
        entries = [
            ImageEntry(
                format_id(image.id),
                str(_resolve_image_path(image, directory)),
                parse_image_size(image.height, image.width),
            )
            for image in content.images
        ]
    text_ids = [image.id for image in content.images if isinstance(image.id, str)]
    metadata: dict[str, Any] = {
        "kind": "coco",
        "category_id": content.categories[0].id if content.categories else 1,
        "text_ids": "all" if len(text_ids) == len(entries) else text_ids,
    }
    names = {
        format_id(image.id): (image.file_name or "").replace("\\", "/") for image in content.images
    }
    # An absolute path would reveal the user's directories.
    if nested := {key: name for key, name in names.items() if re.fullmatch("[^/:]+/.+", name)}:
        metadata["file_names"] = nested
    return ImageSource(entries, metadata)


@contextlib.contextmanager
def _open_json[Content: _Index](
    path: PathLike, images: PathLike, schema: type[Content]
) -> Iterator[Content]:
    """Yields the parsed file. An error inside the context becomes an `InputError` with `path`."""
    if not Path(images).is_dir():
        raise InputError(f"{images}: no such directory")
    try:
        content = msgspec.json.decode(_read_utf8(path), type=schema)
        if not content.images:
            raise InputError("not COCO annotations: it lists no images")
        yield content
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"{path}: cannot read COCO annotations: {format_error(error)}") from error


def _read_utf8(path: PathLike) -> bytes | memoryview:
    """Returns the file as standard JSON in UTF-8. A UTF-8 file is held in memory only once."""
    with open_regular_file(path) as file:
        data = bytearray(os.fstat(file.fileno()).st_size)
        file.readinto(data)  # type: ignore[attr-defined]
    encoding = json.detect_encoding(data)
    if not encoding.startswith("utf-8"):
        data = bytearray(data.decode(encoding), "utf-8")
    if b"NaN" in data or b"Infinity" in data:
        _replace_non_finite_literals(data)
    return memoryview(data)[3 if encoding == "utf-8-sig" else 0 :]


def _replace_non_finite_literals(data: bytearray) -> None:
    """Overwrites them in place with `[]`, which is valid JSON and still not a number."""
    position = 0
    while match := _NEXT_NON_FINITE_LITERAL.match(data, position):
        start, position = match.span(1)
        data[start:position] = b"[]".ljust(position - start)


def _resolve_image_path(image: _Image, directory: Path) -> Path:
    if image.file_name:
        return directory / image.file_name.replace("\\", "/")
    if not image.coco_url:
        raise InputError(f"image {image.id} lacks 'file_name'")
    *_, split, name = f"/{image.coco_url}".split("/")
    return directory / split / name if (directory / split).is_dir() else directory / name


def _build_dataset(content: _Instances, directory: Path, source: Path) -> list[Annotation]:
    id_counts = collections.Counter(format_id(image.id) for image in content.images)
    if duplicate_ids := [image_id for image_id, count in id_counts.items() if count > 1]:
        raise InputError(f"lists image {duplicate_ids[0]} more than once")
    class_names = {format_id(category.id): category.name for category in content.categories}
    objects: dict[str, list[tuple[list[float], str, int]]] = {key: [] for key in id_counts}
    for number, entry in enumerate(content.annotations, 1):
        location = f"annotation {number if entry.id is None else entry.id}"
        image_id = format_id(entry.image_id)
        if image_id not in objects:
            raise InputError(f"{location} has image_id {image_id}, which is not in images")
        if entry.iscrowd not in (0, 1, "0", "1"):
            raise InputError(f"{location}: iscrowd must be 0 or 1, not {entry.iscrowd!r}")
        category = format_id(entry.category_id)
        class_name = class_names.get(category) or category
        objects[image_id].append((_parse_box(entry, location), str(class_name), int(entry.iscrowd)))
    _validate_box_convention(content.annotations)

    def build_annotation(image: _Image) -> Annotation:
        rows = objects[format_id(image.id)]
        boxes, classes, crowd_flags = zip(*rows, strict=True) if rows else ((),) * 3
        return Annotation(
            format_id(image.id),
            _resolve_image_path(image, directory),
            # In float32, an IoU that is exactly a threshold could fall on the other side of it.
            np.array(boxes, np.float64).reshape(-1, 4),
            np.array(classes, str),
            np.array(crowd_flags, bool),
            parse_image_size(image.height, image.width),
            source,
        )

    return [build_annotation(image) for image in content.images]


def format_id(identifier: Any) -> str:
    """Returns an id as a string. A float id loses its `.0`, which pandas adds to integers."""
    is_integer = isinstance(identifier, float) and identifier.is_integer()
    return str(int(identifier) if is_integer else identifier)


def _parse_box(entry: _Object, location: str) -> list[float]:
    """Converts COCO's `(x, y, width, height)` to `(x0, y0, x1, y1)`."""
    try:
        x, y, width, height = numbers = np.array(entry.bbox, np.float64).squeeze()
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{location}: bbox must be four numbers, not {entry.bbox!r}") from error
    if not np.isfinite(numbers).all() or width < 0 or height < 0:
        raise InputError(f"{location}: bbox {entry.bbox!r} is not an x, y, width and height")
    return [x, y, x + width, y + height]


def _validate_box_convention(entries: list[_Object]) -> None:
    """Raises `InputError` if `area` shows that the majority of `bbox` values hold two corners."""
    entries = [entry for entry in entries if isinstance(entry.area, int | float)]
    x, y, x_extent, y_extent = np.array([entry.bbox for entry in entries], float).reshape(-1, 4).T
    areas = np.array([entry.area for entry in entries], float)
    matches_corners = np.isclose(areas, (x_extent - x) * (y_extent - y), rtol=1e-3) & (x_extent > x)
    is_corners = matches_corners & ~np.isclose(areas, x_extent * y_extent, rtol=0.02)
    if is_corners.sum() > len(entries) / 2:
        entry = entries[is_corners.argmax()]
        raise InputError(
            f"bbox {entry.bbox} with area {entry.area} holds two corners, but COCO's bbox is "
            "an x, y, width and height"
        )
