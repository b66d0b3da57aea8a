"""Reads the training set of every branch."""

from proposal_jax.data.bsds import BoundaryExample, read_bsds, read_symmax
from proposal_jax.errors import InputError
from proposal_jax.networks.scsdn.settings import ScsdnSettings
from proposal_jax.utils.files import PathLike


def read_training_examples(
    settings: ScsdnSettings, bsds_dir: PathLike, symmax_dir: PathLike, hold_out: int = 0
) -> tuple[dict[str, list[BoundaryExample]], str]:
    """Returns the examples by branch, without the first `hold_out` of train, and a description.

    BSDS500 val is SYMMAX300's test split. `ScsdnSettings` allows it for the contour branch only if
    the backbone is frozen, since the branches then have no trainable parameter in common.
    """
    splits = "train and val" if settings.contours_on_val else "train"
    contour_examples = read_bsds(bsds_dir, "train")[hold_out:]
    if settings.contours_on_val:
        contour_examples += read_bsds(bsds_dir, "val")
    symmetry_examples = read_symmax(symmax_dir, bsds_dir, "train")[hold_out:]
    if not contour_examples or not symmetry_examples:
        raise InputError(f"hold_out is {hold_out}, which leaves no training images")
    trained_on = (
        f"ImageNet class labels, the contours of BSDS500 {splits} ({len(contour_examples)} images) "
        f"and the axes of SYMMAX300 train ({len(symmetry_examples)} images); no boxes"
    )
    return {"contour": contour_examples, "symmetry": symmetry_examples}, trained_on
