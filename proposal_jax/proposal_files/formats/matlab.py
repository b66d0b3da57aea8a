"""The `.mat` file of Fast R-CNN and its descendants: 1-based, inclusive, and y before x."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from proposal_jax.data.coco import format_id
from proposal_jax.errors import InputError, format_error
from proposal_jax.proposal_files.formats.keys import Key
from proposal_jax.proposal_files.records import (
    ProposalDataset,
    SavedProposals,
    break_score_ties,
    sort_by_score,
)
from proposal_jax.utils.files import read_header

_MAX_VARIABLE_BYTES = 2**31 - 1
_BYTES_PER_BOX = 8
_BYTES_PER_IMAGE = 64
_READ_VARIABLES = "boxes", "boxScores", "images", "imageFiles", "imageSizes"
_HEADER = b"MATLAB 5.0 MAT-file, written by proposal_jax".ljust(116)  # SciPy's has a timestamp


def validate_size(image_count: int, max_proposals: int) -> None:
    """Raises `InputError` if the boxes might not fit in one variable."""
    if image_count * (_BYTES_PER_IMAGE + _BYTES_PER_BOX * max_proposals) > _MAX_VARIABLE_BYTES:
        raise InputError(
            f"{image_count:,} images of {max_proposals:,} boxes would exceed the 2 GB limit of a "
            ".mat variable; lower max_proposals, or choose another format"
        )


def write(dataset: ProposalDataset, keys: Sequence[Key], path: Path) -> None:
    """Writes uint16 corners, rounded to the nearest pixel and clipped to the image."""
    from scipy.io import savemat

    cell_names = "boxes", "boxScores", "images", "imageFiles"
    cells = {name: np.empty((1, len(keys)), object) for name in cell_names}
    sizes = np.zeros((len(keys), 2), np.uint16)
    for index, (image, size, _, proposals) in enumerate(dataset.iterate_records()):
        if max(size) >= 2**16:
            raise InputError(
                f"{image.file}: has a side of {max(size)} pixels, but format mat allows 65535"
            )
        corners = np.floor(proposals.boxes[:, [1, 0, 3, 2]] + 0.5)
        top_left = np.minimum(corners[:, :2] + 1, size)
        boxes = np.hstack([top_left, np.clip(corners[:, 2:], top_left, size)])
        cells["boxes"][0, index] = boxes.astype(np.uint16)
        cells["boxScores"][0, index] = break_score_ties(proposals.scores)[:, None]
        cells["images"][0, index] = keys[index]
        cells["imageFiles"][0, index] = image.file
        sizes[index] = size
    with path.open("wb") as file:
        savemat(file, cells | {"imageSizes": sizes, "trained_on": dataset.metadata["trained_on"]})
        file.seek(0)
        file.write(_HEADER)


def is_export(path: Path) -> bool:
    """Returns whether `write` made the file."""
    return read_header(path, len(_HEADER)) == _HEADER


def is_mat_file(path: Path) -> bool:
    """Returns whether `path` has the header of a MAT-file from any tool."""
    return read_header(path, len(_HEADER)).startswith(b"MATLAB")


def read(path: Path) -> SavedProposals:
    """Reads the boxes, and any scores, ids, file names and image sizes."""
    from scipy.io import loadmat

    try:
        content = loadmat(path, variable_names=_READ_VARIABLES)
        if content["boxes"].dtype != object:
            raise ValueError("variable boxes is not a cell array")
        boxes = [
            cell.reshape(len(cell) if cell.size else 0, 4).astype(np.float32)[:, [1, 0, 3, 2]]
            - np.float32([1, 1, 0, 0])
            for cell in content["boxes"].ravel()
        ]
        scores = content["boxScores"].ravel() if "boxScores" in content else [None] * len(boxes)
        proposals = [sort_by_score(*pair) for pair in zip(boxes, scores, strict=True)]

        def read_strings(variable: str) -> list[str] | None:
            if variable not in content:
                return None
            cells = zip(content[variable].ravel(), boxes, strict=True)
            return [format_id(np.ravel(cell)[0].item()).strip() for cell, _ in cells]

        sizes = content.get("imageSizes")
        sizes = None if sizes is None else list(map(tuple, sizes.reshape(len(boxes), 2).tolist()))
        ids = read_strings("images")
        return SavedProposals(
            len(boxes), proposals.__getitem__, ids, read_strings("imageFiles"), sizes
        )
    except Exception as error:  # SciPy raises many types for a corrupt file
        raise InputError(f"{path}: cannot read the proposals: {format_error(error)}") from error
