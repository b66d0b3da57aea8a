"""A directory with one `.npy` file of boxes per image."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from proposal_jax.core.proposals import Proposals, convert_to_boxes
from proposal_jax.errors import InputError, format_error
from proposal_jax.proposal_files.formats.keys import FormatKeys, Key, SourceMetadata
from proposal_jax.proposal_files.records import (
    ImageKey,
    ProposalDataset,
    SavedProposals,
    sort_by_score,
)

# Appended to every array, where `numpy.load` does not read. Nothing else distinguishes these files
# from a user's, and a manifest would break readers that load every entry of the directory.
_SIGNATURE = b"proposal_jax"


def get_detreg_keys(images: Sequence[ImageKey], source: SourceMetadata) -> FormatKeys:
    """Returns the file names up to their first dot, which is where DETReg truncates them."""
    return FormatKeys([PurePosixPath(image.file).name.partition(".")[0] for image in images])


def write(dataset: ProposalDataset, keys: Sequence[Key], directory: Path) -> None:
    """Writes float32 `[N, 4]` boxes as `(x0, y0, x1, y1)`."""
    directory.mkdir()
    for key, record in zip(keys, dataset.iterate_records(), strict=True):
        # Exclusive creation detects keys that collide on a case-insensitive file system.
        with (directory / f"{key}.npy").open("xb") as file:
            np.save(file, record.proposals.boxes)
            file.write(_SIGNATURE)


def is_export(directory: Path) -> bool:
    """Returns whether `write` made every entry of `directory`."""
    return all(path.is_file() and _has_signature(path) for path in directory.iterdir())


def _has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-len(_SIGNATURE), os.SEEK_END)
        return file.read() == _SIGNATURE


def has_array_files(directory: Path) -> bool:
    """Returns whether `directory` has any `.npy` file."""
    return any(directory.glob("[!.]*.npy"))


def read(directory: Path) -> SavedProposals:
    """Opens any tool's `[N, 4]` arrays, whose rows are in rank order."""
    paths = sorted(directory.glob("[!.]*.npy"))

    def read_proposals(row: int) -> Proposals:
        try:
            return sort_by_score(convert_to_boxes(np.load(paths[row])))
        except (ValueError, EOFError) as error:
            raise InputError(
                f"{paths[row]}: cannot read the boxes: {format_error(error)}"
            ) from error

    return SavedProposals(len(paths), read_proposals, [path.stem for path in paths])
