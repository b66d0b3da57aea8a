"""Counts the evaluation images whose labels a model was trained on."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from proposal_jax.data.annotations import Annotation
from proposal_jax.data.sources import read_source
from proposal_jax.errors import InputError
from proposal_jax.utils.files import PathLike

# Box training always states its key, so a mention of data used only for tuning does not match.
_BOX_TRAINING_PATTERN = re.compile(
    r"the (box labels) of ((?:(?!the box labels).)+?) \((\d+) images, key "
)
_MAP_TRAINING_PATTERN = re.compile(r"the (contours|axes) of (\w+ [a-z ]+) \((\d+) images\)")
_BRANCH_LABELS = {"contour": "contours", "symmetry": "axes"}
_VOC2007_TRAINVAL = "VOC2007", ("trainval",), 5011


class TrainingSet(NamedTuple):
    """One data set that a `trained_on` names. A COCO file has no `splits`."""

    labels: str  # "box labels", "contours" or "axes"
    name: str
    splits: tuple[str, ...]
    image_count: int


def parse_trained_on(trained_on: str) -> list[TrainingSet]:
    """Returns every labeled training set that `trained_on` names; fine-tuning names several."""
    training_sets = []
    for labels, text, count in _BOX_TRAINING_PATTERN.findall(trained_on):
        name, *splits = [text] if text.lower().endswith(".json") else text.rsplit(" ", 1)
        training_sets.append(TrainingSet(labels, name, tuple(splits), int(count)))
    for labels, text, count in _MAP_TRAINING_PATTERN.findall(trained_on):
        name, *splits = text.replace(" and ", " ").split()
        training_sets.append(TrainingSet(labels, name, tuple(splits), int(count)))
    return training_sets


def count_shared_images(
    training_images: Iterable[Annotation], dataset: Iterable[Annotation]
) -> int:
    """Returns how many images of `dataset` are also among `training_images`."""
    return _count_paths_in({image.path.resolve() for image in training_images}, dataset)


def count_box_overlap(
    trained_on: str,
    dataset: Sequence[Annotation],
    data_dir: PathLike,
    annotations: PathLike | None = None,
) -> int:
    """Returns how many images of `dataset` are in the box training sets of `trained_on`.

    Args:
        trained_on: a model's description of its training data.
        dataset: the evaluation images.
        data_dir: the VOC directory of `dataset`, or with `annotations` its image directory.
        annotations: the COCO file of `dataset`.
    """
    data_dir = Path(data_dir).absolute()
    voc_dir = data_dir.parent if data_dir.name == "JPEGImages" else data_dir
    training_paths: set[Path] = set()
    for training_set in parse_trained_on(trained_on):
        if training_set.labels != "box labels":
            continue
        if training_set.splits:
            training_paths |= _find_voc_images(training_set, voc_dir)
        elif annotations:
            training_file = Path(annotations).resolve().with_name(training_set.name)
            images = _list_images(training_file, images=data_dir)
            # A smaller file is another split under the same name.
            training_paths |= set(images) if len(images) >= training_set.image_count else set()
    return _count_paths_in(training_paths, dataset)


def count_boundary_overlap(
    trained_on: str,
    branch: str,
    split: str,
    image_ids: Iterable[str],
    list_split_ids: Callable[[str], list[str]],
) -> int:
    """Returns how many of the `image_ids` of `split` trained this `branch` of a network."""
    training_ids: set[str] = set()
    for labels, _, splits, image_count in parse_trained_on(trained_on):
        if labels == _BRANCH_LABELS[branch] and split in splits:
            ids = [image_id for name in splits for image_id in list_split_ids(name)]
            training_ids.update(ids[-image_count:])  # `hold_out` omits the first images
    return len(training_ids.intersection(image_ids))


def validate_overlap(
    overlap_counts: Mapping[str, int], image_count: int, allow_overlap: bool
) -> str:
    """Returns a note for the report, which is empty if every method's overlap count is 0.

    Raises:
        InputError: if a count is above 0 and `allow_overlap` is not set.
    """
    note = "; ".join(
        f"{name}: {count} of the {image_count} evaluation images are training images"
        for name, count in overlap_counts.items()
        if count
    )
    if note and not allow_overlap:
        raise InputError(
            f"{note}; evaluate on another split, train on another, or pass --allow_train_overlap"
        )
    return note


def _count_paths_in(paths: set[Path], dataset: Iterable[Annotation]) -> int:
    return sum(image.path.resolve() in paths for image in dataset)


def _list_images(
    source: Path, split: str | None = None, images: Path | None = None
) -> dict[Path, str]:
    """Returns each image's id by resolved path, or an empty dict if `source` has no such data."""
    try:
        entries = read_source(source, split, images).entries
    except InputError:
        return {}
    return {Path(entry.path).resolve(): entry.id for entry in entries}


def _find_voc_images(training_set: TrainingSet, directory: Path) -> set[Path]:
    """Returns the images of `training_set` in `directory`, if that holds the same data set."""
    images = _list_images(directory, training_set.splits[0])
    if len(images) == training_set.image_count:  # the directory may have been renamed
        return set(images)
    if training_set[1:] == _VOC2007_TRAINVAL:
        # Users also give custom data sets this name, so only the annotations identify it.
        if not images:
            test_images = _list_images(directory, "test")
            images = _list_images(directory, "all")
            images = {
                path: image_id for path, image_id in images.items() if path not in test_images
            }
        return _select_voc2007_images(directory, images)
    if directory.resolve().name == training_set.name:
        return set(images)
    return _select_voc2007_images(directory, images) if training_set.name == "VOC2007" else set()


def _select_voc2007_images(directory: Path, images: Mapping[Path, str]) -> set[Path]:
    """Returns the `images` whose annotations state VOC2007's database and a Flickr id."""
    flickr_ids = {}
    for path, image_id in images.items():
        try:
            root = ElementTree.parse(directory / "Annotations" / f"{image_id}.xml")
        except (OSError, ElementTree.ParseError):
            continue
        flickr_id = root.findtext("source/flickrid", "").strip()
        if root.findtext("source/database") == "The VOC2007 Database" and flickr_id.isdecimal():
            flickr_ids[path] = flickr_id
    # Converters copy one VOC2007 annotation as a template, which repeats its Flickr id.
    return set(flickr_ids) if len(set(flickr_ids.values())) > len(flickr_ids) / 2 else set()
