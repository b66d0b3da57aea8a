"""A list of images without their ground truth, which is the input of proposal generation."""

import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple


class ImageEntry(NamedTuple):
    """One image's id, its path, and the (height, width) that its annotation states."""

    id: str
    path: str
    size: tuple[int, int] | None = None

    @property
    def file(self) -> str:
        """The last two components of `path`, which is all of it that proposal files store."""
        return "/".join(self.path.replace(os.sep, "/").split("/")[-2:])


class ImageSource(NamedTuple):
    """The images of a data set.

    Attributes:
        entries: the images, in the data set's order.
        metadata: JSON data for exports: the `kind`, and COCO's id types and category.
        skipped_counts: the number of files that are not images, by extension.
        vacant_directories: see `listing.Listing`.
    """

    entries: list[ImageEntry]
    metadata: dict[str, Any]
    skipped_counts: Mapping[str, int] = MappingProxyType({})
    vacant_directories: Sequence[str] = ()
