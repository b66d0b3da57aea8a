"""Reads PASCAL VOC, and the layouts in which labeling tools save its XML files."""

import collections
import math
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from proposal_jax.data.annotations import Annotation, parse_image_size
from proposal_jax.data.entries import ImageEntry, ImageSource
from proposal_jax.data.images import get_image_suffixes
from proposal_jax.data.listing import list_files, read_lines
from proposal_jax.errors import InputError, format_error
from proposal_jax.utils.files import PathLike, open_regular_file

_BOOLEANS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
# Lowercase, in order of preference. Without any, the files are in the data set's root directory.
_IMAGE_DIRECTORIES = "jpegimages", "images"
_ANNOTATION_DIRECTORIES = "annotations", "labels", "xmls"


class _Entry(NamedTuple):
    id: str
    image_path: Path
    annotation_path: Path | None


def read_voc(folder: PathLike, split: str) -> list[Annotation]:
    """Reads the annotations of one split of a VOC-format data set.

    Args:
        folder: holds `Annotations` and `JPEGImages` or `images`, or XML files beside their images.
        split: a list in `ImageSets/Main`. `"all"` needs no list, and takes every XML file.

    Returns:
        One `Annotation` per image, in the split's order.

    Raises:
        InputError: if a file is missing or malformed.
    """
    entries = _list_entries(Path(folder), split, require_annotations=True)
    return [
        _read_annotation(image_id, annotation_path, image_path)
        for image_id, image_path, annotation_path in entries
        if annotation_path
    ]


def list_images(directory: PathLike, split: str) -> ImageSource:
    """Returns the images of a split, which need not have annotations."""
    entries = [
        ImageEntry(
            entry.id,
            str(entry.image_path.absolute()),
            _read_size(_parse_xml(entry.annotation_path)) if entry.annotation_path else None,
        )
        for entry in _list_entries(Path(directory), split, require_annotations=False)
    ]
    return ImageSource(entries, {"kind": "voc"})


def has_standard_layout(directory: Path) -> bool:
    """Returns whether `directory` has the subdirectories of the official VOC download."""
    has_labels = (directory / "Annotations").is_dir() or (directory / "ImageSets").is_dir()
    return has_labels and (directory / "JPEGImages").is_dir()


def has_split_lists(directory: PathLike) -> bool:
    """Returns whether the data set defines any split other than `all`."""
    return any(Path(directory, "ImageSets", "Main").glob("*.txt"))


def _list_entries(directory: Path, split: str, require_annotations: bool) -> list[_Entry]:
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    image_directory = _find_subdirectory(directory, _IMAGE_DIRECTORIES)
    annotation_directory = _find_subdirectory(directory, _ANNOTATION_DIRECTORIES)
    if annotation_directory == directory and _has_xml(image_directory):
        annotation_directory = image_directory
    elif require_annotations and annotation_directory == directory and not _has_xml(directory):
        raise InputError(
            f"{directory}: not a VOC directory: it has no Annotations directory and no .xml files"
        )
    image_paths = _index_by_id(image_directory, get_image_suffixes())
    annotation_paths = _index_by_id(annotation_directory, [".xml"])
    split_path = directory / "ImageSets" / "Main" / f"{split}.txt"
    if split == "all" and not split_path.exists():
        image_ids = sorted(annotation_paths if require_annotations else image_paths)
    else:
        image_ids = _read_split(split_path, {*image_paths, *annotation_paths})
    if not image_ids:
        raise InputError(f"{directory}: split {split!r} has no images")

    def get_path(paths_by_id: dict[str, list[Path]], image_id: str, expected: Path) -> Path:
        if image_id not in paths_by_id and require_annotations:
            raise InputError(f"{expected}: no such file, but split {split!r} lists {image_id!r}")
        path, *duplicates = paths_by_id.get(image_id, [expected])
        if duplicates:
            raise InputError(f"{path}: has the same id as {duplicates[0].name}")
        return path

    def build_entry(image_id: str) -> _Entry:
        xml_path = get_path(annotation_paths, image_id, annotation_directory / f"{image_id}.xml")
        image_path = get_path(image_paths, image_id, image_directory / f"{image_id}.jpg")
        return _Entry(image_id, image_path, xml_path if image_id in annotation_paths else None)

    return [build_entry(image_id) for image_id in image_ids]


def _has_xml(directory: Path) -> bool:
    return any(directory.glob("*.xml", case_sensitive=False))


def _find_subdirectory(directory: Path, names: tuple[str, ...]) -> Path:
    children = {path.name.lower(): path for path in sorted(directory.iterdir(), reverse=True)}
    matches = (children[name] for name in names if name in children)
    return next((path for path in matches if path.is_dir()), directory)


def _index_by_id(directory: Path, suffixes: Collection[str]) -> dict[str, list[Path]]:
    index = collections.defaultdict(list)
    for name in list_files(directory).files:
        suffix = PurePosixPath(name).suffix
        if suffix.lower() in suffixes:
            index[name.removesuffix(suffix)].append(directory / name)
    return index


def _read_split(split_path: Path, known_ids: Collection[str]) -> list[str]:
    if not split_path.is_file():
        splits = (path.stem for path in split_path.parent.glob("*.txt") if "_" not in path.stem)
        choices = ", ".join([*sorted(splits), "all"])
        raise InputError(f"{split_path}: no such split; choose from {choices}")

    def resolve_id(line: str) -> str:
        """Returns the id of a line, which can also be a file name or a path."""
        if line in known_ids:
            return line
        *id_words, flag = line.split()
        if flag in ("-1", "0", "1") and " ".join(id_words) in known_ids:
            raise InputError(
                f"{split_path}: is a class list, as its line {line!r} ends in a presence flag; "
                "pass a split with one id per line, such as trainval"
            )
        path = PurePosixPath(line.replace("\\", "/"))
        candidates = str(path), str(path).removesuffix(path.suffix), path.stem
        return next((candidate for candidate in candidates if candidate in known_ids), line)

    image_ids = [resolve_id(line) for line in read_lines(split_path)]
    id_counts = collections.Counter(image_ids)
    if duplicate_ids := [image_id for image_id, count in id_counts.items() if count > 1]:
        raise InputError(f"{split_path}: lists {duplicate_ids[0]!r} more than once")
    return image_ids


def _parse_xml(path: Path) -> ElementTree.Element:
    try:
        with open_regular_file(path) as file:
            root = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: malformed XML: {format_error(error)}") from error
    if _get_tag(root) != "annotation":
        raise InputError(f"{path}: not a VOC annotation: its root element is <{root.tag}>")
    return root


def _get_tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _read_size(root: ElementTree.Element) -> tuple[int, int] | None:
    return parse_image_size(
        *(root.findtext(f"{{*}}size/{{*}}{tag}") for tag in ("height", "width"))
    )


def _read_annotation(image_id: str, path: Path, image_path: Path) -> Annotation:
    root = _parse_xml(path)
    for child in root:
        tags = {_get_tag(element).lower() for element in child.iter()}
        if tags & {"object", "bndbox"} and _get_tag(child) != "object":
            raise InputError(
                f"{path}: has an object in <{_get_tag(child)}>, but expected an <object> "
                "directly under <annotation>"
            )
    boxes = []
    classes = []
    difficult = []
    for number, element in enumerate(root.findall("{*}object"), 1):
        location = f"{path}: object {number}"
        boxes.append(_read_box(element, location))
        classes.append(element.findtext("{*}name", "").strip() or "object")
        flag = element.findtext("{*}difficult", "").strip().lower()
        if flag not in _BOOLEANS:
            raise InputError(f"{location}: <difficult> must be 0 or 1, not {flag!r}")
        difficult.append(_BOOLEANS[flag])
    return Annotation(
        image_id,
        image_path,
        np.array(boxes, np.float32).reshape(-1, 4),
        np.array(classes, str),
        np.array(difficult, bool),
        _read_size(root),
        path,
    )


def _read_box(element: ElementTree.Element, location: str) -> list[float]:
    """Converts VOC's 1-based inclusive corners to `(x0, y0, x1, y1)`."""

    def read_coordinate(tag: str) -> float:
        text = element.findtext(f"{{*}}bndbox/{{*}}{tag}")
        if text is None:
            raise InputError(f"{location} has no <{tag}> in a <bndbox>")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"{location}: <{tag}> is not a number: {text!r}")
        return value

    x0, y0, x1, y1 = map(read_coordinate, ("xmin", "ymin", "xmax", "ymax"))
    if x1 < x0 or y1 < y0:
        raise InputError(
            f"{location}: (xmin, ymin) is ({x0:g}, {y0:g}), which exceeds (xmax, ymax), "
            f"({x1:g}, {y1:g})"
        )
    # Tools that count from 0 write 0 at the border. A negative value is left for validation.
    return [*(start if start <= 0 else max(start - 1, 0) for start in (x0, y0)), x1, y1]
