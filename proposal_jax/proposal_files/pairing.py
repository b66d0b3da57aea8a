"""Finds the row of a proposal file that belongs to each annotated image."""

import collections
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from proposal_jax.data.annotations import Annotation
from proposal_jax.data.images import get_image_suffixes
from proposal_jax.errors import InputError
from proposal_jax.proposal_files.formats.keys import Key, parse_integer_id
from proposal_jax.proposal_files.records import SavedProposals

Rows = list[int | None]
"""For every image of a data set, its row in the proposal file, or None."""

_PathParts = tuple[str, ...]


class _Group(NamedTuple):
    """The images and the rows whose last `depth` path components are equal."""

    image_indices: list[int]
    rows: list[int]
    depth: int


def find_rows(dataset: Sequence[Annotation], saved: SavedProposals, path: Path) -> Rows:
    """Pairs by file name if `saved` has file names, else by id if it has ids, else by order.

    Raises:
        InputError: if no image pairs, or if the ids and file names of `path` contradict `dataset`.
    """
    if saved.ids is None and saved.image_count != len(dataset):
        raise InputError(
            f"{path}: has no ids, and {saved.image_count} images rather than {len(dataset)}"
        )
    ids = [annotation.id for annotation in dataset] if saved.ids is None else saved.ids
    if saved.files is not None:
        rows = _pair_by_file(dataset, ids, saved.files, path)
        if saved.has_annotation_ids:
            _validate_id_agreement(dataset, rows, ids, saved.files, path)
    elif saved.ids is not None:
        rows = _pair_by_id(dataset, ids)
    else:
        rows = list(range(len(dataset)))
    if rows.count(None) == len(dataset):
        actual = f"its first is {(saved.files or ids)[0]!r}" if ids else "it is empty"
        expected = dataset[0].path.name if saved.files else dataset[0].id
        raise InputError(
            f"{path}: has none of the annotated images, such as {expected!r}; {actual}"
        )
    return rows


def _pair_by_id(dataset: Sequence[Annotation], ids: Sequence[str]) -> Rows:
    """Compares `ids` with the annotations' ids or file names, whichever pairs more images."""
    rows_by_id = {image_id: row for row, image_id in enumerate(ids)}
    normalized_id_rows = _pair_normalized([annotation.id for annotation in dataset], ids)
    id_rows = [
        rows_by_id.get(annotation.id, row)
        for annotation, row in zip(dataset, normalized_id_rows, strict=True)
    ]
    name_rows = _pair_normalized([annotation.path.name for annotation in dataset], ids)
    are_file_names = all(_strip_suffix(image_id) != image_id for image_id in ids)
    candidates = (name_rows, id_rows) if are_file_names else (id_rows, name_rows)
    return min(candidates, key=lambda rows: rows.count(None))


def _pair_normalized(names: Sequence[str], ids: Sequence[str]) -> Rows:
    """Pairs `names` with `ids`, ignoring directories, extensions and leading zeros.

    A value that is repeated on either side is ambiguous, and pairs with nothing.
    """
    rows_by_key: dict[Key, int | None] = {}
    for row, key in enumerate(map(_normalize_id, ids)):
        rows_by_key[key] = None if key in rows_by_key else row
    keys = [_normalize_id(name) for name in names]
    key_counts = collections.Counter(keys)
    return [rows_by_key.get(key) if key_counts[key] == 1 else None for key in keys]


def _pair_by_file(
    dataset: Sequence[Annotation], ids: Sequence[str], files: Sequence[str], path: Path
) -> Rows:
    """Pairs on the shortest path suffix that is unique on both sides, or else on the id."""
    image_paths = [_split_path(annotation.path.as_posix()) for annotation in dataset]
    row_paths = [_get_saved_path(*row) for row in zip(ids, files, strict=True)]
    rows: Rows = [None] * len(dataset)
    stack = [_Group(list(range(len(dataset))), list(range(len(ids))), depth=0)]
    while stack:
        group = stack.pop()
        subgroups = _split_group(group, image_paths, row_paths)
        for suffix, subgroup in subgroups.items():
            if len(subgroup.image_indices) == len(subgroup.rows) == 1:
                rows[subgroup.image_indices[0]] = subgroup.rows[0]
            elif len(suffix) == subgroup.depth:  # otherwise the paths have no more components
                stack.append(subgroup)
        if group.depth == 0:
            continue
        # The group's images and rows share a file name.
        rows_by_id = {ids[row]: row for row in group.rows}
        for index in group.image_indices:
            if rows[index] is None:
                rows[index] = rows_by_id.get(dataset[index].id)
        if not subgroups and all(rows[index] is None for index in group.image_indices):
            raise InputError(
                f"{path}: cannot pair {dataset[group.image_indices[0]].path.name}: several images "
                "have that name, and neither their directories nor their ids distinguish them"
            )
    return rows


def _split_group(
    group: _Group, image_paths: Sequence[_PathParts], row_paths: Sequence[_PathParts]
) -> dict[_PathParts, _Group]:
    """Splits `group` by one more path component. Returns the subgroups with images and rows."""
    depth = group.depth + 1
    subgroups = collections.defaultdict[_PathParts, _Group](lambda: _Group([], [], depth))
    for index in group.image_indices:
        subgroups[image_paths[index][-depth:]].image_indices.append(index)
    for row in group.rows:
        subgroups[row_paths[row][-depth:]].rows.append(row)
    return {
        suffix: subgroup
        for suffix, subgroup in subgroups.items()
        if subgroup.image_indices and subgroup.rows
    }


def _get_saved_path(image_id: str, file: str) -> _PathParts:
    """Returns the longest known path suffix: from a directory or a list, the id extends `file`."""
    file_parts = _split_path(file)
    id_parts = PurePosixPath(image_id).parts
    return id_parts if id_parts[-len(file_parts) :] == file_parts else file_parts


def _validate_id_agreement(
    dataset: Sequence[Annotation], rows: Rows, ids: Sequence[str], files: Sequence[str], path: Path
) -> None:
    """Raises `InputError` if one id denotes different files in `path` and in `dataset`."""
    rows_by_id = {image_id: row for row, image_id in enumerate(ids)}
    for annotation, row in zip(dataset, rows, strict=True):
        if (id_row := rows_by_id.get(annotation.id)) is None:
            continue
        directory_prefix = _get_stated_directory_prefix(annotation)
        if row is None or (row == id_row and not files[row].startswith(directory_prefix)):
            raise InputError(
                f"{path}: its image {annotation.id} is {files[id_row]}, but the annotations' "
                f"is {directory_prefix}{annotation.path.name}; they belong to different data sets"
            )


def _get_stated_directory_prefix(annotation: Annotation) -> str:
    """Returns "parent/" if a COCO `file_name` has a directory, and otherwise ""."""
    source = annotation.source
    if source and source.suffix.lower() == ".json" and annotation.path.parent != source.parent:
        return f"{annotation.path.parent.name}/"
    return ""


def _split_path(path: str) -> _PathParts:
    return PurePosixPath(_strip_suffix(path)).parts


def _strip_suffix(name: str) -> str:
    suffix = PurePosixPath(name).suffix
    return name.removesuffix(suffix) if suffix.lower() in get_image_suffixes() else name


def _normalize_id(name: str) -> Key:
    stem = PurePosixPath(_strip_suffix(name)).name
    return stem if (number := parse_integer_id(stem)) is None else number
