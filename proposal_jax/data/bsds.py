"""BSDS500's contours and SYMMAX300's symmetry axes, in the layouts of their official downloads."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
from jaxtyping import Shaped, UInt8
from skimage import morphology

from proposal_jax.data.images import read_image
from proposal_jax.errors import InputError, format_error
from proposal_jax.utils.files import PathLike

# SYMMAX300 annotates BSDS500's images. Its test split is BSDS500's val.
_BSDS_SPLIT_BY_SYMMAX_SPLIT = {"train": "train", "test": "val"}


class BoundaryExample(NamedTuple):
    """An image, and one binary map of one-pixel-wide curves per annotator."""

    id: str
    image: UInt8[np.ndarray, "h w 3"]
    ground_truth: Shaped[np.ndarray, "annotators h w"]


def read_bsds(directory: PathLike, split: str, limit: int | None = None) -> list[BoundaryExample]:
    """Returns split `train`, `val` or `test` of the BSDS500 `directory`, which contains `data`."""
    return read_bsds_variable(directory, split, "Boundaries", limit, bool)


def read_bsds_variable(
    directory: PathLike, split: str, name: str, limit: int | None = None, dtype: type = np.uint16
) -> list[BoundaryExample]:
    """Like `read_bsds`, with every annotator's map `Boundaries` or `Segmentation`."""
    _validate_split(directory, split, ["train", "val", "test"])

    def get_maps(variables: dict[str, Any]) -> list[np.ndarray]:
        return [cell[name].item().astype(dtype) for cell in variables["groundTruth"].ravel()]

    label_directory = Path(directory, "data", "groundTruth", split)
    image_directory = Path(directory, "data", "images", split)
    return _read_examples(label_directory, "", get_maps, image_directory, limit)


def read_symmax(
    directory: PathLike, bsds_directory: PathLike, split: str, limit: int | None = None
) -> list[BoundaryExample]:
    """Returns split `train` or `test` of the SYMMAX300 `directory`, which contains `human`."""
    _validate_split(directory, split, list(_BSDS_SPLIT_BY_SYMMAX_SPLIT))

    def get_axes(variables: dict[str, Any]) -> list[np.ndarray]:
        return [morphology.thin(variables["gt"])]

    image_directory = Path(bsds_directory, "data", "images", _BSDS_SPLIT_BY_SYMMAX_SPLIT[split])
    return _read_examples(Path(directory, "human", split), "gt_", get_axes, image_directory, limit)


def _validate_split(directory: PathLike, split: str, splits: list[str]) -> None:
    if split not in splits:
        raise InputError(f"{directory}: has no split {split!r}; choose from {', '.join(splits)}")


def _read_examples(
    label_directory: Path,
    prefix: str,
    get_ground_truth: Callable[[dict[str, Any]], list[np.ndarray]],
    image_directory: Path,
    limit: int | None,
) -> list[BoundaryExample]:
    # The pattern excludes the ._NAME.mat files that macOS creates.
    paths = sorted(label_directory.glob(f"{prefix}[!.]*.mat"))[:limit]
    if not paths:
        raise InputError(f"{label_directory}: no such directory, or it has no {prefix}*.mat files")
    examples = []
    for path in paths:
        image_id = path.stem.removeprefix(prefix)
        image = read_image(image_directory / f"{image_id}.jpg")
        try:
            ground_truth = np.stack(get_ground_truth(scipy.io.loadmat(path)))
        except Exception as error:  # SciPy raises many types for a corrupt file
            raise InputError(f"{path}: cannot read the labels: {format_error(error)}") from error
        if ground_truth.shape[1:] != image.shape[:2]:
            raise InputError(
                f"{path}: has shape {ground_truth.shape[1:]}, but its image has {image.shape[:2]}"
            )
        examples.append(BoundaryExample(image_id, image, ground_truth))
    return examples
