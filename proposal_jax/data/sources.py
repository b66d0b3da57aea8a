"""Lists the input images of a job: a directory, a list of paths, a VOC split or a COCO file."""

import collections
import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from proposal_jax.data import voc
from proposal_jax.data.datasets import list_dataset_images
from proposal_jax.data.entries import ImageEntry, ImageSource
from proposal_jax.data.images import get_image_suffixes
from proposal_jax.data.listing import list_files, read_lines
from proposal_jax.errors import InputError
from proposal_jax.utils.files import PathLike

_HOME_PREFIX = re.compile(r"(?:[A-Za-z]:)?/(?:home|Users)/[^/]+/")


def read_source(
    source: PathLike, split: str | None = None, images: PathLike | None = None
) -> ImageSource:
    """Returns the images of `source`, in its order.

    Args:
        source: a directory of images, a list of paths, a VOC directory or a COCO `.json` file.
        split: for a VOC directory, a list in `ImageSets/Main`, or `"all"`.
        images: for a list or a COCO file, the directory that its paths are relative to.

    Raises:
        InputError: if an argument does not apply to `source`, or none of its images exists.
    """
    path = Path(source)
    _validate_arguments(path, split, images)
    if split is not None or (path.suffix.lower() == ".json" and not path.is_dir()):
        image_source = list_dataset_images(path, split, images)
    elif path.is_dir():
        image_source = _read_directory(path)
    else:
        image_source = _read_list(path, Path(images or path.parent))
    _validate_entries(path, image_source)
    return image_source


def _validate_arguments(path: Path, split: str | None, images: PathLike | None) -> None:
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if path.is_dir():
        if images is not None:
            raise InputError(f"{path}: is a directory; images applies to a list or a COCO file")
        if split is None and voc.has_standard_layout(path):
            raise InputError(f"{path}: is a VOC directory; pass a split, such as trainval or all")
    elif split is not None:
        raise InputError(f"{path}: is a file; split={split!r} applies to a VOC directory")
    elif path.suffix.lower() in get_image_suffixes():
        raise InputError(f"{path}: is one image; pass its directory, or a list of paths")


def _validate_entries(path: Path, source: ImageSource) -> None:
    if not source.entries:
        skipped = "".join(f"; {count} {suffix}" for suffix, count in source.skipped_counts.items())
        raise InputError(f"{path}: has no images{skipped}")
    for entry in source.entries:
        if re.search("[\ud800-\udfff]", entry.id + entry.file):
            raise InputError(f"{entry.path!a}: its name is not UTF-8; rename it")
    if not any(os.path.lexists(entry.path) for entry in source.entries):
        raise InputError(
            f"{path}: none of its images exists; the first is {source.entries[0].path}"
        )


def _read_directory(directory: Path) -> ImageSource:
    root = os.path.join(os.path.abspath(directory), "")  # noqa: PTH100, PTH118
    listing = list_files(root)
    entries = []
    skipped_counts = collections.Counter[str]()
    for name in listing.files:
        suffix = PurePosixPath(name).suffix
        if suffix.lower() in get_image_suffixes():
            entries.append(ImageEntry(name.removesuffix(suffix), root + name))
        else:
            skipped_counts[suffix.lower() or "no extension"] += 1
    metadata = {"kind": "folder"}
    return ImageSource(
        entries, metadata, dict(skipped_counts.most_common()), listing.vacant_directories
    )


def _read_list(path: Path, base_directory: Path) -> ImageSource:
    lines = [line.replace("\\", "/") for line in read_lines(path)]
    prefixes = _find_absolute_prefixes([line for line in lines if os.path.isabs(line)])  # noqa: PTH117

    def build_entry(line: str) -> ImageEntry:
        name = str(PurePosixPath(line))
        if os.path.isabs(line):  # noqa: PTH117
            home = _HOME_PREFIX.match(name)
            matches = [prefix for prefix in prefixes if name.startswith(prefix)]
            name = name.removeprefix(max([home[0] if home else "", *matches], key=len))
        image_id = name.removesuffix(PurePosixPath(name).suffix)
        return ImageEntry(image_id, os.path.abspath(base_directory / line))  # noqa: PTH100

    return ImageSource([build_entry(line) for line in lines], {"kind": "list"})


def _find_absolute_prefixes(paths: Sequence[str]) -> list[str]:
    """Returns the prefixes that ids omit: the common directory of `paths`, and the home one."""
    parents = {os.path.dirname(path) for path in paths}  # noqa: PTH120
    directories = [os.path.expanduser("~")]  # noqa: PTH111
    with contextlib.suppress(ValueError):  # no paths, or several drives
        directories.append(os.path.commonpath(parents))
    return [Path(directory).as_posix().rstrip("/") + "/" for directory in directories]
