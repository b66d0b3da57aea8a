"""The table of formats, and reading and atomic writing through it.

To add a format, write its functions in one module and add one row to `FORMATS`.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from proposal_jax.errors import InputError, format_error
from proposal_jax.proposal_files.formats import (
    coco,
    coco_dataset,
    matlab,
    native,
    npy,
    pickles,
    yolo,
)
from proposal_jax.proposal_files.formats.keys import (
    FormatKeys,
    Key,
    SourceMetadata,
    get_id_keys,
    get_integer_keys,
    get_stem_keys,
)
from proposal_jax.proposal_files.records import ImageKey, ProposalDataset, SavedProposals
from proposal_jax.utils import files

NATIVE_FORMAT = "proposal_jax"


class Format(NamedTuple):
    """One file format.

    Attributes:
        write: writes a data set to a new path, with one key per image.
        is_export: whether `write` made a path. Only such a path is ever replaced.
        get_keys: returns the keys by which the format identifies images.
        suffix: the output extension that selects the format, if any.
        read: opens a path for evaluation. None for a write-only format.
        is_readable: whether `read` also applies to a path that another tool wrote.
        validate_size: raises `InputError` for an image count and `max_proposals` that do not fit.
        is_directory: whether the output is a directory.
        supports_masks: whether `write` uses `ProposalDataset.iterate_outlines`.
    """

    write: Callable[[ProposalDataset, Sequence[Key], Path], None]
    is_export: Callable[[Path], bool]
    get_keys: Callable[[Sequence[ImageKey], SourceMetadata], FormatKeys] = get_id_keys
    suffix: str | None = None
    read: Callable[[Path], SavedProposals] | None = None
    is_readable: Callable[[Path], bool] | None = None
    validate_size: Callable[[int, int], None] | None = None
    is_directory: bool = False
    supports_masks: bool = False


FORMATS = {
    NATIVE_FORMAT: Format(
        native.write,
        native.is_export,
        suffix=".proposals",
        read=native.read,
        is_readable=native.is_database,
    ),
    "detectron2": Format(pickles.write_detectron2, pickles.is_detectron2_export, suffix=".pkl"),
    "detectron1": Format(
        pickles.write_detectron1, pickles.is_detectron1_export, get_integer_keys, ".pkl"
    ),
    "mmdetection": Format(
        pickles.write_mmdetection,
        pickles.is_mmdetection_export,
        pickles.get_mmdetection_keys,
        ".pkl",
    ),
    "mat": Format(
        matlab.write,
        matlab.is_export,
        suffix=".mat",
        read=matlab.read,
        is_readable=matlab.is_mat_file,
        validate_size=matlab.validate_size,
    ),
    "coco": Format(
        coco.write, coco.is_export, coco.get_keys, ".json", coco.read, coco.is_json_file
    ),
    "npy": Format(
        npy.write,
        npy.is_export,
        get_stem_keys,
        ".npy",
        npy.read,
        npy.has_array_files,
        is_directory=True,
    ),
    "detreg": Format(npy.write, npy.is_export, npy.get_detreg_keys, is_directory=True),
    "yolo": Format(
        yolo.write,
        yolo.is_export,
        yolo.get_keys,
        read=yolo.read,
        is_readable=yolo.has_label_files,
        is_directory=True,
        supports_masks=True,
    ),
    "coco_dataset": Format(
        coco_dataset.write,
        coco_dataset.is_export,
        coco_dataset.get_keys,
        read=coco.read,
        supports_masks=True,
    ),
}


def choose_format(format: str | None, output: Path, masks: bool = False) -> str:
    """Returns `format`, or with None the format of `output`'s extension, or the native one.

    Raises:
        InputError: if that is unknown or ambiguous, or cannot hold the requested `masks`.
    """
    if format is None:
        candidates = [
            name for name, spec in FORMATS.items() if spec.suffix == output.suffix.lower()
        ]
        if len(candidates) > 1:
            raise InputError(
                f"{output}: its extension is ambiguous; pass a format: {', '.join(candidates)}"
            )
        format = candidates[0] if candidates else NATIVE_FORMAT
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    if masks and not FORMATS[format].supports_masks:
        names = " or ".join(name for name, spec in FORMATS.items() if spec.supports_masks)
        raise InputError(f"format is {format}, but masks need {names}")
    return format


def list_readable_formats() -> list[str]:
    """Returns the names of the formats that `read_saved_proposals` opens."""
    return [name for name, spec in FORMATS.items() if spec.read]


def build_keys(format: str, images: Sequence[ImageKey], metadata: Mapping[str, Any]) -> FormatKeys:
    """Returns the keys of `images`. Raises `InputError` if keys collide or the job does not fit."""
    spec = FORMATS[format]
    keys = spec.get_keys(images, metadata["source"])
    first_indices: dict[Key, int] = {}
    for index, key in enumerate(keys.values):
        if (first_index := first_indices.setdefault(key, index)) != index:
            first = images[first_index]
            second = images[index]
            raise InputError(
                f"{first.id} ({first.file}) and {second.id} ({second.file}) would both be {key!r} "
                f"in format {format}"
            )
    if spec.validate_size:
        spec.validate_size(len(images), metadata["max_proposals"])
    return keys


def validate_output(
    format: str, output: Path, overwrite: bool, inputs: Iterable[files.PathLike] = ()
) -> None:
    """Raises `InputError` if `export_proposals` may not write `output`."""
    spec = FORMATS[format]
    description = f"an unedited output of proposal_jax in format {format}"
    kind = files.OutputKind(description, spec.is_export, spec.is_directory)
    files.validate_output_path(output, kind, overwrite, files.identify_files(inputs))
    mapping_kind = files.OutputKind("the id mapping of an output", _is_id_mapping)
    files.validate_output_path(_get_id_mapping_path(output), mapping_kind, overwrite=True)


def export_proposals(
    dataset: ProposalDataset,
    format: str,
    output: Path,
    overwrite: bool,
    before_rename: Callable[[Path], None] = lambda _: None,
) -> None:
    """Writes `output` atomically. The caller holds the output's lock.

    Args:
        before_rename: called with the complete file, while it still has its temporary path.
    """
    keys = build_keys(format, dataset.image_keys, dataset.metadata)
    validate_output(format, output, overwrite)
    try:
        with files.write_atomically(output) as staged_path:
            FORMATS[format].write(dataset, keys.values, staged_path)
            validate_output(format, output, overwrite)
            before_rename(staged_path)
            if keys.is_generated:
                _write_id_mapping(output, keys.values, dataset.image_keys)
        if not keys.is_generated:
            _get_id_mapping_path(output).unlink(missing_ok=True)
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"{output}: cannot write it: {format_error(error)}") from error


def read_saved_proposals(path: Path) -> SavedProposals:
    """Opens a proposal file in any readable format, and maps generated keys back to image ids."""
    saved = _find_reader(path)(path)
    mapping_path = _get_id_mapping_path(path)
    if saved.ids is None or not mapping_path.exists():
        return saved
    try:
        mapping = json.loads(mapping_path.read_bytes())
        return saved._replace(ids=[str(mapping[key]) for key in saved.ids])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{mapping_path}: is not the id mapping of {path.name}: {format_error(error)}"
        ) from error


def _find_reader(path: Path) -> Callable[[Path], SavedProposals]:
    """Tests every `is_export` before any `is_readable`, which is less specific."""
    if not path.is_dir():
        files.open_regular_file(path).close()  # reports a missing or inaccessible file as such
    predicates = [(spec.is_export, spec) for spec in FORMATS.values()]
    predicates += [(spec.is_readable, spec) for spec in FORMATS.values() if spec.is_readable]
    for predicate, spec in predicates:
        kind = files.OutputKind("a proposal file", predicate, spec.is_directory)
        if spec.read and files.is_output_kind(path, kind):
            return spec.read
    raise InputError(f"{path}: is not in a readable format: {', '.join(list_readable_formats())}")


def _get_id_mapping_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.ids.json")


def _is_id_mapping(path: Path) -> bool:
    keys = list(json.loads(path.read_bytes()).keys())
    return keys == [str(number) for number in range(1, len(keys) + 1)]


def _write_id_mapping(output: Path, keys: Sequence[Key], images: Sequence[ImageKey]) -> None:
    mapping = {key: image.id for key, image in zip(keys, images, strict=True)}
    with files.write_atomically(_get_id_mapping_path(output)) as staged_path:
        staged_path.write_text(json.dumps(mapping, indent=0), encoding="ascii")
