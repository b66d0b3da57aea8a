"""The key functions that several formats share. A key identifies an image inside a file."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from proposal_jax.proposal_files.records import ImageKey

CLASS_NAME = "object"  # of every box, in the formats that need a class

Key = int | str
SourceMetadata = Mapping[str, Any]  # see `ImageSource.metadata`


class FormatKeys(NamedTuple):
    """One key per image."""

    values: Sequence[Key]
    is_generated: bool = False  # if so, a sidecar file maps the keys to the image ids


def get_id_keys(images: Sequence[ImageKey], source: SourceMetadata) -> FormatKeys:
    """Returns the image ids."""
    return FormatKeys([image.id for image in images])


def get_stem_keys(images: Sequence[ImageKey], source: SourceMetadata) -> FormatKeys:
    """Returns the file names without their extensions."""
    return FormatKeys([PurePosixPath(image.file).stem for image in images])


def get_relative_path(image: ImageKey, source: SourceMetadata) -> str:
    """Returns an image's path within its source's image directory."""
    file = PurePosixPath(image.file)
    if source["kind"] in ("folder", "list", "yolo"):
        return image.id + file.suffix
    return source.get("file_names", {}).get(image.id, file.name)


def get_integer_keys(images: Sequence[ImageKey], source: SourceMetadata) -> FormatKeys:
    """Returns the annotation ids or file stems if all are integers, and otherwise 1, 2, ..."""
    get_text_keys = get_id_keys if source["kind"] in ("coco", "voc") else get_stem_keys
    parsed_keys = (parse_integer_id(str(key)) for key in get_text_keys(images, source).values)
    integers = [key for key in parsed_keys if key is not None]
    if len(integers) < len(images):
        return FormatKeys(range(1, len(images) + 1), is_generated=True)
    return FormatKeys(integers)


def parse_integer_id(text: str) -> int | None:
    """Returns the integer value of an id, or None. VOC2012's 2008_000008 is 2008000008."""
    return int(text) if re.fullmatch(r"[0-9]{1,18}|[0-9]{4}_[0-9]{6}", text) else None
